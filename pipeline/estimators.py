"""Returns, advantages and baselines, as pure functions.

Time comes first. `rewards[t]` follows the action of step t; `discounts[t]` is γ, or 0 where that step
terminated the episode; `values` has T+1 rows, the last of them the bootstrap.
"""

import torch
from torch import Tensor


def accumulate_backward(terms: Tensor, decays: Tensor | float) -> Tensor:
    """xₜ = termsₜ + decaysₜ · xₜ₊₁, with x = 0 after the last step. `decays` is broadcast to the shape of `terms`."""
    decays = (decays if isinstance(decays, Tensor) else terms.new_full((), decays)).expand_as(terms)
    if terms.is_cuda:
        return scan_backward(terms, decays)
    totals = terms.clone()
    for t in reversed(range(len(terms) - 1)):
        totals[t] += decays[t] * totals[t + 1]
    return totals


def scan_backward(terms: Tensor, decays: Tensor) -> Tensor:
    """`accumulate_backward` in log₂ T parallel steps (Hillis and Steele, 1986): more arithmetic, but fewer kernels.

    Before a step, `totals[t]` sums the next `span` terms, and `decays[t]` is the product of their decays.
    """
    totals, span = terms.clone(), 1
    while span < len(terms):
        sums = torch.addcmul(totals[:-span], decays[: len(terms) - span], totals[span:])
        totals = torch.cat([sums, totals[-span:]])
        decays, span = decays[:-span] * decays[span:], 2 * span
    return totals


def compute_td_errors(rewards: Tensor, discounts: Tensor, values: Tensor) -> Tensor:
    """δₜ = rₜ + dₜVₜ₊₁ − Vₜ."""
    if len(values) != len(rewards) + 1:
        raise ValueError(f"values requires {len(rewards) + 1} rows, one more than rewards; got {len(values)}")
    return rewards + discounts * values[1:] - values[:-1]


def gae(rewards: Tensor, discounts: Tensor, values: Tensor, lambda_: float) -> Tensor:
    """Aₜ = δₜ + dₜλAₜ₊₁ (Schulman et al., 2016). At λ = 1 it is the Monte Carlo return minus the value."""
    return accumulate_backward(compute_td_errors(rewards, discounts, values), discounts * lambda_)


def vtrace(
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    log_ratios: Tensor,
    *,
    lambda_: float = 1.0,
    rho_bar: float = 1.0,
    rho_bar_pg: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Value targets and advantages for actions of another policy μ (Espeholt et al., 2018).

    With w = π/μ = exp(`log_ratios`):
        vₜ − Vₜ = min(ρ̄, wₜ)δₜ + dₜλ·min(1, wₜ)(vₜ₊₁ − Vₜ₊₁)
        Aₜ = min(ρ̄_pg, wₜ)(rₜ + dₜvₜ₊₁ − Vₜ)
    """
    ratios = log_ratios.exp()
    td_errors = ratios.clamp(max=rho_bar) * compute_td_errors(rewards, discounts, values)
    targets = values[:-1] + accumulate_backward(td_errors, discounts * lambda_ * ratios.clamp(max=1))
    next_targets = torch.cat([targets[1:], values[-1:]])
    return targets, ratios.clamp(max=rho_bar_pg) * (rewards + discounts * next_targets - values[:-1])


def mean_of_others(own: Tensor, totals: Tensor, counts: Tensor, own_count: Tensor | int = 1) -> Tensor:
    """The leave-one-out mean (`totals` − `own`) / (`counts` − `own_count`), or NaN where that count is 0."""
    others = counts - own_count
    return torch.where(others > 0, (totals - own) / others, torch.nan)
