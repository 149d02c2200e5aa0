"""An example task with PettingZoo's parallel API. Copy it, and name your class in `env.id` in params.yaml.

An intruder waits behind one of several doors, and sometimes moves to another. Only the lookout sees which, and only
the guard can block a door. The task has no code for messages: Parley adds the radio, and the agents learn to use it.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

MOVE_PROBABILITY = 0.2


class Alarm(ParallelEnv):
    # Names that differ only in a trailing number, such as guard_0 and guard_1, share a role.
    possible_agents = ("lookout", "guard")

    def __init__(self, doors: int = 4, max_steps: int = 10) -> None:
        """The arguments come from `env.options`. Parley creates many copies, so keep all state in `self`."""
        self.doors, self.max_steps = doors, max_steps

    def observation_space(self, agent: str) -> Discrete:
        """`Box`, `Dict`, images and text work too. `Discrete(1)` means that the agent observes nothing."""
        return Discrete(self.doors if agent == "lookout" else 1)

    def action_space(self, agent: str) -> Discrete:
        return Discrete(self.doors if agent == "guard" else 1)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        """Take all randomness from `seed`, so that runs repeat and teams are compared on the same episodes."""
        self.generator = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.door = self.generator.integers(self.doors)
        self.step_count = self.blocked_count = 0
        return self.get_observations(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        is_blocked = int(actions["guard"] == self.door)
        self.step_count += 1
        self.blocked_count += is_blocked
        if self.generator.random() < MOVE_PROBABILITY:
            self.door = self.generator.integers(self.doors)

        # Reward the outcome. Sending needs no penalty, since the round's `budget` limits it.
        rewards = dict.fromkeys(self.agents, float(is_blocked))
        # `terminations` is for an outcome that ends the task, and `truncations` is for a time limit.
        terminations = dict.fromkeys(self.agents, False)
        truncations = dict.fromkeys(self.agents, self.step_count >= self.max_steps)
        # A number in `info` at the last step is a metric. `env.score: blocked_share` would rank teams by this one.
        infos = {agent: {"blocked_share": self.blocked_count / self.step_count} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not truncations[agent]]
        return self.get_observations(), rewards, terminations, truncations, infos

    def get_observations(self) -> dict[str, Any]:
        """Give each agent only what its own sensors would."""
        return {"lookout": self.door, "guard": 0}
