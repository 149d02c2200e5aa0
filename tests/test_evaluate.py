import json
import re
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from pipeline.analysis.controls import Evaluation
from pipeline.analysis.replay import MAX_LINKS, MAX_REPLAY_STEPS, create_replay
from pipeline.analysis.runner import EpisodeRunner, compute_default_episode_count
from pipeline.analysis.sampling import Reservoir
from pipeline.communication import gates
from pipeline.config.schema import Params
from pipeline.envs.roster import Roster
from pipeline.models.team import CommunicationConfig
from pipeline.runtime import derive_seed
from pipeline.storage.teams import save_team
from pipeline.tasks.predator_prey import PredatorPrey
from pipeline.tasks.secret import Secret
from pipeline.training.episodes import record_episodes, run_episodes
from tests.helpers import TINY, create_env, create_new_team, create_round, create_segment, create_team

CONTROLS = ["muted", "always", "random", "swapped"]
HUNT = {"id": "predator_prey", "options": {"size": 4, "agents": 3, "max_steps": 8}}


class SingleCopy(Secret):
    """One environment at a time, with two roles and observations that never repeat."""

    most_copies = 1

    def __init__(self):
        super().__init__(max_steps=2)
        spaces = self.observation_space, self.action_space
        self.roster = Roster.from_spaces(dict.fromkeys(["scout_0", "carrier_0", "scout_1"], spaces))

    def _create_view(self):
        return super()._create_view()._replace(observation=torch.rand(1, 3, 4, generator=self.generator))


class RenderedHunt(PredatorPrey):
    """The mean brightness of a frame gives the row of the first agent."""

    def __init__(self):
        super().__init__(size=4, agents=3, max_steps=8)

    def render_frame(self):
        noise = np.random.default_rng(0).integers(-40, 40, (220, 440, 3))
        return (noise + 50 * (1 + int(self.positions[0, 0, 0]))).astype(np.uint8)


def create_runner(team, vector_env, **evaluate):
    params = Params.model_validate(TINY | {"evaluate": evaluate})
    return EpisodeRunner(team, vector_env, params, None, lambda: None)


def read_page(project):
    project.run("report")
    return " ".join((project.path / "data/report/index.html").read_text(encoding="utf-8").split())


def evaluate_untrained_team(project, gate, env=HUNT, evaluate=None, **sections):
    """Run `evaluate` on a team with random weights, as the round `talk`, and return its metrics."""
    rounds = {"talk": create_round(gate="never" if gate == "never" else "random")}
    project.configure(TINY, env=env, rounds=rounds, evaluate={"episodes": 40} | (evaluate or {}))
    vector_env = create_env(env["id"], **env["options"])
    team = create_team(vector_env, **sections)
    team.set_gate(gate, 0.3, "regret" if gate == "threshold" else None)
    if gate == "threshold":
        _, sample = create_runner(team, vector_env, episodes=20, greedy=False).run_validation()
        team.threshold.fill_(sample.gains.read_rows().quantile(0.85))
    (directory := project.path / "data/teams/talk").mkdir(parents=True, exist_ok=True)
    save_team(team, [{"round": "talk", "iteration": 0, "training_steps": 0}], directory)
    project.run("evaluate", "talk")
    return project.read_metrics("talk")


def test_metrics_are_versioned_and_hold_an_interval_for_each_value_and_control(finished):
    metrics = finished.read_metrics("open")
    assert (metrics["format"], metrics["version"], list(metrics["controls"])) == ("parley.metrics", 2, CONTROLS)
    names = {
        "return",
        "team_return",
        "steps",
        "messages_per_episode",
        "bits_per_episode",
        "message_rate",
        "bytes_per_step",
    }
    for part in [metrics, *metrics["controls"].values()]:
        assert set(part["ci95"]) == names
        assert all(low <= part[name] <= high for name, (low, high) in part["ci95"].items())
    summary = json.loads((finished.path / "data/results/open/summary.json").read_text())
    assert list(summary) == ["return", "messages", *CONTROLS]


def test_a_broadcast_counts_as_one_message(finished):
    controls = finished.read_metrics("open")["controls"]
    expected = {"messages_per_episode": 9, "message_rate": 1, "peak_messages": 3}
    expected |= {"bits_per_episode": 9 * 32, "bytes_per_step": 3 * 4}
    assert {name: controls["always"][name] for name in expected} == expected
    assert not any(side[name] for side in (controls["muted"], finished.read_metrics("silent")) for name in expected)


