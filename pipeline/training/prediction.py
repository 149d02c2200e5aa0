"""Self-supervised targets. They train the memories and the channel at every step, before a message earns a reward."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss, pad

from pipeline.communication.link_model import compute_reachability
from pipeline.estimators import accumulate_backward
from pipeline.models.normalizer import compute_mean, standardize
from pipeline.models.team import Team
from pipeline.training.collector import Rollout
from pipeline.training.segment import Segment

FUTURE_DISCOUNT = 0.8
REWARD_DISCOUNT = 0.5
FULL_WEIGHT_ERROR = 0.5  # the unexplained share of the reward's variance at which its term has weight 1


class PredictionTargets(NamedTuple):
    future: Tensor
    """The discounted mean of the agent's next observations."""
    teammates: Tensor | None
    """The sum of the current observations of the teammates that reach it, at unit variance."""
    reward: Tensor
    """Its own discounted near-term reward, standardized."""


def compute_prediction_targets(team: Team, rollout: Rollout) -> PredictionTargets:
    segment, observation = rollout.segment, rollout.observation
    active = segment.active[..., None]
    has_next = active & ~segment.terminated[..., None]
    # A row without an action bootstraps from the prediction, and a terminated agent keeps its last observation.
    terms = torch.where(active, observation, team.future_head(rollout.features))
    terms = torch.where(has_next, (1 - FUTURE_DISCOUNT) * observation.roll(-1, 0), terms)
    future = accumulate_backward(terms, FUTURE_DISCOUNT * has_next)
    reward = standardize(accumulate_backward(segment.reward, REWARD_DISCOUNT * has_next[..., 0]), segment.active)

    has_teammate_term = team.config.gate in ("always", "random")  # under a learned gate, the teacher takes its place
    teammates = _sum_teammates(team, segment, observation) if has_teammate_term else None
    return PredictionTargets(future, teammates, reward)


def _sum_teammates(team: Team, segment: Segment, observation: Tensor) -> Tensor:
    """Only those in range count: the others cannot be predicted, and their error would mask the policy's gradient."""
    active, reachable = segment.active[..., None], compute_reachability(segment.view, team.config.channel.range)
    live = observation * active
    if reachable is None:
        return (live.sum(2, keepdim=True) - live) * (active.sum(2, keepdim=True) - 1).clamp(min=1).rsqrt()
    is_other = ~torch.eye(active.shape[2], dtype=torch.bool, device=active.device)
    weights = (reachable & is_other & active.mT).float()
    return weights @ live * weights.sum(3, keepdim=True).clamp(min=1).rsqrt()


def compute_prediction_loss(
    team: Team, features: Tensor, action: Tensor, active: Tensor, targets: PredictionTargets, decay: Tensor
) -> Tensor:
    """`[T, E, A]`. The weight of the teammates' term decays to zero, so that messages end up serving the task.

    The reward's term fades as the reward becomes predictable. It then has nothing left to teach the channel, and its
    gradient noise would mask the weaker terms.
    """
    action_features = pad(team.action_head.encode_actions(action), (0, 1), value=1.0)
    loss = ((team.reward_head(features) * action_features).sum(-1) - targets.reward).square()
    loss = loss * (compute_mean(loss.detach(), active) / FULL_WEIGHT_ERROR).clamp(max=1).square()
    loss = loss + _compute_error(team.future_head(features), targets.future) / 2
    if targets.teammates is not None:
        loss = loss + decay / 2 * _compute_error(team.teammate_head(features), targets.teammates)
    return loss


def _compute_error(predicted: Tensor, expected: Tensor) -> Tensor:
    return mse_loss(predicted, expected, reduction="none").sum(-1) / expected.shape[-1]
