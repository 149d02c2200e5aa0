"""Collection step by step, and its recomputation over whole segments."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.communication import gates
from pipeline.communication.channels import CHANNELS
from pipeline.config.schema import TrainParams
from pipeline.errors import ParleyError
from pipeline.models.recurrent import LinearScan, scan_in_parallel
from pipeline.models.team import CommunicationConfig, TeamInputs
from pipeline.training.collector import Collector, compute_num_envs
from pipeline.training.episodes import record_episodes, run_episodes
from pipeline.training.unroll import evaluate_actions, replay_segment, unroll
from pipeline.trees import index_tree, tree_map
from tests.helpers import create_env, create_segment, create_team

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
LIVES = [[2, 2, 2], [3, 1, 3], [9, 2, 9]]
TASKS = {
    "predator_prey": {"size": 3, "agents": 3, "max_steps": 6},
    "traffic_junction": {"arrival_rate": 0.6},
    "navigation": {"agents": 20, "max_steps": 4},
    "tests.tasks:Script": {"lives": LIVES, "max_steps": 5},
}
GROUPS = {"protocol": "groups"}
LOSSY = {"delay_steps": [0, 2], "drop": 0.2, "max_senders": 2}
TEAMS = {
    "min_gru_broadcast": {},
    "min_gru_lossy": {"channel": LOSSY},
    "min_gru_groups": {"channel": GROUPS, "groups": {"schedule": "sequential", "bandwidth": 1, "hold": 2}},
    "gru_lossy": {"team": {"core": "gru"}, "channel": LOSSY | {"kind": "lstm"}},
    "gru_groups": {
        "team": {"core": "gru"},
        "channel": GROUPS | {"drop": 0.3, "kind": "lstm", "initial_state": "random"},
    },
    "no_memory_delay": {"team": {"memory": False}, "channel": {"delay_steps": 1, "kind": "feed_forward"}},
    "no_memory_groups": {"team": {"memory": False}, "channel": GROUPS},
}


def create_collector(task, options, num_envs=4, **sections):
    """Float messages keep a rounding error from changing a quantization level."""
    vector_env = create_env(task, **options)
    channel = {"message_bits": None, "message_size": 4} | sections.pop("channel", {})
    team = create_team(vector_env, channel=channel, **sections)
    team.set_gate("random", 0.4)
    collector = Collector(team, vector_env, num_envs, autoreset=True)
    collector.reset(0, stagger=True)
    return collector


@pytest.mark.parametrize("scan", [LinearScan.apply, scan_in_parallel])
def test_linear_scan_equals_a_loop_in_values_and_gradients(scan):
    decays, terms, initial = torch.rand(7, 2, 3), torch.randn(7, 2, 3), torch.randn(2, 3)
    decays[3, 0] = 0
    inputs, states = [tensor.requires_grad_() for tensor in (decays, terms, initial)], [initial]
    for decay, term in zip(decays, terms, strict=True):
        states.append(decay * states[-1] + term)
    actual, expected, weights = scan(*inputs), torch.stack(states[1:]), torch.randn(7, 2, 3)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, inputs, weights), torch.autograd.grad(expected, inputs, weights))


@pytest.mark.parametrize("name", TEAMS)
@pytest.mark.parametrize("task", TASKS)
def test_unroll_equals_collection_across_resets_and_segment_ends(task, name):
    collector = create_collector(task, TASKS[task], **TEAMS[name])
    team = collector.team
    for _ in range(3):
        segment, feedback, _, expected_features, carry, _ = collector.collect_segment(4)
        inputs = TeamInputs(segment.view, segment.continues, segment.traffic, feedback)
        observation, _, _, features = unroll(team, inputs, carry)
        log_prob = team.action_head(features, segment.view.mask).compute_log_prob(segment.action)
        assert_close(features, expected_features, **TOLERANCE)
        assert_close(log_prob[segment.active], segment.log_prob[segment.active], **TOLERANCE)
        assert_close(team.compute_values(features, observation, inputs), segment.value, **TOLERANCE)


@pytest.mark.parametrize("name", ["min_gru_lossy", "min_gru_groups", "gru_lossy"])
def test_segments_continue_each_other_and_equal_one_long_replay(name):
    collector = create_collector("predator_prey", TASKS["predator_prey"], **TEAMS[name])
    first, second = collector.collect_segment(5), collector.collect_segment(5)
    assert_close(index_tree(first.segment.view.observation, -1), index_tree(second.segment.view.observation, 0))
    joined = tree_map(lambda head, tail: torch.cat([head[:-1], tail]), first.segment, second.segment)
    log_prob, value = evaluate_actions(collector.team, joined)
    assert_close(log_prob[joined.active], joined.log_prob[joined.active], **TOLERANCE)
    assert_close(value, joined.value, **TOLERANCE)


@pytest.mark.parametrize("name", TEAMS)
def test_new_episode_is_independent_of_the_previous_one(name):
    collector = create_collector("secret", {"max_steps": 3}, **TEAMS[name])
    collector.reset(0)
    collector.team.set_gate("always")
    rollout = collector.collect_segment(7)
    assert rollout.segment.view.alive[:, 0, 0].tolist() == [True, True, True, False] * 2
    assert rollout.totals["env_steps"] == 6 * 4 and rollout.totals["episodes"] == 2 * 4
    second_episode = index_tree(rollout.segment, slice(4, None))
    replayed = replay_segment(collector.team, second_episode, None, None)
    assert_close(replayed.features, rollout.features[4:], **TOLERANCE)


def test_only_new_agents_lose_their_carry():
    collector = create_collector("secret", {})
    collector.reset(0)
    collector.run_step(CommunicationConfig(gates.never))
    communication = CommunicationConfig(gates.never)
    continued = collector.compute_step(communication)[0].features[0]
    collector.continues[:, 0] = False
    partly_reset = collector.compute_step(communication)[0].features[0]
    collector.carry = collector.team.create_carry(4, 3)
    reset = collector.compute_step(communication)[0].features[0]
    assert partly_reset[:, 1:].equal(continued[:, 1:]) and partly_reset[:, 0].equal(reset[:, 0])
    assert not reset[:, 0].equal(continued[:, 0])


def compute_dependencies(team, vector_env):
    """Agent 0 sends once. Return two `[receiver, sender]` matrices for the last features, and the traffic.

    The first says whose observations their gradient reaches, and the second whose observations change their values.
    """
    decisions = iter(torch.arange(4).eq(0).expand(1, 2, 4) & (step == 1) for step in range(4))
    segment = record_episodes(team, vector_env, CommunicationConfig(lambda *_: next(decisions)), 2, 0)
    observation = segment.view.observation["observation"]

    def replay(values):
        view = segment.view._replace(observation={"observation": values})
        return replay_segment(team, segment._replace(view=view), None, None)

    rollout, changes = replay(observation), []
    for agent in range(4):
        changed = observation.clone()
        changed[:, 0, agent] += 1
        changes.append((replay(changed).features[2] != rollout.features[2]).any(2))
    inputs = TeamInputs(segment.view, segment.continues, segment.traffic, rollout.feedback)
    observation.requires_grad_()
    features = unroll(team, inputs, rollout.carry)[3][2, 0]
    gradients = torch.stack([torch.autograd.grad(row.sum(), observation, retain_graph=True)[0] for row in features])
    assert not gradients[:, :, 1].any() and not torch.stack(changes)[:, 1].any(), "another environment is involved"
    return gradients[:, :, 0].any((1, 3)), torch.stack(changes)[:, 0].T, segment.traffic


@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.parametrize("protocol", ["broadcast", "groups"])
def test_information_and_gradients_cross_only_through_delivered_messages(protocol, kind):
    vector_env = create_env("spread", agents=4, max_steps=3)
    channel = {"protocol": protocol, "kind": kind, "message_bits": 256}
    team = create_team(vector_env, channel=channel, groups={"bandwidth": 1}, team={"width": 32})
    gradients, changes, traffic = compute_dependencies(team, vector_env)
    expected = torch.eye(4, dtype=torch.bool)
    assert all(matrix.equal(expected) for matrix in compute_dependencies(team.simulate_link(drop=1.0), vector_env)[:2])
    expected[:, 0] |= traffic.compute_matrix()[1, 0, 0]
    if protocol == "groups" and not CHANNELS[kind].is_one_way:
        expected = expected | expected.T
    assert expected.sum() > 4 and gradients.equal(expected) and changes.equal(expected)


@pytest.mark.parametrize(("delay", "link_count"), [(1, 3), (2, 0)])
def test_delayed_message_has_no_effect_before_it_arrives(delay, link_count):
    vector_env = create_env("spread", agents=4, max_steps=3)
    team = create_team(vector_env, channel={"delay_steps": delay})
    assert [matrix.sum() for matrix in compute_dependencies(team, vector_env)[:2]] == [4 + link_count] * 2


@pytest.mark.parametrize("gain", ["regret", "value"])
def test_agent_acts_and_initiates_on_only_its_own_observation(gain):
    vector_env = create_env("predator_prey")
    team, view = create_team(vector_env, gain=gain), index_tree(vector_env.reset(8, torch.Generator()), None)
    changed = view.observation["observation"].clone()
    changed[:, :, 1:] += 1
    other = view._replace(observation={"observation": changed}, positions=view.positions.flip(2))
    for threshold in (torch.inf, -torch.inf):
        arguments = (
            team.create_carry(*view.alive.shape[1:]),
            CommunicationConfig(gates.create_threshold_gate(threshold)),
        )
        first, second = (team(TeamInputs(v, ~v.alive), *arguments, torch.Generator())[0] for v in (view, other))
        assert_close(*(index_tree(output.initiator, (0, slice(None), 0)) for output in (first, second)), atol=0, rtol=0)
        assert first.features[:, :, 0].equal(second.features[:, :, 0]) == (threshold > 0)


@pytest.mark.parametrize("protocol", ["broadcast", "groups"])
def test_terminated_agent_keeps_its_last_reward_and_sends_no_more(protocol):
    vector_env = create_env("tests.tasks:Script", lives=[[4, 2, 4, 4], [1, 1, 4, 1]])
    team = create_team(vector_env, channel={"protocol": protocol})
    segment = create_segment(team, vector_env, gates.always, 2)
    assert segment.reward[:, 0, 1].tolist() == [1, 2, 0, 0, 0]
    assert segment.terminated[:, 0, 1].tolist() == [False, True, False, False, False]
    matrix = segment.traffic.compute_matrix()[2:, 0]
    assert not matrix[:, 1].any() and not matrix[..., 1].any()
    metrics = run_episodes(team, vector_env, CommunicationConfig(gates.always), 2, 0)
    assert metrics["return"].tolist() == [33 / 4, 13 / 4]
    assert metrics["messages"].tolist() == metrics["agent_steps"].tolist() == [14, 7]
    assert metrics["peak_messages"].tolist() == [4, 4]


def test_step_limit_truncates_with_the_final_observation():
    vector_env = create_env("tests.tasks:Script", lives=[[9, 2]], max_steps=2)
    segment = create_segment(create_team(vector_env), vector_env, episode_count=1)
    assert segment.truncated[1, 0].tolist() == [True, False] and segment.terminated[1, 0].tolist() == [False, True]
    assert segment.view.observation["observation"][2, 0, 0] == 2 and segment.value[2, 0, 0] != 0


@pytest.mark.parametrize("protocol", ["broadcast", "groups"])
def test_lost_messages_are_counted_and_not_received(protocol):
    vector_env, outputs = create_env("secret"), []
    team = create_team(vector_env, channel={"protocol": protocol}).simulate_link(drop=1.0)
    communication = CommunicationConfig(gates.always)
    metrics = run_episodes(team, vector_env, communication, 9, 0, on_step=lambda step: outputs.append(step.output))
    assert (metrics["messages"] == 4 * 3).all() and not any(output.received.any() for output in outputs)


def test_gate_changes_neither_the_episodes_nor_the_action_noise():
    vector_env = create_env("secret")
    team = create_team(vector_env, channel={"drop": 0.5})
    torch.nn.init.zeros_(team.action_head.output.weight)
    muted, sending = (create_segment(team, vector_env, gate) for gate in (gates.never, gates.create_random_gate(0.5)))
    assert_close((muted.view.observation, muted.action), (sending.view.observation, sending.action))


@pytest.mark.parametrize("part", ["observation", "reward", "mask"])
def test_invalid_value_is_reported_with_environment_agent_and_step(part):
    vector_env = create_env("tests.tasks:Script", lives=[[3, 3]], corrupt=part)
    with pytest.raises(ParleyError, match=f"Script, copy 0, agent 1, step 1: .*{part}"):
        create_segment(create_team(vector_env), vector_env)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 128), ({"agents": 80}, 32), ({"agents": 80, "words": 4096}, 12), ({"agents": 999}, 4)],
)
def test_default_batch_shrinks_with_the_agents_and_their_observations(options, expected):
    assert compute_num_envs(TrainParams(), create_env("secret", **options)) == expected