def test_a_team_that_needs_messages_suffers_from_swapped_ones(finished):
    test = finished.read_metrics("gated")["controls"]["swapped"]["paired_test"]
    assert test["difference"] > 0.2 and test["p_value"] < 1e-6
    assert finished.read_metrics("silent")["controls"]["swapped"]["paired_test"] == {"difference": 0, "p_value": 1}
    assert "<strong>Yes</strong> For gated" in (finished.path / "data/report/index.html").read_text("utf-8")


@pytest.mark.parametrize("greedy", [True, False])
@pytest.mark.parametrize("channel", [{"delay_steps": 1, "range": 2}, {"protocol": "groups"}])
def test_removing_finished_environments_changes_no_result(channel, greedy, monkeypatch):
    monkeypatch.setattr("pipeline.training.episodes.COMPACTION_SHARE", 1)
    vector_env, row_counts = create_env("predator_prey", size=2, agents=2, max_steps=12), []
    team = create_team(vector_env, channel=channel)
    team.action_head.output.bias.data[-1] = -100  # agents that never stay finish at various steps
    arguments = team, vector_env, CommunicationConfig(gates.always), 50
    actual = run_episodes(*arguments, 3, greedy=greedy, on_step=lambda step: row_counts.append(len(step.episode)))
    expected = record_episodes(*arguments, derive_seed(3, 0), greedy=greedy)
    assert actual["steps"].equal(expected.episode_lengths.float())
    assert actual["messages"].equal(expected.traffic.message_count.sum((0, 2)).float())
    torch.testing.assert_close(actual["return"], expected.reward.sum(0).mean(1))
    assert row_counts == [(actual["steps"] > step).sum() for step in range(len(row_counts))] and row_counts[-1] < 50


def test_the_recommended_point_is_selected_on_validation_episodes_and_scored_on_held_out_ones():
    vector_env = create_env("secret")
    (team := create_team(vector_env)).set_gate("random", 0.2)
    evaluation = Evaluation(runner := create_runner(team, vector_env, episodes=60))
    curve, noise = evaluation.curve, np.random.default_rng(0)
    for point, episodes in curve.validation.items():  # only rates above the team's own keep the score
        episodes["return"] = (point.setting > 0.3) + noise.normal(0, 0.01, runner.subset_count)
    recommended = evaluation.compute_metrics()["recommended_point"]
    option, rate = recommended["export_options"]
    assert option == "--send-rate" and float(rate) == min(p.setting for p in curve.validation if p.setting > 0.3)
    expected = runner.run_gate(gates.create_random_gate(float(rate)))["return"]
    assert (recommended["return"], recommended["episodes"]) == (pytest.approx(expected.mean(), rel=1e-5), 60)
    assert [row["score"] for row in curve.list_rows() if row["setting"] == float(rate)] == [recommended["return"]]


def test_the_setting_of_a_curve_row_is_its_threshold_or_send_rate(finished):
    curve, metrics = pd.read_csv(finished.path / "data/results/gated/curve.csv"), finished.read_metrics("gated")
    random, learned = curve.query("gate == 'random'"), curve.query("gate == 'learned'")
    assert list(random.messages_per_episode / 9) == pytest.approx(list(random.setting), abs=0.06)
    assert {0, 1} <= set(random.setting)
    # Some rows are of held-out episodes and the others of validation episodes, so equal rates differ by noise.
    rates = learned.sort_values("setting", ascending=False).messages_per_episode / 9
    assert rates.diff().min() > -0.03 and rates.iloc[-1] > rates.iloc[0] + 0.1
    own = learned[np.isclose(learned.setting, float(finished.read_team("gated").threshold), rtol=1e-5)]
    assert list(own.score) == [metrics["return"]]


def test_only_a_team_with_an_initiator_has_a_learned_curve(finished):
    curves = {name: pd.read_csv(finished.path / f"data/results/{name}/curve.csv") for name in finished.values["rounds"]}
    assert [sorted(set(curve.gate)) for curve in curves.values()] == [["random"], ["random"], ["learned", "random"]]
    assert all(points.messages_per_episode.is_monotonic_increasing for _, points in curves["gated"].groupby("gate"))


@pytest.mark.parametrize("sections", [{}, {"channel": {"protocol": "groups"}, "groups": {"hold": 2}}])
def test_the_random_control_sends_as_many_messages(project, sections):
    metrics = evaluate_untrained_team(project, "threshold", evaluate={"episodes": 200, "greedy": False}, **sections)
    assert metrics["messages_per_episode"] > 1
    expected = pytest.approx(metrics["messages_per_episode"], rel=0.03)
    assert metrics["controls"]["random"]["messages_per_episode"] == expected


