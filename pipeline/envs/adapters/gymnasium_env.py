"""Adapts a Gymnasium environment: one agent, or a team if it has tuples of spaces and a list of rewards."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any

from gymnasium import spaces

from pipeline.envs.adapters.base import InstanceAdapter, find_declared_steps
from pipeline.envs.adapters.gymnasium_instance import Instance, MiniGridInstance
from pipeline.envs.factory import Factory
from pipeline.envs.spaces import iterate_leaves


class GymnasiumEnv(InstanceAdapter):
    def __init__(self, first: Any, factory: Factory, use_state: bool) -> None:
        self.declared_steps, observation_space = find_declared_steps(first), first.observation_space
        self.is_minigrid = any(base.__name__ == "MiniGridEnv" for base in type(first.unwrapped).__mro__)
        if self.is_minigrid:
            observation_space, self.score = deepcopy(observation_space), "success"
            self.fields = dict.fromkeys(_narrow_grids(observation_space, first.unwrapped), "grid")
        if _is_team(first):
            pairs = enumerate(zip(observation_space, first.action_space, strict=True))
            self.set_spaces({f"agent_{index}": pair for index, pair in pairs})
        else:
            self.set_spaces({"agent": (observation_space, first.action_space)}, single=True)
        wrap_env = partial(MiniGridInstance if self.is_minigrid else Instance, names=self.union.names)
        super().__init__(wrap_env(first), factory, wrap_env)


def _is_team(env: Any) -> bool:
    """Only the reward distinguishes a team from one agent with tuple spaces, so this takes one step."""
    both = env.observation_space, env.action_space
    if all(isinstance(space, spaces.Tuple) for space in both) and len(both[0]) == len(both[1]) > 1:
        env.action_space.seed(0)
        with suppress(Exception):  # the sampled action may be masked; any other error recurs in the first episode
            env.reset(seed=0)
            return len(env.step(env.action_space.sample())[1]) > 1
    return False


def _narrow_grids(space: spaces.Space, env: Any) -> Iterator[str]:
    """Yield the names of MiniGrid's grids, and bound them by its ids. Only size distinguishes them from images."""
    ids, sizes = import_module("minigrid.core.constants"), {(env.agent_view_size,) * 2, (env.width, env.height)}
    for name, leaf, _ in iterate_leaves(space, "observation"):
        if isinstance(leaf, spaces.Box) and leaf.shape in {(*size, 3) for size in sizes}:
            if (leaf.high == 255).all():  # the last layer holds a door's state, or the agent's direction
                leaf.high[:] = max(ids.OBJECT_TO_IDX.values()), max(ids.COLOR_TO_IDX.values()), len(ids.DIR_TO_VEC) - 1
            yield name
