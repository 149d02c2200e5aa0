"""Converts between nested spaces and a team's flat fields and action rows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor

from pipeline.config.messages import describe_unknown_key
from pipeline.envs.spec import MIN_IMAGE_SIDE, MIN_MAP_SIDE, ActionSpec, FieldSpec
from pipeline.envs.text import BYTES_PER_CHARACTER
from pipeline.errors import ParleyError
from pipeline.runtime import constant

MAX_CLASSES = 4096  # of an entry of an integer Box that is read as ids or used as an action


def list_children(space: Space) -> list[tuple[Any, Space]] | None:
    """Return None for a leaf. The children of a `OneOf` are its index and all its alternatives."""
    if isinstance(space, spaces.Dict):
        return sorted(space.items(), key=lambda item: item[0])
    if isinstance(space, spaces.OneOf):
        return [("index", spaces.Discrete(len(space))), *enumerate(space.spaces)]
    return list(enumerate(space)) if isinstance(space, spaces.Tuple) else None


def iterate_leaves(space: Space, name: str, value: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """Yield each leaf's dotted name, its space, and its part of `value`."""
    if (parts := list_children(space)) is None:
        yield name, space, value
    for key, part in parts or []:
        yield from iterate_leaves(part, f"{name}.{key}", None if value is None else value[key])


def is_continuous(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"


def get_id_ranges(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of ids and the first id of each entry of an integer space."""
    if isinstance(space, spaces.Box):
        count, first = space.high.astype(float) - space.low + 1, space.low
    elif isinstance(space, spaces.MultiBinary):
        count, first = np.array(2), np.array(0)
    else:
        count, first = space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n, space.start
    return np.broadcast_to(count, space.shape).astype(int), np.broadcast_to(first, space.shape).astype(int)


def has_ids(space: Space) -> bool:
    if isinstance(space, spaces.Box):
        return not is_continuous(space) and get_id_ranges(space)[0].max() <= MAX_CLASSES
    return not isinstance(space, spaces.Text)


def list_field_kinds(space: Any) -> list[str]:
    """Return the encoders that can read a leaf, with the default first."""
    if isinstance(space, spaces.Text):
        return ["text"]
    kinds = ["vector"]
    if has_ids(space):
        kinds.insert(0 if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else 1, "category")
        kinds += ["grid"] * (len(space.shape) in (2, 3))
    if isinstance(space, spaces.Box) and len(space.shape) in (2, 3, 4):
        kinds.insert(0 if _is_image(space) else len(kinds), "image")
    return kinds


def _is_image(space: spaces.Box) -> bool:
    """With three axes, the shape decides. Other shapes, which may be tables, also require bytes up to 255."""
    shape = space.shape
    has_color_axis, is_large = shape[2:] in [(1,), (3,), (4,)], sorted(shape)[-2] >= MIN_IMAGE_SIDE
    is_map = min(shape[:2]) >= MIN_MAP_SIDE and (has_color_axis or shape[0] == shape[1])
    has_pixels = space.dtype == np.uint8 and space.high.min() == 255
    return (len(shape) == 3 and (is_map or is_large)) or (has_pixels and (has_color_axis or is_large))


def describe_field(name: str, space: Any, kind: Any = None) -> FieldSpec:
    kinds = list_field_kinds(space)
    if (kind := kind or kinds[0]) not in kinds:
        raise ParleyError(f"env.fields: {name} cannot be read as {kind}; use {' or '.join(kinds)}")
    if kind == "text":
        return FieldSpec(kind=kind, shape=(BYTES_PER_CHARACTER * space.max_length,), dtype="uint8")
    field = FieldSpec(kind=kind, shape=space.shape, dtype=space.dtype.name)
    if kind not in ("category", "grid"):
        return field
    classes, first = get_id_ranges(space)
    if kind == "grid":  # all cells share their ids, layer by layer
        last, first = (first + classes).max((0, 1)), first.min((0, 1))
        classes = last - first
    return field.model_copy(update={"classes": tuple(classes.ravel().tolist()), "first": tuple(first.ravel().tolist())})


def describe_fields(space: Space, kinds: Mapping[str, str]) -> dict[str, FieldSpec]:
    """`kinds` overrides the encoders of fields, which are named with or without the prefix `observation.`."""
    leaves = {name: leaf for name, leaf, _ in iterate_leaves(space, "observation")}
    kinds = {key if key in leaves else f"observation.{key}": kind for key, kind in kinds.items()}
    for name in sorted(kinds.keys() - leaves.keys()):
        raise ParleyError("env.fields: " + describe_unknown_key(name, list(leaves)))
    return {name: describe_field(name, leaf, kinds.get(name)) for name, leaf in leaves.items()}


def describe_actions(space: Space) -> ActionSpec:
    branches: list[int] = []
    low: list[float] = []
    high: list[float] = []
    for name, leaf, _ in iterate_leaves(space, "action"):
        if is_continuous(leaf):
            low += leaf.low.ravel().tolist()
            high += leaf.high.ravel().tolist()
        elif has_ids(leaf):
            branches += get_id_ranges(leaf)[0].ravel().tolist()
        else:
            raise ParleyError(f"{name}: a {type(leaf).__name__} with over {MAX_CLASSES} values cannot be an action")
    return ActionSpec(branches=tuple(branches), low=tuple(low), high=tuple(high))


def nest_actions(space: Space, actions: Tensor, branch_count: int) -> Any:
    """Convert `[..., size]` rows, whose first `branch_count` entries are choices, to the structure of `space`."""
    choices, numbers = actions[..., :branch_count].long(), actions[..., branch_count:]

    def consume_space(space: Any) -> Any:
        nonlocal choices, numbers
        if (parts := list_children(space)) is not None:
            children = {key: consume_space(part) for key, part in parts}
            return tuple(children.values()) if isinstance(space, spaces.Tuple) else children
        size = math.prod(space.shape)
        if is_continuous(space):
            leaf, numbers = numbers[..., :size], numbers[..., size:]
        else:
            leaf, choices = choices[..., :size], choices[..., size:]
            if np.any(first := getattr(space, "start", getattr(space, "low", 0))):
                leaf = leaf + constant(tuple(map(int, np.ravel(first))), leaf.device)
        return leaf.reshape(*actions.shape[:-1], *space.shape)

    return consume_space(space)
