"""Compute baselines and advantages for a round's rollouts."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import click
import pyarrow as pa

from pipeline.config.loading import load_params
from pipeline.config.schema import AdvantageParams
from pipeline.models.team import Team
from pipeline.runtime import configure_process
from pipeline.stages._common import create_progress_bar, round_argument
from pipeline.storage import layout, rollouts
from pipeline.storage.advantages import encode_targets, write_advantages
from pipeline.storage.parquet import KEYS, prefix_errors, read_header, read_table, verify_parts
from pipeline.storage.rows import RowIndex
from pipeline.storage.teams import compute_fingerprint, read_team
from pipeline.training.advantages import apply_baseline, compute_targets
from pipeline.training.segment import Segment, Targets
from pipeline.training.state_means import StateMeans
from pipeline.training.unroll import evaluate_actions
from pipeline.trees import tree_map

BATCH_ROWS = 2**16
RETURN_COLUMNS = {*KEYS, "reward", "terminated", "truncated", "log_prob", "value", "final_value"}
"""All that is read of a team's own rollouts."""


@click.command()
@round_argument
def advantages(name: str) -> None:
    """Compute a baseline, a return and an advantage for each row of ROUND's rollouts.

    Values and log-probabilities are recomputed for rows that the start team did not collect.
    Writes data/advantages/ROUND.
    """
    params = load_params()
    team = read_team(layout.get_start_directory(params.get_round(name).start), configure_process(params.device))
    parts, fingerprint = verify_parts(layout.ROLLOUTS / name, rollouts.KIND), compute_fingerprint(team)
    settings, state_means, batch_indices = params.advantages, None, count()
    if settings.baseline == "state_mean":
        columns = RETURN_COLUMNS | {prefix + field for field in team.config.spec.fields for prefix in ("", "final_")}
        visits = (
            (segment, targets.critic_target)
            for part in create_progress_bar(f"state means {name}", "file", parts)
            for _, _, segment, targets in _estimate_part(part, team, fingerprint, settings, columns)
        )
        state_means = StateMeans(visits, settings.epsilon)

    def encode_part(part: Path) -> tuple[Path, pa.Table]:
        tables = [
            encode_targets(apply_baseline(targets, segment, settings, state_means, next(batch_indices)), table, rows)
            for table, rows, segment, targets in _estimate_part(part, team, fingerprint, settings, RETURN_COLUMNS)
        ]
        return part, pa.concat_tables(tables)

    with layout.write_output(layout.ADVANTAGES / name) as directory:
        write_advantages(map(encode_part, create_progress_bar(f"advantages {name}", "file", parts)), directory)


def _estimate_part(
    part: Path, team: Team, fingerprint: str, params: AdvantageParams, columns: set[str]
) -> Iterator[tuple[pa.Table, RowIndex, Segment, Targets]]:
    """Yield each batch of `part` with its targets. Only `columns` are read if `team` collected it."""
    header, config = read_header(part, rollouts.KIND), team.config
    is_own, batch_steps = header.get("team") == fingerprint, max(1, BATCH_ROWS // max(1, header.get("agents", 1)))
    for table, rows in rollouts.iterate_batches([part], [read_table(part, columns if is_own else None)], batch_steps):
        with prefix_errors(part):
            segment = rollouts.decode_segment(table, rows, config.spec, config.channel.protocol, is_partial=is_own)
        segment = tree_map(lambda tensor: tensor.to(team.device), segment)
        log_prob, value = segment.log_prob, segment.value
        if not is_own or log_prob is None or value is None:
            log_prob, value = evaluate_actions(team, segment)
        yield table, rows, segment, compute_targets(segment, log_prob, value, params)
