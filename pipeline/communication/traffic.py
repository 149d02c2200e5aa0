"""The record of who sent and who received, without the messages, which an update recomputes."""

from typing import NamedTuple

import torch
from torch import Tensor

PADDING_INDEX = -1


class Inbox(NamedTuple):
    """The K entries of each receiver's message cache, under the `broadcast` protocol."""

    age: Tensor
    """`[T, E, R, K]`: steps since each entry was sent. R is A, or 1 if all receivers have the same entries."""
    sender: Tensor | None
    """`[T, E, R, K]`, or None if entry k is from agent k."""
    valid: Tensor
    """`[T, E, A, K]`: the entries that each receiver holds."""


class Groups(NamedTuple):
    """The groups of the `groups` protocol, each in its initiator's row."""

    members: Tensor
    """`[T, E, A, K]`: the initiator, then its collaborators from near to far, then `PADDING_INDEX`."""
    lost: Tensor | None = None
    """`[T, E, A, K]`: the members whose message was lost."""
    seed: Tensor | None = None
    """`[T, E, A]`: selects the channel's random initial state."""


class Traffic(NamedTuple):
    sent: Tensor
    """`[T, E, A]`: the agent's gate opened, so it broadcast or it initiated a group."""
    message_count: Tensor
    """`[T, E, A]`: the messages that the agent transmitted, received or not."""
    routing: Inbox | Groups | None
    """None if no agent ever sends."""

    def compute_matrix(self, max_age: int = 0) -> Tensor:
        """`[T, E, A, A]`: row i marks the members of agent i's group, or the agents that hold its recent message."""
        agent_count = self.sent.shape[2]
        matrix = self.sent.new_zeros(*self.sent.shape, agent_count + 1)  # column 0 takes the padding
        if isinstance(self.routing, Groups):
            return matrix.scatter(3, self.routing.members + 1, True)[..., 1:]
        if self.routing is None:
            return matrix[..., 1:]
        age, sender, valid = self.routing
        sender = torch.arange(agent_count, device=age.device) if sender is None else sender
        return matrix.scatter(3, (sender + 1) * (valid & (age <= max_age)), True)[..., 1:].mT
