"""What an adapter adds to stepping the bare environments, with the same instances, seeds and actions on both sides."""

import time
import timeit
from collections.abc import Callable
from typing import Any

import torch

from pipeline.config.schema import EnvParams
from pipeline.envs.adapters.gymnasium_env import GymnasiumEnv
from pipeline.envs.registry import create_vector_env
from pipeline.runtime import configure_process

NUM_ENVS, STEP_COUNT, REPEAT_COUNT = 128, 20, 7
ENVIRONMENTS = {
    "mpe2 speaker-listener": EnvParams(id="speaker_listener"),
    "mpe2 spread": EnvParams(id="mpe2.simple_spread_v4:parallel_env"),
    "VMAS navigation": EnvParams(id="vmas:make_env", options={"scenario": "navigation"}),
    "foraging": EnvParams(id="gymnasium:make", options={"id": "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"}),
    "RWARE": EnvParams(id="gymnasium:make", options={"id": "rware:rware-tiny-2ag-v2"}),
    "MiniGrid DoorKey": EnvParams(id="gymnasium:make", options={"id": "minigrid:MiniGrid-DoorKey-5x5-v0"}),
    "Gymnasium Acrobot": EnvParams(id="gymnasium:make", options={"id": "Acrobot-v1"}),
    "Gymnasium MountainCar": EnvParams(id="gymnasium:make", options={"id": "MountainCar-v0"}),
}


def create_bare_step(adapter: Any) -> Callable[[], object]:
    """One step of all instances through their own library, including the global state where there is one."""
    if hasattr(adapter, "worlds"):
        (world,) = adapter.worlds
        return lambda: world.step([torch.zeros(NUM_ENVS, 2) for _ in world.agents])
    runners = adapter.pool.local.runners.values()
    if isinstance(adapter, GymnasiumEnv):
        action = 0 if adapter.roster.single else (0,) * adapter.agents
        return lambda: [runner.instance.env.step(action) for runner in runners]
    actions = dict.fromkeys(adapter.union.names, 0)
    return lambda: [(runner.instance.step(actions), runner.instance.state()) for runner in runners]


def measure_overhead(params: EnvParams) -> tuple[float, float]:
    """Return the seconds of one bare step, and the share that the adapter adds."""
    vector_env = create_vector_env(params, workers=1)
    actions = torch.zeros(NUM_ENVS, vector_env.env.agents, vector_env.spec.actions.size)

    def reset_envs() -> None:
        vector_env.reset(NUM_ENVS, torch.Generator().manual_seed(0))

    reset_envs()
    steps = create_bare_step(vector_env.env), lambda: vector_env.step(actions)
    durations = [
        [timeit.timeit(step, reset_envs, time.process_time, STEP_COUNT) for step in steps] for _ in range(REPEAT_COUNT)
    ]
    bare, adapted = map(min, zip(*durations, strict=True))
    return bare / NUM_ENVS / STEP_COUNT, adapted / bare - 1


if __name__ == "__main__":
    configure_process("cpu")
    for name, params in ENVIRONMENTS.items():
        seconds, overhead = measure_overhead(params)
        print(f"{name:<24}{seconds * 1e6:6.1f} µs a bare step, {overhead:+.0%} through the adapter")
