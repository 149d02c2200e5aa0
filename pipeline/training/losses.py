"""Policy losses for each row, from the action's log-probability, its reference, and its standardized advantage."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.config.schema import TrainParams

MAX_LOG_RATIO = 10.0  # an action that was very unlikely under the logging policy must not overflow
MAX_LOG_WEIGHT = 3.0


def compute_ppo_loss(log_prob: Tensor, reference: Tensor, advantage: Tensor, params: TrainParams) -> Tensor:
    """The clipped surrogate (Schulman et al., 2017)."""
    ratio = (log_prob - reference).clamp(max=MAX_LOG_RATIO).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - params.clip, 1 + params.clip) * advantage)


def compute_policy_gradient_loss(log_prob: Tensor, reference: Tensor, advantage: Tensor, params: TrainParams) -> Tensor:
    return -log_prob * advantage


def compute_imitation_loss(log_prob: Tensor, reference: Tensor, advantage: Tensor, params: TrainParams) -> Tensor:
    """Advantage-weighted regression (Peng et al., 2019), which needs no behavior policy."""
    return -log_prob * (advantage / params.temperature).clamp(max=MAX_LOG_WEIGHT).exp()


Loss = Callable[[Tensor, Tensor, Tensor, TrainParams], Tensor]
LOSSES: dict[str, Loss] = {
    "ppo": compute_ppo_loss,
    "policy_gradient": compute_policy_gradient_loss,
    "imitation": compute_imitation_loss,
}
