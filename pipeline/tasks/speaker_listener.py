"""mpe2's `simple_speaker_listener`, muted, so that the goal can only be sent through Parley's channel."""

from typing import Any

from mpe2 import simple_speaker_listener_v4
from pydantic import validate_call

from pipeline.params import Steps


@validate_call
def create_env(max_cycles: Steps = 25, render_mode: str | None = None) -> Any:
    env = simple_speaker_listener_v4.parallel_env(max_cycles=max_cycles, render_mode=render_mode)
    env.unwrapped.world.agents[0].silent = True  # the speaker; the listener now observes zeros
    return env
