"""Messages, and the channels of the `groups` protocol."""

import math

import pytest
import torch
from torch.testing import assert_close

from pipeline.communication.channels import CHANNELS
from pipeline.communication.group_formation import form_groups
from pipeline.communication.groups import GroupExchange
from pipeline.communication.lstm import BidirectionalLstm
from pipeline.communication.quantization import MessageEncoder
from pipeline.communication.traffic import PADDING_INDEX, Groups
from pipeline.config.schema import ChannelParams, GroupParams
from pipeline.envs.contract import View
from pipeline.trees import index_tree

SIZE = 6
VARIANTS = [{"kind": kind} for kind in CHANNELS] + [{"layers": [4, 3], "kind": "lstm", "initial_state": "random"}]


def create_exchange(schedule="sequential", quantize=lambda values: values, **channel):
    params = ChannelParams(**{"kind": "lstm", "protocol": "groups"} | channel)
    return GroupExchange(params, GroupParams(schedule=schedule), SIZE, quantize)


def run_exchange(exchange, messages, groups, substitutes=None):
    """One step, `[E, A, ...]`."""
    return exchange(None, *index_tree((messages, substitutes, groups), None), None)[0][0]


def run_reference_exchange(exchange, messages, groups):
    """One call of the channel for each group, on only the members that are present."""
    integrated, channel = [], exchange.channel
    for env, initial in enumerate(messages):
        current, received = list(initial), [[] for _ in initial]
        for initiator, group in enumerate(groups.members[env].tolist()):
            lost = [False] * len(group) if groups.lost is None else groups.lost[env, initiator]
            members = [member for index, member in enumerate(group) if member != PADDING_INDEX and not lost[index]]
            if len(members) < 2 or (channel.is_one_way and members[0] != initiator):
                continue
            inputs = torch.stack([(initial if exchange.is_parallel else current)[member] for member in members])
            seed = None if groups.seed is None else groups.seed[env, initiator, None]
            for member, output in zip(members, channel(inputs[None], None, seed)[0], strict=True):
                current[member] = output
                received[member].append(output)
        for outputs in received:
            used = outputs if exchange.is_parallel else outputs[-1:]
            integrated.append(torch.stack(used).mean(0) if used else 0 * initial[0])
    return torch.stack(integrated).view_as(messages)


def create_pairs(*pairs, num_envs=1):
    members = torch.full((num_envs, 6, 2), PADDING_INDEX)
    for pair in pairs:
        members[:, pair[0]] = torch.tensor(pair)
    return Groups(members)


def record_batch_sizes(exchange):
    sizes = []
    exchange.channel.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    return sizes


@pytest.mark.parametrize("drop", [0, 0.25])
@pytest.mark.parametrize("schedule", ["sequential", "parallel"])
@pytest.mark.parametrize("channel", VARIANTS, ids=str)
def test_batched_groups_equal_a_loop_in_values_and_gradients(channel, schedule, drop):
    exchange, messages = create_exchange(schedule, **channel), torch.randn(4, 9, SIZE, requires_grad=True)
    view = View(None, torch.ones(4, 9, dtype=torch.bool), positions=torch.rand(4, 9, 2))
    members = form_groups(torch.rand(4, 9) < 0.5, view, 4, 0.45, torch.Generator())
    groups = Groups(members, torch.rand(members.shape) < drop, torch.randint(99, (4, 9)))
    actual, expected = run_exchange(exchange, messages, groups), run_reference_exchange(exchange, messages, groups)
    assert_close(actual, expected)
    weights, inputs = torch.randn_like(actual), [messages, *exchange.parameters()]
    assert_close(*(torch.autograd.grad(output, inputs, weights) for output in (actual, expected)), atol=1e-4, rtol=1e-4)


def test_lstm_skips_absent_members():
    lstm, inputs, state = BidirectionalLstm(5, 3), torch.randn(1, 5, 5), torch.randn(2, 2, 1, 3)
    present = torch.tensor([False, True, False, True, False])
    assert_close(lstm(inputs, present[None], state)[:, present], lstm.lstm(inputs[:, present], tuple(state))[0])


