"""Groups runs by setting, and compares the settings over their seeds."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd

from pipeline.analysis.statistics import compute_improvement_probability, estimate_interquartile_mean, estimate_mean
from pipeline.config.messages import describe_unknown_key
from pipeline.errors import ParleyError
from pipeline.storage.experiments import Run

OWN = "own"
MAXIMIZED = "return success occupied cars_through"
MINIMIZED = "messages_per_episode message_rate bits_per_episode bytes_per_step peak_messages training_steps collisions"
SIGNS = dict.fromkeys(MAXIMIZED.split(), 1) | dict.fromkeys(MINIMIZED.split(), -1)
TASK_KEYS = ("task", "score", "lower_is_better", "agents", "played")  # arms are compared only if these are equal


@dataclass
class Arm:
    """One round of one setting under one condition, with a run for each seed."""

    setting: str
    round: str
    condition: str
    runs: list[Run]

    @property
    def name(self) -> str:
        return f"{self.setting} {self.round}{f':{self.condition}' * (self.condition != OWN)}".lstrip()

    @property
    def about(self) -> dict[str, Any]:
        return self.runs[0].metrics[self.round]["about"]

    def get_metrics(self, run: Run) -> dict[str, float]:
        metrics = run.metrics[self.round]
        metrics = metrics if self.condition == OWN else metrics["controls"][self.condition]
        return {name: value for name, value in metrics.items() if isinstance(value, (int, float)) and name != "version"}

    def get_values(self, metric: str | None) -> np.ndarray:
        """Return each seed's value of `metric`, which defaults to the score."""
        metric, metrics = metric or self.about["score"], [self.get_metrics(run) for run in self.runs]
        for known in (known for known in metrics if metric not in known):
            raise ParleyError(f"--metric: {describe_unknown_key(metric, list(known))}")
        return np.array([known[metric] for known in metrics], float)

    def get_sign(self, metric: str | None) -> int | None:
        """Return 1 if higher values of `metric` are better, -1 if lower ones are, and None if that is unknown."""
        return SIGNS.get(metric) if metric and metric != self.about["score"] else 1 - 2 * self.about["lower_is_better"]


def list_arms(runs: Sequence[Run], choices: Sequence[str]) -> list[Arm]:
    """`choices` holds `ROUND` or `ROUND:CONDITION`. The default is every round, under the gate it trained with."""
    rounds, arms = list(dict.fromkeys(name for run in runs for name in run.metrics)), []
    conditions = [OWN, *runs[0].metrics[rounds[0]]["controls"]]
    for name, _, condition in (choice.partition(":") for choice in dict.fromkeys(choices or rounds)):
        for word, known in [(name, rounds), (condition or OWN, conditions)]:
            if word not in known:
                raise ParleyError(f"--round: {describe_unknown_key(word, known)}")
        for setting, seeds in _group_by_setting([run for run in runs if name in run.metrics], name).items():
            gate = seeds[0].params[f"rounds.{name}.gate"]  # in version 1, `own` is always a learned gate
            default = gate if seeds[0].version == 1 and gate in conditions else OWN
            arms.append(Arm(setting, name, condition or default, seeds))
    return arms


def _group_by_setting(runs: list[Run], round_name: str) -> dict[str, list[Run]]:
    """Name each setting by what distinguishes it. Of two runs with the same seed, the later one counts."""
    hashes = pd.DataFrame([run.code for run in runs]).sort_index(axis=1)
    edited = hashes.columns[hashes.nunique() > 1]
    groups: dict[tuple[str, ...], dict[int, Run]] = {}
    for run in runs:
        code = hashlib.sha256(str([run.code.get(path) for path in edited]).encode()).hexdigest()[:7]
        groups.setdefault((*_list_params(run, round_name), f"code={code}"), {})[run.params["seed"]] = run
    # If another setting has all the results of this one, they differ only in what this round does not use.
    distinct: dict[tuple[str, ...], set[str]] = {}
    for key in sorted(groups, key=lambda key: (-len(groups[key]), key)):
        results = {json.dumps([seed, run.metrics[round_name]]) for seed, run in groups[key].items()}
        if not any(results <= others for others in distinct.values()):
            distinct[key] = results
    shared = set.intersection(*map(set, distinct))
    names = {key: " ".join(part for part in key if part not in shared) for key in sorted(distinct)}
    return {name: [groups[key][seed] for seed in sorted(groups[key])] for key, name in names.items()}


def _list_params(run: Run, round_name: str) -> list[str]:
    """Return `key=value` for the params that can affect a round: not those of rounds that it does not start from."""
    chain = [round_name]
    while (start := run.params.get(f"rounds.{chain[-1]}.start")) in run.metrics and start not in chain:
        chain.append(start)
    has_derived_steps = any(run.params.get(f"rounds.{name}.steps", 0) is None for name in chain)
    fields = ["budget", "env_options", "logs", *([] if has_derived_steps else ["start", "gate", "steps", "cycles"])]
    unused = ("seed", "device", *(f"rounds.{name}.{field}" for name in run.metrics.keys() - chain for field in fields))
    return [f"{key}={format_param(run.params[key])}" for key in sorted(run.params) if not key.startswith(unused)]


def format_param(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def is_same_task(first: Arm, second: Arm) -> bool:
    return all(first.about.get(key) == second.about.get(key) for key in TASK_KEYS)


def compute_table(arms: list[Arm], metric: str | None) -> pd.DataFrame:
    rows = []
    for arm in arms:
        values, name = arm.get_values(metric), metric or arm.about["score"]
        row = {"setting": arm.setting, "round": arm.round, "condition": arm.condition, "metric": name}
        row |= {"seeds": len(values), "training_steps": round(arm.get_values("training_steps").mean())}
        for name, estimate in {"mean": estimate_mean(values), "iqm": estimate_interquartile_mean(values)}.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
        rows.append(row)
    return pd.DataFrame(rows)


def compute_probabilities(arms: list[Arm], metric: str | None, sign: int | None = None) -> pd.DataFrame:
    """Return the probability that a seed of the row's arm beats one of the column's. `sign` overrides the metric's."""
    matrix = np.full((len(arms), len(arms)), np.nan)
    for (row, first), (column, second) in permutations(enumerate(arms), 2):
        is_comparable = is_same_task(first, second) and min(len(first.runs), len(second.runs)) > 1
        if is_comparable and (factor := sign or first.get_sign(metric)):
            values = factor * first.get_values(metric), factor * second.get_values(metric)
            matrix[row, column] = compute_improvement_probability(*values)
    return pd.DataFrame(matrix, columns=[arm.name for arm in arms])
