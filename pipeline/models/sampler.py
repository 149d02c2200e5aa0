"""The one sampler of discrete actions: seeded, batched, and exact about masks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.runtime import is_satisfied, uniform


def sample_classes(
    logits: Tensor | None,
    branches: Sequence[int],
    noise: Tensor | torch.Generator,
    *,
    mask: Tensor | None = None,
    sample_count: int = 1,
) -> Tensor:
    """Draw `[N, sample_count, branches]` classes from `[N, sum(branches)]` logits.

    The result is the first class whose cumulative weight exceeds uniform × total, so a class of weight zero is never
    drawn. `noise` is a generator, or the uniform numbers themselves, one for each draw.
    """
    if logits is None or not logits.is_floating_point():
        raise ValueError(f"logits must be floats, not {None if logits is None else logits.dtype}")
    if logits.ndim != 2 or logits.shape[1] != sum(branches):
        raise ValueError(f"logits must be [N, {sum(branches)}] for these branches, not {list(logits.shape)}")
    shape = (len(logits), sample_count, len(branches))
    uniforms = noise if isinstance(noise, Tensor) else uniform(noise, *shape)
    if uniforms.shape != shape:
        raise ValueError(f"noise must be {list(shape)}, one number for each draw, not {list(uniforms.shape)}")
    if mask is not None:
        if mask.shape != logits.shape:
            raise ValueError(f"mask must be {list(logits.shape)}, like logits, not {list(mask.shape)}")
        logits = logits.masked_fill(~mask, -torch.inf)
    classes = []
    for branch, draws in zip(logits.T.split(list(branches)), uniforms.unbind(2), strict=True):
        totals = (branch - branch.amax(0)).exp_().cumsum(0)[..., None]
        if not torch.compiler.is_exporting() and not is_satisfied(totals[-1].sum() >= 0):
            raise ValueError("logits hold NaN, or a row allows no action")
        classes.append((totals[:-1] <= draws * totals[-1]).sum(0))
    return torch.stack(classes, 2)
