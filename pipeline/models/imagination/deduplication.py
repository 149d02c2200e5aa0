"""Agents in small worlds often have equal observations, whose rollouts need to be computed only once."""

import random
from functools import cache

import torch
from torch import Tensor

from pipeline.models.encoders import Observation
from pipeline.models.fields import Tokens


def select_observations(observation: Observation, rows: Tensor) -> Observation:
    return {
        name: field._replace(text_index=field.text_index[rows])
        if isinstance(field, Tokens)
        else field.index_select(0, rows)
        for name, field in observation.items()
    }


def find_unique_rows(observation: Observation) -> tuple[Tensor, Tensor]:
    """Return one row `[U]` for each distinct observation, and the inverse indices `[N]`."""
    fields = [field.text_index if isinstance(field, Tokens) else field for field in observation.values()]
    rows = torch.arange(len(fields[0]), device=fields[0].device)
    if torch.compiler.is_exporting() or len(rows) < 2:
        return rows, rows
    # Sorting whole rows is slow, so their bytes are hashed to 64 bits.
    data = torch.cat([field.reshape(len(rows), -1).contiguous().view(torch.uint8) for field in fields], 1)
    keys, inverse = (data * _create_multipliers(data.shape[1], data.device)).sum(1).unique(return_inverse=True)
    return keys.scatter_reduce(0, inverse, rows, "amin", include_self=False), inverse


@cache
def _create_multipliers(count: int, device: torch.device) -> Tensor:
    generator = random.Random(0)
    return torch.tensor([generator.getrandbits(63) | 1 for _ in range(count)], device=device)
