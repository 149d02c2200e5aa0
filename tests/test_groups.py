"""The formation of groups, and the count of their messages."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from pipeline.communication import gates
from pipeline.communication.group_formation import form_groups
from pipeline.communication.traffic import PADDING_INDEX, Groups, Traffic
from pipeline.envs.contract import View
from pipeline.errors import ParleyError
from tests.helpers import create_env, create_segment, create_team


def list_groups(members):
    return [[member for member in group if member != PADDING_INDEX] for group in members.tolist()]


def record_groups(vector_env, gate=None, episode_count=6, channel=None, **groups):
    team = create_team(vector_env, channel={"protocol": "groups"} | (channel or {}), groups=groups)
    return create_segment(team, vector_env, gate, episode_count)


def form_reference_groups(opens, alive, positions, neighbours, bandwidth, max_distance):
    """One environment, and one initiator after another."""
    selected, groups = set(), []
    for i in range(len(opens)):
        distance = (positions - positions[i]).norm(dim=1).tolist()
        others = range(len(opens)) if neighbours is None else neighbours[i].tolist()
        others = [j for j in others if j not in (i, PADDING_INDEX) and opens[i] and alive[j]]
        others = [j for j in others if distance[j] <= (max_distance or torch.inf)]
        members = sorted(others, key=lambda j: (2 if opens[j] else j in selected, distance[j]))[:bandwidth]
        selected.update(members)
        groups.append([i, *sorted(members, key=distance.__getitem__)] if members else [])
    return groups


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 9), st.sampled_from([None, 0.5]), st.booleans())
def test_groups_equal_a_loop(seed, agent_count, bandwidth, max_distance, has_neighbours):
    torch.manual_seed(seed)
    positions, alive = torch.rand(5, agent_count, 2), torch.rand(5, agent_count) < 0.85
    opens = alive & (torch.rand(5, agent_count) < 0.45)
    neighbours = torch.rand(5, agent_count, agent_count + 1).argsort(2)[..., :4] - 1 if has_neighbours else None
    view = View(None, alive, positions=positions, neighbours=neighbours)
    members = form_groups(opens, view, min(bandwidth + 1, agent_count), max_distance, torch.Generator())
    for env in range(5):
        arguments = opens[env], alive[env], positions[env], neighbours[env] if has_neighbours else None
        assert list_groups(members[env]) == form_reference_groups(*arguments, bandwidth, max_distance)


def test_free_agents_precede_selected_ones_and_those_precede_initiators():
    view = View(None, torch.ones(1, 5, dtype=torch.bool), positions=torch.tensor([[0.0, 1, 2, 3, 9]])[..., None])
    opens = torch.arange(5)[None] < 2
    members = form_groups(opens, view, 3, None, torch.Generator())
    assert list_groups(members[0])[:2] == [[0, 2, 3], [1, 2, 4]]
    matrix = Traffic(opens[None], None, Groups(members[None])).compute_matrix()
    assert matrix[0, 0].int().tolist() == [[1, 0, 1, 1, 0], [0, 1, 1, 0, 1], *[[0] * 5] * 3]


def test_without_positions_the_seed_breaks_ties():
    view, opens = View(None, torch.ones(200, 4, dtype=torch.bool)), (torch.arange(4) == 0).expand(200, 4)
    first, second = (form_groups(opens, view, 2, None, torch.Generator().manual_seed(0)) for _ in range(2))
    assert first.equal(second)
    assert first[:, 0, 1].bincount()[1:].min() > 40
    with pytest.raises(ParleyError, match=r"channel\.range"):
        form_groups(opens, view, 2, 1.0, torch.Generator())


def test_collaborators_do_not_depend_on_thoughts():
    vector_env = create_env("spread", agents=6, max_steps=1)
    first, second = (record_groups(vector_env, bandwidth=2).traffic.routing.members for _ in range(2))
    assert (first != PADDING_INDEX).any() and first.equal(second)


def test_group_persists_for_hold_steps():
    traffic = record_groups(create_env("spread", agents=5, max_steps=6), hold=3, bandwidth=2).traffic
    members = traffic.routing.members
    assert [members[t].equal(members[t + 1]) for t in range(5)] == [True, True, False, True, True]
    assert traffic.message_count[1].equal(traffic.message_count[0]) and not traffic.sent[1].any()


def test_held_group_loses_terminated_members_and_ends_with_its_initiator():
    segment = record_groups(create_env("tests.tasks:Script", lives=[[1, 2, 4]]), gates.always, 1, hold=9)
    groups = [[sorted(group) for group in list_groups(step[0])] for step in segment.traffic.routing.members[:3]]
    assert groups == [[[0, 1, 2]] * 3, [[], [1, 2], [1, 2]], [[], [], []]]


def test_new_agent_does_not_inherit_the_group_of_its_slot():
    segment = record_groups(create_env("traffic_junction", arrival_rate=1.0), gates.always, 50, hold=5)
    is_held = ~segment.traffic.sent[1:].any(2, keepdim=True)
    is_new = segment.terminated[:-1] & segment.view.alive[1:] & is_held
    assert is_new.any() and not segment.traffic.compute_matrix().any(2)[1:][is_new].any()


@pytest.mark.parametrize(
    ("kind", "schedule", "initiator_count", "expected"),
    [
        ("attention", "parallel", 3, [1, 1, 1]),
        ("attention", "parallel", 1, [1, 1, 1]),
        ("lstm", "sequential", 2, [2, 2, 2]),
        ("relay", "parallel", 1, [1, 1, 1]),
        ("relay", "sequential", 2, [2, 2, 2]),
    ],
)
def test_message_count_is_the_number_of_distinct_transmissions(kind, schedule, initiator_count, expected):
    def gate(predict_gain, noise):
        return (torch.arange(3) < initiator_count).expand_as(noise)

    segment = record_groups(create_env("secret", max_steps=1), gate, channel={"kind": kind}, schedule=schedule)
    assert segment.traffic.message_count[0].tolist() == [expected] * 6


@pytest.mark.parametrize("schedule", ["parallel", "sequential"])
@pytest.mark.parametrize("kind", ["attention", "relay"])
def test_initiator_that_reaches_nobody_is_billed(kind, schedule):
    vector_env, channel = create_env("spread", max_steps=1), {"kind": kind, "range": 1e-6}
    traffic = record_groups(vector_env, channel=channel, schedule=schedule).traffic
    assert traffic.sent.any() and not traffic.compute_matrix().any()
    assert traffic.message_count.equal(traffic.sent.long())


class OperationCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_operation_count_for_a_thousand_agents_does_not_depend_on_num_envs():
    vector_env = create_env("navigation", agents=1000)

    def count_operations(num_envs):
        view = vector_env.reset(num_envs, torch.Generator().manual_seed(0))
        with OperationCounter() as counter:
            members = form_groups((torch.arange(1000) < 20).expand(num_envs, -1), view, 3, None, torch.Generator())
        assert (members[:, :20] != PADDING_INDEX).all()
        return counter.count

    assert count_operations(2) == count_operations(4)
