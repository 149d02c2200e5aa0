"""The radio: who receives which broadcast, and when. It moves ages only, and never reads a message."""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.config.schema import ChannelParams
from pipeline.envs.contract import View
from pipeline.errors import ParleyError
from pipeline.runtime import uniform

CACHE_STEPS = 6  # for which a receiver keeps a message, after the longest delay
EMPTY = 1000  # an age or a delay that stands for no message


class LinkState(NamedTuple):
    age: Tensor
    """`[E, receiver, sender]`: steps since the cached message was sent."""
    delays: Tensor
    """`[E, D, receiver, sender]`: the delay of the packet that was sent 1 to D steps ago."""


def compute_reachability(view: View, max_distance: float | None) -> Tensor | None:
    """`[..., receiver, sender]`, or None if every agent reaches every other."""
    reachable = None
    if view.neighbours is not None:  # column 0 takes the padding
        matrix = view.alive.new_zeros(*view.alive.shape, view.alive.shape[-1] + 1)
        reachable = matrix.scatter(-1, view.neighbours + 1, True)[..., 1:].mT
    if max_distance is not None:
        if view.positions is None:
            raise ParleyError("channel.range requires an environment that gives positions; set it to null")
        distances = torch.linalg.vector_norm(view.positions[..., None, :] - view.positions[..., None, :, :], dim=-1)
        reachable = distances <= max_distance if reachable is None else reachable & (distances <= max_distance)
    return reachable


class LinkModel:
    def __init__(self, params: ChannelParams) -> None:
        self.configure_link(params)
        self.max_age = self.max_delay + CACHE_STEPS

    def configure_link(self, params: ChannelParams) -> None:
        self.params, (self.min_delay, self.max_delay) = params, params.delay_bounds

    def create_state(self, num_envs: int, agent_count: int, device: torch.device) -> LinkState:
        empty = torch.full((num_envs, 1 + self.max_delay, agent_count, agent_count), EMPTY, device=device).short()
        return LinkState(empty[:, 0], empty[:, 1:])

    def is_uniform(self, view: View, drop: float) -> bool:
        """Whether a packet that gets through reaches all receivers, at the same step."""
        return not drop and self.min_delay == self.max_delay and view.neighbours is None and not self.params.range

    def transmit_packets(
        self, sent: Tensor, view: View, continues: Tensor, state: LinkState, drop: float, generator: torch.Generator
    ) -> LinkState:
        """Advance one step, in which the agents `sent` `[E, A]` broadcast. A new agent starts with an empty cache."""
        reachable = compute_reachability(view, self.params.range)
        if self.params.max_senders:
            sent = self._resolve_collisions(sent, reachable, self.params.max_senders, generator)
        is_other = ~torch.eye(sent.shape[1], dtype=torch.bool, device=sent.device)
        delivered = sent[:, None] & view.alive[..., None] & is_other
        if reachable is not None:
            delivered &= reachable
        if drop:
            delivered &= uniform(generator, *delivered.shape) >= drop
        delay = torch.full_like(state.age, self.min_delay)
        if spread := self.max_delay - self.min_delay:
            delay += (uniform(generator, *delivered.shape) * (spread + 1)).short()

        is_new = ~continues[..., None]
        age, arrival = (state.age + 1).masked_fill(is_new, EMPTY), delay.masked_fill(~delivered, EMPTY)
        delays = state.delays
        if self.max_delay:
            queue = torch.cat([arrival[:, None], delays.masked_fill(is_new[:, None], EMPTY)], 1)
            elapsed = torch.arange(self.max_delay + 1, device=sent.device)[:, None, None]
            arrival, delays = queue.masked_fill(queue != elapsed, EMPTY).amin(1), queue[:, :-1]
        age = age.minimum(arrival)
        return LinkState(age.masked_fill(age > self.max_age, EMPTY), delays)

    @staticmethod
    def _resolve_collisions(sent: Tensor, reachable: Tensor | None, limit: int, generator: torch.Generator) -> Tensor:
        """A packet gets through if fewer than `limit` senders in range drew a higher priority."""
        rank = uniform(generator, *sent.shape).argsort(1)
        precedes = sent[:, None] & (rank[:, None] < rank[..., None])
        return sent & ((precedes if reachable is None else precedes & (reachable | reachable.mT)).sum(2) < limit)
