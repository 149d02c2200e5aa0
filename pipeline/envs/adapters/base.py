"""Base classes of the adapters."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from inspect import getattr_static
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.envs.adapters.info_metrics import InfoMetrics
from pipeline.envs.adapters.instance_pool import InstancePool
from pipeline.envs.adapters.instances import InstanceConfig, InstanceResult, create_instance
from pipeline.envs.adapters.repeatability import depends_on_previous_episode
from pipeline.envs.contract import Env, Outcome, View
from pipeline.envs.factory import Factory, get_parameters
from pipeline.envs.roster import Roster
from pipeline.envs.space_union import SpaceUnion
from pipeline.errors import ParleyError
from pipeline.params import MAX_STEPS
from pipeline.trees import tree_map

LIMIT_ATTRIBUTES = ("_max_episode_steps", "max_cycles", "max_steps", "episode_limit")
RENDER_MODE = "rgb_array"
HEADLESS_VARIABLES = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "MPLBACKEND": "agg",
    "PYGLET_HEADLESS": "true",  # OpenGL through EGL
}


class Adapter(Env):
    max_steps: int | None = None
    declared_steps: int | None = None
    """The step limit that the environment appears to apply itself. It is used for sizing, and never to truncate."""
    has_info_metrics = True
    can_render = False

    def set_spaces(self, spaces: Mapping[Any, tuple[Any, Any]], single: bool = False) -> None:
        """`spaces` maps each agent to its observation space and action space."""
        self.roster = Roster.from_spaces(spaces, single)
        self.union, self.agents = SpaceUnion(self.roster, list(spaces)), len(spaces)
        self.observation_space, self.action_space = self.union.observation_space, self.union.action_space
        self.info_metrics = InfoMetrics(self.roster)

    def compute_info_metrics(self, finished: np.ndarray) -> dict[str, Tensor]:
        return {name: torch.from_numpy(means) for name, means in self.info_metrics.compute_means(finished).items()}

    def enable_rendering(self) -> None:
        os.environ.update(HEADLESS_VARIABLES)
        with suppress(ImportError):  # torch imports it lazily, which segfaults once Mesa has loaded its own LLVM
            import_module("triton")
        self.can_render = True

    def render_frame(self) -> np.ndarray | None:
        with suppress(Exception):  # for example, a system library is missing, or the episode is over
            frame = np.array(self._render_first_copy() if self.can_render else None)
            if frame.dtype.kind in "iuf" and frame.ndim == 3 and frame.shape[2] in (3, 4) and frame.size:
                scale = 255 if frame.dtype.kind == "f" and frame.max() <= 1 else 1
                return (frame[..., :3] * scale).clip(0, 255).astype(np.uint8, order="C")
        return None

    @abstractmethod
    def _render_first_copy(self) -> Any:
        """Return the library's own frame."""


