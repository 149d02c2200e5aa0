"""A team's score at other send rates and thresholds, and the operating point that the report recommends."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.analysis.runner import EpisodeMetrics, EpisodeRunner
from pipeline.analysis.sampling import TrafficSample
from pipeline.analysis.summaries import compare_scores, round_number, summarize_episodes
from pipeline.communication import gates

CURVE_FACTORS = (0.25, 0.5, 2, 4, 12)  # the curve's send rates, as multiples of the team's own
FALLBACK_SEND_RATE, MAX_CURVE_RATE = 0.05, 0.8  # the first replaces the rate of a learned gate that never opens
SETTING_DIGITS = 3  # so that a short command reproduces the evaluated setting exactly
GAP_TOLERANCE = 0.02  # of the gap between the best point and muted: a loss that does not count
NOISE_P_VALUE = 0.05


class Point(NamedTuple):
    gate: str
    """`learned` or `random`"""
    setting: float
    """The threshold of a learned gate, or the send rate of a random one."""


class Curve:
    """Points are selected on validation episodes, so the held-out score of the selected one is unbiased."""

    never, always = Point("random", 0.0), Point("random", 1.0)

    def __init__(
        self, runner: EpisodeRunner, sample: TrafficSample, own: EpisodeMetrics, validation: EpisodeMetrics
    ) -> None:
        """`own` and `validation` are the results under the team's own gate."""
        team, is_learned = runner.team, runner.team.initiator is not None
        own_points = {"never": self.never, "always": self.always, "random": Point("random", float(team.send_rate))}
        self.runner, self.own = runner, own_points.get(team.config.gate, Point("learned", float(team.threshold)))
        self.held_out, self.validation = {self.own: own}, {self.own: validation}
        if team.config.gate == "never":
            return
        own_rate = sample.convert_to_send_rate(own["messages"].sum() / max(own["agent_steps"].sum(), 1))
        base_rate = own_rate or FALLBACK_SEND_RATE * is_learned
        rates = [base_rate * factor for factor in CURVE_FACTORS if 0 < base_rate * factor < MAX_CURVE_RATE]
        settings = {"random": [0.0, *rates, 1.0]}
        if is_learned:
            settings["learned"] = np.quantile(sample.gains.read_rows().cpu().numpy(), 1 - np.array(rates)).tolist()
        for gate, values in settings.items():
            for point in (Point(gate, round_number(value, SETTING_DIGITS)) for value in values):
                if point not in self.validation:
                    self.validation[point] = runner.run_gate(self._create_gate(point), validation=True)

    def run_held_out(self, point: Point) -> EpisodeMetrics:
        if point not in self.held_out:
            self.held_out[point] = self.runner.run_gate(self._create_gate(point))
        return self.held_out[point]

    def select_point(self) -> Point:
        """Return the point with the fewest messages whose validation score is as good as the best.

        That is within `GAP_TOLERANCE`, or within the noise of a paired test.
        """
        scores = {point: self.runner.sign * episodes[self.runner.score] for point, episodes in self.validation.items()}
        best = max(scores.values(), key=np.mean)
        tolerance = GAP_TOLERANCE * (best - scores[self.never]).mean()
        tests = {point: compare_scores(best, values) for point, values in scores.items()}
        points = [p for p, test in tests.items() if test["difference"] <= tolerance or test["p_value"] > NOISE_P_VALUE]
        return min(points, key=lambda point: self.validation[point]["messages"].mean())

    def describe_point(self, point: Point) -> dict[str, Any]:
        """`export_options` are those of `parley export` that select `point`."""
        option = "--threshold" if point.gate == "learned" else "--send-rate"
        return {"gate": point.gate, "export_options": [] if point == self.own else [option, f"{point.setting:g}"]}

    def estimate_random_rate(self, messages_per_episode: float) -> float:
        """Interpolate the send rate at which a random gate sends `messages_per_episode`."""
        runs = self.validation | self.held_out
        counts = sorted(
            (run["messages"].mean(), point.setting) for point, run in runs.items() if point.gate == "random"
        )
        return float(np.interp(messages_per_episode, *np.array(counts).T))

    def list_rows(self) -> list[dict[str, Any]]:
        """Return the rows of `curve.csv`. Where a point has held-out results, they replace its validation results."""
        rows, score = [], self.runner.score
        if not self.runner.vector_env.env.playable:  # the validation episodes of logs were trained on
            self.held_out = {point: self.run_held_out(point) for point in self.validation | self.held_out}
        for point, episodes in (self.validation | self.held_out).items():
            summary = summarize_episodes(episodes, self.runner.team.message_bits)
            messages, setting = summary["messages_per_episode"], round_number(point.setting)
            rows.append((point.gate, messages, summary[score], *summary["ci95"][score], setting))
        columns = "gate", "messages_per_episode", "score", "low", "high", "setting"
        return [dict(zip(columns, row, strict=True)) for row in sorted(rows)]

    def _create_gate(self, point: Point) -> gates.Gate:
        if point.gate == "learned":
            return gates.create_threshold_gate(point.setting)
        return gates.never if point == self.never else gates.create_random_gate(point.setting)
