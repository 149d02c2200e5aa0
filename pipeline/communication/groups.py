"""The `groups` protocol (ATOC: Jiang and Lu, 2018): the members of a group exchange messages within a step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pipeline.communication.channels import CHANNELS, SEED_COUNT
from pipeline.communication.group_formation import form_groups, retain_members
from pipeline.communication.traffic import PADDING_INDEX, Groups, Traffic
from pipeline.config.schema import ChannelParams, GroupParams
from pipeline.envs.contract import View
from pipeline.runtime import uniform
from pipeline.trees import find_rows, select_rows, tree_map


class GroupState(NamedTuple):
    members: Tensor
    """`[E, A, K]`"""
    step: Tensor
    """`[E]`: steps since the episode began."""


class GroupBatch(NamedTuple):
    """G groups that can run in one call of the channel."""

    rows: Tensor
    """`[G, K]`: the members, as rows of the flattened `[T, E, A]`."""
    present: Tensor
    """`[G, K]`"""
    seed: Tensor | None


class GroupExchange(nn.Module):
    has_static_shapes = False
    max_age = 0

    def __init__(
        self, channel: ChannelParams, params: GroupParams, message_size: int, quantize: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.channel, self.channel_params = CHANNELS[channel.kind](message_size, channel), channel
        self.params, self.is_parallel = params, params.schedule == "parallel"
        self.received_size, self.quantize = message_size, quantize

    def create_state(self, num_envs: int, agent_count: int, device: torch.device) -> GroupState:
        size = min(self.params.bandwidth + 1, agent_count)
        members = torch.full((num_envs, agent_count, size), PADDING_INDEX, device=device)
        return GroupState(members, members.new_zeros(num_envs))

    def route_messages(
        self, sent: Tensor, view: View, continues: Tensor, state: GroupState, drop: float, generator: torch.Generator
    ) -> tuple[Traffic, GroupState]:
        """One step, `[E, A, ...]`. Agents initiate every `hold` steps."""
        step = (state.step + 1) * continues.any(1)
        is_forming = (step % self.params.hold == 0)[:, None]
        sent = sent & is_forming
        members = form_groups(sent, view, state.members.shape[2], self.channel_params.range, generator)
        if self.params.hold > 1:
            members = torch.where(is_forming[..., None], members, retain_members(state.members, view.alive & continues))
        lost = (uniform(generator, *members.shape) < drop) & (members != PADDING_INDEX) if drop else None
        is_seeded = self.channel_params.initial_state == "random"
        seed = (uniform(generator, *sent.shape) * SEED_COUNT).long() if is_seeded else None
        return Traffic(sent, self._count_messages(sent, members), Groups(members, lost, seed)), GroupState(
            members, step
        )

    def forward(
        self, thought: Tensor, message: Tensor, substitutes: Tensor | None, groups: Groups, past_messages: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the output of an agent's last group, or in the parallel schedule their mean, or zeros."""
        padding_row = message[..., 0].numel()  # takes the outputs of absent members
        values = pad(message.flatten(0, 2), (0, 0, 0, 1))
        counts = torch.zeros_like(values[:, :1])
        for batch in self._schedule_groups(groups):
            inputs = values[batch.rows] if self.is_parallel else self.quantize(values[batch.rows])
            outputs = self._integrate_messages(inputs, substitutes, batch).flatten(0, 1).float()
            rows = batch.rows.masked_fill(~batch.present, padding_row).flatten()
            counts.index_add_(0, rows, counts.new_ones(len(rows), 1))
            if self.is_parallel:
                values = torch.zeros_like(values).index_add(0, rows, outputs) / counts.clamp(min=1)
            else:
                values = values.index_copy(0, rows, outputs)
        return (values * (counts > 0))[:padding_row].view_as(message), past_messages

    def _count_messages(self, sent: Tensor, members: Tensor) -> Tensor:
        """A member transmits once for each group, or once for all in the parallel schedule, where nothing changes.

        In a one-way channel, that is its acknowledgement. An initiator pays for its request even if nobody is in range.
        """
        slots = members.flatten(1) + 1  # column 0 takes the padding
        counts = slots.new_zeros(len(slots), sent.shape[1] + 1).scatter_add(1, slots, torch.ones_like(slots))[:, 1:]
        counts = counts + (sent & (members[..., 0] == PADDING_INDEX))
        return counts.clamp(max=1) if self.is_parallel else counts

    def _integrate_messages(self, inputs: Tensor, substitutes: Tensor | None, batch: GroupBatch) -> Tensor:
        present = None if batch.present.all() else batch.present
        if substitutes is None:
            return self.channel(inputs, present, batch.seed)
        size = inputs.shape[1]  # each member gets its own version of the group, in which the others are substituted
        is_own = torch.eye(size, dtype=torch.bool, device=inputs.device)[:, None, :, None]
        versions = torch.where(is_own, inputs, substitutes.flatten(0, 2)[batch.rows]).flatten(0, 1)
        outputs = self.channel(versions, *tree_map(lambda part: torch.cat([part] * size), (present, batch.seed)))
        return outputs.unflatten(0, (size, -1)).diagonal(dim1=0, dim2=2).mT

    def _schedule_groups(self, groups: Groups) -> list[GroupBatch]:
        """Split the groups that exchange anything into batches, each of which depends only on earlier ones."""
        agent_count, present = groups.members.shape[2], groups.members != PADDING_INDEX
        if groups.lost is not None:
            present &= ~groups.lost
        initiators = find_rows((present.sum(3) > 1) & (present[..., 0] | (not self.channel.is_one_way)))
        members, present, seed = select_rows((groups.members, present, groups.seed), initiators, 3)
        if not len(members):
            return []
        env = initiators // agent_count
        batch = GroupBatch(env[:, None] * agent_count + members.clamp(min=0), present, seed)
        if not self.is_parallel:
            depths, order = _compute_depths(batch, groups.members[..., 0].numel()).sort(stable=True)
            return [select_rows(batch, rows, 1) for rows in order.split(depths.bincount().tolist())]
        if self.channel.is_unordered and members.shape[1] == agent_count and present.all():  # all groups are the same
            batch = select_rows(batch, find_rows(env.diff(prepend=env.new_full((1,), -1)) > 0), 1)
        return [batch]


def _compute_depths(batch: GroupBatch, row_count: int) -> Tensor:
    """`[G]`: the number of batches that each group waits for. It runs once it is the earliest of all its members."""
    slots = batch.rows.masked_fill(~batch.present, row_count)
    depths, earliest = torch.zeros_like(slots[:, 0]), slots.new_empty(row_count + 1)
    waiting = torch.arange(len(slots), device=slots.device)
    while len(waiting):
        rows, ranks = slots[waiting], waiting[:, None].expand(-1, slots.shape[1])
        earliest.scatter_reduce_(0, rows.flatten(), ranks.flatten(), "amin", include_self=False)
        waiting = waiting[((earliest[rows] != ranks) & (rows != row_count)).any(1)]
        depths[waiting] += 1
    return depths
