"""Train the initiator, which decides when to send."""

import shutil
from pathlib import Path

import click

from pipeline.config.loading import load_params
from pipeline.errors import ParleyError
from pipeline.stages._common import round_argument
from pipeline.storage import layout
from pipeline.storage.checkpoint_files import discard_checkpoints


@click.command("train_initiator")
@round_argument
def train_initiator(name: str) -> None:
    """Train ROUND's team when to send, for the round's steps, while its send rate anneals to the budget.

    With budget: auto, validation episodes steer the rate to the lowest that keeps the score.
    If always sending scores no better than muted, the team trains on in silence. With 0 steps, the initiator learns
    from the stored rollouts. A round without a learned gate has no initiator, and keeps the team of train_channel.
    Writes data/teams/ROUND. If it is interrupted, it resumes from its last checkpoint.
    """
    params, source = load_params(), layout.CHANNEL / name
    is_learned = params.get_round(name).gate == "learned"
    if not source.is_dir():
        raise ParleyError(f"{source} is missing: run `parley train_channel {name}`, or `dvc repro`")
    discard_checkpoints(f"{Path.cwd()}:train_channel@{name}")
    if is_learned:
        from pipeline.stages._initiator import train_gate  # it imports torch, which a copy does not need

        train_gate(params, name)
    else:
        with layout.write_output(layout.TEAMS / name) as directory:
            shutil.copytree(source, directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
