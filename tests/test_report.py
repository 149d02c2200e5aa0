import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats

from pipeline.analysis.answers import (
    CONDITIONS,
    compute_answers,
    describe_robustness,
    list_warnings,
    select_featured_team,
)
from pipeline.analysis.charts import draw_learning_curves
from pipeline.analysis.report import render_report
from pipeline.analysis.results import Result, read_result
from pipeline.analysis.statistics import compute_paired_p_value, estimate_mean, estimate_proportion, estimate_ratio
from pipeline.analysis.verdicts import BENEFIT, CONTENT, GATE, SUFFICIENCY, compute_verdicts


def test_intervals_have_95_percent_coverage():
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        steps = generator.integers(5, 40, 60).astype(float)
        ratio = estimate_ratio(generator.binomial(steps.astype(int), 0.2), steps)
        estimates = estimate_mean(steps), ratio, estimate_proportion(steps < 12)
        covered.append([low <= truth <= high for (_, low, high), truth in zip(estimates, (22, 0.2, 0.2), strict=True)])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.035)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_paired_test_has_no_unit_and_handles_constant_differences(scale):
    first, noise = np.random.default_rng(0).normal(size=(2, 30))
    expected = stats.ttest_rel(first, first + noise).pvalue
    assert compute_paired_p_value(scale * first, scale * (first + noise)) == pytest.approx(expected)
    assert compute_paired_p_value(scale * first, scale * first) == 1
    assert compute_paired_p_value(scale * first, scale * (first + 0.1)) < 1e-6
    assert compute_paired_p_value(scale * np.ones(2), np.zeros(2)) == 0.5


def create_result(name, steps, training_steps=100, messages=5, swapped=(30, 0.001), random=(15, 0.3, 5), gate="random"):
    """`swapped` and `random` give a control's score and p-value, and the latter its messages."""

    def create_control(score, p_value, messages=messages):
        test = {"difference": steps - score, "p_value": p_value}
        return create_summary(score, messages) | {"paired_test": test}

    def create_summary(score, messages):
        counts = {"messages_per_episode": messages, "bits_per_episode": 8 * messages, "message_rate": messages / 50}
        return {"steps": score, "ci95": {"steps": [score - 1, score + 1]}} | counts

    about = {"score": "steps", "lower_is_better": True, "agents": 3, "message_bits": 8}
    controls = {"random": create_control(*random), "swapped": create_control(*swapped)}
    metrics = create_summary(steps, messages * (name != "silent")) | {
        "training_steps": training_steps,
        "controls": controls | {"always": create_summary(steps, 300)},
        "recommended_point": create_summary(steps, 4) | {"gate": "learned", "export_options": ["--threshold", "0.5"]},
        "about": about | {"learned_gate": name == "gated" and gate != "never", "gate": gate},
    }
    curve = {"messages_per_episode": [0, messages, 300], "score": [30, steps, steps - 1]}
    return Result(name, name == "silent", metrics, pd.DataFrame(curve), None, None)


def get_answers(*results):
    answers = {}
    for name, verdicts in compute_verdicts(list(results)).items():
        for question, verdict in verdicts.items():
            answers.setdefault(question, {})[name] = verdict.answer
    return answers


def get_headline(*results):
    """Return the featured team's name, the answers, and the warnings."""
    verdicts = compute_verdicts(results)
    featured = select_featured_team(results, verdicts)
    return featured.name, compute_answers(results, verdicts, featured), list_warnings(results, verdicts)


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([create_result("silent", 30), create_result("gated", 14)], "Yes"),
        ([create_result("silent", 15), create_result("gated", 14)], "Not shown"),
        ([create_result("silent", 10), create_result("gated", 14)], "No"),
        ([create_result("silent", 30, training_steps=99), create_result("gated", 14)], "Cannot tell"),
        ([create_result("gated", 14)], "Cannot tell"),
        ([create_result("silent", 30), create_result("gated", 14, messages=0)], "No messages"),
        ([create_result("silent", 27.7), create_result("gated", 24, swapped=(24.1, 0.4))], "Not shown"),
        ([create_result("silent", 27.7), create_result("gated", 24, swapped=(23, 0.001))], "Not shown"),
    ],
)
def test_a_benefit_requires_a_gap_to_the_silent_team_and_harm_from_swapped_messages(results, expected):
    answers = get_answers(*results)
    assert answers[BENEFIT] == {"gated": expected}
    assert answers.get(SUFFICIENCY) == (
        {"gated": "32.0 bits an episode"} if expected in ("Yes", "Cannot tell") else None
    )


def test_each_communicating_team_is_judged():
    gated = create_result("gated", 29, messages=0.1, swapped=(29, 1))
    answers = get_answers(create_result("silent", 30), create_result("open", 14), gated)
    assert answers[BENEFIT] == answers[CONTENT] == {"open": "Yes", "gated": "Not shown"}
    assert list(answers[GATE]) == ["gated"] and list(answers[SUFFICIENCY]) == ["open"]


@pytest.mark.parametrize(
    ("random", "expected"),
    [((20, 0.01, 5), "Yes"), ((20, 0.06, 5), "Not shown"), ((10, 0.01, 5), "No"), ((20, 0.01, 4), "Cannot tell")],
)
def test_a_learned_gate_must_beat_a_random_one_with_as_many_messages(random, expected):
    assert get_answers(create_result("gated", 14, random=random))[GATE] == {"gated": expected}


def test_the_headline_recommends_the_last_team_that_communication_helps_as_a_command():
    results = create_result("silent", 30), create_result("open", 13, messages=50), create_result("gated", 14)
    name, answers, warnings = get_headline(*results)
    assert (name, answers[SUFFICIENCY].command, warnings) == ("gated", "parley export gated --threshold 0.5", [])


