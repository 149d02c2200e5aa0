"""The action head: a categorical distribution for each discrete branch, and a clipped Gaussian for each number."""

from functools import reduce

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.special import log_ndtr

from pipeline.envs.spec import ActionSpec
from pipeline.models.sampler import sample_classes
from pipeline.runtime import uniform

MASKED_LOGIT = -1e9  # its weight is exactly zero, and the entropy stays finite
INITIAL_LOG_STD = -0.5
BARRIER_SHARE = 0.25  # of a class's uniform probability. A barrier at all probabilities slows exploration
BOUND_MARGIN = 1.0  # in radii: how far a mean may pass a bound, so that a policy can still prefer the bound itself


class ActionHead(nn.Module):
    """Takes features `[..., H]` and masks `[..., mask_size]`. Actions are `[..., size]`, as in `ActionSpec`.

    A continuous number is drawn around the center of its bounds, and clipped to them. A bound has the probability of
    everything beyond it, so the stored action is the one that was applied.
    """

    bounds: Tensor

    def __init__(self, spec: ActionSpec, width: int) -> None:
        super().__init__()
        self.branches, self.continuous_size = list(spec.branches), len(spec.low)
        self.output = nn.Linear(width, spec.mask_size)
        nn.init.orthogonal_(self.output.weight, 0.01)
        nn.init.zeros_(self.output.bias)
        self.log_std = nn.Parameter(torch.full((self.continuous_size,), INITIAL_LOG_STD))
        low, high = torch.tensor([spec.low, spec.high], device="cpu")
        is_bounded = (high - low).isfinite() & (high > low)
        center = torch.where(is_bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(is_bounded, (high - low) / 2, 1)
        self.register_buffer("bounds", torch.stack([low, high, center, radius]), persistent=False)

    def forward(self, features: Tensor, mask: Tensor | None) -> "ActionDistribution":
        # Classes come first in memory, since torch is slow along a short last dimension.
        output = torch.addmm(self.output.bias[:, None], self.output.weight, features.flatten(0, -2).T)
        return ActionDistribution(self, output.float().view(-1, *features.shape[:-1]), mask)

    def draw_noise(self, generator: torch.Generator, *shape: int) -> Tensor:
        """The input of `ActionDistribution.sample`."""
        normal = torch.randn(*shape, self.continuous_size, generator=generator, device=generator.device)
        return torch.cat([uniform(generator, *shape, len(self.branches)), normal], -1)

    def encode_actions(self, actions: Tensor) -> Tensor:
        """`[..., mask_size]`: one-hot for each branch, then the numbers relative to their bounds."""
        _, _, center, radius = self.bounds
        one_hots = [
            actions[..., index, None] == torch.arange(size, device=actions.device)
            for index, size in enumerate(self.branches)
        ]
        return torch.cat([*one_hots, (actions[..., len(self.branches) :] - center) / radius], -1)

    def compute_distance(self, actions: Tensor, others: Tensor, mask: Tensor | None) -> Tensor:
        """The mean over an action's parts: 1 for a different class, and for a number its distance in radii."""
        choices, numbers = (actions - others).split([len(self.branches), self.continuous_size], -1)
        is_used = 1 if mask is None else mask[..., sum(self.branches) :]
        return torch.cat([choices != 0, numbers.abs() / self.bounds[3] * is_used], -1).mean(-1)


class ActionDistribution:
    def __init__(self, head: ActionHead, output: Tensor, mask: Tensor | None) -> None:
        """`output` is `[mask_size, ...]`."""
        self.head, self.mask, class_count = head, mask, sum(head.branches)
        self.logits = output[:class_count]
        self.is_used = 1 if mask is None else mask[..., class_count:]
        if mask is not None:
            self.logits = self.logits.masked_fill(~mask[..., :class_count].movedim(-1, 0), MASKED_LOGIT)
        self.branches = [part.log_softmax(0) for part in self.logits.split(head.branches)] if class_count else []
        if head.continuous_size:
            self.low, self.high, center, radius = head.bounds
            mean = center + radius * output[class_count:].movedim(0, -1)
            self.normal = Normal(mean, radius * head.log_std.exp(), validate_args=False)

    def sample(self, noise: Tensor) -> Tensor:
        """`noise` `[..., size]` is uniform for the branches, and standard normal for the numbers."""
        parts, count = [], len(self.branches)
        if count:
            classes = sample_classes(
                self.logits.flatten(1).T, self.head.branches, noise[..., :count].reshape(-1, 1, count)
            )
            parts.append(classes.view(*noise.shape[:-1], count).float())
        if self.head.continuous_size:
            parts.append((self.normal.loc + self.normal.scale * noise[..., count:]).clamp(self.low, self.high))
        return torch.cat(parts, -1)

    def compute_mode(self) -> Tensor:
        parts = [branch.max(0).indices[..., None].float() for branch in self.branches]
        if self.head.continuous_size:
            parts.append(self.normal.loc.clamp(self.low, self.high))
        return torch.cat(parts, -1)

    def compute_log_prob(self, actions: Tensor) -> Tensor:
        classes, numbers = actions[..., : len(self.branches)].long(), actions[..., len(self.branches) :]
        parts = [branch.gather(0, classes[None, ..., index])[0] for index, branch in enumerate(self.branches)]
        if self.head.continuous_size:
            z, is_high = (numbers - self.normal.loc) / self.normal.scale, numbers >= self.high
            tail = log_ndtr(torch.where(is_high, -z, z))
            log_prob = torch.where(is_high | (numbers <= self.low), tail, self.normal.log_prob(numbers))
            parts.append((log_prob * self.is_used).sum(-1))
        return reduce(torch.add, parts)

    def compute_entropy(self) -> Tensor:
        """Up to a constant. For numbers, it ignores clipping, and stops growing when they fill their bounds."""
        parts = [-(branch.exp() * branch).sum(0) for branch in self.branches]
        if self.head.continuous_size:
            parts.append((self.head.log_std.clamp(max=0).expand_as(self.normal.loc) * self.is_used).sum(-1))
        return reduce(torch.add, parts)

    def compute_entropy_share(self, weights: Tensor) -> Tensor:
        """The weighted entropy over its maximum. A number counts its deviation over the initial one, out of 1."""
        parts = [(-(part.exp() * part).sum(0), (part > MASKED_LOGIT / 2).sum(0).log()) for part in self.branches]
        if self.head.continuous_size:
            is_used = torch.ones_like(self.normal.loc) * self.is_used
            parts.append((is_used @ (self.head.log_std - INITIAL_LOG_STD).exp(), is_used.sum(-1)))
        entropy, maximum = ((reduce(torch.add, terms) * weights).sum() for terms in zip(*parts, strict=True))
        return torch.where(maximum > 0, entropy / maximum, 1)

    def compute_bound_penalty(self) -> Tensor:
        """The squared excess of each mean over `BOUND_MARGIN`. Far beyond a bound, all samples are the same."""
        mean, radius = self.normal.loc, self.head.bounds[3]
        excess = (mean - mean.clamp(self.low, self.high)).abs() / radius - BOUND_MARGIN
        return (excess.relu().square() * self.is_used).sum(-1)

    def compute_log_barrier(self) -> Tensor:
        """How far log p is below `BARRIER_SHARE` of uniform, averaged over each branch's available classes.

        Unlike the entropy, it keeps its gradient as a probability tends to 0.
        """
        parts = []
        for branch in self.branches:
            class_count = (is_available := branch > MASKED_LOGIT / 2).sum(0)
            deficit = ((BARRIER_SHARE / class_count).log() - branch).relu()
            parts.append((deficit * is_available).sum(0) / class_count)
        return reduce(torch.add, parts)

    def compute_divergence(self, other: "ActionDistribution") -> Tensor:
        """KL(self ‖ other), without clipping."""
        parts = [(own.exp() * (own - theirs)).sum(0) for own, theirs in zip(self.branches, other.branches, strict=True)]
        if self.head.continuous_size:
            parts.append((kl_divergence(self.normal, other.normal) * self.is_used).sum(-1))
        return reduce(torch.add, parts)
