"""TensorBoard curves of a running training stage, with periodic validation. They change no result."""

import math
import time
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from pathlib import Path

import click
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError
from pipeline.models.team import CommunicationConfig
from pipeline.runtime import derive_seed
from pipeline.training.episodes import run_episodes
from pipeline.training.trainer import Trainer

VALIDATION_TIME_SHARE = 0.03
VALIDATION_ENV_SHARE = 0.25  # of train.num_envs, with one episode in each


class LiveCurves:
    """Create it after `Trainer.load_state`, so that a resumed stage continues the curves in `directory`."""

    def __init__(self, directory: Path, trainer: Trainer, create_vector_env: Callable[[], VectorEnv]) -> None:
        self.trainer, self.validator = trainer, TimedValidator(trainer, create_vector_env)
        self.first_iteration = len(trainer.reports)
        if not trainer.reports:
            for path in directory.glob("events.out.tfevents.*"):
                path.unlink()
        self.path = directory / f"events.out.tfevents.{time.time_ns()}"
        self._write_event(file_version="brain.Event:2")
        # TensorBoard discards the points from this step on, which an interrupted or earlier run left.
        self._write_event(step=trainer.completed_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def record_iteration(self, iteration: int, metrics: dict[str, float]) -> None:
        if iteration >= self.first_iteration:
            self._write_scalars("training", metrics)

    def record_validation(self) -> None:
        """Call it only at a boundary, after which the trainer reseeds every generator that environments share."""
        if metrics := self.validator.run_if_due():
            self._write_scalars("validation", metrics)

    def _write_scalars(self, source: str, metrics: dict[str, float]) -> None:
        scalars = {f"{'losses' if name.endswith('_loss') else source}/{name}": metrics[name] for name in metrics}
        if (score := self.trainer.vector_env.env.score) in metrics:
            scalars[f"score/{source}"] = metrics[score]
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write_event(step=self.trainer.completed_steps, summary=Summary(value=values))

    def _write_event(self, **fields: object) -> None:
        """The user may delete the directory during training."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class ValidationTimeout(Exception):
    pass


class TimedValidator:
    """Runs greedy episodes with a copy of the team, in separate environments, within `VALIDATION_TIME_SHARE`."""

    def __init__(self, trainer: Trainer, create_vector_env: Callable[[], VectorEnv]) -> None:
        self.trainer, self.get_vector_env, env = trainer, cache(create_vector_env), trainer.vector_env.env
        self.episode_count = math.ceil(VALIDATION_ENV_SHARE * trainer.collector.num_envs)
        self.start_time, self.start_steps, self.spent_seconds = time.monotonic(), trainer.completed_steps, 0.0
        exceeds_limit = trainer.collector.num_envs + self.episode_count > (env.most_copies or math.inf)
        self.expected_seconds = math.inf if exceeds_limit or not env.playable else 0.0

    def run_if_due(self) -> dict[str, float]:
        """Return the mean of each metric, or nothing if the remaining time does not suffice."""
        now, step_count = time.monotonic(), self.trainer.completed_steps - self.start_steps
        if not step_count:
            return {}
        training_seconds = now - self.start_time - self.spent_seconds
        available_seconds = VALIDATION_TIME_SHARE * training_seconds - self.spent_seconds
        validation_steps = self.episode_count * self.trainer.vector_env.max_steps
        if available_seconds < (self.expected_seconds or training_seconds * validation_steps / step_count):
            return {}
        metrics = {}
        try:
            metrics = self._run_episodes(deadline=now + available_seconds)
            self.expected_seconds = 1.25 * (time.monotonic() - now)
        except ValidationTimeout:
            self.expected_seconds = 2 * available_seconds
        except ParleyError as error:
            click.echo(f"Training continues without validation curves: {error}")
            self.expected_seconds = math.inf
        self.spent_seconds += time.monotonic() - now
        return metrics

    def _run_episodes(self, deadline: float) -> dict[str, float]:
        def check_deadline(*_: object) -> None:
            if time.monotonic() > deadline:
                raise ValidationTimeout

        team = deepcopy(self.trainer.team)  # text observations add words to its vocabulary
        arguments = CommunicationConfig(team.gate), self.episode_count, derive_seed(self.trainer.seed, "live curves")
        episodes = run_episodes(team, self.get_vector_env(), *arguments, greedy=True, on_step=check_deadline)
        means = {name: float(values.float().mean()) for name, values in episodes.items()}
        return means | {"message_rate": means["messages"] / max(means.pop("agent_steps"), 1)}
