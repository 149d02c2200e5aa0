"""Running scales of inputs and returns, so that learning does not depend on their units."""

import torch
from torch import Tensor, nn

SAMPLE_COUNT = 1024
SAMPLE_STRIDE = 2654435761  # a prime near 2³² / φ, so that the samples cover all steps, environments and agents
OUTLIER_DEVIATIONS = 6.0
MIN_RATE = 0.005


def compute_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the `values` at which `mask` is true, or 0 if there are none."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def compute_moments(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation under `mask`. A deviation that is only rounding error is 0."""
    mean = compute_mean(values, mask)
    deviation = compute_mean((values - mean).square(), mask).sqrt()
    return mean, deviation * (deviation > 1e-6 * mean.abs())


def invert_scale(scale: Tensor) -> Tensor:
    """1 / `scale`, and 0 where it is 0: a value that has never varied carries no information."""
    return torch.where(scale > 0, 1 / scale, 0)


def standardize(values: Tensor, mask: Tensor, moments: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """`moments` default to those of `values` under `mask`."""
    mean, deviation = moments or compute_moments(values, mask)
    return (values - mean) * invert_scale(deviation) * mask


class ObservationNormalizer(nn.Module):
    """Centers and scales each of `size` numbers, and clips the result to ±`limit`. Only `update` changes it."""

    mean: Tensor
    scale: Tensor
    limit: Tensor
    batch_count: Tensor

    def __init__(self, size: int, scale: float = 1) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", torch.zeros(size, dtype=torch.double))
        self.register_buffer("scale", torch.full((size,), float(scale)))
        self.register_buffer("limit", torch.tensor(OUTLIER_DEVIATIONS))
        self.register_buffer("batch_count", torch.tensor(0.0))

    @torch.no_grad()
    def update(self, values: Tensor, mask: Tensor) -> None:
        """Merge the statistics of the rows of `values` `[N, ...]` at which `mask` `[N]` is true.

        The typical deviation is the median of the nonzero deviations from the median. It ignores outliers, and it is
        1 for a flag that is rarely set. Values are winsorized at a multiple of it, and it bounds the scale from below.
        """
        values = values.reshape(-1, self.size)
        rows = torch.arange(min(SAMPLE_COUNT, len(values)), device=values.device) * SAMPLE_STRIDE % len(values)
        samples = values[rows].double().masked_fill(~mask[rows // (len(values) // len(mask)), None], torch.nan).T
        median = samples.nanmedian(1, keepdim=True).values
        offsets = samples - median
        typical = offsets.abs().masked_fill(offsets == 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num()
        offsets = offsets.clamp(-OUTLIER_DEVIATIONS * typical, OUTLIER_DEVIATIONS * typical)
        shift = offsets.nanmean(1, keepdim=True)
        variance = torch.maximum((offsets - shift).square().nanmean(1), (typical[:, 0] / 4).square())

        mean, has_rows = (median + shift)[:, 0], ~median[0, 0].isnan()
        self.batch_count += has_rows
        rate = (1 / self.batch_count).clamp(min=MIN_RATE).double()
        variance = self.scale.double().square().lerp(variance, rate) + rate * (1 - rate) * (mean - self.mean).square()
        self.scale.copy_(torch.where(has_rows, variance.sqrt(), self.scale))
        self.mean.copy_(torch.where(has_rows, self.mean.lerp(mean, rate), self.mean))

    def forward(self, values: Tensor) -> Tensor:
        """Return `[N, size]`. Wide types are centered in float64, which keeps a small variation of a large value."""
        mean = self.mean if values.dtype in (torch.float64, torch.int64, torch.int32) else self.mean.float()
        centered = (values.reshape(-1, self.size).to(mean.dtype) - mean).float()
        return centered.mul_(invert_scale(self.scale)).clamp_(min=-self.limit).clamp_(max=self.limit)

    def denormalize(self, normalized: Tensor) -> Tensor:
        return normalized * self.scale + self.mean.float()


class PopArt(nn.Module):
    """Value heads predict standardized returns, and keep their predictions when the scale changes (van Hasselt, 2016).

    `scale` is 0 until returns have varied, so no initial weight imposes a unit.
    """

    RATE = 0.1
    mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("scale", torch.tensor(0.0))

    def forward(self, returns: Tensor) -> Tensor:
        return (returns - self.mean) * invert_scale(self.scale)

    def denormalize(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale + self.mean

    @torch.no_grad()
    def update(self, returns: Tensor, mask: Tensor, heads: list[nn.Linear]) -> None:
        is_initialized = self.scale > 0
        rate = torch.where(is_initialized, self.RATE, 1.0) * mask.any()
        batch_mean, batch_scale = compute_moments(returns, mask)
        mean = self.mean.lerp(batch_mean, rate)
        variance = self.scale.square().lerp(batch_scale.square(), rate)
        scale = (variance + rate * (1 - rate) * (batch_mean - self.mean).square()).sqrt()
        for head in heads:
            head.weight *= self.scale * invert_scale(scale)
            head.bias.copy_((self.denormalize(head.bias) - mean) * invert_scale(scale) * is_initialized)
        self.mean.copy_(mean)
        self.scale.copy_(scale)
