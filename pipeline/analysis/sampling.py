"""Bounded samples of a team's messages and predicted gains. Recording a step reads nothing from the device."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipeline.runtime import uniform
from pipeline.training.episodes import EpisodeStep
from pipeline.trees import concatenate_trees, find_rows, select_rows

MAX_MESSAGES, MAX_GAINS = 2048, 2**15
MAX_ORDER = 2**56


class Reservoir:
    """At most `capacity` rows of a tree of tensors, among those with the highest integer priority.

    They are those with the highest `order`. By default it is drawn from `generator`, which gives a uniform sample.
    """

    def __init__(self, capacity: int, generator: torch.Generator | None = None) -> None:
        self.capacity, self.generator = capacity, generator
        self.parts: list[tuple[Tensor, Any]] = []

    def add_rows(self, rows: Any, priorities: Tensor, order: Tensor | None = None) -> None:
        """`order` holds integers whose magnitude is below `MAX_ORDER`."""
        if order is None:
            assert self.generator is not None
            order = torch.randint(MAX_ORDER, priorities.shape, generator=self.generator, device=priorities.device)
        self.parts.append(((2 * priorities + 1) * MAX_ORDER + order, rows))
        if sum(len(keys) for keys, _ in self.parts) > 4 * self.capacity:
            self.parts = [self._select_top_rows()]

    def read_rows(self, priority: int | None = None) -> Any:
        """Return the rows that have `priority`, by default the highest, in descending order."""
        keys, rows = self._select_top_rows()
        priorities = keys // (2 * MAX_ORDER)
        return select_rows(rows, find_rows(priorities == (priorities[0] if priority is None else priority)), 1)

    def _select_top_rows(self) -> tuple[Tensor, Any]:
        keys, rows = concatenate_trees(self.parts)
        keys, indices = keys.topk(min(self.capacity, len(keys)))
        return keys, select_rows(rows, indices, 1)


class TrafficSample:
    """`record_step` is an `on_step` callback, and `draw_messages` the `substitute` of the `swapped` control."""

    def __init__(self, roles: dict[str, Tensor], generator: torch.Generator) -> None:
        self.pools = [(slots, Reservoir(MAX_MESSAGES, generator)) for slots in roles.values()]
        self.gains, self.generator = Reservoir(MAX_GAINS, generator), generator
        self.send_count = self.message_count = torch.zeros((), dtype=torch.long, device=generator.device)

    def record_step(self, record: EpisodeStep) -> None:
        """A role that never transmits contributes the messages that its live agents encoded but did not send."""
        output, alive = record.output, record.view.alive.long()
        sent, message_count, _ = output.traffic
        self.send_count, self.message_count = self.send_count + sent.sum(), self.message_count + message_count.sum()
        if output.initiator is not None:
            self.gains.add_rows(output.initiator.gain.flatten(), alive.flatten())
        priorities = alive + (message_count > 0)
        for slots, pool in self.pools:
            pool.add_rows(output.message[:, :, slots].flatten(0, 2), priorities[..., slots].flatten())

    def convert_to_send_rate(self, message_rate: float) -> float:
        """A broadcast is one message, but a group costs several."""
        return message_rate * (int(self.send_count) or 1) / (int(self.message_count) or 1)

    def draw_messages(self, messages: Tensor) -> Tensor:
        """Replace each of `messages` `[T, E, A, M]` with a recorded message of the same role."""
        result, noise = torch.empty_like(messages), uniform(self.generator, *messages.shape[:3])
        for slots, rows in self._role_messages:
            result[:, :, slots] = rows[(noise[..., slots] * len(rows)).long()].to(result.dtype)
        return result

    @cached_property
    def _role_messages(self) -> list[tuple[Tensor, Tensor]]:
        return [(slots, pool.read_rows()) for slots, pool in self.pools]
