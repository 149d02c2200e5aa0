"""Gates decide who sends, from each agent's own initiator and its own uniform number. Tensors are `[1, E, A]`."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.models.initiator import InitiatorOutput

PredictGain = Callable[[], InitiatorOutput]
"""Runs the initiator, which not every gate needs."""
Gate = Callable[[PredictGain, Tensor], Tensor]


def never(predict_gain: PredictGain, noise: Tensor) -> Tensor:
    return torch.zeros_like(noise, dtype=torch.bool)


def always(predict_gain: PredictGain, noise: Tensor) -> Tensor:
    return torch.ones_like(noise, dtype=torch.bool)


def create_random_gate(rate: float | Tensor) -> Gate:
    return lambda predict_gain, noise: noise < rate


def create_threshold_gate(threshold: float | Tensor) -> Gate:
    return lambda predict_gain, noise: predict_gain().gain > threshold


def create_sampled_gate(threshold: Tensor) -> Gate:
    return lambda predict_gain, noise: (predict_gain().gain > threshold) & (noise < predict_gain().probability)


def create_varied_gate(rate: Tensor) -> Gate:
    """A random gate whose rate differs between environments, so that a team trains on much and little traffic."""

    def gate(predict_gain: PredictGain, noise: Tensor) -> Tensor:
        offsets = (2 * torch.arange(noise.shape[1], device=noise.device) + 1) / noise.shape[1] - 1
        return noise < rate + torch.minimum(rate, 1 - rate) * offsets[:, None]

    return gate


def add_exploration(gate: Gate, share: Tensor, rate: Tensor) -> Gate:
    """Replace `share` of the decisions with random ones at `rate`, so that the initiator sees both outcomes."""
    return lambda predict_gain, noise: torch.where(
        noise < share, noise < share * rate, gate(predict_gain, (noise - share) / (1 - share))
    )
