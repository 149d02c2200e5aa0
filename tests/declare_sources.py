"""`python -m tests.declare_sources` rewrites the source dependencies in dvc.yaml from each stage's imports."""

import ast
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
# What a module loads by name.
DYNAMIC_DEPENDENCIES = {
    "pipeline/envs/registry.py": ["pipeline/tasks", "pipeline/envs/adapters"],
    "pipeline/workers/pool.py": ["pipeline/workers"],
    "pipeline/analysis/report.py": ["pipeline/analysis/templates"],
}
# DVC parses and rewrites all of dvc.lock after each stage, in time proportional to the number of dependencies.
# A stage that imports more than MAX_LISTED_FILES files of one of these directories depends on the whole directory.
COARSE_DIRECTORIES, MAX_LISTED_FILES = ("pipeline/envs", "pipeline/storage"), 2


@cache
def list_files(directory):
    paths = (path for path in (ROOT / directory).rglob("[!.]*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(ROOT).as_posix() for path in paths if path.name != "__init__.py"}


def iterate_imports(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iterate_imports(child)


@cache
def list_dependencies(file):
    names = iterate_imports(ast.parse((ROOT / file).read_bytes())) if file.endswith(".py") else []
    files = {f"{name.replace('.', '/')}.py" for name in names} & list_files("pipeline")
    return files.union(*map(list_files, DYNAMIC_DEPENDENCIES.get(file, [])))


def find_source(stage):
    """Return the files that `stage` can import. A directory stands for its files if the stage uses all of them."""
    files, pending = set(), {f"pipeline/stages/{stage}.py", "pipeline/__main__.py"}
    while pending:
        files |= pending
        pending = set().union(*map(list_dependencies, pending)) - files
    for directory in COARSE_DIRECTORIES:
        if len(files & list_files(directory)) > MAX_LISTED_FILES:
            files |= list_files(directory)
    directories = {parent.as_posix() for file in files for parent in Path(file).parents[:-1]}
    complete = {directory for directory in directories if list_files(directory) <= files}
    return sorted(path for path in files | complete if Path(path).parent.as_posix() not in complete)


def render_pipeline():
    def replace_source(match):
        indent, stage = re.search(r"( +)- pipeline/stages/([a-z]\w+)\.py", match[0]).groups()
        return "".join(f"{indent}- {path}\n" for path in find_source(stage))

    return re.sub(r"(?m)(^ +- pipeline/.*\n)+", replace_source, (ROOT / "dvc.yaml").read_text())


if __name__ == "__main__":
    (ROOT / "dvc.yaml").write_text(render_pipeline())
