"""The files of a new project that its user then edits: a README, a `pyproject.toml` and an example task."""

import json
import sys
from importlib.metadata import distributions
from pathlib import Path
from string import Template
from typing import Any

from pipeline.config.presets import DEFAULT, merge_values, read_preset
from pipeline.errors import find_extra

DISTRIBUTION = "parley-marl"
DIRECTORY = Path(__file__).parent
CHECKOUT = DIRECTORY.parents[1]
EXAMPLE_TASK = Path("example_task.py")
EXAMPLE_ENV = {"id": "example_task:Alarm", "options": {"doors": 4, "max_steps": 10}}
EXAMPLE_ROUNDS = {"open": {"steps": 80_000}, "gated": {"steps": 150_000, "budget": "auto"}}


def create_example_params() -> dict[str, Any]:
    values = merge_values(read_preset(DEFAULT), {"rounds": EXAMPLE_ROUNDS})
    return values | {"env": EXAMPLE_ENV, "evaluate": {"episodes": 500}}


def render_starter_files(env: dict[str, Any]) -> dict[Path, bytes]:
    """`env` is the section of the project's params, which determines the extras."""
    modules = env["id"], env["options"].get("id", ""), "onnxscript"
    extras = ",".join(sorted({extra for module in modules if (extra := find_extra(module))}))
    if url := find_source_url():
        dependency = json.dumps(f"{DISTRIBUTION}[{extras}] @ {url}") + ","
    else:
        dependency = f'# Parley\'s source is unknown. Add "{DISTRIBUTION}[{extras}] @ URL", with its git URL or wheel.'
    template = Template((DIRECTORY / "pyproject.toml.template").read_text(encoding="utf-8"))
    pyproject = template.substitute(dependency=dependency, python="{}.{}".format(*sys.version_info))
    files = {name: (DIRECTORY / name).read_bytes() for name in (Path("README.md"), EXAMPLE_TASK)}
    return files | {Path("pyproject.toml"): pyproject.encode()}


def find_source_url() -> str | None:
    """Return the checkout that is running, or the source that the installer recorded in `direct_url.json`."""
    if (CHECKOUT / "pyproject.toml").exists():
        return CHECKOUT.as_uri()
    records = (found.read_text("direct_url.json") for found in distributions(name=DISTRIBUTION, path=[str(CHECKOUT)]))
    return format_direct_url(json.loads(record)) if (record := next(records, None)) else None


def format_direct_url(record: dict[str, Any]) -> str:
    """Pin a repository to its commit, and an archive to its hash if that was recorded."""
    url, fragments = record["url"], []
    if repository := record.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if digest := record.get("archive_info", {}).get("hashes", {}).get("sha256"):
        fragments.append(f"sha256={digest}")
    if subdirectory := record.get("subdirectory"):
        fragments.append(f"subdirectory={subdirectory}")
    return f"{url}#{'&'.join(fragments)}" if fragments else url
