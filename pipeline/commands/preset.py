"""Rewrite params.yaml for a task that is ready to run."""

import click

from pipeline.config.presets import list_presets, render_preset
from pipeline.config.schema import PARAMS_FILE
from pipeline.storage import layout


@click.command(epilog="\b\nPresets:\n  " + "\n  ".join(list_presets()))
@click.argument("name", type=click.Choice(list_presets()), metavar="NAME")
def preset(name: str) -> None:
    """Rewrite params.yaml from the preset NAME. If you had edited the file, it is kept as params.yaml.bak."""
    if PARAMS_FILE.exists() and PARAMS_FILE.read_bytes() not in map(render_preset, list_presets()):
        click.echo(f"Your edited {PARAMS_FILE} is now {layout.move_to_backup(PARAMS_FILE)}.")
    PARAMS_FILE.write_bytes(render_preset(name))
    click.echo(f"{PARAMS_FILE} now holds {name}. Next: dvc repro")
