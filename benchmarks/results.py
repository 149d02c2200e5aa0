"""`make results`: runs each round that data/runs lacks, then rewrites the tables of docs/results.md.

To run fewer: `python -m benchmarks.results traffic_junction_easy --seeds 0 1 --rounds open gated`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.tables import RUNS, SEED_COUNT, rewrite_tables
from pipeline.config.presets import list_presets, merge_values, read_preset, render_params
from pipeline.config.schema import Params

CURVE_POINTS = 20  # a record keeps the mean score of the training episodes in each of so many intervals
RADIOS = {
    "radio_8_bits": {"message_bits": 8},
    "radio_lossy": {"drop": 0.2},
    "radio_slow": {"delay_steps": 2, "drop": 0.1, "max_senders": 1},
}
RADIO_ROUNDS = {"open": {"steps": 1_000_000}, "gated": {"steps": 1_000_000}}
# Each is a preset and its changes. The experiments of one seed share a project, and so DVC's cache.
EXPERIMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in list_presets() if name not in ("smoke", "gpu")},
    **{f"imagination_{model}": ("imagination", {"imagination": {"model": model}}) for model in ("none", "copy")},
    **{name: ("quick", {"channel": channel, "rounds": RADIO_ROUNDS}) for name, channel in RADIOS.items()},
    "radio_junction": (
        "traffic_junction_medium",
        {
            "channel": {"delay_steps": 1, "drop": 0.1},
            "rounds": {"open": {"steps": 800_000}, "gated": {"steps": 500_000, "budget": "auto"}},
        },
    ),
}


def record_experiment(directory: Path, name: str, seed: int, rounds: list[str]) -> None:
    """Run those of `rounds`, or of all, that its record lacks. `seconds` is processor time, in one process."""
    preset, changes = EXPERIMENTS[name]
    values = merge_values(read_preset(preset), changes | {"seed": seed, "workers": 1})
    values["rounds"] = {name: round_ for name, round_ in values["rounds"].items() if name in rounds or not rounds}
    record_path = RUNS / f"{name}.{seed}.json"
    record = json.loads(record_path.read_bytes()) if record_path.exists() else {"seconds": 0, "rounds": {}}
    if not (rounds := [name for name in values["rounds"] if name not in record["rounds"]]):
        return
    (directory / "params.yaml").write_text(render_params(Params.model_validate(values)), encoding="utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment, start = os.environ | {"OMP_NUM_THREADS": "1", "PATH": path}, _read_child_seconds()
    subprocess.run(
        ["dvc", "repro", *(f"evaluate@{name}" for name in rounds)], cwd=directory, env=environment, check=True
    )
    seconds, summary = record["seconds"] + round(_read_child_seconds() - start), summarize_results(directory, rounds)
    summary["rounds"] = record["rounds"] | summary["rounds"]
    record_path.write_text(json.dumps({"seconds": seconds} | summary) + "\n")


def summarize_results(directory: Path, rounds: list[str]) -> dict[str, Any]:
    summaries = {}
    for name in rounds:
        metrics = json.loads((directory / "data/results" / name / "metrics.json").read_bytes())
        controls = {control: _select_numbers(values) for control, values in metrics["controls"].items()}
        history = pd.read_csv(directory / "data/results" / name / "learning.csv")
        curve = history.groupby(pd.cut(history.training_steps, CURVE_POINTS))[metrics["about"]["score"]].mean()
        details = {"greedy": metrics["about"]["greedy"], "curve": curve.round(4).dropna().tolist()}
        summaries[name] = _select_numbers(metrics) | controls | details
        if "foresight" in metrics:
            summaries[name]["foresight"] = metrics["foresight"]
    return {"score": metrics["about"]["score"], "rounds": summaries}


def _read_child_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _select_numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, (int, float))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=EXPERIMENTS)
    parser.add_argument(
        "--seeds", type=int, nargs="*", default=range(SEED_COUNT), help="with none, only rewrite the tables"
    )
    parser.add_argument("--rounds", nargs="*", default=[], help="by default, all")
    arguments = parser.parse_args()
    RUNS.mkdir(exist_ok=True)
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run([sys.executable, "-m", "pipeline", "new", directory], check=True)
            for name in arguments.names or EXPERIMENTS:
                record_experiment(Path(directory), name, seed, arguments.rounds)
    page = Path("docs/results.md")
    page.write_text(rewrite_tables(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
