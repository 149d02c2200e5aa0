"""Gives a Gymnasium environment PettingZoo's parallel API."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.envs.adapters.instances import require_results
from pipeline.envs.roster import MASK
from pipeline.errors import ParleyError


class Instance:
    """An agent that has left repeats its last action."""

    def __init__(self, env: Any, names: list[str]) -> None:
        self.env, self.names, self.unwrapped, self.close = env, names, env.unwrapped, env.close
        self.render = env.render

    def reset(self, seed: int) -> tuple[Any, Any]:
        observation, info = require_results(self.env.reset(seed=seed), "reset")
        self.agents, self.actions = self.names, dict.fromkeys(self.names)
        return self._split(observation, "observation"), self._split_info(info)

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        self.actions |= actions
        action = tuple(self.actions.values()) if len(self.names) > 1 else actions["agent"]
        *values, info = require_results(self.env.step(action), "step")
        results = list(map(self._split, values, ("observation", "reward", "terminated", "truncated")))
        self.agents = [name for name in self.agents if not (results[2][name] or results[3][name])]
        return *results, self._split_info(info)

    def _split(self, value: Any, label: str) -> dict[str, Any]:
        if len(self.names) == 1 or type(value) is bool or not (isinstance(value, (list, tuple)) or np.ndim(value)):
            return dict.fromkeys(self.names, value)
        if len(value) != len(self.names):
            raise ParleyError(f"env.id: its {label} has {len(value)} entries for {len(self.names)} agents")
        return dict(zip(self.names, value, strict=True))

    def _split_info(self, info: Any) -> dict[Any, Any]:
        """Each agent gets its mask. The other entries belong to the whole team."""
        if not info or not isinstance(info, Mapping):
            return {}
        masks = self._split(info[MASK], MASK) if MASK in info else {}
        team_info = {key: value for key, value in info.items() if key not in self.names}
        return team_info | {name: {MASK: mask} for name, mask in masks.items()}


class MiniGridInstance(Instance):
    """MiniGrid pays only for a completed mission. Success is read below the wrappers, which may add bonuses."""

    success = False

    def __init__(self, env: Any, names: list[str]) -> None:
        super().__init__(env, names)
        self.inner_step, env.unwrapped.step = env.unwrapped.step, self._record_success

    def _split_info(self, info: Any) -> dict[Any, Any]:
        return super()._split_info(info) | {"success": self.success}

    def _record_success(self, action: Any) -> Any:
        result = self.inner_step(action)
        self.success = bool(result[2] and result[1] > 0)
        return result
