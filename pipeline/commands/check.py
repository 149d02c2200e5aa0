"""Run a few episodes of the environment, and report what was found."""

import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import click
import torch
from gymnasium.spaces import Box

from pipeline.capacity import PAIR_BYTES, require_memory
from pipeline.communication import gates
from pipeline.config.loading import load_params
from pipeline.config.schema import NO_FILE, Params
from pipeline.config.sources import check_sources, find_user_modules
from pipeline.envs.adapters.base import Adapter, InstanceAdapter
from pipeline.envs.declared import Declared
from pipeline.envs.registry import create_vector_env
from pipeline.envs.spaces import iterate_leaves
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError
from pipeline.models.team import CommunicationConfig, Team, TeamConfig
from pipeline.runtime import configure_process, create_generator
from pipeline.storage.logs import Split, read_logs
from pipeline.training.collector import compute_batch_steps
from pipeline.training.episodes import compute_episode_batch_size, record_episodes, run_episodes
from pipeline.training.footprint import estimate_update_bytes
from pipeline.training.segment import Segment

MAX_RECORDED_STEPS = 200
CUDA_COMPARED_STEPS, CUDA_TOLERANCE = 4, 1e-3  # CUDA sums in no fixed order, and the differences grow with time

Lines = Iterator[tuple[str, str]]


@click.command()
@click.option("--episodes", type=click.IntRange(2), default=8, show_default=True)
def check(episodes: int) -> None:
    """Run the environment of params.yaml with an untrained team, and read any logs. Nothing is written.

    Lists the agents, their spaces, the encoder of each field, the speed, and problems that would degrade training
    without stopping it. Whatever would stop a stage is an error here too.
    """
    params = load_params()
    check_sources(params)
    device, vector_env = configure_process(params.device), create_vector_env(params.env, workers=params.workers)
    team = _create_team(vector_env, params, device)
    lines = [*_describe_spaces(vector_env), *_describe_logs(vector_env, params, device)]
    if vector_env.env.playable:
        _probe_envs(team, vector_env, params)
        lines += _describe_episodes(team, vector_env, episodes)
    lines += [("problem", text) for text in _find_untracked_files(params)]
    if not any(title == "problem" for title, _ in lines):
        lines.append(("problems", "none"))
    for title, text in lines:
        click.echo(f"{title:<13}{text}")


def _create_team(vector_env: VectorEnv, params: Params, device: torch.device) -> Team:
    config = TeamConfig.create(vector_env, params)
    with torch.device("meta"):
        weight_bytes = sum(weight.nbytes for weight in Team(config).parameters())
    pair_bytes = PAIR_BYTES * vector_env.env.agents**2
    require_memory(3 * weight_bytes + pair_bytes, device, "team.width or the number of agents")
    team = Team(config).to(device)
    require_memory(estimate_update_bytes(team, vector_env, params.train), device, "train.num_envs or team.width")
    return team


def _probe_envs(team: Team, vector_env: VectorEnv, params: Params) -> None:
    """Run one episode under each set of options that a stage will use."""
    vector_env.probe_episode(generator := create_generator(team.device, params.seed, "check"))
    overrides = {f"rounds.{name}.env_options": round_.env_options for name, round_ in params.rounds.items()}
    for key, options in (overrides | {"evaluate.env_options": params.evaluate.env_options}).items():
        if options:
            variant = create_vector_env(params.env, options, key)
            if differences := vector_env.spec.list_differences(variant.spec):
                raise ParleyError(f"{key} changes the {' and '.join(differences)}, so the team would not fit")
            variant.probe_episode(generator)
            record_episodes(team, variant, CommunicationConfig(gates.always), 2, 0, max_steps=1)


def _describe_spaces(vector_env: VectorEnv) -> Lines:
    yield "environment", f"{vector_env.name} ({type(vector_env.env).__name__})"
    for role in vector_env.roster.roles:
        names = ", ".join(role.agents if len(role.agents) <= 4 else [*role.agents[:2], "...", role.agents[-1]])
        yield "agents", f"{len(role.agents)}: {names}"
        yield "  observe", _format_space(role.observation_space)
        yield "  act", _format_space(role.action_space)
    for name, field in vector_env.spec.fields.items():
        yield "encoder", f"{name}: {field.kind}"
    state_size = vector_env.spec.state_size
    yield "critic", f"reads a global state of {state_size} numbers" if state_size else "reads no global state"


def _format_space(space: Declared) -> str:
    return " ".join(re.sub(r", charset=\w+", "", str(space.build())).split())


