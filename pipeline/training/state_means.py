"""The `state_mean` baseline: the mean return of the other visits to the same observation."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipeline.estimators import mean_of_others
from pipeline.training.segment import Segment
from pipeline.trees import find_rows, scatter_rows, select_rows

CHUNK_ROWS = 2**13  # rows that are hashed together, and fit in the CPU cache


class StateMeans:
    """Sums of returns by cell of observations, and by step. Hashing keeps the time linear in the visits."""

    def __init__(self, batches: Iterable[tuple[Segment, Tensor]], epsilon: float) -> None:
        self.epsilon = epsilon
        hashes, row_returns = [], []
        self.step_sums = torch.zeros(2, 0, dtype=torch.double, device="cpu")  # returns and counts
        for segment, returns in batches:
            rows = find_rows(segment.active)
            hashes.append(np.concatenate([self._hash_cells(segment, chunk) for chunk in rows.split(CHUNK_ROWS)]))
            row_returns.append(select_rows(returns, rows, 3).cpu().numpy())
            step_sums = _sum_over_agents(segment, returns).sum(2).cpu()
            self.step_sums = torch.nn.utils.rnn.pad_sequence([self.step_sums.T, step_sums.T]).sum(1).T
        cells, _ = pd.factorize(np.concatenate(hashes))
        self.batch_cells = np.split(cells, np.cumsum([len(batch) for batch in hashes]))
        self.cell_sums = np.stack([np.bincount(cells, np.concatenate(row_returns)), np.bincount(cells)]).astype(float)

    def compute_baseline(self, segment: Segment, returns: Tensor, batch_index: int = 0) -> Tensor:
        """Return `[T + 1, E, A]` for the batch at `batch_index`. `segment` needs no observations.

        The only visit to a cell gets the mean of the other environments at its step.
        """
        rows, device = find_rows(segment.active), returns.device
        totals, counts = torch.as_tensor(self.cell_sums[:, self.batch_cells[batch_index]], device=device)
        by_cell = scatter_rows(mean_of_others(select_rows(returns, rows, 3), totals, counts), rows, returns.shape)
        own, own_count = _sum_over_agents(segment, returns)
        totals, counts = self.step_sums[:, : len(returns), None].to(device)
        by_step = mean_of_others(own, totals, counts, own_count).nan_to_num(0)
        return torch.where(by_cell.isnan(), by_step[..., None], by_cell).float()

    def _hash_cells(self, segment: Segment, rows: Tensor) -> np.ndarray:
        """Return a 64-bit hash of the cell of each row's observation."""
        hashes = np.zeros(len(rows), np.uint64)
        for field in select_rows(segment.view.observation, rows, 3).values():
            cells = (field / self.epsilon).floor() if field.is_floating_point() else field
            coordinates = cells[..., None].flatten(1).long().cpu().numpy().view(np.uint64)
            weights = pd.util.hash_array(np.arange(1, coordinates.shape[1] + 1)) | np.uint64(1)
            hashes = pd.util.hash_array(hashes + coordinates @ weights)
        return hashes


def _sum_over_agents(segment: Segment, returns: Tensor) -> Tensor:
    """Return `[2, T + 1, E]`: the sum of the active agents' returns, and their count."""
    active = segment.active
    return torch.stack([(returns * active).sum(2), active.sum(2)]).double()
