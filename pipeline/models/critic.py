"""The critic, which only training uses."""

import torch
from torch import Tensor, nn

from pipeline.models.encoders import initialize_orthogonal
from pipeline.models.normalizer import ObservationNormalizer, PopArt


class Critic(nn.Module):
    """Values an agent from its features and its observation.

    A central critic also reads the state, if there is one, and a mean over all agents, so it fits any team size.
    """

    def __init__(self, width: int, observation_size: int, state_size: int, is_central: bool) -> None:
        super().__init__()
        state_size *= is_central
        self.state_normalizer, self.returns = ObservationNormalizer(state_size) if state_size else None, PopArt()
        self.input = nn.Linear(width + state_size + observation_size, width)
        self.hidden, self.output = nn.Linear(width, width), nn.Linear(width, 1)
        self.pooled = nn.Linear(width, width, bias=False) if is_central else None
        initialize_orthogonal(self.input, self.hidden)

    def forward(self, features: Tensor, observation: Tensor, state: Tensor | None, observed: Tensor) -> Tensor:
        """Return standardized values `[T, E, A]`. No gradient reaches `features`, where it would mask the channel's."""
        states = [self.state_normalizer(state).view(*observed.shape, -1)] if self.state_normalizer else []
        own = self.input(torch.cat([features.detach(), *states, observation], -1)).relu_()
        hidden = self.hidden(own)
        if self.pooled is not None:
            weights = observed / observed.sum(-1, keepdim=True).clamp(min=1)
            hidden = hidden + self.pooled((own * weights[..., None]).sum(-2, keepdim=True))
        return self.output(hidden.relu())[..., 0].float()
