"""From the metrics of each episode to estimates and paired tests, as they are stored."""

from typing import Any

import numpy as np

from pipeline.analysis.statistics import compute_paired_p_value, estimate_mean, estimate_proportion, estimate_ratio

Metrics = dict[str, Any]

COUNTS = {"messages", "agent_steps", "peak_messages"}
NO_PROPORTIONS = {"return", "team_return", "steps", "action_error"}


def round_number(value: float, digits: int = 6) -> float:
    return float(f"{value:.{digits}g}")


def summarize_episodes(episodes: dict[str, np.ndarray], message_bits: int) -> Metrics:
    """Return the mean of each metric, with the intervals under `ci95`."""
    messages, bits = episodes["messages"], episodes["messages"] * message_bits
    estimates = {name: _estimate_metric(name, values) for name, values in episodes.items() if name not in COUNTS}
    estimates |= {
        "messages_per_episode": estimate_mean(messages),
        "bits_per_episode": estimate_mean(bits),
        "message_rate": estimate_ratio(messages, episodes["agent_steps"]),
        "bytes_per_step": estimate_ratio(bits / 8, episodes["steps"]),
    }
    return {name: round_number(value) for name, (value, *_) in estimates.items()} | {
        "peak_messages": int(episodes["peak_messages"].max()),
        "episodes": len(messages),
        "ci95": {name: list(map(round_number, interval)) for name, (_, *interval) in estimates.items()},
    }


def compare_scores(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Return the mean of `first` − `second`, and the p-value of their paired test."""
    difference, p_value = (first - second).mean(), compute_paired_p_value(first, second)
    return {"difference": round_number(difference), "p_value": round_number(p_value)}


def _estimate_metric(name: str, values: np.ndarray) -> tuple[float, float, float]:
    is_proportion = name.partition("/")[0] not in NO_PROPORTIONS and np.isin(values, (0, 1)).all()
    return estimate_proportion(values) if is_proportion else estimate_mean(values)
