"""Write a team as ONNX, to run on each robot."""

from importlib import import_module
from pathlib import Path
from typing import Any

import click
import torch

from pipeline.deploy.operating_point import OperatingPoint, apply_operating_point, describe_score
from pipeline.deploy.team_source import DEFAULT_ROUND, TeamSource, open_team_source
from pipeline.errors import ParleyError, create_import_error
from pipeline.storage import layout
from pipeline.storage.teams import WEIGHTS, read_team


@click.command()
@click.argument("team", default=DEFAULT_ROUND)
@click.option("--threshold", type=float, help="Send when the learned gate's gain exceeds this value.")
@click.option("--send-rate", type=float, help="Send at random with this probability: 0 is never, and 1 is always.")
@click.option("--out", type=click.Path(path_type=Path), help="A new directory.  [default: data/export/TEAM]")
def export(team: str, threshold: float | None, send_rate: float | None, out: Path | None) -> None:
    """Write TEAM as ONNX graphs and a manifest.

    TEAM is a round (by default, gated), a team's directory, or a DVC experiment: EXPERIMENT for its round gated,
    or EXPERIMENT:ROUND. A broadcast team also gets agent_runtime.py, which runs one agent with only NumPy and
    onnxruntime.
    """
    try:
        import_module("onnxscript")
    except ImportError as error:
        raise create_import_error(error, "export") from None
    from pipeline.deploy.onnx_export import check_unmodified, export_team

    with open_team_source(team) as source:
        loaded = read_team(source.directory, torch.device("cpu"))
        origin = _describe_origin(source, apply_operating_point(loaded, threshold, send_rate))
    destination = out or layout.EXPORT / source.export_name
    try:
        if out and out.exists() and (out.is_file() or any(out.iterdir()) or out.samefile(".")):
            raise ParleyError(f"--out: {out} is not empty, or is the working directory; name a new directory")
        check_unmodified(destination)
        with layout.write_output(destination) as directory:
            export_team(loaded, origin, directory)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise ParleyError(f"cannot write {destination}: {error}") from None
    if score := origin["score"]:
        click.echo(
            f"Score: {score['metric']} {score['value']}, with {score['messages_per_episode']} messages an episode"
        )
    click.echo(f"The export is in {destination}")


def _describe_origin(source: TeamSource, point: OperatingPoint | None) -> dict[str, Any]:
    """Return the manifest's entries that identify the team and its evaluation."""
    score, greedy = None, False
    try:
        result = source.read_evaluation()
        greedy = result.metrics["about"]["greedy"]
        score = describe_score(result, point)
    except ParleyError as error:
        click.echo(f"The manifest's score is null: {error}", err=True)
    return {
        "weights_sha256": layout.compute_checksums(source.directory, [WEIGHTS])[WEIGHTS],
        "commit": source.commit,
        "has_uncommitted_changes": source.has_uncommitted_changes,
        "experiment": source.experiment,
        "score": score,
        "greedy": greedy,
    }
