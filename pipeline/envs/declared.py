"""Gymnasium's spaces as plain data, for `params.yaml` and `team.json`."""

from typing import Annotated, Any, Literal

import numpy as np
from gymnasium import Space, spaces
from pydantic import Field

from pipeline.envs.frozen import Frozen
from pipeline.errors import ParleyError
from pipeline.params import Size

MISSION_LENGTH = 96  # MiniGrid declares none; `text.BYTES_PER_CHARACTER` allows four times as many ASCII characters
WIDER_TYPES = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}  # torch barely supports the former

IntegerType = Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]


class Box(Frozen):
    type: Literal["box"] = "box"
    shape: tuple[Size, ...]
    low: float | tuple[float, ...] = -np.inf
    """One bound for all entries, or one for each."""
    high: float | tuple[float, ...] = np.inf
    dtype: Literal["bool", IntegerType, "float16", "float32", "float64"] = "float32"

    def build(self) -> Space:
        dtype: Any = np.dtype(self.dtype)
        bounds = [np.resize(np.asarray(bound, float), self.shape) for bound in (self.low, self.high)]
        if dtype.kind != "f":
            limits = (
                (0, 1) if dtype.kind == "b" else (max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53))
            )
            bounds = [bound.clip(*limits) for bound in bounds]
        low, high = (np.asarray(bound, dtype) for bound in bounds)
        return spaces.Box(low, high, self.shape, dtype)


class Discrete(Frozen):
    type: Literal["discrete"] = "discrete"
    n: Size
    start: int = 0

    def build(self) -> Space:
        return spaces.Discrete(self.n, start=self.start)


class MultiDiscrete(Frozen):
    type: Literal["multi_discrete"] = "multi_discrete"
    nvec: list[Any]
    start: list[Any] | None = None
    dtype: IntegerType = "int64"

    def build(self) -> Space:
        return spaces.MultiDiscrete(self.nvec, np.dtype(self.dtype).type, start=self.start)


class MultiBinary(Frozen):
    type: Literal["multi_binary"] = "multi_binary"
    shape: tuple[Size, ...]

    def build(self) -> Space:
        return spaces.MultiBinary(self.shape)


class Text(Frozen):
    type: Literal["text"] = "text"
    max_length: Size

    def build(self) -> Space:
        return spaces.Text(self.max_length, min_length=0)


class Dict(Frozen):
    type: Literal["dict"] = "dict"
    spaces: dict[str, "Declared"]

    def build(self) -> Space:
        return spaces.Dict({key: part.build() for key, part in self.spaces.items()})


class Tuple(Frozen):
    type: Literal["tuple", "one_of"] = "tuple"
    spaces: list["Declared"]

    def build(self) -> Space:
        return (spaces.Tuple if self.type == "tuple" else spaces.OneOf)([part.build() for part in self.spaces])


Declared = Annotated[Box | Discrete | MultiDiscrete | MultiBinary | Text | Dict | Tuple, Field(discriminator="type")]


def declare_space(space: Any, name: str = "observation") -> Declared:
    """Spaces are identified by class name, which also supports the `gym` package. Only actions keep every dtype."""
    bases = [base.__name__ for base in type(space).__mro__]
    is_action = name.startswith("action")
    if "Box" in bases:
        dtype: Any = space.dtype.name if is_action else WIDER_TYPES.get(space.dtype.name, space.dtype.name)
        return Box(shape=space.shape, low=_declare_bound(space.low), high=_declare_bound(space.high), dtype=dtype)
    if "Discrete" in bases:
        return Discrete(n=int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in bases:
        start, dtype = np.asarray(getattr(space, "start", 0)), space.dtype.name if is_action else "int64"
        return MultiDiscrete(nvec=space.nvec.tolist(), start=start.tolist() if start.any() else None, dtype=dtype)
    if "MultiBinary" in bases:
        return MultiBinary(shape=space.shape)
    if "Text" in bases or "MissionSpace" in bases:
        return Text(max_length=getattr(space, "max_length", MISSION_LENGTH))
    if "Dict" in bases and all(isinstance(key, str) for key in space.spaces):
        return Dict(spaces={key: declare_space(space[key], f"{name}.{key}") for key in sorted(space.spaces)})
    if "Tuple" in bases or "OneOf" in bases:
        parts = [declare_space(part, f"{name}.{index}") for index, part in enumerate(space.spaces)]
        return Tuple(type="tuple" if "Tuple" in bases else "one_of", spaces=parts)
    remedy = "name its keys with strings" if "Dict" in bases else "pad it into a Box of fixed shape"
    raise ParleyError(f"{name}: this {bases[0]} space is not supported; {remedy}")


def _declare_bound(values: np.ndarray) -> float | tuple[float, ...]:
    flat = values.astype(float).ravel().tolist()
    return flat[0] if len(set(flat)) == 1 else tuple(flat)