@pytest.mark.parametrize("open_score", [13, 19.5])
def test_a_gated_team_that_is_worse_than_the_open_one_on_both_axes_is_said_to_be_so(open_score):
    results = create_result("silent", 30), create_result("open", open_score, messages=4), create_result("gated", 20)
    name, _, (warning,) = get_headline(*results)
    assert name == "open" and warning.startswith("gated: it is worse than open on both axes: 20.0 with 40.0 bits")


def test_a_round_that_ended_in_silence_is_named_and_the_silent_team_is_recommended():
    gated = create_result("gated", 30, messages=0, gate="never")
    _, answers, (warning,) = get_headline(create_result("silent", 30), create_result("open", 29.5), gated)
    assert answers[BENEFIT].evidence.startswith("Communication adds nothing")
    assert (
        answers[SUFFICIENCY].point["bits_per_episode"] == 0 and answers[SUFFICIENCY].answer == "None are shown to help"
    )
    assert answers[SUFFICIENCY].command == "parley export silent" and warning.startswith("gated: it ended in silence")


@pytest.mark.parametrize(
    ("scores", "answer", "evidence"),
    [
        ((14, 14, 14, 14), "Nothing tested breaks it", "It holds with 20% loss, a delay or no reset."),
        (
            (14, 40, 20, 14),
            "It breaks with a delay or 20% loss",
            "to 20.0 or 40.0. It holds with 10% loss or no reset.",
        ),
        ((20, 14, 14, 25), "It breaks with no reset or 10% loss", "to 25.0 or 20.0. It holds with a delay."),
        ((14, 15, 14, 15), "Cannot tell", "It holds with 10% loss or a delay."),
    ],
)
def test_the_mildest_break_of_each_kind_is_named_and_an_unclear_loss_does_not_hold(scores, answer, evidence):
    """A score of 15 is a loss that exceeds the tolerance, and is not significant."""
    conditions = [("loss", "10% loss", 0), ("loss", "20% loss", 1), ("delay", "a delay", 0), ("memory", "no reset", 0)]
    keys = "kind", "label", "severity", "score", "difference", "status"
    statuses = {14: "holds", 15: "unclear"}
    rows = [
        dict(zip(keys, (*condition, score, 14 - score, statuses.get(score, "breaks")), strict=True))
        for condition, score in zip(conditions, scores, strict=True)
    ]
    robustness = {"conditions": rows, "nominal": {"score": 14}, "episodes": 30}
    verdict = describe_robustness(create_result("gated", 14), robustness)[CONDITIONS]
    assert verdict.answer == answer and verdict.evidence.endswith(evidence)


def test_learning_curves_allow_empty_and_absent_episode_metrics():
    results = [create_result(name, 1) for name in ("silent", "open")]
    for result in results:
        result.learning = pd.DataFrame({"round": result.name, "training_steps": [1, 2, 3]})
    assert draw_learning_curves(results, "steps", {}) is None
    results[1].learning["steps"] = [None, 5, None]
    assert ">steps<" in draw_learning_curves(results, "steps", {})


@pytest.mark.parametrize("name", ["curve.csv", "learning.csv", "replay.json", "messages.parquet", "metrics.json"])
def test_a_truncated_or_missing_result_file_is_an_error_that_names_it(finished, tmp_path, name):
    project, path = finished.copy(tmp_path), tmp_path / "data/results/gated" / name
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[: len(lines) // 2]))
    assert f"data/results/gated/{name}" in project.get_error("report")
    path.unlink()
    assert f"data/results/gated/{name}" in project.get_error("report")


@pytest.mark.parametrize(("old", "new"), [('"episodes": ', '"episodes": 1'), ('"format"', '"f"'), ('"about"', '"a"')])
def test_altered_metrics_are_an_error_that_names_the_file(finished, tmp_path, old, new):
    project, path = finished.copy(tmp_path), tmp_path / "data/results/gated/metrics.json"
    path.write_text(path.read_text().replace(old, new))
    assert "data/results/gated/metrics.json" in project.get_error("report")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_is_animated_self_contained_fits_a_phone_and_escapes_user_text(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(finished.path)
    results = [read_result(name, name == "silent") for name in finished.values["rounds"]]
    results[-1].metrics["about"]["task"] = "<i>mine</i>"
    positions = np.array(results[-1].replay["positions"])  # the agents of this task do not move
    results[-1].replay["positions"] = (positions * np.linspace(1, 0.5, len(positions))[:, None, None]).tolist()
    results[1:1] = [replace(results[1], name=f"{index}_" * 20) for index in range(27)]
    (path := tmp_path / "index.html").write_text(render_report(results, results[-1], None)[0], encoding="utf-8")
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 360, "height": 700})
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        assert "<i>mine</i>" in page.inner_text("h1")
        assert page.locator("section > svg").count() == 4 and page.locator("#curve #recommended").count() == 1
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.wait_for_function("document.querySelector('#player input').value >= 1")

        def get_positions(step):
            page.fill("#player input", step)
            page.wait_for_timeout(100)
            return [agent.bounding_box() for agent in page.locator(".agent").all()]

        first, last = get_positions("0"), get_positions(page.get_attribute("#player input", "max"))
        page.wait_for_timeout(700)
        assert first != last and first == get_positions("0")
        assert page.inner_text("#player button") == "Play"
    assert requests == [path.as_uri()] and errors == []


def test_the_report_replaces_its_own_earlier_output(finished, tmp_path):
    assert "index.html" in finished.copy(tmp_path).run("report")
