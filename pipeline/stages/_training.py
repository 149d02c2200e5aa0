"""What `train_channel` and `train_initiator` share: the trainer with its data, workers, checkpoints and history."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from pipeline.capacity import require_memory
from pipeline.config.schema import NO_FILE, Params
from pipeline.config.sources import find_user_modules
from pipeline.envs.registry import create_vector_env
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.team import Team
from pipeline.runtime import derive_seed
from pipeline.stages._common import create_progress_bar
from pipeline.storage import layout, provenance
from pipeline.storage.advantages import read_rollouts_with_targets
from pipeline.storage.checkpoint_files import discard_checkpoints
from pipeline.storage.checkpoints import Checkpoint
from pipeline.storage.parquet import list_parts, read_table
from pipeline.storage.rollouts import measure_batches
from pipeline.storage.teams import read_history, save_team
from pipeline.training.callbacks import Callback
from pipeline.training.collector import compute_batch_steps
from pipeline.training.footprint import estimate_update_bytes
from pipeline.training.hardware import scale_batch
from pipeline.training.live_curves import LiveCurves
from pipeline.training.trainer import State, Trainer, TrainingData
from pipeline.training.validation import ScoreTest
from pipeline.workers.pool import open_pool
from pipeline.workers.replicas import open_replicas

MIN_OFFLINE_BATCHES = 100  # from logs, or for an initiator, unless train.passes is set


def select_stored_data(params: Params, name: str, team: Team, vector_env: VectorEnv, fresh_steps: int) -> TrainingData:
    rollouts, batch_steps = layout.ROLLOUTS / name, compute_batch_steps(params.train, vector_env)
    arguments = rollouts, layout.ADVANTAGES / name, team.config.spec, team.config.channel.protocol, batch_steps
    stored_steps = measure_batches(rollouts, batch_steps)
    is_repeated = params.get_round(name).logs != NO_FILE or team.initiator is not None
    passes = params.train.passes or (math.ceil(MIN_OFFLINE_BATCHES / len(stored_steps)) if is_repeated else 1)
    return TrainingData(fresh_steps, partial(read_rollouts_with_targets, *arguments, team.device), stored_steps, passes)


def get_event_directory(stage: str, name: str) -> Path:
    """A queued experiment writes to the project's directory, because DVC deletes its temporary copy."""
    project, run = Path(os.environ.get("DVC_ROOT", ".")), os.environ.get("DVC_EXP_NAME", "workspace")
    return project / layout.EVENTS / run / name / stage


def train_team(
    stage: str,
    name: str,
    params: Params,
    team: Team,
    vector_env: VectorEnv,
    data: TrainingData,
    directories: tuple[Path, Path],
    budget: float | ScoreTest,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Train `team`, which was read from the first of `directories`, and write it to the second."""
    round_, (source, destination) = params.get_round(name), directories
    can_grow = team.device.type == "cuda" and vector_env.has_static_shapes and params.engine == "local"
    train = scale_batch(params.train, vector_env, data.fresh_steps, can_grow)
    require_memory(estimate_update_bytes(team, vector_env, train), team.device, "train.num_envs or team.width")
    sections = ["engine", "workers", "env", "collect", "advantages", "train"] + ["initiator"] * bool(team.initiator)
    if not vector_env.has_step_limit:  # the trainer's resets must not cut every episode short
        steps = (read_table(part, ["step"])["step"].to_numpy().max() for part in list_parts(layout.ROLLOUTS / name))
        vector_env.max_steps = max(vector_env.max_steps, 1 + int(max(steps)))
    used_params = provenance.select_params(params, *sections, rounds={name: round_})
    inputs = [source, layout.ROLLOUTS / name, layout.ADVANTAGES / name, Path(params.env.source)]
    checkpoint = Checkpoint([stage, used_params], inputs + find_user_modules(params))
    history, earlier = read_history(source), provenance.read_provenance(source)
    owner = f"{Path.cwd()}:{stage}@{name}"
    engine_params = params.model_copy(update={"train": train} if data.fresh_steps else {"engine": "local"})

    with (
        layout.write_output(destination) as directory,
        open_pool(engine_params, round_, team, vector_env) as workers,
        open_replicas(engine_params, round_, team, vector_env, data.fresh_steps) as replicas,
        create_progress_bar(f"{stage} {name}", "step", total=data.total_steps) as bar,
    ):
        seed = derive_seed(params.seed, name, stage)
        trainer = Trainer(team, vector_env, train, params.advantages, budget, seed, workers, replicas)
        if state := checkpoint.read(team.device):
            trainer.load_state(state)
            click.echo(f"Resuming from the checkpoint after iteration {len(trainer.reports)}.")
        else:
            discard_checkpoints(owner)  # from an interrupted run with other inputs
        create_validation_env = partial(create_vector_env, params.env, round_.env_options, workers=1)
        curves = LiveCurves(get_event_directory(stage, name), trainer, create_validation_env)

        def record_metrics(iteration: int, metrics: dict[str, float]) -> None:
            history.append({"round": name, "iteration": iteration, **metrics})
            if vector_env.env.score in metrics:
                bar.set_postfix({key: metrics[key] for key in (vector_env.env.score, "message_rate")}, refresh=False)
            bar.update(min(trainer.completed_steps, data.total_steps) - bar.n)

        def handle_boundary(state: State) -> None:
            if checkpoint.is_due():
                checkpoint.write(state, owner)
            curves.record_validation()

        trainer.run(data, [record_metrics, curves.record_iteration, *callbacks], handle_boundary)
        checkpoint.write(trainer.get_state(), owner)  # for a kill before DVC records the stage
        team.simplify_gate()
        save_team(team, history, directory)
        provenance.write_provenance(f"{stage}@{name}", used_params, team.device, earlier, directory)
