"""The environment interface: E copies, each with A agents, stepped as tensors on one device."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from pipeline.envs.roster import Roster


class View(NamedTuple):
    """The environment before an action. An agent observes only its own row of `observation` and `mask`."""

    observation: Any
    """`[E, A, ...]`, nested like `observation_space`. Text is an `[E][A]` list of strings."""
    alive: Tensor
    """`[E, A]`: the agents that act in this step."""
    mask: Tensor | None = None
    """`[E, A, choices]`: the allowed actions, with the branches concatenated."""
    state: Tensor | None = None
    """`[E, state_size]` or `[E, A, state_size]`: privileged input of the critic."""
    positions: Tensor | None = None
    """`[E, A, D]`: for communication range, the choice of collaborators, and the replay."""
    neighbours: Tensor | None = None
    """`[E, A, R]`: the agents that each agent can reach, nearest first, padded with -1. By default, all."""


class Outcome(NamedTuple):
    """The result of `Env.step`. Parley itself truncates episodes at `max_steps`."""

    view: View
    reward: Tensor
    """`[E, A]`; ignored for agents that did not act."""
    terminated: Tensor
    """`[E, A]`: this agent has terminated. An agent that is alive in its slot later is a new one."""
    done: Tensor
    """`[E]`: this episode is over. Until it is reset, the copy is still stepped and its results are ignored."""
    truncated: Tensor | None = None
    """`[E, A]`: this agent is truncated before the episode ends. `view` holds its final observation."""


class Scene(NamedTuple):
    """The background of the first copy, for the replay, in the coordinates of `View.positions`."""

    low: float
    high: float
    radius: float
    """Of an agent."""
    cells: Tensor | None = None
    """`[N, 2]`: squares to draw, such as a grid or roads."""
    goals: Tensor | None = None
    """`[N, 2]`"""


class Env(ABC):
    """A batch of copies of one environment."""

    agents: int
    max_steps: int | None
    """None if every episode ends by itself."""
    observation_space: Space
    """Of one agent, as is `action_space`."""
    action_space: Space
    state_size: int = 0
    score: str = "return"
    """The metric that ranks teams: `return`, `team_return`, `steps`, or a key of `figures()`."""
    lower_is_better: bool = False
    fields: Mapping[str, str] = MappingProxyType({})
    """Overrides the encoders of fields, like `env.fields`."""
    most_copies: int | None = None
    """The maximum number of copies. More episodes than this run in consecutive batches."""
    fixed_shapes: bool = False
    """For CUDA graphs: `step`, `reset_envs` and `figures` transfer no data to or from the host, and keep their
    state in tensor attributes of constant shape."""
    playable: bool = True
    has_info_metrics: bool = False
    """Set by adapters: `figures()` comes from `info`, so its names may vary and `success` may have any scale."""
    roster: Roster | None = None
    """Set by adapters. By default, the agents are numbered and have one role."""

    @abstractmethod
    def reset(self, copies: int, generator: torch.Generator) -> View:
        """Start new episodes on the device of `generator`, which must be the only source of randomness."""

    @abstractmethod
    def step(self, actions: Any) -> Outcome:
        """Apply `[E, A, ...]` actions, nested like `action_space`."""

    def reset_envs(self, mask: Tensor) -> View:
        """Optional: start new episodes where `mask` `[E]` is true, with the generator that `reset` received.

        It is called directly after `step`. The result has rows for all copies, and only those of `mask` are read.
        Without this method, the copies wait until the last one is done, and `reset` restarts them all.
        """
        raise NotImplementedError

    def figures(self) -> dict[str, Tensor]:
        """Return the task's own metrics, `[E]` each. One named `return` replaces Parley's.

        With `reset_envs`, a copy's entries are read at the step where it ends; otherwise, when all have ended.
        """
        return {}

    def scene(self) -> Scene | None:
        return None

    def render_frame(self) -> np.ndarray | None:
        """Optional: return an image of the first copy, `[H, W, 3]` uint8, without opening a window."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release any processes, files or windows."""
