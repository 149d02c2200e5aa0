"""Write the untrained team, `scratch`."""

import click
import torch

from pipeline.capacity import PAIR_BYTES, require_memory
from pipeline.communication import gates
from pipeline.config.loading import load_params
from pipeline.config.schema import SCRATCH
from pipeline.envs.registry import create_vector_env
from pipeline.models.team import CommunicationConfig, Team, TeamConfig
from pipeline.runtime import configure_process, create_generator, derive_seed
from pipeline.storage import layout, provenance
from pipeline.storage.teams import save_team
from pipeline.training.episodes import record_episodes
from pipeline.training.footprint import estimate_update_bytes


@click.command()
def initialize() -> None:
    """Build an untrained team that fits the environment.

    Writes data/teams/scratch, from which first rounds start. The params under team, groups, channel and imagination
    are saved with it, and apply to every team that descends from it.
    """
    params = load_params()
    device, vector_env = configure_process(params.device), create_vector_env(params.env, workers=1)
    config = TeamConfig.create(vector_env, params)
    with torch.device("meta"):
        team = Team(config)
        team.set_gate("always" if any(round_.gate != "never" for round_ in params.rounds.values()) else "never")
    byte_count = max(estimate_update_bytes(team, vector_env, params.train), PAIR_BYTES * vector_env.env.agents**2)
    require_memory(byte_count, device, "train.num_envs, team.width or the number of agents")
    torch.manual_seed(derive_seed(params.seed, "initialize"))
    team = Team(config).to(device)
    if vector_env.env.playable:  # one step in which everyone sends finds now what would stop a later round
        record_episodes(team, vector_env, CommunicationConfig(gates.always), 2, params.seed, max_steps=1)
        vector_env.probe_episode(create_generator(device, params.seed))
    with layout.write_output(layout.TEAMS / SCRATCH) as directory:
        save_team(team, [], directory)
        used_params = provenance.select_params(params, "env", "team", "groups", "channel", "imagination")
        provenance.write_provenance("initialize", used_params, device, [], directory)
