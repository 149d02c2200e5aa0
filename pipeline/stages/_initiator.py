"""The work of `train_initiator` in a round with a learned gate."""

import click
import torch

from pipeline.config.schema import AUTO, Params, Round
from pipeline.envs.registry import create_vector_env
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.team import Team
from pipeline.runtime import configure_process, derive_seed
from pipeline.stages._training import select_stored_data, train_team
from pipeline.storage import layout
from pipeline.storage.teams import read_team_for
from pipeline.training.trainer import TrainingData
from pipeline.training.validation import ScoreTest, validate_communication

VALIDATION_SHARE = 0.05  # of the round's steps, after which no more validation episodes start
RUN_SHARE = 0.006  # of the round's steps: one validation run of `budget: auto`
FINAL_RUNS = 10  # for which steps are reserved at the end, so that the round does not outlast a silent one


def train_gate(params: Params, name: str) -> None:
    round_, source, destination = params.get_round(name), layout.CHANNEL / name, layout.TEAMS / name
    vector_env = create_vector_env(params.env, round_.env_options, workers=params.workers)
    team = read_team_for(vector_env.spec, source, configure_process(params.device))
    seed = derive_seed(params.seed, name, "initiator")
    torch.manual_seed(seed)
    team.set_gate(params.initiator.rule, gain=params.initiator.gain)
    budget: float | ScoreTest
    if round_.steps:
        budget, fresh_steps = _prepare_budget(team, vector_env, round_, seed)
        data = TrainingData(fresh_steps)
    else:
        budget, data = round_.max_rate, select_stored_data(params, name, team, vector_env, fresh_steps=0)
    train_team("train_initiator", name, params, team, vector_env, data, (source, destination), budget)


def _prepare_budget(team: Team, vector_env: VectorEnv, round_: Round, seed: int) -> tuple[float | ScoreTest, int]:
    """Validate the start team. Return the budget or the test that finds it, and the steps that remain for training."""
    steps, reserved_steps = round_.steps or 0, 0
    is_useful, step_count = validate_communication(team, vector_env, int(VALIDATION_SHARE * steps), seed)
    budget: float | ScoreTest = round_.max_rate
    if not is_useful:
        click.echo("The team scores no better always sending than muted, so its gate stays closed.")
        team.set_gate("never")
    elif round_.budget == AUTO and team.config.gate == "threshold":
        budget = ScoreTest(team, vector_env, int(RUN_SHARE * steps), seed)
        step_count, reserved_steps = step_count + budget.step_count, FINAL_RUNS * budget.run_steps
    team.training_steps += step_count
    return budget, max(steps - step_count - reserved_steps, steps // 2, 1)
