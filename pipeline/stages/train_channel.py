"""Train the channel, the actor and the critic."""

import click

from pipeline.config.loading import load_params
from pipeline.envs.registry import create_vector_env
from pipeline.runtime import configure_process
from pipeline.stages._common import round_argument
from pipeline.stages._training import select_stored_data, train_team
from pipeline.storage import layout
from pipeline.storage.teams import read_team_for
from pipeline.training.callbacks import EarlyStopping


@click.command("train_channel")
@round_argument
def train_channel(name: str) -> None:
    """Train ROUND's team what to send and how to act: on the stored rollouts, then for the round's steps.

    A round with a learned gate stops after the stored rollouts, and its team becomes the always-sending teacher of
    train_initiator. Writes data/channel/ROUND. If it is interrupted, it resumes from its last checkpoint.
    """
    params = load_params()
    round_ = params.get_round(name)
    vector_env = create_vector_env(params.env, round_.env_options, workers=params.workers)
    source = layout.get_start_directory(round_.start)
    team = read_team_for(vector_env.spec, source, configure_process(params.device))
    team.set_gate("always" if round_.gate == "learned" else round_.gate)
    fresh_steps = 0 if round_.gate == "learned" else round_.steps or 0
    data = select_stored_data(params, name, team, vector_env, fresh_steps)
    callbacks = [EarlyStopping(params.train.early_stop)]
    directories = source, layout.CHANNEL / name
    train_team("train_channel", name, params, team, vector_env, data, directories, round_.max_rate, callbacks)
