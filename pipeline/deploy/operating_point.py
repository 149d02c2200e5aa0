"""An operating point is a gate with its setting: a point on the report's chart of score against messages."""

import math
from typing import Any

import numpy as np

from pipeline.analysis.results import Result
from pipeline.errors import ParleyError
from pipeline.models.team import Team

SETTING_TOLERANCE = 1e-5  # relative; the report prints a rounded setting

OperatingPoint = tuple[str, float]
"""The columns `gate` and `setting` of `curve.csv`: a `learned` gate's threshold, or a `random` gate's send rate."""


def apply_operating_point(team: Team, threshold: float | None, send_rate: float | None) -> OperatingPoint | None:
    """Change the gate of `team`, and return the new point, or None if the team keeps its own."""
    if threshold is not None and send_rate is not None:
        raise ParleyError("--threshold and --send-rate select different gates; give only one of them")
    if send_rate is not None:
        if not 0 <= send_rate <= 1:
            raise ParleyError(f"--send-rate must be between 0 and 1; got {send_rate}")
        team.set_gate("never" if send_rate == 0 else "always" if send_rate == 1 else "random", send_rate)
        return "random", send_rate
    if threshold is None:
        return None
    if team.initiator is None:
        raise ParleyError(f"--threshold requires a learned gate, and the team's is {team.config.gate}; use --send-rate")
    if not abs(threshold) <= float(np.finfo(np.float32).max):
        raise ParleyError(f"--threshold must be a finite float32; got {threshold}")
    if math.isclose(threshold, team.threshold.item(), rel_tol=SETTING_TOLERANCE):
        return None
    team.set_gate("threshold", gain=team.config.gain)
    team.threshold.fill_(threshold)
    return "learned", threshold


def describe_score(result: Result, point: OperatingPoint | None) -> dict[str, Any]:
    """Return the manifest's `score`. Raise `ParleyError` if `evaluate` did not measure `point`."""
    metrics, name = result.metrics, result.metrics["about"]["score"]
    values = [metrics[name], *metrics["ci95"][name], metrics["messages_per_episode"]]
    if point:
        curve, (gate, setting) = result.curve, point
        rows = curve[(curve["gate"] == gate) & np.isclose(curve["setting"], setting, SETTING_TOLERANCE, atol=0)]
        if rows.empty:
            raise ParleyError(f"curve.csv of {result.name} has no {gate} gate with the setting {setting}")
        values = rows.iloc[0][["score", "low", "high", "messages_per_episode"]].tolist()
    value, low, high, message_count = (float(number) if math.isfinite(number) else None for number in values)
    score = {"metric": name, "value": value, "ci95": [low, high], "messages_per_episode": message_count}
    return score | {"conditions": metrics["about"]}
