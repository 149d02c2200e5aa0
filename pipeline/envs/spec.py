"""The interface between a team and its environment: observation fields and actions."""

import math

from torch import Tensor

from pipeline.envs.frozen import Frozen
from pipeline.params import FieldKind
from pipeline.runtime import constant

MIN_IMAGE_SIDE = 16  # distinguishes an image's height and width from its frames and channels
MIN_MAP_SIDE = 5  # of a small image with its channels last, such as an agent's local view


class FieldSpec(Frozen):
    """One leaf of an observation."""

    kind: FieldKind
    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()
    """For ids: the number of values of each entry, or of each layer of a grid."""
    first: tuple[int, ...] = ()
    """For ids: the lowest value of each entry or layer."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def arrange_image(self, pixels: Tensor) -> Tensor:
        """Convert images `[N, *shape]` to `[N, H, W, C]`, with any stacked frames as channels."""
        pixels = pixels.reshape(-1, *self.shape, *[1] * (3 - len(self.shape)))
        if min(pixels.shape[-2:]) >= max(MIN_IMAGE_SIDE, pixels.shape[-3] + 1):  # channels first
            pixels = pixels.movedim(-3, -1)
        return pixels.movedim(1, 3).flatten(3) if pixels.ndim == 5 else pixels

    def find_invalid_rows(self, ids: Tensor) -> Tensor:
        """`[N]`: which rows of `ids` have a value outside this field's range."""
        first, classes = constant((self.first, self.classes), ids.device)
        layers = ids.reshape(len(ids), self.size // len(first), len(first))
        return ((layers.amin(1) < first) | (layers.amax(1) >= first + classes)).any(1)


class ActionSpec(Frozen):
    """An action is one row of floats: a choice for each branch, then the continuous numbers."""

    branches: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return len(self.branches) + len(self.low)

    @property
    def mask_size(self) -> int:
        return sum(self.branches) + len(self.low)


class Spec(Frozen):
    """It excludes the number of agents, so that a team runs with any number."""

    fields: dict[str, FieldSpec]
    actions: ActionSpec
    state_size: int

    @property
    def row_size(self) -> int:
        """The approximate number of values that a batch holds for one agent and step."""
        return 32 + self.state_size + sum(field.size for field in self.fields.values())

    def list_differences(self, other: "Spec") -> list[str]:
        """`vector` and `image` read the same values, so a stored team keeps its encoder when the default changes."""
        pairs = {
            "observations": (self._describe_values(), other._describe_values()),
            "actions": (self.actions, other.actions),
            "global state": (self.state_size, other.state_size),
        }
        return [label for label, (first, second) in pairs.items() if first != second]

    def _describe_values(self) -> dict[str, FieldSpec]:
        return {
            name: field.model_copy(update={"kind": "vector"}) if field.kind == "image" else field
            for name, field in self.fields.items()
        }
