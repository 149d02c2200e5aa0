"""`env.id: logs`: no simulator, only the spaces of the agents in a user's logs."""

from typing import Any, NoReturn

import torch
from pydantic import validate_call

from pipeline.envs.contract import Env
from pipeline.envs.declared import Declared
from pipeline.errors import ParleyError
from pipeline.params import Agents, Count


class Logs(Env):
    playable = False
    score, lower_is_better = "action_error", True
    max_steps = 1

    @validate_call
    def __init__(
        self, agents: Agents, observation_space: Declared, action_space: Declared, state_size: Count = 0
    ) -> None:
        self.agents, self.state_size = agents, state_size
        self.observation_space, self.action_space = observation_space.build(), action_space.build()

    def reset(self, copies: int, generator: torch.Generator) -> NoReturn:
        self.step(None)

    def step(self, actions: Any) -> NoReturn:
        raise ParleyError("env.id: logs has no simulator, so it cannot be stepped")
