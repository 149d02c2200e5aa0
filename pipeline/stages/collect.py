"""Run a round's first episodes, and store them as Parquet."""

import math
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import click

from pipeline.capacity import require_disk
from pipeline.config.loading import load_params
from pipeline.config.schema import NO_FILE
from pipeline.envs.registry import create_vector_env
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError
from pipeline.models.team import Team
from pipeline.runtime import configure_process, create_generator, derive_seed
from pipeline.stages._common import create_progress_bar, round_argument
from pipeline.storage import layout
from pipeline.storage.logs import read_logs
from pipeline.storage.parquet import measure_episode_bytes
from pipeline.storage.rollouts import write_rollouts
from pipeline.storage.teams import compute_fingerprint, read_team_for
from pipeline.training.collector import compute_batch_steps, create_training_communication
from pipeline.training.episodes import compute_episode_batch_size, record_episodes
from pipeline.training.segment import Segment
from pipeline.training.unroll import replay_segment


@click.command()
@round_argument
def collect(name: str) -> None:
    """Run collect.episodes with the team that ROUND starts from, under the round's gate.

    Before a gate is learned, the team always sends. A round with logs validates and stores those instead.
    Writes data/rollouts/ROUND, with one row for each live agent and step.
    """
    params = load_params()
    round_, seed = params.get_round(name), derive_seed(params.seed, name, "collect")
    vector_env = create_vector_env(params.env, round_.env_options, workers=params.workers)
    team = read_team_for(vector_env.spec, layout.get_start_directory(round_.start), configure_process(params.device))
    team.set_gate("always" if round_.gate == "learned" else round_.gate, round_.max_rate)
    if Path(round_.logs).resolve().is_relative_to((layout.ROLLOUTS / name).resolve()):
        raise ParleyError(f"rounds.{name}.logs: collect would replace {round_.logs}; move the logs elsewhere")
    batch_steps, fingerprint = compute_batch_steps(params.train, vector_env), None
    if round_.logs == NO_FILE:
        segments = _collect_episodes(team, vector_env, params.collect.episodes, batch_steps, seed)
        fingerprint = compute_fingerprint(team)
    else:
        protocol, is_playable = team.config.channel.protocol, vector_env.env.playable
        logs = read_logs(
            Path(round_.logs), vector_env, protocol, "all" if is_playable else "training", batch_steps, team.device
        )
        segments = _add_traffic(team, logs, seed)
    with layout.write_output(layout.ROLLOUTS / name) as directory:
        if round_.logs == NO_FILE and params.collect.episodes:
            segments = _check_disk_space(segments, directory, params.collect.episodes)
        with create_progress_bar(f"collect {name}", "batch", segments) as batches:
            write_rollouts(batches, directory, vector_env.spec, fingerprint)


def _collect_episodes(
    team: Team, vector_env: VectorEnv, episode_count: int | None, batch_steps: int, seed: int
) -> Iterator[Segment]:
    """Yield `episode_count` episodes or, without one, enough for `batch_steps` steps."""
    episodes, steps, longest = 0, 0, 0
    for index in count():
        mean_length = steps / episodes if steps else vector_env.max_steps
        max_length = 4 * longest if longest and not vector_env.has_step_limit else vector_env.max_steps
        remaining = episode_count - episodes if episode_count else math.ceil((batch_steps - steps) / mean_length)
        if remaining <= 0 or (not episode_count and episodes >= batch_steps):
            return
        size = min(remaining, compute_episode_batch_size(team, vector_env, max_length))
        segment = record_episodes(team, vector_env, create_training_communication(team), size, derive_seed(seed, index))
        episodes, steps = episodes + size, steps + int(segment.episode_lengths.sum())
        longest = max(longest, len(segment.reward))
        yield segment


def _add_traffic(team: Team, logs: Iterable[Segment], seed: int) -> Iterator[Segment]:
    """Logs without traffic get that of the round's gate, so that a team can learn to communicate from them."""
    communication, generator = create_training_communication(team), create_generator(team.device, seed)
    for segment in logs:
        if segment.traffic is None or segment.traffic.routing is None or team.config.gate == "never":
            rollout = replay_segment(team, segment._replace(traffic=None), communication, generator)
            segment = segment._replace(traffic=rollout.segment.traffic)
        yield segment


def _check_disk_space(segments: Iterator[Segment], directory: Path, episode_count: int) -> Iterator[Segment]:
    """The first part shows how much space all will take."""
    yield next(segments)
    for part in layout.list_files(directory)[:1]:
        require_disk(measure_episode_bytes(part) * episode_count, "collect.episodes")
    yield from segments
