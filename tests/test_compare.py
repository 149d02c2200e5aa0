import csv
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pipeline.analysis import comparison, tables
from pipeline.analysis.charts import draw_comparison
from pipeline.analysis.statistics import (
    compute_improvement_probability,
    compute_paired_p_value,
    estimate_interquartile_mean,
    estimate_mean,
    estimate_proportion,
)
from pipeline.errors import ParleyError
from pipeline.storage.experiments import Run

ABOUT = {"task": "hunt", "score": "steps", "lower_is_better": True}
LEARNING = pd.DataFrame({"steps": [30, None, 10], "return": [None, -2, -1], "training_steps": [10, 20, 30]})


def create_metrics(steps, version=2, **about):
    values = {"steps": steps, "return": -steps, "messages_per_episode": steps, "=1+1": steps, "training_steps": 30}
    return values | {"version": version, "about": ABOUT | about, "controls": {"always": values | {"steps": steps - 5}}}


def create_run(seed, steps, code="a", gate="learned", version=2, about=None, **params):
    params = {"seed": seed, "device": "cpu", "lr": 0.1, "rounds.talk.gate": gate} | params
    metrics = create_metrics(steps, version, **about or {})
    return Run(f"run-{seed}", params, {"losses.py": code}, {"talk": metrics}, {"talk": LEARNING})


def create_chain_run(seed, scores, changes):
    """A run of the three default rounds."""
    params = {"seed": seed, "initiator.gain": "regret", "rounds.gated.budget": 0.1, "rounds.gated.steps": 5}
    for name, start, gate in [
        ("silent", "scratch", "never"),
        ("open", "scratch", "random"),
        ("gated", "open", "learned"),
    ]:
        params |= {f"rounds.{name}.start": start, f"rounds.{name}.gate": gate}
    metrics = dict(zip(("silent", "open", "gated"), map(create_metrics, scores), strict=True))
    return Run("run", params | {"rounds.silent.steps": None} | changes, {}, metrics, dict.fromkeys(metrics, LEARNING))


def compare_runs(runs, rounds=(), metric=None, sign=None):
    arms = comparison.list_arms(runs, rounds)
    return arms, comparison.compute_table(arms, metric), comparison.compute_probabilities(arms, metric, sign)


def count_seeds(runs):
    return {arm.name: len(arm.runs) for arm in comparison.list_arms(runs, ())}


@pytest.mark.parametrize("estimate", [estimate_mean, estimate_interquartile_mean])
@pytest.mark.parametrize("seed_count", [2, 3, 4, 5, 10])
def test_intervals_have_95_percent_coverage_with_few_seeds(estimate, seed_count):
    samples = np.random.default_rng(seed_count).normal(3, 2, (300, seed_count))
    assert 0.91 < np.mean([low <= 3 <= high for _, low, high in map(estimate, samples)]) < 0.985


def test_estimates_match_reference_values():
    expected = (2, *stats.ttest_1samp([1, 3], 0).confidence_interval())
    assert estimate_mean(np.array([1.0, 3.0])) == pytest.approx(expected)
    assert estimate_interquartile_mean(np.array([1.0, 2, 4, 900]))[0] == 3
    assert compute_improvement_probability(np.array([1, 2, 3]), np.array([2, 0])) == 4.5 / 6


@pytest.mark.parametrize("count", [2, 5, 7, 40])
def test_closed_forms_equal_scipy(count):
    first, second = np.random.default_rng(count).normal(size=(2, count))
    assert compute_paired_p_value(first, second) == pytest.approx(stats.ttest_rel(first, second).pvalue)
    assert estimate_interquartile_mean(first)[0] == pytest.approx(stats.trim_mean(first, 0.25))
    for successes in (0, 1, count):
        expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
        assert estimate_proportion(np.arange(count) < successes)[1:] == pytest.approx(tuple(expected))


RUNS = [
    create_run(0, 99),
    create_run(1, 12, device="cuda"),
    create_run(0, 10),
    create_run(0, 11, lr=1e-6, about={"greedy": True, "drop": 0.5}),
    create_run(1, 20, lr=1e-6),
]


def test_runs_are_grouped_by_params_and_code_and_a_seed_counts_once():
    _, table, probabilities = compare_runs(RUNS)
    assert table[["setting", "seeds", "mean"]].values.tolist() == [["lr=0.1", 2, 11], ["lr=1e-06", 2, 15.5]]
    assert (probabilities.iloc[0, 1], probabilities.iloc[1, 0]) == (0.75, 0.25)
    assert sorted(count_seeds([*RUNS, create_run(2, 10, code="b")]).values()) == [1, 2, 2]


