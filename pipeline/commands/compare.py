"""Compare DVC's experiments and commits over their seeds."""

import json

import click

from pipeline.analysis import comparison, tables
from pipeline.analysis.charts import draw_comparison
from pipeline.errors import ParleyError
from pipeline.storage import layout
from pipeline.storage.experiments import read_runs

SIGNS = {"maximize": 1, "minimize": -1}
ROUND_HELP = "Only these, under own, muted, always, random or swapped.  [default: all, each under its training's gate]"


@click.command()
@click.option("--round", "rounds", multiple=True, metavar="ROUND[:CONDITION]", help=ROUND_HELP)
@click.option("--metric", help="A key of metrics.json.  [default: the task's score]")
@click.option("--direction", type=click.Choice(list(SIGNS)), default=None, help="For a --metric of your own task.")
@click.option("--metrics-version", type=int, help="Only the runs whose metrics.json has this version.")
def compare(rounds: tuple[str, ...], metric: str | None, direction: str | None, metrics_version: int | None) -> None:
    """Group the finished runs of all commits, experiments and the workspace by params and code, except seed and device.

    Prints each setting's mean and interquartile mean (IQM) with 95% intervals over seeds, and the probability that
    one of its seeds beats one of another setting's. Writes data/comparison: plot.svg, table.csv, table.tex and
    marl_eval.json.
    """
    runs = read_runs(metrics_version, click.echo)
    if not runs:
        raise ParleyError("no run has finished: run `dvc repro` or `dvc exp run`; in a clone, `dvc exp pull origin -A`")
    arms = comparison.list_arms(runs, rounds)
    table = comparison.compute_table(arms, metric)
    probabilities = comparison.compute_probabilities(arms, metric, SIGNS.get(direction or ""))
    cells = tables.format_table(arms, table, probabilities)
    click.echo(cells.to_string(index=False))
    if (table.seeds == 1).any():
        click.echo("One seed gives no estimate of the variance between runs, so it has no interval and beats nothing.")
    if not direction and not all(arm.get_sign(metric) for arm in arms):
        click.echo(f"The direction of {metric} is unknown, so no setting beats another: add --direction.")
    files = {
        "table.csv": tables.format_csv(table, probabilities),
        "table.tex": tables.format_latex(cells.filter(regex="^(?!beats )")),
        "marl_eval.json": json.dumps(tables.convert_to_marl_eval(arms)),
        "plot.svg": draw_comparison(table, [arm.name for arm in arms], [arm.get_values(metric) for arm in arms]),
    }
    with layout.write_output(layout.COMPARISON) as directory:
        for name, text in files.items():
            (directory / name).write_text(text, encoding="utf-8")
    click.echo(f"The plot and the tables are in {layout.COMPARISON}")
