"""Trains a short version of each preset with the default learning params, and checks that it beats a random team.

`python -m benchmarks.regression [PRESET ...] [--scale 0.1]` exits with 1 if a task fails or does not beat random.
"""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # as the `parley` command does

import argparse
import io
import math
import sys
import tempfile
import time
from contextlib import chdir, closing, redirect_stderr, redirect_stdout
from pathlib import Path

import click
import torch
from torch import Tensor

from pipeline import cli
from pipeline.analysis.statistics import estimate_mean
from pipeline.config.presets import list_presets, read_preset, render_params
from pipeline.config.schema import PARAMS_FILE, Params
from pipeline.envs.adapters.base import Adapter
from pipeline.envs.contract import Env
from pipeline.envs.registry import create_vector_env
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.team import CommunicationConfig, Team
from pipeline.runtime import create_generator, derive_seed, select_device
from pipeline.storage import layout
from pipeline.storage.teams import read_team
from pipeline.training.episodes import run_episodes

REPEATED_TASKS = ("smoke", "gpu", "ablation", "predator_prey_10", "navigation_100")
PRESETS = [name for name in list_presets() if name not in REPEATED_TASKS]
ROUND_STAGES = ("collect", "advantages", "train_channel", "train_initiator")
MIN_TEAM_STEPS, MIN_SINGLE_AGENT_STEPS = 50_000, 400_000  # of a round
MAX_EPISODES, MAX_EVALUATION_STEPS = 200, 12_000


def train_rounds(name: str, scale: float, env: Env) -> Team:
    """Run the stages of the preset's communicating rounds, or of its only round, and return the last team.

    A third-party environment is slow, so it trains no gate.
    """
    values, min_steps = read_preset(name), MIN_TEAM_STEPS if env.agents > 1 else MIN_SINGLE_AGENT_STEPS
    skipped = ("never", "learned" if isinstance(env, Adapter) else None)
    rounds = {key: round_ for key, round_ in values["rounds"].items() if round_["gate"] not in skipped}
    values["rounds"] = rounds = rounds or values["rounds"]
    for round_ in rounds.values():
        round_["steps"] = max(min_steps, math.ceil(scale * round_["steps"]))
    params, output = Params.model_validate(values), io.StringIO()
    with tempfile.TemporaryDirectory() as directory, chdir(directory), redirect_stdout(output), redirect_stderr(output):
        Path(PARAMS_FILE).write_text(render_params(params), encoding="utf-8")
        for command in (["validate"], ["initialize"], *([stage, key] for key in rounds for stage in ROUND_STAGES)):
            cli.main(command, standalone_mode=False)
        return read_team(layout.TEAMS / list(rounds)[-1], select_device(params.device))


def run_random_team(vector_env: VectorEnv, episode_count: int, generator: torch.Generator) -> Tensor:
    """Return the return of each episode under uniformly random actions."""
    vector_env.reset(episode_count, generator)
    returns = torch.zeros(episode_count, device=generator.device)
    while not vector_env.done.all():
        transition = vector_env.step(vector_env.sample_actions())
        returns = transition.metrics["return"].where(transition.finished, returns)
    return returns


def check_preset(name: str, scale: float) -> tuple[bool, str]:
    """A team passes if the 95% interval of its return lies above the random team's."""
    params = Params.model_validate(read_preset(name))
    with closing(create_vector_env(params.env)) as vector_env:
        team, seed = train_rounds(name, scale, vector_env.env), derive_seed(params.seed, "check")
        episode_count = min(MAX_EPISODES, MAX_EVALUATION_STEPS // min(vector_env.max_steps, 500))
        trained = run_episodes(team, vector_env, CommunicationConfig(team.gate), episode_count, seed)["return"]
        random = run_random_team(vector_env, episode_count, create_generator(team.device, seed))
    own, other = (estimate_mean(returns.double().cpu().numpy()) for returns in (trained, random))
    own_text, other_text = ("{:.3g} [{:.3g}, {:.3g}]".format(*estimate) for estimate in (own, other))
    return own[1] > other[2], f"return {own_text}, random {other_text}, {int(team.training_steps):,} steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=PRESETS, help="by default, all")
    parser.add_argument("--scale", type=float, default=0.1, help="factor on each round's steps")
    arguments, failed_names = parser.parse_args(), []
    if not 0 < arguments.scale < math.inf:
        parser.error("--scale must be positive")
    for name in arguments.names or PRESETS:
        start = time.monotonic()
        try:
            has_passed, description = check_preset(name, arguments.scale)
        except click.ClickException as error:
            has_passed, description = False, error.message
        outcome = "ok" if has_passed else "FAILED"
        print(f"{outcome:<8}{name:<25}{time.monotonic() - start:6.0f} s  {description}", flush=True)
        if not has_passed:
            failed_names.append(name)
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
