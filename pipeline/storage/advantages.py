"""Advantages as Parquet: the same parts and rows as the rollouts, with the fields of `Targets` as columns."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import torch

from pipeline.envs.spec import Spec
from pipeline.errors import ParleyError
from pipeline.storage import rollouts
from pipeline.storage.columns import decode_column, encode_column
from pipeline.storage.layout import compute_digest
from pipeline.storage.parquet import KEYS, prefix_errors, read_header, read_table, verify_parts, write_parts
from pipeline.storage.rows import RowIndex
from pipeline.training.segment import Segment, Targets
from pipeline.trees import tree_map

KIND = "advantages"


def encode_targets(targets: Targets, table: pa.Table, rows: RowIndex) -> pa.Table:
    """Return the keys and the targets of each row of `table`, a batch of rollouts."""
    columns = {name: encode_column(rows.gather(dense)) for name, dense in targets._asdict().items()}
    return pa.table({key: table[key] for key in KEYS} | columns)


def write_advantages(parts: Iterable[tuple[Path, pa.Table]], directory: Path) -> None:
    """`parts` pairs each part of the rollouts with its encoded targets."""
    write_parts(((table, {"rollouts": compute_digest(part)}) for part, table in parts), directory, KIND)


def read_rollouts_with_targets(
    rollout_directory: Path,
    advantage_directory: Path,
    spec: Spec,
    protocol: str,
    batch_steps: int,
    device: torch.device,
) -> Iterator[tuple[Segment, Targets]]:
    """Yield the batches of `read_rollouts`, each with its stored targets."""
    parts, advantage_parts = verify_parts(rollout_directory, rollouts.KIND), verify_parts(advantage_directory, KIND)
    if len(parts) != len(advantage_parts):
        counts = f"{len(advantage_parts)} parts, and {rollout_directory} has {len(parts)}"
        raise ParleyError(f"{advantage_directory} has {counts}: run `advantages` again")
    for table, rows in rollouts.iterate_batches(parts, map(_join_parts, parts, advantage_parts), batch_steps):
        with prefix_errors(rollout_directory):
            segment = rollouts.decode_segment(table, rows, spec, protocol)
        targets = Targets(*(rows.scatter(decode_column(table, name, (), torch.float)) for name in Targets._fields))
        yield tree_map(lambda tensor: tensor.to(device), (segment, targets))


def _join_parts(rollout_part: Path, part: Path) -> pa.Table:
    digest = read_header(part, KIND).get("rollouts")  # version 1 has none
    table, targets = read_table(rollout_part), read_table(part)
    with prefix_errors(part):
        if digest not in (None, compute_digest(rollout_part)) or not read_table(part, KEYS).equals(table.select(KEYS)):
            raise ParleyError(f"it was not computed from {rollout_part}; run `advantages` again")
        for name in Targets._fields:
            table = table.append_column(name, encode_column(decode_column(targets, name, (), torch.float)))
    return table
