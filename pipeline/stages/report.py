"""Write the report on the effect of communication."""

import click

from pipeline.analysis.report import render_report
from pipeline.analysis.results import read_result, read_robustness, select_final_round
from pipeline.config.loading import load_params
from pipeline.storage import layout


@click.command()
def report() -> None:
    """Compare the rounds of params.yaml on one page.

    Writes data/report/index.html, which needs no other file, and its animation as replay.svg.
    """
    rounds = load_params().rounds
    results = {name: read_result(name, round_.gate == "never") for name, round_ in rounds.items()}
    final = results[select_final_round(rounds)]
    page, animation = render_report(list(results.values()), final, read_robustness(final))
    with layout.write_output(layout.REPORT) as directory:
        (directory / "index.html").write_text(page, encoding="utf-8")
        (directory / "replay.svg").write_text(animation, encoding="utf-8")
    click.echo(f"The report is in {layout.REPORT / 'index.html'}")