class InstanceAdapter(Adapter):
    """Each copy is a Python object, to which `wrap_env` gives PettingZoo's parallel API."""

    most_copies = 256

    def __init__(self, first: Any, factory: Factory, wrap_env: Callable[[Any], Any]) -> None:
        self.factory, self.wrap_env = factory, wrap_env
        config = InstanceConfig(partial(create_instance, factory, wrap_env), self.union.names, self.state_size)
        self.replaces_copies = depends_on_previous_episode(first, config.create_instance)
        self.pool = InstancePool(config, first)

    def reset(self, copies: int, generator: torch.Generator) -> View:
        self.pool.create_copies(copies, self.replaces_copies)
        self.info_metrics.clear_tables(copies)
        self.generator, (self.done, self.finished) = generator, np.zeros((2, copies), bool)
        self.alive, self.participated = np.zeros((2, copies, self.agents), bool)
        self.returns, self.states = np.zeros(copies), np.zeros((copies, self.state_size), np.float32)
        return self.reset_envs(torch.ones(copies, dtype=torch.bool))

    def reset_envs(self, mask: Tensor) -> View:
        indices = np.flatnonzero(mask.cpu()).tolist()
        seeds = zip(indices, draw_seeds(self.generator, len(indices)), strict=True)
        results = self.pool.run_method("reset", {index: (seed, self.max_steps) for index, seed in seeds})
        self.done[indices], self.returns[indices], self.participated[indices] = False, 0, False
        self.alive[indices] = [result.alive for result in results]
        return self._to_device(self._create_view(indices, results))

    def step(self, actions: Any) -> Outcome:
        acted, indices = self.alive, np.flatnonzero(~self.done).tolist()
        agent_actions = self.union.split_actions(actions, torch.from_numpy(acted))
        results = self.pool.run_method("step", {index: agent_actions[index] for index in indices})
        reward, flags = np.zeros(acted.shape), np.zeros((3, *acted.shape), bool)
        for table, field in zip([reward, *flags], ("reward", "terminated", "truncated", "alive"), strict=True):
            table[indices] = np.array([getattr(result, field) for result in results]).reshape(-1, self.agents)
        terminated, truncated, self.alive = flags
        self.done, self.finished = ~self.alive.any(1), np.zeros_like(self.finished)
        for index, result in zip(indices, results, strict=True):
            if result.info_values is not None:
                self.info_metrics.write_rows(index, result.info_values, self.score)
                self.finished[index] = True
        arrays = self._share_rewards(reward, acted), terminated, self.done.copy(), truncated
        return self._to_device(Outcome(self._create_view(indices, results), *map(torch.from_numpy, arrays)))

    def figures(self) -> dict[str, Tensor]:
        """An agent that never acted but received a reward counts as having taken part."""
        mean_return = torch.from_numpy(self.returns / self.participated.sum(1).clip(min=1))
        return {"return": mean_return} | self.compute_info_metrics(self.finished)

    def enable_rendering(self) -> None:
        """Create the first copy again with `render_mode`, unless its metadata excludes that or its factory fails."""
        env = self.pool.local.runners[0].instance.unwrapped
        modes = getattr(env, "metadata", {}).get("render_modes")
        is_declared = not modes or RENDER_MODE in modes
        if not (is_declared or _has_mode_argument(env)):
            return
        super().enable_rendering()
        factory = replace(self.factory, options=self.factory.options | {"render_mode": RENDER_MODE})
        if is_declared and getattr(env, "render_mode", None) != RENDER_MODE:
            self.pool.create_first = partial(create_instance, factory, self.wrap_env)
        try:
            self.pool.create_copies(1, replace=True)
            self.pool.run_method("reset", {0: (0, None)})
        except Exception:
            self.can_render = False
        if self.render_frame() is None:  # `reset` then creates the first copy without `render_mode`
            self.pool.close()
            self.pool.create_first, self.can_render = None, False

    def close(self) -> None:
        self.pool.close()

    def _render_first_copy(self) -> Any:
        instance = self.pool.local.runners[0].instance
        env = instance.unwrapped
        return env.render(mode=RENDER_MODE) if _has_mode_argument(env) else instance.render()

    def _share_rewards(self, table: np.ndarray, acted: np.ndarray) -> np.ndarray:
        """The rewards of absent agents are divided among those that acted, which preserves the team's total."""
        self.returns += table.sum(1)
        self.participated |= acted | (table != 0)
        if (absent_total := np.where(acted, 0, table).sum(1)).any():
            if absent_total[~acted.any(1)].any():
                raise ParleyError("env.id: it paid a reward in a step where env.agents was empty")
            table += (absent_total / acted.sum(1).clip(min=1))[:, None]
        return table

    def _create_view(self, indices: list[int], results: list[InstanceResult]) -> View:
        observations: list[Any] = [{}] * len(self.done)
        infos = observations.copy()
        for index, result in zip(indices, results, strict=True):
            observations[index], infos[index] = result.observations, result.infos
            if result.state is not None:
                self.states[index] = result.state
        state = torch.tensor(self.states) if self.state_size else None
        return self.union.create_view(observations, infos)._replace(alive=torch.tensor(self.alive), state=state)

    def _to_device(self, tree: Any) -> Any:
        return tree_map(lambda tensor: tensor.to(self.generator.device), tree)


def _has_mode_argument(env: Any) -> bool:
    """lbforaging and rware keep Gym's `render(mode)`, and return no frame for `render_mode`."""
    return "mode" in get_parameters(env.render)


def draw_seeds(generator: torch.Generator, count: int) -> list[int]:
    return torch.randint(2**31, (count,), generator=generator, device=generator.device).tolist()


def find_declared_steps(env: Any) -> int | None:
    """Return the lowest step limit in the attributes of `env` and of the environments that it wraps."""
    limits: list[Any] = []
    for _ in range(32):
        limits += [getattr_static(env, name, None) for name in LIMIT_ATTRIBUTES]
        env = getattr_static(env, "aec_env", None) or getattr_static(env, "env", None)
    limits = [limit for limit in limits if isinstance(limit, int | float | np.number) and limit >= 1]
    return int(min(*limits, MAX_STEPS)) if limits else None
