"""Train a grid of settings on several seeds, and compare them."""

import click

from pipeline.errors import ParleyError
from pipeline.storage import layout
from pipeline.sweep.grid import create_experiments
from pipeline.sweep.page import write_sweep
from pipeline.sweep.scheduler import create_slots, run_experiments

SEEDS_HELP = "Seeds of each setting, from the one in params.yaml upward."
SET_HELP = "YAML values of a param. Repeat the option for every combination."
JOBS_HELP = "Experiments at a time.  [default: one for each GPU, or for each core]"


@click.command()
@click.option("--seeds", "seed_count", type=click.IntRange(1, 1000), default=3, show_default=True, help=SEEDS_HELP)
@click.option("-S", "--set-param", "options", multiple=True, metavar="KEY=A,B", help=SET_HELP)
@click.option("-j", "--jobs", "job_count", type=click.IntRange(1), help=JOBS_HELP)
def sweep(seed_count: int, options: tuple[str, ...], job_count: int | None) -> None:
    """Run each setting and seed as a DVC experiment, without changing the workspace.

    A stage that several experiments share runs once, and the same command resumes an interrupted sweep. Writes
    data/sweep: index.html, and its data as Parquet, SVG, PDF and LaTeX.
    """
    experiments = create_experiments(options, seed_count)
    runs, failures = run_experiments(experiments, create_slots(experiments, job_count))
    if runs:
        click.echo(write_sweep(runs, failures).to_string(index=False))
        click.echo(f"Open {layout.SWEEP / 'index.html'}")
    for label, cause in failures.items():
        raise ParleyError(f"{len(failures)} of {len(experiments)} experiments failed, first {label}: {cause}")
