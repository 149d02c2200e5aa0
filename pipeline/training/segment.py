"""A segment of consecutive steps from each environment, and the targets that are computed from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.communication.traffic import Traffic
from pipeline.envs.contract import View


class Segment(NamedTuple):
    """Tensors are `[T + 1, E, A, ...]`. The last row only supplies the value to bootstrap from.

    In the row after its truncation, an agent is not `alive`, and `view` and `value` hold its final observation.
    Stored rollouts are segments too, with one whole episode in each environment.
    """

    view: View
    continues: Tensor
    """The agent acted in the previous row and was not terminated, so it keeps its carry."""
    traffic: Traffic | None
    """None for logs that record no communication under the team's protocol."""
    action: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    log_prob: Tensor | None
    value: Tensor | None

    @property
    def active(self) -> Tensor:
        """Where an action was applied."""
        return torch.cat([self.view.alive[:-1], torch.zeros_like(self.view.alive[-1:])])

    @property
    def episode_lengths(self) -> Tensor:
        """`[E]`, for whole episodes: the steps until the last agent has acted."""
        return (self.view.alive.any(2).flip(0).cumsum(0) > 0).sum(0)


class Targets(NamedTuple):
    """`[T + 1, E, A]` each. The names are the columns of the advantages' Parquet files."""

    advantage: Tensor
    baseline: Tensor
    critic_target: Tensor
    """The estimated return."""
    baseline_target: Tensor
    reference_log_prob: Tensor
    """The denominator of PPO's ratio."""


def shift_forward(mask: Tensor) -> Tensor:
    """Give each row the values of the previous one, and the first row zeros."""
    return torch.cat([torch.zeros_like(mask[:1]), mask[:-1]])
