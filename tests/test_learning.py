"""Teams learn small tasks. With two steps and a word at each, `secret` returns 2, and at most 1 without messages."""

from copy import deepcopy

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.communication import gates
from pipeline.models.team import CommunicationConfig
from pipeline.storage.advantages import write_advantages
from pipeline.storage.parquet import list_parts
from pipeline.training import hardware
from pipeline.training.episodes import record_episodes, run_episodes
from pipeline.training.validation import validate_communication
from tests.helpers import (
    TINY,
    create_env,
    create_new_team,
    create_round,
    create_segment,
    create_trainer,
    measure_return,
    run_iterations,
    train_team,
)
from tests.tasks import Echo

STEPS = 5000
RECALL = "tests.recall:Recall"
GROUPS = {"protocol": "groups"}
SEQUENTIAL = {"groups": {"schedule": "sequential"}}
LOUDSPEAKER = {"task": "tests.tasks:FixedSpeaker"}
VARIANTS = {
    "broadcast_attention": {},
    "broadcast_mean": {"channel": {"kind": "mean"}},
    "broadcast_lstm": {"channel": {"kind": "lstm"}},
    "broadcast_feed_forward": {"channel": {"kind": "feed_forward"}} | LOUDSPEAKER,
    "broadcast_relay": {"channel": {"kind": "relay"}} | LOUDSPEAKER,
    "groups_attention": {"channel": GROUPS},
    "groups_mean_hold": {"channel": GROUPS | {"kind": "mean"}, "groups": {"hold": 2}},
    "groups_lstm_sequential": {"channel": GROUPS | {"kind": "lstm"}} | SEQUENTIAL,
    "groups_deep_lstm": {"channel": GROUPS | {"kind": "lstm", "layers": [12, 8], "initial_state": "random"}},
    "groups_feed_forward": {"channel": GROUPS | {"kind": "feed_forward"}},
    "groups_relay_sequential": {"channel": GROUPS | {"kind": "relay"}} | SEQUENTIAL | LOUDSPEAKER,
    "gru_float_messages": {"team": {"core": "gru"}, "channel": {"message_bits": None, "message_size": 4}},
    "no_memory_local_critic": {"team": {"memory": False, "critic": "local"}},
    "bfloat16": {"train": {"precision": "bfloat16"}},
    "bfloat16_gru_groups": {"train": {"precision": "bfloat16"}, "team": {"core": "gru"}, "channel": GROUPS},
    "four_bits": {"channel": {"message_bits": 4}},
    "drop": {"channel": {"drop": 0.1}},
    "reward_alone": {"train": {"prediction": 0}},
    "state_mean_monte_carlo": {"advantages": {"baseline": "state_mean", "estimator": "monte_carlo"}},
    "no_baseline_individual": {"advantages": {"baseline": "none", "credit": "individual"}},
    "vtrace_team": {"advantages": {"estimator": "vtrace", "credit": "team"}},
    "policy_gradient": {"train": {"loss": "policy_gradient"}},
    "imitation": {"train": {"loss": "imitation"}},
    "adam": {"train": {"optimizer": "adam", "lr": 0.01}},
    "rmsprop": {"train": {"optimizer": "rmsprop", "lr": 0.005, "rmsprop": {"decay": 0.9, "momentum": 0.5}}},
}


def train_variant(task="secret", gate="always", steps=STEPS, train=None, advantages=None, **sections):
    vector_env = create_env(task, **TINY["env"]["options"])
    team = create_new_team(vector_env, **sections)
    return train_team(team, vector_env, steps, gate, advantages=advantages, **train or {}), vector_env


