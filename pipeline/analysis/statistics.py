"""Estimates with 95% confidence intervals, and tests. The independent units are episodes or seeds."""

import numpy as np
from scipy import special  # scipy.stats takes half a second longer to import, in every evaluation

Estimate = tuple[float, float, float]
"""A value, and the lower and upper bound of its interval."""


def estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    """Σ numerators / Σ denominators, with Student's interval by the delta method."""
    if not denominators.any():
        return 0.0, 0.0, 0.0
    value = numerators.sum() / denominators.sum()
    margin = special.stdtrit(len(numerators) - 1, 0.975) * _compute_standard_error(numerators - value * denominators)
    return value, value - margin / denominators.mean(), value + margin / denominators.mean()


def estimate_mean(values: np.ndarray) -> Estimate:
    """The mean with Student's interval, whose bounds are NaN for a single value."""
    return estimate_ratio(values, np.ones_like(values)) if len(values) > 1 else (values[0], np.nan, np.nan)


def estimate_interquartile_mean(values: np.ndarray) -> Estimate:
    """With Student's interval from the winsorized variance: a bootstrap's is too narrow for a few seeds."""
    if len(values) < 4:
        return estimate_mean(values)
    kept = np.sort(values)[len(values) // 4 : -(len(values) // 4)]
    error = np.sqrt(len(values) * values.clip(kept[0], kept[-1]).var() / (len(kept) * (len(kept) - 1)))
    value, margin = kept.mean(), special.stdtrit(len(kept) - 1, 0.975) * error
    return value, value - margin, value + margin


def estimate_proportion(outcomes: np.ndarray) -> Estimate:
    """The mean of zeros and ones with Wilson's interval, which has a positive width at 0% and 100%."""
    value, weight = outcomes.mean(), special.ndtri(0.975) ** 2 / len(outcomes)
    center, margin = value + weight / 2, np.sqrt(weight * value * (1 - value) + (weight / 2) ** 2)
    return value, (center - margin) / (1 + weight), min(1.0, (center + margin) / (1 + weight))


def compute_improvement_probability(first: np.ndarray, second: np.ndarray) -> float:
    """P(first > second) over all pairs, with ties counted as one half (Agarwal et al., 2021)."""
    return float(np.sign(first[:, None] - second).mean() + 1) / 2


def compute_paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Two-sided paired t-test. For a constant difference t is undefined, and the sign test applies."""
    differences = first - second
    if np.ptp(differences) <= 1e-9 * abs(differences.mean()):
        return 0.5 ** (len(differences) - 1) if differences.any() else 1.0
    statistic = differences.mean() / _compute_standard_error(differences)
    return float(2 * special.stdtr(len(differences) - 1, -abs(statistic)))


def _compute_standard_error(values: np.ndarray) -> float:
    return values.std(ddof=1) / np.sqrt(len(values))
