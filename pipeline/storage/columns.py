"""Conversion between tensors `[N, ...]` and Arrow columns. A row is a scalar, a string or a flat list."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from pipeline.envs.text import pack_texts, unpack_texts
from pipeline.errors import ParleyError
from pipeline.storage.parquet import KEYS


def check_rows(table: pa.Table, invalid: Any, message: str) -> None:
    """Raise `message` with the keys of the first row of `table` that `invalid` `[N, ...]` marks."""
    if len(rows := np.asarray(invalid).nonzero()[0]):
        keys = (f"{key} {table[key][rows[0]]}" for key in KEYS if key in table.column_names)
        raise ParleyError(f"{', '.join(keys)}: {message}")


def encode_column(values: Tensor, is_text: bool = False) -> pa.Array:
    if is_text:
        return pa.array(unpack_texts(values), pa.string())
    column = pa.array(values.cpu().numpy().reshape(-1))
    if values.ndim == 1:
        return column
    return pa.ListArray.from_arrays(np.arange(len(values) + 1) * math.prod(values.shape[1:]), column)


def encode_ragged(values: Tensor, valid: Tensor) -> pa.Array:
    """Return a list of the `valid` entries of each row of `values` `[N, K]`."""
    offsets = np.concatenate([[0], valid.sum(1).cumsum(0).cpu().numpy()])
    return pa.ListArray.from_arrays(offsets, values[valid].cpu().numpy())


def insert_nulls(column: pa.Array, present: Tensor) -> pa.Array:
    """Scatter `column` to the rows that `present` `[N]` marks, and make the other rows null."""
    mask = present.cpu().numpy()
    return column.take(pa.array(mask.cumsum() - 1, mask=~mask))


def is_list(column: pa.ChunkedArray) -> bool:
    return pa.types.is_nested(column.type) and hasattr(column.type, "value_type")


def decode_column(table: pa.Table, name: str, shape: tuple[int, ...] | None, dtype: torch.dtype) -> Tensor:
    """Return `[N, *shape]`, from lists of any depth. A `shape` of None is the length of the lists."""
    if name not in table.column_names:
        raise ParleyError(f"the column {name} is missing")
    column, size = table[name], 1
    while True:
        if column.null_count:
            check_rows(table, column.is_null().to_numpy().reshape(len(table), -1), f"{name} is empty or NaN")
        if not is_list(column):
            break
        lengths = pc.list_value_length(column).to_numpy().reshape(len(table), -1)
        expected = int(np.bincount(lengths.ravel(), minlength=1).argmax())
        check_rows(table, lengths != expected, f"{name} does not have {expected} values, as other rows do")
        column, size = pc.list_flatten(column), size * expected
    shape = (size,) if shape is None else shape
    if dtype == torch.uint8 and column.type in (pa.string(), pa.large_string()):
        return pack_texts(column.to_numpy(), math.prod(shape))
    if size != math.prod(shape):
        raise ParleyError(f"the column {name} has {size} values in a row; expected {math.prod(shape)}")
    values = _convert_values(column, name, dtype).view(len(table), *shape)
    if dtype.is_floating_point and not values.sum().isfinite():
        check_rows(table, ~values.isfinite(), f"{name} is not finite")
    return values


def decode_ragged(table: pa.Table, name: str, fill: int, dtype: torch.dtype) -> Tensor:
    """Return `[N, K]`, padded with `fill` to the longest list. A null is an empty list."""
    if name not in table.column_names or not is_list(table[name]):
        raise ParleyError(f"the column {name} is missing, or does not hold lists")
    lengths = torch.tensor(pc.list_value_length(table[name]).fill_null(0).to_numpy())
    valid = torch.arange(max(1, int(lengths.max()))) < lengths[:, None]
    values = _convert_values(pc.list_flatten(table[name]), name, dtype, fill)
    return torch.full(valid.shape, fill, dtype=dtype).masked_scatter_(valid, values)


def _convert_values(column: pa.ChunkedArray, name: str, dtype: torch.dtype, fill: int = 0) -> Tensor:
    expected = pa.from_numpy_dtype(torch.zeros(0, dtype=dtype).numpy().dtype)
    if pa.types.is_temporal(column.type):
        raise ParleyError(f"the column {name} holds {column.type} values; expected {expected}")
    try:
        column = column.cast(expected, safe=not dtype.is_floating_point)
    except pa.ArrowException as error:
        raise ParleyError(f"the column {name} does not hold {expected} values: {error}") from None
    return torch.tensor(column.fill_null(pa.scalar(fill).cast(expected)).to_numpy())