def test_only_existing_groups_are_computed_and_independent_ones_share_a_call():
    sizes = record_batch_sizes(exchange := create_exchange())
    run_exchange(exchange, torch.randn(10, 6, SIZE), create_pairs([0, 1], [1, 2], [3, 4], num_envs=10))
    assert not run_exchange(exchange, torch.randn(10, 6, SIZE), create_pairs(num_envs=10)).any()
    assert sizes == [20, 10]


@pytest.mark.parametrize(("schedule", "expected"), [("sequential", [1, 1, 1]), ("parallel", [1, 1.5, 2])])
def test_message_crosses_two_groups_only_in_the_sequential_schedule(schedule, expected):
    messages, exchange = torch.arange(1.0, 7).view(1, 6, 1), create_exchange(schedule, kind="relay")
    assert run_exchange(exchange, messages, create_pairs([0, 1], [1, 2])).flatten().tolist() == [*expected, 0, 0, 0]


def test_forwarded_thought_is_quantized_again():
    encoder, inputs = MessageEncoder(3, ChannelParams(message_bits=2 * SIZE)), []
    exchange = create_exchange(quantize=encoder.quantize)
    exchange.channel.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    run_exchange(exchange, encoder(torch.randn(1, 6, 3)), create_pairs([0, 1], [1, 2]))
    assert len(inputs) == 2 and all(values.equal(encoder.quantize(values)) for values in inputs)


@pytest.mark.parametrize("kind", CHANNELS)
def test_no_state_leaks_from_one_group_to_the_next(kind):
    exchange, messages = create_exchange(kind=kind), torch.randn(1, 6, SIZE)
    both, second = (run_exchange(exchange, messages, create_pairs(*pairs)) for pairs in ([[0, 1], [3, 4]], [[3, 4]]))
    assert_close(both[0, 3:], second[0, 3:])


def test_substitutes_replace_all_messages_but_the_receivers_own():
    exchange, (messages, substitutes) = create_exchange(), torch.randn(2, 2, 6, SIZE)
    groups = create_pairs([0, 1], num_envs=2)
    actual = run_exchange(exchange, messages, groups, substitutes)
    for receiver in (0, 1):
        mixed = substitutes.clone()
        mixed[:, receiver] = messages[:, receiver]
        assert_close(actual[:, receiver], run_exchange(exchange, mixed, groups)[:, receiver])


@pytest.mark.parametrize("kind", ["mean", "attention"])
def test_identical_unordered_groups_are_computed_once(kind):
    exchange, messages, opens = create_exchange("parallel", kind=kind), torch.randn(8, 4, SIZE), torch.rand(8, 4) < 0.5
    groups = Groups(form_groups(opens, View(None, torch.ones_like(opens)), 4, None, torch.Generator()))
    expected, sizes = run_reference_exchange(exchange, messages, groups), record_batch_sizes(exchange)
    assert_close(run_exchange(exchange, messages, groups), expected)
    assert sizes == [opens.any(1).sum()] and sizes[0] < opens.sum()


@pytest.mark.parametrize("bit_count", [1, 2, 3, 4, 7, 32, 65, 256, 259])
def test_quantized_message_has_exactly_message_bits(bit_count):
    encoder = MessageEncoder(8, ChannelParams(message_bits=bit_count))
    thoughts = torch.randn(20000, 8) * torch.logspace(-1, 1, 20000)[:, None]
    messages = encoder(thoughts)
    assert math.prod(len(column.unique()) for column in messages.T) == 2**bit_count == 2**encoder.bit_count
    with torch.no_grad():
        assert encoder(thoughts).equal(messages) and encoder.quantize(messages).equal(messages)


def test_gradient_passes_straight_through_the_rounding():
    encoder, thoughts = MessageEncoder(8, ChannelParams(message_bits=6)), torch.randn(5, 8, requires_grad=True)
    outputs = encoder(thoughts), encoder.projection(thoughts).tanh()
    assert_close(*(torch.autograd.grad(output.sum(), thoughts) for output in outputs))


@pytest.mark.parametrize(("message_size", "expected"), [(3, 3), (None, 8)])
def test_float_message_has_32_bits_for_each_number(message_size, expected):
    encoder = MessageEncoder(8, ChannelParams(message_bits=None, message_size=message_size))
    assert encoder(torch.randn(5, 8)).shape == (5, expected) and encoder.bit_count == 32 * expected
