"""Runs a trained team under conditions that deployment may bring, always on the same episodes."""

import math
from collections.abc import Iterator
from contextlib import closing
from copy import copy
from typing import Any

from pipeline.analysis.runner import EpisodeMetrics, EpisodeRunner
from pipeline.analysis.summaries import Metrics, compare_scores, summarize_episodes
from pipeline.communication import gates
from pipeline.envs.registry import create_vector_env
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError

DROP_PROBABILITIES = (0.1, 0.2, 0.4, 0.6, 0.8)
EXTRA_DELAYS = (1, 2, 4)  # steps; a receiver discards a packet that is more than `CACHE_STEPS` late
SIZE_FACTORS = (0.5, 2)
TOLERANCE = 0.1  # of the score's scale: a smaller loss does not count as a failure
SIGNIFICANCE_LEVEL = 0.05  # for all conditions together
MIN_EPISODES, MAX_EPISODES = 30, 300
TRAINING_STEPS_PER_RUN_STEP = 200  # the stage makes about 20 runs, and so steps a tenth as much as the training


def compute_episode_count(metrics: Metrics) -> int:
    """Return the episodes for each condition, from the team's held-out `metrics`."""
    count = int(metrics["training_steps"] / TRAINING_STEPS_PER_RUN_STEP / max(metrics["steps"], 1))
    return min(max(count, MIN_EPISODES), MAX_EPISODES, metrics["episodes"])


class RobustnessTest:
    def __init__(self, runner: EpisodeRunner) -> None:
        self.runner, self.nominal = runner, runner.run_gate(runner.own.gate)
        self.sends = runner.vector_env.env.agents > 1 and bool(self.nominal["messages"].any())
        self.muted = runner.run_gate(gates.never) if self.sends else self.nominal
        self.rows: list[dict[str, Any]] = []
        self.skipped: dict[str, str] = {}

    def run_conditions(self) -> dict[str, Any]:
        """Return the content of `robustness.json`."""
        runner = self.runner
        if self.sends:
            self._vary_loss()
            self._vary_delay()
            self._fail_radios()
        else:
            self.skipped["loss, delay and failed radios"] = "no agent sends messages to another"
        if runner.vector_env.env.playable:
            self._add_row("memory", "no reset between episodes", runner.run_without_reset())
            sizes = list(self._vary_size())
        else:
            self.skipped["memory and team size"], sizes = "there is no simulator", []
        scores = self.nominal[runner.score]
        tolerance = TOLERANCE * max(abs((scores - self.muted[runner.score]).mean()), scores.std())
        for row in self.rows:
            if runner.sign * row["difference"] <= tolerance:
                row["status"] = "holds"
            else:
                row["status"] = "breaks" if row["p_value"] < SIGNIFICANCE_LEVEL / len(self.rows) else "unclear"
        return {
            "episodes": len(scores),
            "agents": runner.vector_env.env.agents,
            "nominal": self._estimate_score(self.nominal),
            "muted": self._estimate_score(self.muted),
            "tolerance": float(tolerance),
            "conditions": self.rows,
            "team_sizes": sizes,
            "skipped": self.skipped,
        }

    def _vary_loss(self) -> None:
        for drop in (drop for drop in DROP_PROBABILITIES if drop > self.runner.team.config.channel.drop):
            self._add_row("loss", f"{drop:.0%} loss", self._run_link(drop=drop))

    def _vary_delay(self) -> None:
        channel = self.runner.team.config.channel
        if channel.protocol != "broadcast":
            self.skipped["delay"] = "groups exchange their messages within a step"
            return
        for delay in (channel.delay_bounds[1] + extra for extra in EXTRA_DELAYS):
            self._add_row("delay", f"a delay of {delay} step{'s' * (delay > 1)}", self._run_link(delay_steps=delay))

    def _run_link(self, **changes: Any) -> EpisodeMetrics:
        runner = copy(self.runner)
        runner.team = runner.team.simulate_link(**changes)
        return runner.run_gate(runner.own.gate)

    def _fail_radios(self) -> None:
        """A failed radio neither sends nor receives."""
        runner = self.runner
        for role, slots in runner.roles.items():
            if len(runner.roles) == 1:
                failures = {"one failed radio": slots[:1], "all radios failed": slots}
            elif len(slots) == 1:
                failures = {f"a failed radio on {role}": slots}
            else:
                failures = {f"a failed radio on one {role}": slots[:1], f"failed radios on every {role}": slots}
            for severity, (label, failed) in enumerate(failures.items()):
                episodes = runner.run_gate(runner.own.gate, offline=runner.create_mask(failed))
                self._add_row("radio", label, episodes, severity)

    def _vary_size(self) -> Iterator[dict[str, Any]]:
        """Another size is another task, so the reference is the muted team of that size, not the nominal score."""
        is_tested = False
        for option, vector_env in self._create_resized_envs():
            runner, is_tested = self.runner.replace_env(vector_env), True
            share = min(1, self.runner.vector_env.env.agents / vector_env.env.agents)
            runner.episode_count = max(2, int(share * self.runner.episode_count))
            episodes = runner.run_gate(runner.own.gate)
            muted = runner.run_gate(gates.never) if self.sends else episodes
            row = {"option": option, "agents": vector_env.env.agents, "muted": self._estimate_score(muted)}
            yield row | self._estimate_score(episodes) | compare_scores(episodes[runner.score], muted[runner.score])
        if not is_tested:
            self.skipped["team size"] = "no entry of env.options changes the number of agents and keeps their spaces"

    def _create_resized_envs(self) -> Iterator[tuple[str, VectorEnv]]:
        """Halve and double the largest integer option that changes the number of agents, where the team still fits."""
        params, nominal = self.runner.params, self.runner.vector_env
        options = params.env.options | params.evaluate.env_options
        counts = {
            key: value for key, value in options.items() if type(value) is int and 0 < value <= nominal.env.agents
        }
        for option in sorted(counts, key=lambda key: -counts[key]):
            is_size = False
            for value in (math.ceil(counts[option] * factor) for factor in SIZE_FACTORS):
                try:
                    vector_env = create_vector_env(params.env, options | {option: value}, workers=params.workers)
                except ParleyError:  # the task rejects this value
                    continue
                with closing(vector_env):
                    is_size |= (is_resized := vector_env.env.agents != nominal.env.agents)
                    spec = vector_env.spec  # only the critic reads the state
                    if is_resized and (spec.fields, spec.actions) == (nominal.spec.fields, nominal.spec.actions):
                        yield option, vector_env
            if is_size:
                return

    def _add_row(self, kind: str, label: str, episodes: EpisodeMetrics, severity: int | None = None) -> None:
        """`severity` orders the conditions of one `kind`. By default, it is their index."""
        severity = sum(row["kind"] == kind for row in self.rows) if severity is None else severity
        test = compare_scores(self.nominal[self.runner.score], episodes[self.runner.score])
        self.rows.append({"kind": kind, "label": label, "severity": severity} | self._estimate_score(episodes) | test)

    def _estimate_score(self, episodes: EpisodeMetrics) -> dict[str, float]:
        summary = summarize_episodes(episodes, self.runner.team.message_bits)
        low, high = summary["ci95"][self.runner.score]
        return {"score": summary[self.runner.score], "low": low, "high": high}
