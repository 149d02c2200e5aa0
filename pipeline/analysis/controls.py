"""Runs a team under its own gate and under the controls, always on the same held-out episodes."""

from torch import Tensor

from pipeline.analysis.curve import Curve
from pipeline.analysis.messages import MessageRecorder
from pipeline.analysis.runner import EpisodeMetrics, EpisodeRunner
from pipeline.analysis.summaries import Metrics, compare_scores, summarize_episodes
from pipeline.communication import gates

MAX_MATCH_ATTEMPTS, MATCH_TOLERANCE = 5, 0.02


class Evaluation:
    def __init__(self, runner: EpisodeRunner) -> None:
        self.runner, self.team = runner, runner.team
        validation, self.sample = runner.run_validation()
        self.recorder = MessageRecorder(runner)
        self.own = runner.run_gate(runner.own.gate, on_step=self.recorder.record_step)
        self.sends = bool(self.own["messages"].any())
        self.curve = Curve(runner, self.sample, self.own, validation)

    def compute_metrics(self) -> Metrics:
        """Return the content of `metrics.json`. A control that must equal the team's own result is not run."""
        own, runner, sends = self.own, self.runner, self.sends
        muted = self.curve.run_held_out(self.curve.never) if sends else own
        controls = {
            "muted": muted,
            "always": self.curve.run_held_out(self.curve.always),
            "random": self._run_matched_random_gate() if sends and self.team.initiator is not None else own,
            "swapped": runner.run_gate(runner.own.gate, substitute=self.sample.draw_messages) if sends else own,
        }
        metrics = self._summarize_episodes(own) | {
            "controls": {name: self._summarize_control(episodes) for name, episodes in controls.items()},
            "about": runner.describe_conditions() | {"longest_episode": int(own["steps"].max())},
        }
        if self.team.config.gate != "never":
            point = self.curve.select_point()
            episodes = self.curve.run_held_out(point)
            metrics["recommended_point"] = self._summarize_control(episodes) | self.curve.describe_point(point)
        if sends:
            metrics["sender_roles"] = roles = self.recorder.describe_roles()
            for name, slots in runner.roles.items():
                episodes = muted if len(roles) == 1 else self._run_muted_role(slots) if roles[name]["sends"] else own
                roles[name]["muted"] = self._summarize_control(episodes)
        return metrics

    def _summarize_episodes(self, episodes: EpisodeMetrics) -> Metrics:
        return summarize_episodes(episodes, self.team.message_bits) | {"training_steps": int(self.team.training_steps)}

    def _summarize_control(self, episodes: EpisodeMetrics) -> Metrics:
        test = compare_scores(self.own[self.runner.score], episodes[self.runner.score])
        return self._summarize_episodes(episodes) | {"paired_test": test}

    def _run_muted_role(self, slots: Tensor) -> EpisodeMetrics:
        """Keep the gates of the agents in `slots` closed. They still receive."""
        gate, may_send = self.runner.own.gate, ~self.runner.create_mask(slots)
        return self.runner.run_gate(lambda predict_gain, noise: gate(predict_gain, noise) & may_send)

    def _run_matched_random_gate(self) -> EpisodeMetrics:
        """Match the messages per episode. An equal rate would send more if a worse policy has longer episodes."""
        target, attempts = self.own["messages"].mean(), {}
        rate = self.curve.estimate_random_rate(target)
        for _ in range(MAX_MATCH_ATTEMPTS):
            attempts[rate] = self.runner.run_gate(gates.create_random_gate(rate))
            count = attempts[rate]["messages"].mean()
            if abs(count - target) <= MATCH_TOLERANCE * target or (rate >= 1 and count < target):
                break
            rate = float(min(1, rate * (target / count if count else 2)))
        return min(attempts.values(), key=lambda episodes: abs(episodes["messages"].mean() - target))
