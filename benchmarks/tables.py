"""The tables of docs/results.md, from the runs in data/runs. Only the published figures are typed in."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

RUNS = Path("data/runs")
PUBLISHED = {
    "quick": "13.0",
    "predator_prey_5": "8.9",
    "predator_prey_10": "13.0",
    "predator_prey_20": "35.6",
    "traffic_junction_easy": "99.3%",
    "traffic_junction_medium": "97.2%",
    "traffic_junction_hard": "72.4%",
    "speaker_listener": "-9.0",
    "simple_reference": "-14.8",
    "navigation_50": "92%",
    "navigation_100": "89%",
}
BENCHMARKS = {
    "foraging_8x8": "MAPPO 0.85 after 20M steps; QMIX 1.00 after 2M",
    "foraging_10x10": "MAPPO 0.72; QMIX 0.90; MAT 0.97, after 20M",
    "rware_tiny": "MAPPO about 17 after 20M",
    "pursuit": "",
    "vmas_navigation": "",
    "vmas_balance": "",
}
RADIOS = {
    "radio_8_bits": "8 bits",
    "radio_lossy": "32 bits, 20% loss",
    "radio_slow": "32 bits, 2 steps late, 10% loss, one sender a step",
    "radio_junction": "Medium junction: 32 bits, 1 step late, 10% loss",
}
ABLATION = "ablation"
GATES = {"always": "Always open", "random": "Random", "gated": "Learned"}
IMAGINATION = {"imagination_none": "none", "imagination_copy": "copy", "imagination": "learned"}
FORESIGHT = {"accuracy where it changes": ("Accuracy on cells that change", ".1%"), "error": ("Reward error", ".2f")}
FORMATS = {"success": ".1%", "occupied": ".1%", "collisions": ".0f", "cars_through": ".1f", "bits_per_episode": ",.0f"}
FORMATS |= {"message_rate": ".3f", "messages_per_episode": ".1f", "team_return": ".3f"}
SEED_COUNT = 3  # of each experiment; a range over any other number of seeds states that number
COLUMNS = ("silent", "open.always", "gated")

Table = Iterator[list[Any]]
"""The header, and then the rows."""


class Runs:
    """The seeds of one experiment."""

    def __init__(self, name: str) -> None:
        self.name, self.runs = name, [json.loads(path.read_bytes()) for path in sorted(RUNS.glob(f"{name}.*.json"))]
        self.score, self.rounds = self.runs[0]["score"], self.runs[0]["rounds"]

    def format_metric(self, key: str, *, with_range: bool = True) -> str:
        """The mean, with the lowest and the highest seed. `key` is a round, any control, and a metric."""
        path = key.split(".")
        values = [reduce(getitem, path, run["rounds"]) for run in self.runs if path[0] in run["rounds"]]
        if not values:
            return "not run"
        return format_values(values if with_range else [np.mean(values)], FORMATS.get(path[-1], ".2f"))

    def format_steps(self, round_: str) -> str:
        """The most training steps of any seed."""
        step_count = max(run["rounds"][round_]["training_steps"] for run in self.runs if round_ in run["rounds"])
        return f"{step_count / 1e6:.1f}M"

    def format_round(self, round_: str) -> tuple[str, str, str]:
        """The score, the mean bits per episode, and the training steps."""
        bits = self.format_metric(f"{round_}.bits_per_episode", with_range=False)
        return self.format_metric(f"{round_}.{self.score}"), bits, self.format_steps(round_)


def format_values(values: list[float], specification: str) -> str:
    mean, low, high = (format(function(values), specification) for function in (np.mean, min, max))
    suffix = "" if len(values) == SEED_COUNT else f", {len(values)} seeds"
    return f"{mean} ({low} to {high}{suffix})" if len(values) > 1 else mean


def list_runs(names: Iterable[str]) -> list[Runs]:
    """Return those of the experiments `names` that have been run."""
    return [Runs(name) for name in names if any(RUNS.glob(f"{name}.*.json"))]


def tabulate_scores() -> Table:
    yield ["Preset", "Score", "Published", "Silent", "Always sending", "Gated"]
    for runs in list_runs(PUBLISHED):
        scores = (runs.format_metric(f"{column}.{runs.score}") for column in COLUMNS)
        yield [f"`{runs.name}`", runs.score, PUBLISHED[runs.name], *scores]


def tabulate_costs() -> Table:
    yield ["Preset", "Bits an episode", "`message_rate`", "As many at random", "Swapped", "Training steps"]
    for runs in list_runs(PUBLISHED):
        keys = "bits_per_episode", "message_rate", f"random.{runs.score}", f"swapped.{runs.score}"
        values = (runs.format_metric(f"gated.{key}", with_range=False) for key in keys)
        yield [f"`{runs.name}`", *values, runs.format_steps("gated")]


def tabulate_side_effects() -> Table:
    yield ["Preset", "Metric", "Silent", "Always sending", "Gated"]
    for runs in list_runs(PUBLISHED):
        for metric in {"cars_through", "collisions"} & runs.rounds["gated"].keys():
            values = (runs.format_metric(f"{column}.{metric}", with_range=False) for column in COLUMNS)
            yield [f"`{runs.name}`", metric, *values]


def tabulate_radios() -> Table:
    yield ["Radio", "Score", "Always sending", "Gated", "As many at random", "Mean messages an episode"]
    for runs in list_runs(RADIOS):
        scores = (runs.format_metric(f"{column}.{runs.score}") for column in ("open.always", "gated", "gated.random"))
        message_count = runs.format_metric("gated.messages_per_episode", with_range=False)
        yield [RADIOS[runs.name], runs.score, *scores, message_count]


def tabulate_gates() -> Table:
    yield ["Gate", "Steps", "Bits an episode", "Training steps"]
    for runs in list_runs([ABLATION]):
        for name, label in GATES.items():
            yield [label, *runs.format_round(name)]


def tabulate_benchmarks() -> Table:
    yield ["Preset", "Score", "Published", "Steps", "`open`", "`open`, muted", "`silent`"]
    for runs in list_runs(BENCHMARKS):
        scores = (runs.format_metric(f"{column}.{runs.score}") for column in ("open", "open.muted", "silent"))
        yield [f"`{runs.name}`", runs.score, BENCHMARKS[runs.name], runs.format_steps("open"), *scores]


def tabulate_imagination() -> Table:
    yield ["Model", "Success", "In training, at half the steps", "Steps to the target, by seed", "Minutes"]
    arms = list_runs(IMAGINATION)
    for runs in arms:
        target = np.mean([run["rounds"]["silent"]["curve"][-1] for run in arms[0].runs])
        rounds = [run["rounds"]["silent"] for run in runs.runs]
        halfway = format_values([round_["curve"][len(round_["curve"]) // 2 - 1] for round_ in rounds], ".1%")
        steps = ", ".join(_format_steps_to_target(round_, target) for round_ in rounds)
        minutes = format(np.mean([run["seconds"] for run in runs.runs]) / 60, ".1f")
        success = runs.format_metric("silent.success")
        yield [f"`{IMAGINATION[runs.name]}`", success, halfway, steps, minutes]


def tabulate_foresight() -> Table:
    rows = pd.DataFrame(row for run in Runs("imagination").runs for row in run["rounds"]["silent"]["foresight"])
    yield ["Model, and a baseline that predicts no change", *(f"Depth {depth}" for depth in rows.depth.unique())]
    for figure, (label, specification) in FORESIGHT.items():
        means = rows[rows.figure == figure].groupby("depth")[["model", "baseline"]].mean().to_numpy()
        yield [label, *(f"{model:{specification}}, {baseline:{specification}}" for model, baseline in means)]


def _format_steps_to_target(round_: dict[str, Any], target: float) -> str:
    """The end of the first interval of the round's curve whose score is at least `target`."""
    shares = (np.flatnonzero(np.array(round_["curve"]) >= target) + 1) / len(round_["curve"])
    return f"{shares[0] * round_['training_steps'] / 1000:.0f}k" if len(shares) else "never"


def tabulate_others() -> Table:
    yield ["Preset", "Round", "Score", "Bits an episode", "Training steps"]
    names = {path.name.partition(".")[0] for path in RUNS.glob("*.json")}
    for runs in list_runs(sorted(names - {*PUBLISHED, *BENCHMARKS, *RADIOS, *IMAGINATION, ABLATION})):
        for name in runs.rounds:
            score, *costs = runs.format_round(name)
            yield [f"`{runs.name}`", f"`{name}`", f"{runs.score} {score}", *costs]


def rewrite_tables(text: str) -> str:
    """Each comment `<!-- table: NAME -->` is followed by the table of `tabulate_NAME`."""

    def render_table(match: re.Match[str]) -> str:
        header, *rows = (f"| {' | '.join(map(str, row))} |\n" for row in globals()[f"tabulate_{match[2]}"]())
        rule = "|" + "---|" * (header.count("|") - 1) + "\n"
        return match[1] + (header + rule + re.sub(r"-(?=\d)", "−", "".join(rows)) if rows else "")

    return re.sub(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*", render_table, text)