@pytest.mark.parametrize(("gate", "expected"), [("never", 2), ("always", 3), ("random", 4)])
def test_a_control_with_a_known_result_is_not_run(gate, expected):
    vector_env, runs = create_env("secret", chance=0.0), []
    (team := create_new_team(vector_env)).set_gate(gate, 0.3)
    team.action_head.output.bias.data[-1] = 10  # every gate scores the same, so silence is recommended
    runner = create_runner(team, vector_env, episodes=60, greedy=True)
    runner.on_run = lambda: runs.append(len(vector_env.done))
    Evaluation(runner).compute_metrics()
    assert runs.count(60) == expected


def test_swapped_messages_were_sent_by_the_same_role_in_other_episodes():
    vector_env = create_env("tests.test_evaluate:SingleCopy")
    team, steps = create_team(vector_env, channel={"message_bits": None}), []
    team.set_gate("random", 0.5)
    team.register_forward_hook(lambda module, inputs, outputs: steps.append(outputs[0]))
    runner = create_runner(team, vector_env, episodes=8, greedy=True)
    _, sample = runner.run_validation()

    def list_sent_messages(agents):
        return {tuple(x.tolist()) for step in steps for x in step.message[:, :, agents][step.traffic.sent[..., agents]]}

    sent = {0: list_sent_messages([0, 2]), 1: list_sent_messages([1]), 2: list_sent_messages([0, 2])}
    drawn = sample.draw_messages(steps[0].message.expand(30, 1, -1, -1))
    steps.clear()
    runner.run_gate(gates.always)
    for agent, expected in sent.items():
        actual = set(map(tuple, drawn[:, 0, agent].tolist()))
        assert len(actual) > 2 and actual <= expected and actual.isdisjoint(list_sent_messages([0, 1, 2]))


def test_a_reservoir_is_bounded_uniform_and_keeps_only_the_highest_priority():
    reservoir = Reservoir(500, torch.Generator().manual_seed(0))
    for rows in torch.arange(10_000).split(100):
        reservoir.add_rows(rows.float(), (rows % 2) * (rows >= 100))
        assert sum(len(keys) for keys, _ in reservoir.parts) <= 2000
    rows = reservoir.read_rows()
    assert len(rows) == 500 and (rows % 2 == 1).all()
    assert rows.mean() == pytest.approx(5000, abs=400)


@pytest.mark.parametrize(("agents", "max_steps", "expected"), [(5, 40, 2000), (20, 80, 1000), (20, 3000, 100)])
def test_the_default_episode_count_falls_with_agents_and_episode_length(agents, max_steps, expected):
    vector_env = create_env("secret", agents=agents, max_steps=max_steps)
    assert create_runner(create_team(vector_env), vector_env).episode_count == expected


@pytest.mark.parametrize(
    ("bias", "lower_is_better", "expected"), [(1, False, True), (-1, False, False), (1, True, False)]
)
def test_greedy_auto_selects_the_better_score_on_validation_episodes(bias, lower_is_better, expected):
    vector_env = create_env("secret", chance=0.0)  # the last action always earns 1
    vector_env.env.lower_is_better = lower_is_better
    team = create_team(vector_env)
    torch.nn.init.zeros_(team.action_head.output.weight)
    team.action_head.output.bias.data[-1] = bias
    runner = create_runner(team, vector_env, episodes=50)
    runner.run_validation()
    assert runner.greedy is runner.describe_conditions()["greedy"] is expected
    runner.greedy = False
    validation, held_out = (runner.run_gate(team.gate, validation=value)["return"] for value in (True, False))
    assert not np.array_equal(validation, held_out)


def test_the_report_states_the_conditions_but_no_value_of_an_option(project):
    settings = {"drop": 0.3, "greedy": False, "env_options": {"chance": 0.4321}}
    env = {"id": "secret", "options": {"max_steps": 3}}
    metrics = evaluate_untrained_team(project, "always", env, settings, channel={"delay_steps": [1, 2]})
    assert metrics["about"]["drop"] == 0.3 and "0.4321" not in json.dumps(metrics["about"])
    expected = (
        "protocol broadcast; 32 bits a message; drop probability 0.3; delay 1 to 2 steps; evaluate.env_options "
        "overrides chance; sampled actions for talk. The step limit is 3 steps, set by the environment."
    )
    page = read_page(project)
    assert expected in page and "No training episode finished" in page


def test_the_report_says_when_the_environment_ends_episodes_before_the_limit(project):
    env = {"id": "gymnasium:make", "options": {"id": "CartPole-v1", "max_episode_steps": 4}, "max_steps": 600}
    evaluate_untrained_team(project, "never", env, {"episodes": 2, "greedy": "auto"})
    page = read_page(project)
    assert "within 4 steps. The limit of 600 steps, set by env.max_steps, was not reached." in page
    assert re.search(r"(greedy|sampled) actions for talk \(whichever scored better", page)


