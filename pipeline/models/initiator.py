"""Initiators predict what a message would gain, from what one agent knows. No gradient reaches their inputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

TRACE_DECAYS = (0.5, 0.9, 1.0)
TRACE_RATE, TRACE_LIMIT = 0.4, 1.5  # an event moves a trace by this share of the way to this limit


class Feedback(NamedTuple):
    """What an agent keeps from its previous step. An update reads it as stored data, so time stays parallel."""

    received: Tensor
    features: Tensor
    traces: Tensor
    """They rise with each message that the agent sends, and decay by each of `TRACE_DECAYS`, so that an initiator can
    count its repeats on a lossy link. Then the same for receiving."""
    message: Tensor
    """The last one that it sent."""


class InitiatorOutput(NamedTuple):
    gain: Tensor
    probability: Tensor
    """Of sending under the sampled rule."""
    score: Tensor
    """The further output that `compute_loss` needs."""


class RegretInitiator(nn.Module):
    """Regresses regret as baseline − sent × gain, which makes the gain a low-variance ΔQ under any delay or loss."""

    def __init__(self, thought_size: int, width: int, message_size: int) -> None:
        super().__init__()
        input_size, hidden_size = thought_size + width + 2 * len(TRACE_DECAYS) + 2 * message_size, (width + 1) // 2
        self.network = nn.Sequential(nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 2))
        nn.init.constant_(self.get_parameter("network.2.bias"), 0.5)  # a new initiator expects messages to gain

    def forward(self, thought: Tensor, message: Tensor, feedback: Feedback) -> InitiatorOutput:
        inputs = [thought, feedback.features, feedback.traces, feedback.message, (message - feedback.message).abs()]
        gain, baseline = self.network(torch.cat(inputs, -1).detach()).float().unbind(-1)
        return InitiatorOutput(gain, torch.ones_like(gain), baseline)

    def compute_loss(self, output: InitiatorOutput, sent: Tensor, regret: Tensor) -> Tensor:
        return (output.score - sent * output.gain - regret).square()


class ClassifierInitiator(nn.Module):
    """ATOC's classifier on the thought. Its labels are ΔQ, scaled to [0, 1] by `bounds`."""

    bounds: Tensor

    def __init__(self, thought_size: int, width: int, message_size: int) -> None:
        super().__init__()
        hidden = [nn.Linear(thought_size, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
        self.classifier = nn.Sequential(nn.LayerNorm(thought_size), *hidden, nn.Linear(width, 1))
        self.register_buffer("bounds", torch.zeros(2))

    def forward(self, thought: Tensor, message: Tensor, feedback: Feedback) -> InitiatorOutput:
        logit = self.classifier(thought.detach())[..., 0].float()
        low, high = self.bounds
        return InitiatorOutput(low + logit.sigmoid() * (high - low), logit.sigmoid(), logit)

    def compute_loss(self, output: InitiatorOutput, sent: Tensor, labels: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(output.score, labels, reduction="none")


Initiator = RegretInitiator | ClassifierInitiator
INITIATORS: dict[str, type[Initiator]] = {"regret": RegretInitiator, "value": ClassifierInitiator}