@pytest.mark.parametrize(
    ("metric", "sign", "expected"),
    [("return", None, 0.75), ("messages_per_episode", None, 0.75), ("=1+1", None, np.nan), ("=1+1", 1, 0.25)],
)
def test_each_metric_has_a_direction_or_no_setting_beats_another(metric, sign, expected):
    assert compare_runs(RUNS, metric=metric, sign=sign)[2].iloc[0, 1] == pytest.approx(expected, nan_ok=True)


def test_different_tasks_are_not_ranked():
    runs = [create_run(seed, 10 + lr, lr=lr, about={"task": f"task{lr}"}) for seed in (0, 1) for lr in (1, 2)]
    assert compare_runs(runs)[2].isna().all(axis=None)


@pytest.mark.parametrize("key", ["rounds.gated.budget", "initiator.gain"])
def test_a_sweep_lists_the_rounds_that_it_does_not_affect_once(key):
    runs = [create_chain_run(seed, (30 + seed, 20 + seed, value), {key: value}) for seed in (0, 1) for value in (1, 2)]
    expected = {"silent": 2, "open": 2, f"{key}=1 gated": 2, f"{key}=2 gated": 2}
    assert count_seeds(runs) == expected
    assert count_seeds(runs[1:]) == expected | {f"{key}=1 gated": 1}


def test_seeds_of_different_budgets_are_pooled_for_the_earlier_rounds():
    runs = [create_chain_run(seed, (30 + seed, 20 + seed, 10), {"rounds.gated.budget": seed}) for seed in (1, 2)]
    assert list(count_seeds(runs).values()) == [2, 2, 1, 1]


def test_a_round_with_derived_steps_depends_on_the_steps_of_other_rounds():
    runs = [create_chain_run(0, (30 - steps, 20, 10 - steps), {"rounds.gated.steps": steps}) for steps in (1, 2)]
    assert list(count_seeds(runs))[:3] == ["rounds.gated.steps=1 silent", "rounds.gated.steps=2 silent", "open"]


def test_one_seed_has_no_interval_and_beats_nothing():
    arms, table, probabilities = compare_runs([create_run(0, 10), create_run(0, 20, lr=1), create_run(1, 21, lr=1)])
    assert table.mean_low.isna().tolist() == table.iqm_high.isna().tolist() == [True, False]
    assert probabilities.isna().all(axis=None)
    assert tables.format_table(arms, table, probabilities)["mean (95%)"][0] == "10.0"


def test_a_round_is_shown_under_its_training_gate_unless_a_condition_is_given():
    runs = [create_run(0, 10, gate="always", version=1)]
    assert compare_runs(runs)[1]["mean"].tolist() == [5]
    assert compare_runs([create_run(0, 10, gate="always")])[1].condition.tolist() == ["own"]
    assert compare_runs(runs, ["talk:own", "talk:always"])[1]["mean"].tolist() == [10, 5]
    for choice, metric in [("tlak", None), ("talk:alwys", None), ("talk", "step")]:
        with pytest.raises(ParleyError, match="did you mean"):
            compare_runs(runs, [choice], metric)


def test_user_text_is_escaped_in_latex_and_svg():
    arms, table, probabilities = compare_runs([create_run(0, 10, note="$\\input{x}_%<b>"), create_run(0, 11, note="")])
    latex = tables.format_latex(tables.format_table(arms, table, probabilities))
    assert r"\$\textbackslash{}input\{x\}\_\%\textless{}b\textgreater{}" in latex
    assert "&lt;b&gt;" in draw_comparison(table, [arm.name for arm in arms], [arm.get_values(None) for arm in arms])


@pytest.mark.parametrize("key", ["=a", "+a", "-a", "@a", "\t=a"])
def test_csv_holds_no_formula_and_keeps_negative_numbers(key):
    _, table, probabilities = compare_runs([create_run(0, -n, **{key: n}) for n in (1, 2)], metric="=1+1")
    row, _ = csv.DictReader(tables.format_csv(table, probabilities).splitlines())
    assert (row["metric"], row["mean"]) == ("'=1+1", "-1.0")
    assert row["setting"] == f"'{key}=1"


def test_marl_eval_layout_fills_iterations_without_a_finished_episode():
    content = tables.convert_to_marl_eval(compare_runs([create_run(3, 10), create_run(5, 12)])[0])
    runs = json.loads(json.dumps(content, allow_nan=False))["parley"]["hunt"]["talk"]
    assert list(runs) == ["run_0", "run_1"]
    assert list(runs["run_1"]) == [*(f"step_{point}" for point in range(1, 21)), "absolute_metrics"]
    assert runs["run_1"]["step_10"] == {"step_count": 20, "steps": [30], "return": [-2]}
    assert runs["run_1"]["step_20"] == {"step_count": 30, "steps": [10], "return": [-1]}
    assert runs["run_1"]["absolute_metrics"] == {"steps": [12], "return": [-12]}
