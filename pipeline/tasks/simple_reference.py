"""mpe2's `simple_reference`, muted: each agent observes the other's goal, and has only Parley's channel to send it."""

from typing import Any

from mpe2._mpe_utils.simple_env import SimpleEnv
from mpe2.simple_reference.simple_reference import Scenario
from pettingzoo.utils.conversions import aec_to_parallel
from pydantic import validate_call

from pipeline.params import Share, Steps


@validate_call
def create_env(max_cycles: Steps = 25, local_ratio: Share = 0.5, render_mode: str | None = None) -> Any:
    """mpe2 derives the action spaces from the world, so agents that are muted first have only the five moves."""
    scenario = Scenario()
    world = scenario.make_world()
    for agent in world.agents:
        agent.silent = True
    return aec_to_parallel(SimpleEnv(scenario, world, max_cycles, render_mode=render_mode, local_ratio=local_ratio))
