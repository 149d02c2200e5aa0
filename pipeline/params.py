"""Value types with their limits, for the keys of `params.yaml` and the options of a task."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

MAX_AGENTS, MAX_STEPS, MAX_EPISODES, MAX_WIDTH = 10_000, 100_000, 1_000_000, 4096


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Number = BeforeValidator(_reject_boolean)
Count = Annotated[int, Field(ge=0), Number]
Size = Annotated[int, Field(ge=1, le=10**9), Number]
Agents = Annotated[int, Field(ge=1, le=MAX_AGENTS), Number]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS), Number]
Episodes = Annotated[int, Field(ge=1, le=MAX_EPISODES), Number]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), Number]
Real = Annotated[float, Field(allow_inf_nan=False), Number]
Weight = Annotated[Real, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
NoneAsEmpty = BeforeValidator(lambda value: {} if value is None else value)
Options = Annotated[dict[str, Any], NoneAsEmpty]
FieldKind = Literal["vector", "category", "grid", "image", "text"]
