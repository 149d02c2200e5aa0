"""The sequential LSTM channel, forward and backward, against one batched call for each agent."""

import timeit

import torch
from torch import Tensor, nn

from pipeline.communication.group_formation import form_groups
from pipeline.communication.groups import GroupExchange
from pipeline.communication.traffic import PADDING_INDEX, Groups
from pipeline.config.schema import ChannelParams, GroupParams
from pipeline.envs.contract import View
from pipeline.runtime import configure_process

NUM_ENVS, AGENT_COUNT, WIDTH, GROUP_SIZE = 256, 50, 128, 4


def run_agent_by_agent(lstm: nn.LSTM, thoughts: Tensor, members: Tensor) -> Tensor:
    """Torch's own LSTM runs on all environments, and a mask keeps the result where the agent initiated."""
    for group in members.unbind(1):
        index = group.clamp(min=0)[..., None].expand(-1, -1, WIDTH)
        inputs = thoughts.gather(1, index)
        thoughts = thoughts.scatter(1, index, torch.where(group[:, :1, None] != PADDING_INDEX, lstm(inputs)[0], inputs))
    return thoughts


def measure_seconds(rate: float, repeat_count: int = 7) -> tuple[float, float]:
    """Return the shortest duration of the protocol and of the loop, which alternate."""
    configure_process("cpu")
    torch.manual_seed(0)
    view = View(None, torch.ones(NUM_ENVS, AGENT_COUNT).bool(), positions=torch.rand(NUM_ENVS, AGENT_COUNT, 2))
    members = form_groups(torch.rand(NUM_ENVS, AGENT_COUNT) < rate, view, GROUP_SIZE, None, torch.Generator())
    params = ChannelParams(kind="lstm", layers=[WIDTH // 2]), GroupParams(schedule="sequential")
    protocol = GroupExchange(*params, WIDTH, nn.Identity())
    lstm = nn.LSTM(WIDTH, WIDTH // 2, bidirectional=True, batch_first=True)
    thoughts = torch.randn(1, NUM_ENVS, AGENT_COUNT, WIDTH, requires_grad=True)
    functions = [
        lambda: protocol(thoughts, thoughts, None, Groups(members[None]), thoughts)[0].sum().backward(),
        lambda: run_agent_by_agent(lstm, thoughts[0], members).sum().backward(),
    ]
    durations = [[timeit.timeit(function, number=1) for function in functions] for _ in range(repeat_count)]
    return min(pair[0] for pair in durations), min(pair[1] for pair in durations)
