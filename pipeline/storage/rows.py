"""How the rows of a table are grouped into batches, and where each lies in a `[T + 1, E, A]` segment."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import pyarrow as pa
import torch
from torch import Tensor

from pipeline.storage.columns import check_rows, decode_column
from pipeline.storage.parquet import KEYS
from pipeline.trees import scatter_rows, select_rows

MAX_PADDING_RATIO = 4
SMALL_BATCH_STEPS = 4096  # a smaller batch may have as much padding as one of this size


class RowIndex:
    """The index in a segment of each row of whole episodes, which are sorted by `episode`."""

    def __init__(self, episode: Tensor, step: Tensor, agent: Tensor, agent_count: int) -> None:
        ids, env = episode.unique_consecutive(return_inverse=True)
        self.shape = (int(step.max()) + 2, len(ids), agent_count)
        self.indices = (step * len(ids) + env) * agent_count + agent
        self.next_indices = self.indices + len(ids) * agent_count

    @classmethod
    def from_table(cls, table: pa.Table, agent_count: int) -> Self:
        episode, step, agent = (decode_column(table, key, (), torch.long) for key in KEYS)
        check_rows(table, (step < 0) | (agent < 0) | (agent >= agent_count), "step or agent is out of range")
        return cls(episode, step, agent, agent_count)

    def gather(self, dense: Tensor) -> Tensor:
        """`[T + 1, E, A, ...]` to `[N, ...]`."""
        return select_rows(dense, self.indices.to(dense.device), 3)

    def scatter(self, values: Tensor, fill: float = 0) -> Tensor:
        """`[N, ...]` to `[T + 1, E, A, ...]`."""
        return scatter_rows(values, self.indices, self.shape, fill)


class BatchSize(NamedTuple):
    row_count: int = 0
    step_count: int = 0
    episode_count: int = 0
    max_length: int = 0

    def merge(self, other: "BatchSize") -> "BatchSize":
        rows, steps, episodes, _ = (own + added for own, added in zip(self, other, strict=True))
        return BatchSize(rows, steps, episodes, max(self.max_length, other.max_length))


def measure_episodes(episode: Tensor, step: Tensor) -> list[BatchSize]:
    """Return the size of each episode, from rows that are sorted by `episode`, with steps from 0."""
    ids, index, row_counts = episode.unique_consecutive(return_inverse=True, return_counts=True)
    lengths = torch.zeros_like(ids).scatter_reduce(0, index, step, "amax") + 1
    return [BatchSize(rows, steps, 1, steps) for rows, steps in zip(row_counts.tolist(), lengths.tolist(), strict=True)]


def plan_batches(episodes: Iterable[BatchSize], batch_steps: int) -> list[BatchSize]:
    """Group consecutive episodes until they reach `batch_steps`, or padding would exceed `MAX_PADDING_RATIO`.

    A last batch of less than half of `batch_steps` is merged into the previous one.
    """

    def can_merge(first: BatchSize, second: BatchSize) -> bool:
        _, step_count, episode_count, max_length = first.merge(second)
        return episode_count * max_length <= MAX_PADDING_RATIO * max(step_count, min(batch_steps, SMALL_BATCH_STEPS))

    batches: list[BatchSize] = []
    for episode in episodes:
        is_open = batches and batches[-1].step_count < batch_steps and can_merge(batches[-1], episode)
        batches.append(batches.pop().merge(episode) if is_open else episode)
    if len(batches) > 1 and 2 * batches[-1].step_count < batch_steps and can_merge(*batches[-2:]):
        batches.append(batches.pop().merge(batches.pop()))
    return batches


def slice_batches(tables: Iterable[pa.Table], batches: Sequence[BatchSize]) -> Iterator[pa.Table]:
    """Yield the rows of each batch from the concatenation of `tables`, which are read only when needed."""
    unread, pending = iter(tables), pa.table({})
    for batch in batches:
        pieces, row_count = [pending], len(pending)
        while row_count < batch.row_count:
            pieces.append(next(unread))
            row_count += len(pieces[-1])
        table = pa.concat_tables(pieces, promote_options="permissive")
        yield table.slice(0, batch.row_count)
        pending = table.slice(batch.row_count)
