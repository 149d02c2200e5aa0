"""The `broadcast` protocol: which packet reaches which receiver, and what the receiver then reads."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.communication import broadcast, link_model
from pipeline.communication.broadcast import Broadcast
from pipeline.communication.channels import CHANNELS
from pipeline.communication.link_model import LinkModel
from pipeline.config.schema import ChannelParams
from pipeline.envs.contract import View
from pipeline.errors import ParleyError
from pipeline.runtime import uniform
from pipeline.training.segment import shift_forward
from pipeline.trees import concatenate_trees, index_tree
from tests.helpers import CPU

MESSAGE_SIZE, THOUGHT_SIZE = 4, 5
LINKS = {
    "ideal": {},
    "delay": {"delay_steps": 2},
    "delay_range": {"delay_steps": [0, 3]},
    "drop": {"drop": 0.4},
    "max_senders": {"max_senders": 1},
    "range": {"range": 0.5},
    "all": {"delay_steps": [1, 3], "drop": 0.2, "max_senders": 1, "range": 0.6},
}


def create_steps(step_count=30, num_envs=2, agent_count=5, neighbour_count=None, send_rate=0.25):
    """Return `sent`, a view and `continues`, `[T, E, A]`. Agents terminate, and new ones take their slots."""
    shape = step_count, num_envs, agent_count
    alive, neighbours = torch.rand(shape) < 0.95, None
    if neighbour_count:
        neighbours = torch.rand(*shape, agent_count + 1).argsort(3)[..., :neighbour_count] - 1
    view = View(None, alive, positions=torch.rand(*shape, 2), neighbours=neighbours)
    return alive & (torch.rand(shape) < send_rate), view, alive & shift_forward(alive & (torch.rand(shape) < 0.97))


def create_broadcast(**channel):
    return Broadcast(ChannelParams(**channel), MESSAGE_SIZE, THOUGHT_SIZE, 64)


def route_steps(protocol, steps):
    state, generator, rows = protocol.create_state(*steps[0].shape[1:], CPU), torch.Generator().manual_seed(0), []
    for index in range(len(steps[0])):
        drop = protocol.link_model.params.drop
        traffic, state = protocol.route_messages(*index_tree(steps, index), state, drop, generator)
        rows.append(index_tree(traffic, None))
    return concatenate_trees(rows)


def simulate_event_queue(params, steps, noise):
    """Return, for each step, `{(receiver, sender): age}` in one environment.

    `noise` has the uniform numbers of each step, in the order: priorities, losses, delays.
    """
    (sent, view, continues), (min_delay, max_delay) = steps, params.delay_bounds
    agents, queue, cache, results = range(sent.shape[1]), [], {}, []
    for step, draws in enumerate(map(iter, noise)):

        def reaches(sender, receiver, step=step):
            distance = (view.positions[step, sender] - view.positions[step, receiver]).norm()
            is_listed = view.neighbours is None or receiver in view.neighbours[step, sender]
            return is_listed and distance <= (params.range or torch.inf)

        queue = [packet for packet in queue if continues[step, packet[1]]]
        cache = {pair: send_step for pair, send_step in cache.items() if continues[step, pair[0]]}
        senders = [agent for agent in agents if sent[step, agent]]
        if params.max_senders:
            rank = next(draws).argsort()
            rivals = {
                i: [j for j in senders if rank[j] < rank[i] and (reaches(i, j) or reaches(j, i))] for i in senders
            }
            senders = [sender for sender in senders if len(rivals[sender]) < params.max_senders]
        losses, delays = next(draws) if params.drop else None, next(draws) if min_delay < max_delay else None
        for sender in senders:
            for receiver in agents:
                is_lost = losses is not None and losses[receiver, sender] < params.drop
                if receiver != sender and view.alive[step, receiver] and reaches(sender, receiver) and not is_lost:
                    extra = 0 if delays is None else int(delays[receiver, sender] * (max_delay - min_delay + 1))
                    queue.append((step + min_delay + extra, receiver, sender, step))
        for arrival_step, receiver, sender, send_step in queue:
            if arrival_step == step:  # a packet that was overtaken does not replace a newer one
                cache[receiver, sender] = max(send_step, cache.get((receiver, sender), 0))
        ages = {pair: step - send_step for pair, send_step in cache.items()}
        results.append({pair: age for pair, age in ages.items() if age <= max_delay + link_model.CACHE_STEPS})
    return results


def list_entries(inbox, env):
    """Return, for each step, `{(receiver, sender): age}`."""
    age = inbox.age.expand_as(inbox.valid)
    sender = torch.arange(age.shape[3]).expand_as(age) if inbox.sender is None else inbox.sender
    return [
        {(i, int(sender[step, env, i, k])): int(age[step, env, i, k]) for i, k in valid[env].nonzero().tolist()}
        for step, valid in enumerate(inbox.valid)
    ]


@pytest.mark.parametrize("neighbour_count", [None, 4])
@pytest.mark.parametrize("name", LINKS)
def test_caches_equal_an_event_queue(monkeypatch, name, neighbour_count):
    protocol, steps, draws = create_broadcast(**LINKS[name]), create_steps(neighbour_count=neighbour_count), []
    monkeypatch.setattr(link_model, "uniform", lambda *arguments: draws.append(uniform(*arguments)) or draws[-1])
    traffic, count = route_steps(protocol, steps), len(draws) // len(steps[0])
    assert traffic.message_count.equal(steps[0].long()) and traffic.routing.valid.any()
    for env in range(2):
        noise = [[draw[env] for draw in draws[step * count :][:count]] for step in range(len(steps[0]))]
        expected = simulate_event_queue(protocol.link_model.params, index_tree(steps, (slice(None), env)), noise)
        assert list_entries(traffic.routing, env) == expected


def create_single_broadcast(step_count, num_envs, agent_count=3):
    """Agent 0 sends at the first step, and all agents stay alive."""
    alive = torch.ones(step_count, num_envs, agent_count, dtype=torch.bool)
    sent = torch.zeros_like(alive)
    sent[0, :, 0] = True
    return sent, View(None, alive), shift_forward(alive)


def test_message_is_cached_from_its_arrival_until_it_expires():
    cached_count = link_model.CACHE_STEPS + 1
    valid = route_steps(create_broadcast(delay_steps=2), create_single_broadcast(cached_count + 4, 1)).routing.valid
    assert valid[:, 0, 1, 0].tolist() == [False] * 2 + [True] * cached_count + [False] * 2
    assert not valid[:, 0, 0].any()


def test_each_receiver_has_its_own_loss_and_delay():
    protocol = create_broadcast(delay_steps=[1, 3], drop=0.25)
    valid = route_steps(protocol, create_single_broadcast(4, 4000)).routing.valid[..., 1:, 0].float()
    assert_close(valid.mean((1, 2)), torch.tensor([0, 0.25, 0.5, 0.75]), atol=0.02, rtol=0)
    assert_close(valid.prod(2).mean(1), valid.mean((1, 2)).square(), atol=0.03, rtol=0)


def test_max_senders_admits_that_many_and_favors_no_agent():
    sent, view, continues = create_single_broadcast(1, 2000, 5)
    traffic = route_steps(create_broadcast(max_senders=2), (torch.ones_like(sent), view, continues))
    is_admitted = traffic.routing.valid[0].any(1)
    assert (is_admitted.sum(1) == 2).all() and (traffic.message_count == 1).all()
    assert_close(is_admitted.float().mean(0), torch.full((5,), 0.4), atol=0.04, rtol=0)


def test_range_requires_positions():
    with pytest.raises(ParleyError, match=r"channel\.range requires .* positions"):
        route_steps(create_broadcast(range=1.0), create_single_broadcast(1, 1))


def test_bounded_cache_keeps_the_newest_entries(monkeypatch):
    steps = create_steps(12, agent_count=12, neighbour_count=2, send_rate=0.9)
    monkeypatch.setattr(broadcast, "ENTRIES_PER_NEIGHBOUR", 12)
    complete = list_entries(route_steps(create_broadcast(), steps).routing, 0)
    monkeypatch.setattr(broadcast, "ENTRIES_PER_NEIGHBOUR", 2)
    bounded = list_entries(route_steps(create_broadcast(), steps).routing, 0)
    assert bounded != complete
    for kept, entries in zip(bounded, complete, strict=True):
        assert kept.items() <= entries.items()
        for receiver in range(12):
            ages, all_ages = (sorted(age for (i, _), age in part.items() if i == receiver) for part in (kept, entries))
            assert ages == all_ages[:4]


def receive_messages(protocol, inbox, thought, message, substitutes=None):
    past_messages = torch.zeros(message.shape[1], protocol.max_age, *message.shape[2:])
    return protocol(thought, message, substitutes, inbox, past_messages)[0]


@pytest.mark.parametrize("link", [{}, {"delay_steps": 2, "max_senders": 2}], ids=str)
@pytest.mark.parametrize("kind", CHANNELS)
def test_shared_cache_equals_one_cache_for_each_receiver(monkeypatch, kind, link):
    protocol, steps = create_broadcast(kind=kind, **link), create_steps()
    thought, message = torch.randn(30, 2, 5, THOUGHT_SIZE), torch.randn(30, 2, 5, MESSAGE_SIZE, requires_grad=True)
    shared = route_steps(protocol, steps).routing
    monkeypatch.setattr(LinkModel, "is_uniform", lambda *arguments: False)
    separate = route_steps(protocol, steps).routing
    assert (shared.age.shape[2], separate.age.shape[2]) == (1, 5)
    outputs = [receive_messages(protocol, inbox, thought, message) for inbox in (shared, separate)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), message) for output in outputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("neighbour_count", [None, 1])
def test_receiver_reads_exactly_the_messages_in_its_cache(neighbour_count):
    protocol = create_broadcast(delay_steps=[0, 2], drop=0.3)
    inbox = route_steps(protocol, create_steps(12, neighbour_count=neighbour_count, send_rate=0.6)).routing
    thought, message = torch.randn(12, 2, 5, THOUGHT_SIZE), torch.randn(12, 2, 5, MESSAGE_SIZE, requires_grad=True)
    received = receive_messages(protocol, inbox, thought, message)
    for step, entries in enumerate(list_entries(inbox, 1)):
        for receiver in range(5):
            (gradient,) = torch.autograd.grad(received[step, 1, receiver].sum(), message, retain_graph=True)
            expected = sorted([step - age, 1, sender] for (i, sender), age in entries.items() if i == receiver)
            assert gradient.any(3).nonzero().tolist() == expected
            assert expected or not received[step, 1, receiver].any()


@pytest.mark.parametrize("kind", CHANNELS)
def test_empty_cache_gives_zeros_and_substitutes_replace_the_messages_of_others(kind):
    protocol = create_broadcast(kind=kind)
    inbox, thought = route_steps(protocol, create_single_broadcast(1, 2)).routing, torch.randn(1, 2, 3, THOUGHT_SIZE)
    message, substitutes = torch.randn(2, 1, 2, 3, MESSAGE_SIZE)
    actual = receive_messages(protocol, inbox, thought, message, substitutes)
    message[:, :, 0] = substitutes[:, :, 0]
    assert_close(actual, receive_messages(protocol, inbox, thought, message))
    assert not actual[:, :, 0].any() and actual[:, :, 1:].any()
