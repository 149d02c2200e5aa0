"""Converts between N elements of a space and a tree of tensors `[N, ...]`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from pipeline.envs.spaces import get_id_ranges, list_children
from pipeline.envs.text import BYTES_PER_CHARACTER, pack_texts
from pipeline.errors import ParleyError


def stack_values(space: Any, values: Sequence[Any], name: str = "observation") -> Any:
    """Tuples and `OneOf`s become dicts, with the keys of `list_children`."""
    try:
        if isinstance(space, spaces.OneOf):
            return _stack_alternatives(space, values, name)
        if (parts := list_children(space)) is not None:
            return {key: stack_values(part, [value[key] for value in values], f"{name}.{key}") for key, part in parts}
        if isinstance(space, spaces.Text):
            return pack_texts(values, BYTES_PER_CHARACTER * space.max_length)
        return torch.from_numpy(_stack_arrays(space, values))
    except ParleyError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"it has no key {error}" if isinstance(error, KeyError) else str(error)
        raise ParleyError(f"{name} does not fit its space, {space!s:.200}: {cause:.200}") from error


def unstack_values(space: Any, tree: Any) -> list[Any]:
    if (parts := list_children(space)) is None:
        array = tree.cpu().numpy().astype(space.dtype)
        if isinstance(space, spaces.Box):  # a float32 may lie just outside the bounds of another type
            array = array.clip(space.low, space.high)
            return [array[row, ...] for row in range(len(array))]
        return array.tolist() if isinstance(space, spaces.Discrete) else list(array)
    rows = zip(*(unstack_values(part, tree[key]) for key, part in parts), strict=True)
    if isinstance(space, spaces.OneOf):
        return [(index, alternatives[index]) for index, *alternatives in rows]
    keys = [key for key, _ in parts]
    return list(rows) if isinstance(space, spaces.Tuple) else [dict(zip(keys, row, strict=True)) for row in rows]


def scatter_values(space: Space, tree: Any, rows: Tensor, count: int) -> Any:
    """Return `count` rows, with `tree` at `rows`, and elsewhere zeros or the space's first ids."""
    if len(rows) == count:
        return tree
    if (parts := list_children(space)) is not None:
        return {key: scatter_values(part, tree[key], rows, count) for key, part in parts}
    dense = tree.new_zeros(count, *tree.shape[1:])
    if not isinstance(space, spaces.Text) and not tree.is_floating_point():
        counts, first = get_id_ranges(space)
        dense[:] = torch.tensor(np.where(counts > 0, np.clip(0, first, first + counts - 1), 0))
    return dense.index_copy_(0, rows.to(tree.device), tree)


def _stack_arrays(space: Any, values: Sequence[Any]) -> np.ndarray:
    """Reject a reshape that would reorder axes, and a cast to integers that would change a value."""
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(f"its shapes are {sorted({np.shape(value) for value in values})}") from None
    actual, expected = ([size for size in shape if size > 1] for shape in (array.shape[1:], space.shape))
    if actual != expected and min(len(actual), len(expected)) > 1:
        raise ValueError(f"its shape is {array.shape[1:]}")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(space.dtype, copy=False)
    if converted is not array and converted.dtype.kind != "f" and (changed := converted != array).any():
        raise ValueError(f"{array[changed][0]} is no {space.dtype}")
    return converted.reshape(len(values), *space.shape)


def _stack_alternatives(space: spaces.OneOf, values: Sequence[Any], name: str) -> Any:
    index = torch.tensor([int(value[0]) for value in values], dtype=torch.long)
    tree: dict[Any, Any] = {"index": index}
    for key, part in enumerate(space.spaces):
        selected = stack_values(part, [value[1] for value in values if value[0] == key], f"{name}.{key}")
        tree[key] = scatter_values(part, selected, (index == key).nonzero()[:, 0], len(values))
    return tree