@pytest.mark.parametrize(
    ("channel", "delay"), [({}, 0), ({"delay_steps": 2}, 2), ({"protocol": "groups", "kind": "lstm"}, 0)]
)
def test_the_replay_links_each_sender_to_its_receivers(channel, delay):
    vector_env = create_env("secret", max_steps=8)
    replay = create_replay(create_segment(create_team(vector_env, channel=channel), vector_env), None, delay)
    assert any(replay["senders"][: 8 - delay])
    for senders, links in zip(replay["senders"], replay["links"][delay:8], strict=False):
        assert links == [[sender, other] for sender in senders for other in range(3) if other != sender]


def test_the_replay_of_a_long_episode_of_a_large_team_is_bounded():
    vector_env = create_env("secret", agents=20, max_steps=100_000)
    team = create_team(vector_env)
    team.set_gate("always")
    replay = create_replay(create_runner(team, vector_env).record_segment(1), None)
    assert len(replay["positions"]) == MAX_REPLAY_STEPS >= vector_env.step_count.item()
    assert 0 < max(map(len, replay["links"])) <= MAX_LINKS


def test_a_terminated_agent_does_not_move_to_the_origin_in_the_replay():
    vector_env = create_env("predator_prey", size=3, agents=2, max_steps=200)
    segment = create_segment(create_team(vector_env), vector_env, episode_count=1)
    view = segment.view._replace(positions=(segment.view.positions + 100) * segment.view.alive[..., None])
    replay = create_replay(segment._replace(view=view), None)
    assert segment.terminated.any() and all(replay["shown"][-1])
    assert np.min(replay["positions"]) > replay["scene"]["low"] > 90


def test_without_a_simulator_the_controls_and_the_replay_use_held_out_logs(project):
    rows = [
        (e, t, a, [e + t + a / 2], e % 2, 1.0, False, t == 2) for e in range(30) for t in range(3) for a in range(2)
    ]
    columns = ["episode", "step", "agent", "observation", "action", "reward", "terminated", "truncated"]
    pd.DataFrame(rows, columns=columns).to_parquet(project.path / "logs.parquet")
    spaces = {"observation_space": {"type": "box", "shape": [1]}, "action_space": {"type": "discrete", "n": 2}}
    rounds = {"talk": create_round(gate="always", steps=0, budget=1.0, logs="logs.parquet")}
    project.configure(TINY, env={"id": "logs", "options": {"agents": 2} | spaces}, rounds=rounds, train={"passes": 2})
    project.repro()
    metrics, replay = project.read_metrics("talk"), (project.path / "data/results/talk/replay.json").read_text()
    assert 2 <= metrics["episodes"] < 10 and metrics["messages_per_episode"] == 6 and "return" not in metrics
    assert all("action_error" in control for control in metrics["controls"].values())
    assert json.loads(replay)["senders"] == [[0, 1]] * 3 + [[]]
    log = project.read_table("results/talk/messages.parquet")
    assert len(log) == 6 * metrics["episodes"] and not log.duplicated(["episode", "step", "agent"]).any()
    project.run("robustness")
    page = read_page(project)
    assert "80% loss" in page and "Not tested: memory and team size, since there is no simulator." in page


@pytest.mark.parametrize("max_characters", [10**6, 40_000])
def test_frames_show_the_replayed_episode_within_a_size_limit(project, monkeypatch, max_characters):
    monkeypatch.setattr("pipeline.analysis.frames.MAX_CHARACTERS", max_characters)
    evaluate_untrained_team(project, "always", {"id": "tests.test_evaluate:RenderedHunt", "options": {}})
    replay = json.loads((project.path / "data/results/talk/replay.json").read_text())
    images = [Image.open(urlopen(uri)) for uri in replay["images"]]
    assert sum(map(len, replay["images"])) <= max_characters
    assert images[0].size == (400, 200) if max_characters == 10**6 else images[0].width < 400
    rows = [round(np.asarray(image).mean() / 50) - 1 for image in images]
    assert rows[:-1] == [positions[0][0] for positions in replay["positions"]][:-1] and len(set(rows)) > 1
    assert read_page(project).count("<image ") == len(replay["senders"])


@pytest.mark.parametrize(("training_steps", "expected"), [(0, 1000), (4 * 10**6, 1600), (10**8, 2000)])
def test_default_episode_count_of_a_python_environment_follows_the_training_steps(training_steps, expected):
    vector_env = create_env("speaker_listener")
    team = create_team(vector_env)
    team.training_steps += training_steps
    assert compute_default_episode_count(team, vector_env) == expected
