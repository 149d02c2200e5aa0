"""The files that `evaluate` and `robustness` write. `metrics.json` holds the checksums of a round's other files."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config.schema import Round
from pipeline.errors import ParleyError
from pipeline.storage import layout

if TYPE_CHECKING:
    import pandas as pd

METRICS_VERSION = 2
FILE_NAMES = ("curve.csv", "learning.csv", "replay.json", "summary.json", "messages.parquet")


@dataclass
class Result:
    name: str
    is_silent: bool
    metrics: dict[str, Any]
    curve: "pd.DataFrame"
    learning: "pd.DataFrame"
    replay: dict[str, Any]


def write_metrics(metrics: dict[str, Any], directory: Path) -> None:
    """Call this last, when `directory` holds the other files."""
    _write_checked(metrics | {"checksums": layout.compute_checksums(directory, FILE_NAMES)}, directory, "metrics")


def read_metrics(name: str) -> dict[str, Any]:
    if not (path := layout.RESULTS / name / "metrics.json").exists():
        raise ParleyError(f"{path} is missing: run `parley evaluate {name}`, or `dvc repro`")
    return _read_checked(path, f"evaluate {name}")


def read_result(name: str, is_silent: bool) -> Result:
    import pandas as pd  # slow to import, and `robustness` does not need it

    directory, metrics = layout.RESULTS / name, read_metrics(name)
    layout.verify_checksums(directory, metrics["checksums"])
    curve, learning = (pd.read_csv(directory / file, converters={"round": str}) for file in FILE_NAMES[:2])
    return Result(name, is_silent, metrics, curve, learning, layout.read_json(directory / "replay.json", "a replay"))


def select_final_round(rounds: Mapping[str, Round]) -> str:
    """Return the last round that may communicate, or else the last round."""
    return ([name for name, round_ in rounds.items() if round_.gate != "never"] or list(rounds))[-1]


def write_robustness(content: dict[str, Any], directory: Path) -> None:
    _write_checked(content, directory, "robustness")


def read_robustness(result: Result) -> dict[str, Any] | None:
    """Return None unless the stage `robustness` has run on the evaluation in `result`."""
    if not (path := layout.ROBUSTNESS / "robustness.json").exists():
        return None
    content = _read_checked(path, "robustness")
    return content if (content["round"], content["evaluation"]) == (result.name, result.metrics["checksums"]) else None


def _write_checked(content: dict[str, Any], directory: Path, kind: str) -> None:
    header = {"format": f"parley.{kind}", "version": METRICS_VERSION}
    text = json.dumps(header | content | {"checksum": _compute_checksum(content)}, indent=2)
    (directory / f"{kind}.json").write_text(text + "\n")


def _read_checked(path: Path, command: str) -> dict[str, Any]:
    _, content = layout.read_versioned(path, path.stem, METRICS_VERSION)
    if content.pop("checksum", None) != _compute_checksum(content):
        raise ParleyError(f"{path} is damaged: its checksum differs; run `parley {command}`")
    return content


def _compute_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
