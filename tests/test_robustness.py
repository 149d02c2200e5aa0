import json
import re

import pytest
import torch

from pipeline.analysis.robustness import compute_episode_count
from pipeline.communication import gates
from pipeline.models.team import CommunicationConfig
from pipeline.training.episodes import record_episodes, run_episodes
from tests.helpers import create_env, create_team
from tests.test_evaluate import HUNT, evaluate_untrained_team, read_page


def run_robustness(project):
    project.run("robustness")
    content = json.loads((project.path / "data/robustness/robustness.json").read_text())
    return content, {row["label"]: row for row in content["conditions"]}


def test_a_team_that_needs_timely_messages_breaks_under_delay(finished, tmp_path):
    project = finished.copy(tmp_path)
    project.configure(finished.values, evaluate=finished.values["evaluate"] | {"env_options": {"agents": 3}})
    content, rows = run_robustness(project)
    assert content["round"] == "gated" and content["nominal"]["score"] == pytest.approx(3, abs=0.1)
    losses = [row["difference"] for row in rows.values() if row["kind"] == "loss"]
    assert losses == sorted(losses) and rows["80% loss"]["status"] == rows["one failed radio"]["status"] == "breaks"
    assert rows["all radios failed"]["score"] == content["muted"]["score"] < rows["one failed radio"]["score"]
    assert [(row["agents"], row["p_value"] < 0.001) for row in content["team_sizes"]] == [(2, True), (6, True)]
    assert re.search("<strong>It breaks with [^<]*a delay of 1 step", read_page(project))

    path = tmp_path / "data/robustness/robustness.json"
    path.write_text(path.read_text().replace("breaks", "holds"))
    assert "data/robustness/robustness.json is damaged" in project.get_error("report")


def test_groups_have_no_delay_each_role_fails_and_the_report_ignores_another_evaluation(project):
    env = {"id": "tests.test_messages:Scouted", "options": {}}
    evaluate_untrained_team(project, "always", env, {"drop": 0.5}, channel={"protocol": "groups"})
    content, rows = run_robustness(project)
    radios = ["a failed radio on one <carrier>", "failed radios on every <carrier>", "a failed radio on scout"]
    assert list(rows) == ["60% loss", "80% loss", *radios, "no reset between episodes"]
    assert list(content["skipped"]) == ["delay", "team size"]
    evaluate_untrained_team(project, "random", env)
    assert "Not measured for this team" in read_page(project)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (HUNT, [2, 6]),
        ({"id": "predator_prey", "options": {"size": 2, "vision": 3, "agents": 3, "max_steps": 3}}, [2]),
        ({"id": "spread", "options": {"agents": 3, "max_steps": 2}}, []),  # its observation grows with the team
    ],
)
def test_a_silent_team_is_tested_on_memory_and_on_the_sizes_that_fit(project, env, expected):
    evaluate_untrained_team(project, "never", env, {"episodes": 4})
    content, rows = run_robustness(project)
    assert list(rows) == ["no reset between episodes"] and [row["agents"] for row in content["team_sizes"]] == expected
    assert ("team size" in content["skipped"]) == (not expected)


@pytest.mark.parametrize(
    ("training_steps", "steps", "episodes", "expected"),
    [(1_500_000, 13, 2000, 300), (5_000_000, 500, 2000, 50), (100_000, 500, 100, 30), (10**9, 5, 8, 8)],
)
def test_the_episode_count_follows_the_cost_of_training(training_steps, steps, episodes, expected):
    assert compute_episode_count({"training_steps": training_steps, "steps": steps, "episodes": episodes}) == expected


@pytest.mark.parametrize("protocol", ["broadcast", "groups"])
def test_no_packet_leaves_or_reaches_a_failed_radio(protocol):
    vector_env, offline = create_env("secret"), torch.tensor([False, True, False])
    team = create_team(vector_env, channel={"protocol": protocol})
    traffic = record_episodes(team, vector_env, CommunicationConfig(gates.always, offline=offline), 2, 0).traffic
    links = traffic.compute_matrix()[:-1] & ~torch.eye(3, dtype=torch.bool)
    assert (links == torch.tensor([[0, 0, 1], [0, 0, 0], [1, 0, 0]], dtype=torch.bool)).all()
    assert traffic.sent[:-1].all() and not traffic.message_count[..., 1].any()


def test_a_simulated_delay_postpones_packets_and_leaves_the_team_unchanged():
    vector_env = create_env("secret", max_steps=5)
    team, communication = create_team(vector_env), CommunicationConfig(gates.always)
    for current, delay in [(team.simulate_link(delay_steps=2), 2), (team, 0)]:
        inbox = record_episodes(current, vector_env, communication, 2, 0).traffic.routing
        assert inbox.valid[:5].flatten(1).any(1).tolist() == [step >= delay for step in range(5)]
        assert (inbox.age[delay:5] == delay).all()


def test_without_a_reset_an_episode_starts_with_earlier_memory_and_the_same_observations():
    vector_env, steps = create_env("secret", max_steps=3), []
    arguments = create_team(vector_env), vector_env, CommunicationConfig(gates.always), 8, 0
    for keep_memory in (False, True):
        run_episodes(*arguments, keep_memory=keep_memory, on_step=lambda step: steps.append(step.output))
    reset, kept = steps[0], steps[3]
    assert torch.equal(reset.observation, kept.observation) and not torch.equal(reset.thought, kept.thought)
    assert kept.feedback.features.any() and not reset.feedback.features.any()
