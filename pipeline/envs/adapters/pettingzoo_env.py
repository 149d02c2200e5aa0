"""Adapts a PettingZoo environment: a parallel one, or an AEC one that is parallelizable."""

from typing import Any

from pipeline.envs.adapters.base import InstanceAdapter, find_declared_steps
from pipeline.envs.adapters.instances import read_state
from pipeline.envs.adapters.pettingzoo_instance import convert_to_parallel
from pipeline.envs.factory import Factory
from pipeline.errors import ParleyError

MAX_STATE_SIZE = 2**14  # a larger state, such as a screen, is omitted: a batch holds a copy for each agent and step


class PettingZooEnv(InstanceAdapter):
    def __init__(self, first: Any, factory: Factory, use_state: bool) -> None:
        if not getattr(first, "possible_agents", None):
            raise ParleyError("env.id: it lists no possible_agents, so the agents that may join are unknown")
        instance = convert_to_parallel(first)
        self.declared_steps, names = find_declared_steps(first), first.possible_agents
        self.set_spaces({name: (first.observation_space(name), first.action_space(name)) for name in names})
        instance.reset(seed=0)
        first.unwrapped.metadata = getattr(first.unwrapped, "metadata", {})  # the default state() requires it
        if use_state and callable(first.unwrapped.state) and (size := len(read_state(instance))) <= MAX_STATE_SIZE:
            self.state_size = size
        super().__init__(instance, factory, convert_to_parallel)
