"""Trees: tensors inside dicts and tuples. Any other leaf, such as None, is passed through."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def tree_map[Tree](function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each tensor of `tree`, together with the corresponding leaves of `others`."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    result: Any = tree
    if isinstance(tree, dict):
        other_dicts: Any = others
        result = {key: tree_map(function, tree[key], *(other[key] for other in other_dicts)) for key in tree}
    elif isinstance(tree, tuple):
        create = getattr(tree, "_make", tuple)
        result = create([tree_map(function, *children) for children in zip(tree, *others, strict=True)])
    return result


def index_tree[Tree](tree: Tree, index: Any) -> Tree:
    """Return `tensor[index]` for each tensor. An `index` of None adds a leading dimension."""
    return tree_map(lambda tensor: tensor[index], tree)


def concatenate_trees[Tree](trees: Sequence[Tree], dim: int = 0) -> Tree:
    return tree_map(lambda *tensors: torch.cat(tensors, dim), *trees)


def select_rows[Tree](tree: Tree, rows: Tensor, dim_count: int) -> Tree:
    """Flatten the first `dim_count` dimensions of each tensor, and select `rows` of the result."""
    return tree_map(lambda tensor: tensor.flatten(0, dim_count - 1).index_select(0, rows), tree)


def scatter_rows(values: Tensor, rows: Tensor, shape: tuple[int, ...], fill: float = 0) -> Tensor:
    """The inverse of `select_rows`: `[N, ...]` becomes `[*shape, ...]`, with `fill` outside `rows`."""
    dense = values.new_full((*shape, *values.shape[1:]), fill)
    dense.flatten(0, len(shape) - 1).index_copy_(0, rows, values)
    return dense


def find_rows(mask: Tensor) -> Tensor:
    """Return the flat indices at which `mask` is true."""
    return mask.flatten().nonzero().squeeze(1)
