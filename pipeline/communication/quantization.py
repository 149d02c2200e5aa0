"""From a thought to a message of `channel.message_bits` bits (finite scalar quantization: Mentzer et al., 2023)."""

import math

import torch
from torch import Tensor, nn

from pipeline.config.schema import ChannelParams
from pipeline.models.encoders import initialize_orthogonal


def distribute_bits(bit_count: int) -> list[int]:
    """Return the bits of each number: 2, or up to 8 where that would make more than 32 numbers."""
    size = min(math.ceil(bit_count / 2), max(32, math.ceil(bit_count / 8)))
    return [bit_count // size + (index < bit_count % size) for index in range(size)]


class MessageEncoder(nn.Module):
    max_level: Tensor | None
    """`[M]`: each number is one of `max_level` + 1 equidistant values in [−1, 1]. None for float32 numbers."""

    def __init__(self, thought_size: int, params: ChannelParams) -> None:
        super().__init__()
        self.bits = distribute_bits(params.message_bits) if params.message_bits else []
        size = len(self.bits) or params.message_size
        self.size = size or thought_size
        self.bit_count = params.message_bits or 32 * self.size
        self.projection = nn.Linear(thought_size, size) if size else nn.Identity()
        initialize_orthogonal(self.projection)
        max_level = torch.tensor([2.0**bits - 1 for bits in self.bits], device="cpu") if self.bits else None
        self.register_buffer("max_level", max_level, persistent=False)

    def forward(self, thought: Tensor) -> Tensor:
        message = self.projection(thought).float()
        return message if self.max_level is None else self._round(message.tanh(), self.max_level)

    def quantize(self, values: Tensor) -> Tensor:
        """Return the nearest message."""
        return values if self.max_level is None else self._round(values.clamp(-1, 1), self.max_level)

    @staticmethod
    def _round(values: Tensor, max_level: Tensor) -> Tensor:
        """The gradient passes straight through."""
        half = max_level / 2
        rounded = torch.addcmul(half, values.detach(), half).round() / half - 1
        return rounded + (values - values.detach()) if values.requires_grad else rounded
