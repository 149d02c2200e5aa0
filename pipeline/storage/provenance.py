"""`provenance.json`, beside a team's weights: each stage that produced it, with its params, device and packages."""

import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from pipeline.config.schema import Params
from pipeline.errors import EXTRAS
from pipeline.storage.layout import read_versioned

FILE, VERSION = "provenance.json", 2
PACKAGES = ["parley-marl", "torch", "numpy", "gymnasium", "pyarrow", *EXTRAS]
OPTION_KEYS = {"options", "env.options", "env_options"}


def select_params(params: Params, *keys: str, **more: object) -> dict[str, Any]:
    """Return the seed, the sections `keys` and `more`, as JSON values."""
    return to_jsonable_python({key: getattr(params, key) for key in ("seed", *keys)} | more, fallback=str)


def read_provenance(directory: Path) -> list[Any]:
    return list(read_versioned(directory / FILE, "provenance", VERSION)[1].get("stages", []))


def write_provenance(
    stage: str, params: dict[str, Any], device: torch.device, earlier: list[Any], directory: Path
) -> None:
    """Append `stage` to the `earlier` stages. Options may be secrets, so only their names are written."""
    distributions = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    entry = {
        "stage": stage,
        "params": params,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "packages": {name: package.version for name, package in distributions.items() if package},
    }
    stages = [_remove_option_values(item) for item in (*earlier, entry)]
    content = {"format": "parley.provenance", "version": VERSION, "stages": stages}
    (directory / FILE).write_bytes(json.dumps(content, indent=2).encode() + b"\n")


def _remove_option_values(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: list(item) if key in OPTION_KEYS else _remove_option_values(item) for key, item in value.items()}