def measure_step_reward(team, vector_env, gate):
    """Return the mean reward of the steps 10 to 40, for episodes that are too long to finish."""
    segment = record_episodes(team, vector_env, CommunicationConfig(gate), 100, 1, greedy=True, max_steps=40)
    return float(segment.reward[10:-1].mean())


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_learns_to_communicate_and_fails_when_muted(name, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bfloat16", lambda device: True)  # emulation gives the same numbers
    team, vector_env = train_variant(**VARIANTS[name])
    assert measure_return(team.simulate_link(drop=0.0), vector_env) > 1.8
    assert measure_return(team, vector_env, gates.never) < 1.1


def test_silent_team_reaches_only_the_optimum_without_messages():
    assert 0.85 < measure_return(*train_variant(gate="never")) < 1.1


def test_delayed_messages_are_learned():
    vector_env = create_env(RECALL, chance=0.0, max_steps=4)
    team = train_team(create_new_team(vector_env, channel={"delay_steps": [1, 2]}), vector_env, 2 * STEPS)
    rewards = record_episodes(team, vector_env, CommunicationConfig(gates.always), 200, 1, greedy=True).reward
    assert rewards[0].mean() < 0.6 and rewards[2:4].mean() > 0.9
    assert measure_return(team, vector_env, gates.never) < 4 * 0.6


def test_long_episodes_are_learned_in_fewer_steps_than_ten_of_them_have():
    vector_env = create_env(RECALL)
    team = train_team(create_new_team(vector_env), vector_env, 29_000, segment_length=8, num_envs=32, lr=0.015)
    assert measure_step_reward(team, vector_env, gates.always) > 0.8
    assert measure_step_reward(team, vector_env, gates.never) < 0.6


class ShapeLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.shapes.add(getattr(result, "shape", None))
        return result


def test_tensor_shapes_do_not_depend_on_the_episode_length():
    logs = ShapeLog(), ShapeLog()
    for log, max_steps in zip(logs, (30, 3000), strict=True):
        vector_env = create_env(RECALL, max_steps=max_steps)
        trainer = create_trainer(create_new_team(vector_env), vector_env, "threshold", 0.5)
        with log:
            run_iterations(trainer, 1)
    assert logs[0].shapes == logs[1].shapes


@pytest.mark.parametrize("kind", ["discrete", "branched", "masked", "continuous", "mixed"])
def test_each_kind_of_action_is_learned(kind):
    vector_env = create_env("tests.tasks:Echo", kind=kind)
    team = create_new_team(vector_env)
    assert create_segment(team, vector_env, episode_count=200).reward[0].mean() < 0.7
    assert measure_return(train_team(team, vector_env, 2500, "never"), vector_env) > 0.85


@pytest.mark.parametrize("has_penalty", [True, False])
def test_a_mean_far_beyond_its_bound_recovers_only_with_the_penalty(monkeypatch, has_penalty):
    """Every sample is clipped to the same action, so the policy's gradient is zero."""
    if not has_penalty:
        monkeypatch.setattr("pipeline.training.learner.BOUND_PENALTY_WEIGHT", 0)
    vector_env = create_env("tests.tasks:Echo", kind="continuous")
    (team := create_new_team(vector_env)).action_head.output.bias.data.fill_(8)
    score = measure_return(train_team(team, vector_env, 5000, "never"), vector_env)
    assert score > 0.85 if has_penalty else score < 0.7


class FirstAction(Echo):
    """Only the first action earns a reward."""

    def step(self, actions):
        return super().step(actions)._replace(reward=(actions == self.action_space.start).float())


@pytest.mark.parametrize("has_barrier", [True, False])
def test_a_suppressed_action_recovers_only_with_the_barrier(monkeypatch, has_barrier):
    """No batch has a reward, and the entropy's gradient vanishes with the action's probability."""
    if not has_barrier:
        monkeypatch.setattr("pipeline.training.learner.BARRIER_WEIGHT", 0.0)
    vector_env = create_env("tests.test_learning:FirstAction")
    (team := create_new_team(vector_env)).action_head.output.bias.data[0] = -20
    assert measure_return(train_team(team, vector_env, 5000, "never"), vector_env) == has_barrier


def test_greedy_actions_of_a_partly_trained_team_score_better():
    vector_env = create_env("tests.tasks:Echo")
    team = train_team(create_new_team(vector_env), vector_env, 500, "never", lr=0.01)
    sampled = run_episodes(team, vector_env, CommunicationConfig(gates.never), 300, 1)["return"].mean()
    assert measure_return(team, vector_env) > sampled + 0.1


def test_episode_reward_is_enough_to_learn_the_last_action():
    team, vector_env = train_variant(advantages={"reward": "episode", "gamma": 0}, steps=7000)
    segment = record_episodes(team, vector_env, CommunicationConfig(gates.always), 200, 1, greedy=True)
    assert segment.reward[1].mean() > 0.9


@pytest.fixture(scope="module")
def open_teams():
    """For each protocol, a team that has learned `secret` under a random gate, with a word at half of the steps."""
    torch.manual_seed(0)
    vector_env = create_env("secret", max_steps=3)
    teams = {name: create_new_team(vector_env, channel={"protocol": name}) for name in ("broadcast", "groups")}
    return {name: train_team(team, vector_env, 10_000, "random", 0.7) for name, team in teams.items()}


def compute_send_rates(segment):
    """Return the rate of the agents that observe a word, and the rate at steps without a word.

    In groups, a second initiator at a step with a word costs no further message, so the budget does not limit it.
    """
    has_word, sent = segment.view.observation["observation"].any(3)[:-1], segment.traffic.sent[:-1].float()
    return sent[has_word].mean(), sent[~has_word.any(2)].mean()


def record_learned_gate(team, gate, gain, budget, steps=8000):
    """Train a copy of `team`, and return unseen episodes under its gate."""
    vector_env = create_env("secret", max_steps=3)
    team = train_team(deepcopy(team), vector_env, steps, gate, budget, gain=gain)
    return record_episodes(team, vector_env, CommunicationConfig(team.gate), 500, 1, greedy=True)


@pytest.mark.parametrize(
    ("protocol", "gain", "budget"),
    [("broadcast", "regret", 0.19), ("broadcast", "value", 0.19), ("groups", "regret", 0.55)],
)
def test_initiator_sends_when_its_agent_observes_a_word(open_teams, protocol, gain, budget):
    segment = record_learned_gate(open_teams[protocol], "threshold", gain, budget, steps=12_000)
    with_word, without_word = compute_send_rates(segment)
    assert with_word > 0.9 and without_word < 0.1
    assert segment.reward[:-1].mean() > 0.95


def test_sampled_rule_sends_more_often_with_a_word(open_teams):
    """Its probability is ΔQ scaled by the minimum and maximum, so it is well above 0 where ΔQ is near 0."""
    with_word, without_word = compute_send_rates(record_learned_gate(open_teams["broadcast"], "sampled", "value", 1.0))
    assert with_word > without_word + 0.1


@pytest.mark.parametrize(("protocol", "budget"), [("broadcast", 0.1), ("groups", 0.3)])
def test_learned_gate_meets_a_binding_budget(open_teams, protocol, budget):
    """Sending every word would take 1/6 of a message for each agent and step as a broadcast, and 1/2 in groups."""
    segment = record_learned_gate(open_teams[protocol], "threshold", "regret", budget)
    assert 0.7 * budget < segment.traffic.message_count[:-1].float().mean() < 1.25 * budget


@pytest.mark.parametrize("protocol", ["broadcast", "groups"])
def test_random_gate_meets_its_budget_in_messages(open_teams, protocol):
    team, vector_env = open_teams[protocol], create_env("secret", max_steps=3)
    metrics = run_episodes(team, vector_env, CommunicationConfig(team.gate), 500, 1)
    assert metrics["messages"].sum() / metrics["agent_steps"].sum() == pytest.approx(0.7, abs=0.07)
    assert validate_communication(team, vector_env, 1000, 0)[0]


def test_gated_round_of_the_stages_beats_its_controls(finished):
    metrics = finished.read_metrics("gated")
    assert 0 < metrics["message_rate"] < 0.3
    for control in ("muted", "random", "swapped"):
        assert metrics["ci95"]["return"][0] > metrics["controls"][control]["ci95"]["return"][1]


def test_gate_stays_closed_where_messages_are_useless(project):
    rounds = {"open": create_round(steps=2500), "gated": create_round("open", "learned", steps=500, budget=1.0)}
    project.configure(TINY, env={"id": "tests.tasks:Echo"}, rounds=rounds)
    project.run_all_rounds()
    assert project.read_metrics("gated")["return"] > 0.95
    assert project.read_metrics("gated")["message_rate"] == 0


def test_offline_round_learns_from_the_stored_advantages_alone(project, tmp_path_factory):
    rounds = {"half": create_round(gate="never", steps=0), "offline": create_round("half", "never", steps=0)}
    settings = {"collect": {"episodes": 256}, "evaluate": {"episodes": 4000, "greedy": False}}
    project.configure(TINY, env={"id": "tests.tasks:Echo"}, rounds=rounds, train={"passes": 6}, **settings)
    project.run_all_rounds()
    assert project.read_team("offline").training_steps == 2 * 256

    negated = project.copy(tmp_path_factory.mktemp("negated"))
    directory, parts = negated.path / "data/advantages/offline", []
    for part in list_parts(negated.path / "data/rollouts/offline"):
        table = pq.read_table(directory / part.name)
        index = table.column_names.index("advantage")
        parts.append((part, table.set_column(index, "advantage", pc.negate(table["advantage"]))))
    write_advantages(parts, directory)
    negated.run_round("offline", ["train_channel", "train_initiator", "evaluate"])

    worse, half, better = (
        source.read_metrics(name)["ci95"]["return"]
        for source, name in [(negated, "offline"), (project, "half"), (project, "offline")]
    )
    assert worse[1] < half[0] and half[1] < better[0]


def test_early_stopping_ends_a_round(project):
    rounds, early_stop = {"talk": create_round(steps=10**6)}, {"patience": 3, "min_delta": 1.0}
    project.configure(TINY, rounds=rounds, train={"early_stop": early_stop})
    project.run_all_rounds()
    assert 3 < len(pd.read_csv(project.path / "data/teams/talk/learning.csv")) < 20
