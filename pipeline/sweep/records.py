"""A sweep's data as tidy tables: one row for each observation."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from pipeline.analysis.comparison import OWN, Arm, format_param, is_same_task, list_arms
from pipeline.analysis.statistics import compute_paired_p_value, estimate_mean
from pipeline.storage.experiments import Run

CURVE_POINTS = 40
PAIR_COLUMNS = ["first", "second", "is_baseline", "metric", "seeds", "wins", "difference", "low", "high", "p_value"]


def list_sweep_arms(runs: list[Run]) -> list[Arm]:
    """Order the arms by round, and then as the grid lists the values."""
    arms, names = list_arms(runs, ()), [run.name for run in runs]
    rounds = [arm.round for arm in arms]
    return sorted(arms, key=lambda arm: (rounds.index(arm.round), min(names.index(run.name) for run in arm.runs)))


def list_swept_keys(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.params if key != "seed")
    return [key for key in keys if len({format_param(run.params.get(key)) for run in runs}) > 1]


def get_label(arm: Arm, keys: list[str]) -> str:
    """Return the round and the setting, with each of `keys` shortened to its last part if that is unambiguous."""
    setting, last_parts = f" {arm.setting}", [key.rpartition(".")[2] for key in keys]
    for key, part in zip(keys, last_parts, strict=True):
        setting = setting.replace(f" {key}=", f" {part}=") if last_parts.count(part) == 1 else setting
    return f"{arm.round}{setting}".rstrip()


def create_results(arms: dict[str, Arm], keys: list[str]) -> pd.DataFrame:
    """Return each metric of each seed's evaluation, under the team's own gate and under each control."""
    rows = []
    for label, arm in arms.items():
        for run in arm.runs:
            for condition in (OWN, *run.metrics[arm.round]["controls"]):
                metrics = replace(arm, condition=condition).get_metrics(run)
                columns = _describe_run(label, arm, run, keys) | {"condition": condition}
                rows += [columns | {"metric": name, "value": float(value)} for name, value in metrics.items()]
    return _convert_params(pd.DataFrame(rows), keys)


def create_learning(arms: dict[str, Arm], keys: list[str]) -> pd.DataFrame:
    """Return each seed's training metrics, at steps that all seeds of an arm share."""
    frames = []
    for label, arm in arms.items():
        histories = [run.learning[arm.round] for run in arm.runs]
        histories = [history[history["round"] == arm.round] for history in histories]
        for run, history in zip(arm.runs, histories, strict=True):
            curves = _resample_history(history, histories).melt("training_steps", var_name="metric").dropna()
            frames.append(pd.DataFrame(_describe_run(label, arm, run, keys), index=curves.index).join(curves))
    return _convert_params(pd.concat(frames, ignore_index=True), keys)


def _resample_history(history: pd.DataFrame, histories: list[pd.DataFrame]) -> pd.DataFrame:
    """Average the iterations nearest to each common step, and interpolate over gaps in a metric."""
    steps = pd.concat(histories).training_steps
    points = np.unique(np.linspace(steps.min(), steps.max(), min(CURVE_POINTS, *map(len, histories))).round())
    nearest = points[pd.Index(points).get_indexer(history.training_steps, method="nearest")]
    means = history.drop(columns=["round", "iteration", "training_steps"]).groupby(nearest).mean().reindex(points)
    means = means.interpolate("index", limit_area="inside")
    return means.set_axis(pd.Index(points.astype(int), name="training_steps")).reset_index()


def create_pairs(arms: dict[str, Arm]) -> pd.DataFrame:
    """Compare the score of every two arms on their common seeds. `difference` is `first` minus `second`."""
    rows = []
    for labels in combinations(arms, 2):
        second_label, first_label = sorted(labels, key=lambda label: not is_silent(arms[label]))
        first, second = arms[first_label], arms[second_label]
        scores = [pd.Series(arm.get_values(None), [run.params["seed"] for run in arm.runs]) for arm in (first, second)]
        first_scores, second_scores = (values.to_numpy() for values in scores[0].align(scores[1], "inner"))
        if is_same_task(first, second) and len(differences := first_scores - second_scores):
            about = first_label, second_label, _is_baseline(second, first), first.about["score"], len(differences)
            wins = int((first.get_sign(None) * differences > 0).sum())
            p_value = compute_paired_p_value(first_scores, second_scores) if len(differences) > 1 else np.nan
            rows.append((*about, wins, *estimate_mean(differences), p_value))
    return pd.DataFrame(rows, columns=PAIR_COLUMNS)


def is_silent(arm: Arm) -> bool:
    return arm.runs[0].params[f"rounds.{arm.round}.gate"] == "never"


def _is_baseline(baseline: Arm, arm: Arm) -> bool:
    """Return whether `baseline` is a silent round of the experiments that trained `arm`."""
    results = [run.metrics[baseline.round] for run in baseline.runs]
    return is_silent(baseline) and not is_silent(arm) and arm.runs[0].metrics.get(baseline.round) in results


def _describe_run(label: str, arm: Arm, run: Run, keys: list[str]) -> dict[str, Any]:
    """A param that does not distinguish this arm from the round's others is missing."""
    params = {key: format_param(run.params.get(key)) if f" {key}=" in f" {arm.setting}" else None for key in keys}
    return {"setting": label, "round": arm.round, **params, "seed": run.params["seed"], "experiment": run.name}


def _convert_params(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """A param's column is text, unless all its values are numbers."""
    for key in keys:
        with suppress(ValueError):
            table[key] = pd.to_numeric(table[key])
    return table
