"""The DVC project around an installed Parley. Its `dvc.yaml` is the checkout's, with stamps in place of source."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from pipeline.storage import layout

PACKAGE = Path(__file__).parent
# A wheel carries the checkout's files (see pyproject.toml).
TEMPLATES = PACKAGE / "templates" if (PACKAGE / "templates").is_dir() else PACKAGE.parent
DVC_FILE = Path("dvc.yaml")
PLOT = Path(".dvc/plots/curve.vega.json")
COPIED_FILES = {
    **{Path(name): TEMPLATES / name for name in (".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore")},
    Path("data/none"): TEMPLATES / "data/none",
    PLOT: PACKAGE / "analysis" / PLOT.name,
}


def read_stages(path: Path) -> dict[str, dict[str, Any]]:
    """Return the body of each stage, with or without `foreach`."""
    return _get_stage_bodies(YAML(typ="safe").load(path))


def list_source(stage: dict[str, Any]) -> list[str]:
    return [dep for dep in stage["deps"] if dep.startswith(f"{PACKAGE.name}/")]


def render_stamp(stage: dict[str, Any]) -> str:
    """A stage without source gets a blank line, since DVC warns of an empty output."""
    return "\n".join(f"{layout.compute_digest(PACKAGE.parent / path)}  {path}" for path in list_source(stage)) + "\n"


def render_installed_pipeline() -> bytes:
    yaml, output = YAML(), io.BytesIO()
    yaml.width = 200
    yaml.indent(sequence=4, offset=2)
    text = (TEMPLATES / DVC_FILE).read_text(encoding="utf-8")
    pipeline = yaml.load(text.partition("\n")[2].replace(f"{PACKAGE.name}/analysis/{PLOT.name}", PLOT.as_posix()))
    for name, stage in _get_stage_bodies(pipeline).items():
        deps = [dep for dep in stage["deps"] if dep not in list_source(stage)]
        stage["deps"] = [*deps, (layout.STAMPS / name).as_posix()]
    stamp = {"cmd": "python -m pipeline stamp", "always_changed": True, "outs": [layout.STAMPS.as_posix()]}
    pipeline["stages"].insert(0, "stamp", stamp)
    yaml.dump(pipeline, output)
    return output.getvalue()


def _get_stage_bodies(pipeline: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: stage.get("do", stage) for name, stage in pipeline["stages"].items()}