def _describe_logs(vector_env: VectorEnv, params: Params, device: torch.device) -> Lines:
    arguments = compute_batch_steps(params.train, vector_env), device
    splits: list[Split] = ["all"] if vector_env.env.playable else ["training", "held_out"]
    for path in sorted({round_.logs for round_ in params.rounds.values()} - {NO_FILE}):
        episode_count = row_count = 0
        for split in splits:
            for segment in read_logs(Path(path), vector_env, params.channel.protocol, split, *arguments):
                episode_count += segment.view.alive.shape[1]
                row_count += int(segment.view.alive.sum())
        yield "logs", f"{path}: {episode_count:,} episodes, {row_count:,} rows"


def _describe_episodes(team: Team, vector_env: VectorEnv, episode_count: int) -> Lines:
    communication, step_limit = CommunicationConfig(gates.always), min(vector_env.max_steps, MAX_RECORDED_STEPS)
    count = min(episode_count, compute_episode_batch_size(team, vector_env, step_limit))
    first, second = (record_episodes(team, vector_env, communication, count, 0, max_steps=step_limit) for _ in range(2))
    start = time.perf_counter()
    metrics = run_episodes(team, vector_env, communication, episode_count, 0)
    steps, seconds = metrics["steps"].cpu(), time.perf_counter() - start
    reach = "everyone" if first.view.neighbours is None else "its neighbours"
    yield "reach", f"{reach}, " + ("with no positions given" if first.view.positions is None else "nearest first")
    yield "episodes", f"{steps.min():.0f} to {steps.max():.0f} steps, with {vector_env.describe_step_limit()}"
    yield "return", f"{metrics['return'].mean():.3g} for an untrained team"
    yield from _describe_metrics(vector_env, metrics)
    yield "speed", f"{steps.sum() / seconds:,.0f} steps a second, with the team, in {len(steps)} environments"
    if not _is_repeated(first, second):
        yield "problem", "the same seed gave different episodes: take all randomness from the seed of reset"
    if len(first.reward[first.active].unique()) < 2:
        yield "problem", "every reward was the same, so a team learns nothing until exploration finds another"
    for text in _find_observation_problems(vector_env, first):
        yield "problem", text
    if vector_env.env.agents > 1 and first.traffic and len(first.reward) > team.config.channel.delay_bounds[1] + 1:
        delivered = first.traffic.compute_matrix(team.protocol.max_age).any(0)
        if not (delivered.triu(1) | delivered.tril(-1)).any():
            yield "problem", "no agent ever reached another: see channel.range and the neighbours"


def _describe_metrics(vector_env: VectorEnv, metrics: dict[str, torch.Tensor]) -> Lines:
    env = vector_env.env
    yield "metrics", ", ".join(name for name in metrics if name not in ("agent_steps", "messages", "peak_messages"))
    yield "score", f"{env.score}, {'lower' if env.lower_is_better else 'higher'} is better"
    if isinstance(env, Adapter) and (names := sorted(env.info_metrics.incomplete_names)):
        yield "note", f"an episode ended with no finite value of {', '.join(names)} in info, which counts as 0"
    if isinstance(env, InstanceAdapter) and env.replaces_copies:
        yield "note", "a seeded reset depends on the previous episode, so each run starts from new instances"


def _is_repeated(first: Segment, second: Segment) -> bool:
    step_count, tolerance = (CUDA_COMPARED_STEPS, CUDA_TOLERANCE) if first.reward.is_cuda else (None, 0)
    tensors = (
        [values[:step_count].double() for values in (run.view.alive, run.reward, *run.view.observation.values())]
        for run in (first, second)
    )
    pairs = zip(*tensors, strict=True)
    return all(left.shape == right.shape and left.allclose(right, tolerance, tolerance) for left, right in pairs)


def _find_observation_problems(vector_env: VectorEnv, segment: Segment) -> Iterator[str]:
    fields = {name: values[segment.view.alive].cpu().numpy() for name, values in segment.view.observation.items()}
    if all((values == values[:1]).all() for values in fields.values()):
        yield "every observation was the same"
    for name, space, _ in iterate_leaves(vector_env.env.observation_space, "observation"):
        if isinstance(space, Box):
            values = fields[name]  # zeros also stand for the fields of other roles and alternatives
            if (outside := values[((values < space.low) | (values > space.high)) & (values != 0)]).size:
                yield f"{name} had the value {outside[0]:g}, which is outside its space"


def _find_untracked_files(params: Params) -> Iterator[str]:
    paths = {
        params.env.source,
        *(round_.logs for round_ in params.rounds.values()),
        *map(str, find_user_modules(params)),
    }
    for path in sorted(paths - {NO_FILE}):
        command = ["git", "ls-files", "--others", "--exclude=__pycache__", "--", path]
        if subprocess.run(command, capture_output=True).stdout and not Path(f"{path}.dvc").exists():
            yield f"queued experiments will not see {path}, which git does not track: `git add` or `dvc add` it"
