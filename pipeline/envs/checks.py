"""Flattens and validates the outputs of an environment."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from pipeline.envs.contract import View
from pipeline.envs.metric_names import RESERVED_METRIC
from pipeline.envs.spaces import iterate_leaves
from pipeline.envs.spec import FieldSpec, Spec
from pipeline.envs.text import pack_texts
from pipeline.errors import ParleyError
from pipeline.runtime import constant, is_satisfied

Locator = Callable[[int, int], str]
"""Describes a copy and an agent, given by their indices, for an error message."""


def require(is_valid: Tensor, message: str, locate: Locator) -> None:
    """Raise an error for the first false entry of `is_valid` `[E, A, ...]`."""
    if not is_satisfied(is_valid):
        raise ParleyError(f"{locate(*(~is_valid).nonzero()[0, :2].tolist())}: {message}")


def require_finite(values: Tensor, name: str, locate: Locator) -> None:
    total = values.sum(dtype=torch.promote_types(values.dtype, torch.float))  # several times faster than `isfinite`
    if not is_satisfied(total.abs() < math.inf):
        require(values.isfinite(), f"{name} is not finite", locate)


def require_shape(values: Any, shape: tuple[int, ...], name: str, locate: Locator) -> None:
    if not isinstance(values, Tensor):
        raise ParleyError(f"{locate(0, 0)}: {name} must be a tensor, not a {type(values).__name__}")
    if values.shape != shape:
        raise ParleyError(f"{locate(0, 0)}: {name} has the shape {tuple(values.shape)}, not {tuple(shape)}")


def flatten_view(
    view: View, observed: Tensor, space: Space, spec: Spec, locate: Locator, base: View | None = None
) -> View:
    """Return a validated copy of `view`, with a dict of fields as its observation and a state for each agent.

    Rows outside `observed` `[E, A]` come from the flat view `base`, or else are zeros or a field's first ids.
    """
    observation, rows = {}, observed[..., None]
    for name, _, values in iterate_leaves(space, "observation", view.observation):
        default = base.observation[name] if base else None
        observation[name] = _convert_field(values, name, spec.fields[name], observed, default, locate)

    def select(name: str, values: Tensor, size: int | None, default: Any, rows: Tensor = rows) -> Tensor:
        require_shape(values, (*observed.shape, size or values.shape[-1]), name, locate)
        return torch.where(rows, values, getattr(base, name) if base else default)

    _, alive, mask, state, positions, neighbours = view
    if mask is not None:
        mask = select("mask", mask.bool(), None, True, alive[..., None])
        if mask.shape[2] not in (choice_count := sum(spec.actions.branches), spec.actions.mask_size):
            raise ParleyError(f"{locate(0, 0)}: its action mask has {mask.shape[2]} entries, not {choice_count}")
        for allowed in mask[..., :choice_count].split(list(spec.actions.branches), 2) if choice_count else ():
            require(allowed.any(2), "its action mask allows no action", locate)
    if state is not None:
        state = state[:, None].expand(-1, observed.shape[1], -1) if state.ndim == 2 else state
        require_finite(state := select("state", state.float(), spec.state_size, 0), "the state", locate)
    if positions is not None:
        require_finite(positions := select("positions", positions.float(), None, 0), "its position", locate)
    if neighbours is not None:
        neighbours = select("neighbours", neighbours.long(), None, -1)
        require((neighbours >= -1) & (neighbours < observed.shape[1]), "a neighbour is no agent's index", locate)
    return View(observation, alive | base.alive if base else alive, mask, state, positions, neighbours)


def convert_metrics(figures: Mapping[str, Any], finished: Tensor, env_name: str, is_strict: bool) -> dict[str, Tensor]:
    """Return float copies of a task's metrics, which are validated where `finished` `[E]` is true.

    Without `is_strict`, `success` may be any finite number.
    """
    metrics = {}
    for name, values in figures.items():
        prefix = f"{env_name}: its metric {name!r}"
        if not isinstance(name, str) or RESERVED_METRIC.fullmatch(name):
            raise ParleyError(f"{prefix} has a name that Parley reserves; rename it in figures()")
        if not isinstance(values, Tensor) or values.shape != finished.shape:
            raise ParleyError(f"{prefix} must be a tensor with one value for each of the {len(finished)} copies")
        metrics[name] = values = torch.where(finished, values.to(finished.device, torch.float), 0)
        is_share = is_strict and name == "success"
        is_valid = values == values.clamp(0, 1) if is_share else values.abs() < math.inf
        if not is_satisfied(is_valid):
            expected = "between 0 and 1" if is_share else "finite"
            raise ParleyError(f"{prefix} must be {expected}, not {values[~is_valid][0]:g}")
    return metrics


def _convert_field(
    values: Any, name: str, field: FieldSpec, observed: Tensor, default: Tensor | None, locate: Locator
) -> Tensor:
    if field.kind == "text" and not isinstance(values, Tensor):
        values = pack_texts(values, field.size).to(observed.device)
    require_shape(values, (*observed.shape, *field.shape), name, locate)
    rows, converted = observed.view(*observed.shape, *[1] * len(field.shape)), values.to(getattr(torch, field.dtype))
    if converted.dtype != values.dtype and not converted.is_floating_point():
        require((converted == values) | ~rows, f"its {name} has a value that is no {field.dtype}", locate)
    if default is None and any(field.first):
        first = constant(field.first, values.device).to(converted.dtype)
        default = first.view(field.shape) if len(first) == field.size else first
    converted = torch.where(rows, converted, converted.new_zeros(()) if default is None else default)
    if field.classes:
        is_invalid = field.find_invalid_rows(converted.flatten(0, 1)).view_as(observed)
        require(~is_invalid, f"its {name} is outside its space", locate)
    elif converted.is_floating_point():
        require_finite(converted, f"its {name}", locate)
    return converted
