"""The episodes of an evaluation: from the simulator or, without one, from held-out logs."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pipeline.analysis.replay import MAX_REPLAY_STEPS
from pipeline.analysis.sampling import TrafficSample
from pipeline.communication.gates import Gate
from pipeline.config.schema import Params
from pipeline.envs.adapters.base import InstanceAdapter
from pipeline.envs.contract import View
from pipeline.envs.roster import Roster
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.team import CommunicationConfig, Team, TeamOutput
from pipeline.runtime import create_generator, derive_seed
from pipeline.training.episodes import EpisodeStep, StepCallback, record_episodes, run_episodes
from pipeline.training.segment import Segment
from pipeline.training.unroll import score_logs
from pipeline.trees import concatenate_trees, index_tree

EpisodeMetrics = dict[str, np.ndarray]

MIN_EPISODES, MAX_EPISODES, MAX_AGENT_STEPS = 100, 2000, 1_600_000  # for `evaluate.episodes: null`
MIN_SLOW_EPISODES, MIN_SLOW_STEPS, SLOW_STEP_SHARE = 30, 25_000, 0.01  # of training, in one of about ten runs
MIN_SUBSET_EPISODES = 50
LOG_BATCH_AGENT_STEPS = 2**16


def find_role_slots(roster: Roster, device: torch.device) -> dict[str, Tensor]:
    """Return the indices of each role's agents, by the role's name."""
    slots = {agent: slot for slot, agent in enumerate(roster.agents)}
    return {
        name: torch.tensor([slots[agent] for agent in role.agents], device=device)
        for name, role in zip(roster.list_role_names(), roster.roles, strict=True)
    }


def compute_default_episode_count(team: Team, vector_env: VectorEnv) -> int:
    """Where each copy is a Python object, steps are slow, so their number also follows the length of the training."""
    count = min(max(MAX_AGENT_STEPS // (vector_env.env.agents * vector_env.max_steps), MIN_EPISODES), MAX_EPISODES)
    if not isinstance(vector_env.env, InstanceAdapter):
        return count
    step_count = max(MIN_SLOW_STEPS, int(SLOW_STEP_SHARE * int(team.training_steps)))
    return min(count, max(step_count // vector_env.max_steps, MIN_SLOW_EPISODES))


class EpisodeRunner:
    def __init__(self, team: Team, vector_env: VectorEnv, params: Params, logs: Path, on_run: Callable) -> None:
        self.vector_env, self.params, self.logs, self.on_run = vector_env, params, logs, on_run
        self.seed, settings, env = derive_seed(params.seed, "evaluate"), params.evaluate, vector_env.env
        self.episode_count = settings.episodes or compute_default_episode_count(team, vector_env)
        self.subset_count = max(min(self.episode_count, MIN_SUBSET_EPISODES), self.episode_count // 4)
        self.score, self.sign = env.score, -1 if env.lower_is_better else 1
        self.roles = find_role_slots(vector_env.roster, team.device)
        self.greedy = settings.greedy is True or not env.playable
        self.greedy_auto = settings.greedy == "auto" and env.playable
        self.team = team if settings.drop is None else team.simulate_link(drop=settings.drop)
        self.own = CommunicationConfig(team.gate)

    def run_gate(
        self, gate: Gate, *, validation: bool = False, on_step: StepCallback | None = None, **overrides: Any
    ) -> EpisodeMetrics:
        """Return the metrics of the held-out episodes, or of fewer and separate `validation` episodes.

        `overrides` are fields of the `CommunicationConfig`.
        """
        communication = self.own._replace(gate=gate, **overrides)
        seed = derive_seed(self.seed, "validation") if validation else self.seed
        if self.vector_env.env.playable:
            arguments = self.vector_env, communication, self.subset_count if validation else self.episode_count, seed
            return self._finish_run(run_episodes(self.team, *arguments, greedy=self.greedy, on_step=on_step))
        segments = islice(self._read_logs("training"), 1) if validation else self._read_logs("held_out")
        return self._finish_run(self._score_segments(segments, communication, seed, on_step))

    def run_without_reset(self) -> EpisodeMetrics:
        """Run the held-out episodes with agents that keep their state from an earlier episode."""
        arguments = self.vector_env, self.own, self.episode_count, self.seed
        return self._finish_run(run_episodes(self.team, *arguments, greedy=self.greedy, keep_memory=True))

    def run_validation(self) -> tuple[EpisodeMetrics, TrafficSample]:
        """Resolve `evaluate.greedy: auto`, where a tie selects greedy. Return the metrics and a sample of traffic."""
        env, candidates = self.vector_env.env, {}
        if env.playable and not self.vector_env.has_step_limit:  # an endless task fails sooner with one environment
            run_episodes(self.team, self.vector_env, self.own, 1, self.seed, greedy=self.greedy)
        for greedy in [True, False] if self.greedy_auto else [self.greedy]:
            self.greedy, sample = greedy, TrafficSample(self.roles, self.create_generator("sample"))
            candidates[greedy] = self.run_gate(self.own.gate, validation=True, on_step=sample.record_step), sample
        self.greedy = max(candidates, key=lambda greedy: self.sign * candidates[greedy][0][self.score].mean())
        return candidates[self.greedy]

    def replace_env(self, vector_env: VectorEnv) -> "EpisodeRunner":
        """Return a runner with the same settings for another instance of the task."""
        runner = copy(self)
        runner.vector_env, runner.roles = vector_env, find_role_slots(vector_env.roster, self.team.device)
        return runner

    def create_generator(self, purpose: str) -> torch.Generator:
        return create_generator(self.team.device, self.seed, purpose)

    def create_mask(self, slots: Tensor) -> Tensor:
        """`[A]`: true for the agents in `slots`."""
        return torch.isin(torch.arange(self.vector_env.env.agents, device=slots.device), slots)

    def record_segment(self, episode_count: int) -> Segment:
        """Return at most `MAX_REPLAY_STEPS` steps of some held-out episodes, with the team's own traffic."""
        if self.vector_env.env.playable:
            arguments = self.vector_env, self.own, episode_count, self.seed
            return record_episodes(self.team, *arguments, greedy=self.greedy, max_steps=MAX_REPLAY_STEPS)
        segment, steps = next(self._read_logs("held_out")), []
        segment = index_tree(segment, (slice(MAX_REPLAY_STEPS + 1), slice(episode_count)))
        score_logs(self.team, [segment], self.own, self.seed, on_step=lambda output, _: steps.append(output.traffic))
        return segment._replace(traffic=concatenate_trees(steps))

    def describe_conditions(self) -> dict[str, Any]:
        """Return the `about` entry of `metrics.json`. It names options, but never holds their values."""
        env, channel, settings = self.vector_env.env, self.team.config.channel, self.params.evaluate
        return {
            "task": self.vector_env.name,
            "score": env.score,
            "lower_is_better": env.lower_is_better,
            "agents": env.agents,
            "roles": list(self.roles),
            "played": env.playable,
            **channel.model_dump(include={"protocol", "range", "max_senders"}),
            "message_bits": self.team.message_bits,
            "delay_steps": channel.delay_bounds,
            "drop": channel.drop,
            "gate": self.team.config.gate,
            "learned_gate": self.team.initiator is not None,
            "env_options": list(settings.env_options),
            "greedy": self.greedy,
            "greedy_auto": self.greedy_auto,
            "max_steps": env.max_steps,
            "max_steps_source": "env.max_steps" if self.params.env.max_steps else "the environment",
        }

    def _read_logs(self, split: Literal["training", "held_out"]) -> Iterator[Segment]:
        from pipeline.storage.logs import read_logs  # imports pandas, which a task with a simulator does not need

        protocol, batch_steps = self.team.config.channel.protocol, LOG_BATCH_AGENT_STEPS // self.vector_env.env.agents
        return read_logs(self.logs, self.vector_env, protocol, split, batch_steps, self.team.device)

    def _score_segments(
        self, segments: Iterable[Segment], communication: CommunicationConfig, seed: int, on_step: StepCallback | None
    ) -> dict[str, Tensor]:
        results: list[dict[str, Tensor]] = []
        for index, segment in enumerate(segments):
            start = sum(len(result["steps"]) for result in results)
            episodes = torch.arange(start, start + segment.continues.shape[1], device=self.team.device)
            callback = partial(_forward_step, on_step, count(), episodes) if on_step else None
            results.append(score_logs(self.team, [segment], communication, derive_seed(seed, index), on_step=callback))
        return concatenate_trees(results)

    def _finish_run(self, metrics: dict[str, Tensor]) -> EpisodeMetrics:
        self.on_run()
        return {name: values.double().cpu().numpy() for name, values in metrics.items()}


def _forward_step(
    on_step: StepCallback, steps: Iterator[int], episodes: Tensor, output: TeamOutput, view: View
) -> None:
    on_step(EpisodeStep(next(steps), episodes, view, output))
