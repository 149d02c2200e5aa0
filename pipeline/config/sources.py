"""The user's files: those that params name, and the modules that the environment imports."""

import ast
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from pipeline.config.schema import NO_FILE, Params
from pipeline.errors import ParleyError
from pipeline.storage import layout

MODULES = layout.DATA / "modules.json"
LIBRARY_ROOTS = (sysconfig.get_path("stdlib") + os.sep, f"{Path(__file__).parents[1]}{os.sep}")


def check_sources(params: Params) -> None:
    paths = {"env.source": params.env.source} | {f"rounds.{name}.logs": r.logs for name, r in params.rounds.items()}
    paths |= {f"rounds.{name}.start": r.start for name, r in params.rounds.items() if params.imports_team(name)}
    for key, path in paths.items():
        if path != NO_FILE and not Path(path).exists():
            raise ParleyError(f"{key}: there is no file or directory {path!r:.200}")
        if layout.DATA.resolve().is_relative_to(Path(path).resolve()):
            raise ParleyError(f"{key}: {path!r} contains the pipeline's outputs; name your own files, or {NO_FILE}")


def find_user_modules(params: Params) -> list[Path]:
    """Return the user's modules that this process has imported, and those that they could import later."""
    if ":" not in params.env.id:
        return []
    files = (
        getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.items() if name[:2] != "__"
    )
    pending = [Path(file).absolute() for file in files if isinstance(file, str) and _is_user_path(file)]
    roots = tuple(root for entry in sys.path if _is_user_path(f"{(root := Path(entry).absolute())}{os.sep}"))
    pending.append(Path(params.env.id.partition(":")[0].replace(".", "/") + ".py").absolute())
    found = set()
    while pending:
        if (file := pending.pop()) not in found and file.is_file():
            found.add(file)
            pending += _find_imported_files(file.read_bytes(), file, roots)
    return sorted(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file for file in found)


def render_digests(files: list[Path]) -> str:
    return json.dumps({file.as_posix(): layout.compute_digest(file) for file in files}, indent=2) + "\n"


def _is_user_path(path: str) -> bool:
    return not path.startswith(LIBRARY_ROOTS) and {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))  # noqa: PTH206


def _find_imported_files(source: bytes, file: Path, roots: tuple[Path, ...]) -> Iterator[Path]:
    for level, name in _parse_imports(source):
        for root in file.parents[level - 1 : level] if level else roots:
            candidates = f"{root}{os.sep}{name}.py", f"{root}{os.sep}{name}{os.sep}__init__.py"
            yield from (Path(path) for path in candidates if _is_user_path(path) and os.path.isfile(path))  # noqa: PTH113


@cache
def _parse_imports(source: bytes) -> set[tuple[int, str]]:
    """Return the level and the relative path of each module that an import may load, with its parent packages."""
    imports = set()
    with suppress(SyntaxError, ValueError):  # an extension module, or one that cannot be imported
        for node in ast.walk(ast.parse(source)):
            for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else []:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                imports |= {(getattr(node, "level", 0), os.sep.join(parts[: end + 1])) for end in range(len(parts))}  # noqa: PTH118
    return imports
