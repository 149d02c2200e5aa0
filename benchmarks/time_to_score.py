"""Wall time from process start to a return: on `simple_spread` against JaxMARL, and on VMAS against BenchMARL.

A learning rate decays over its run, so a run reaches a return soonest if it is barely long enough. Parley and JaxMARL
therefore each try increasing lengths, and the first run that reaches the return counts.
"""

import math
from collections.abc import Iterable
from typing import Any

from benchmarks.runs import Run, Target, run_trainer
from benchmarks.trainers import JAXMARL_EPISODE_STEPS

# A random team scores -27, and JaxMARL ends at -16.7 after 10 million steps with ADAPTED_JAXMARL_CONFIG.
SPREAD_TARGET = Target(mean_return=-17.5, window_steps=50_000)
SPREAD_ENV = {"id": "spread", "options": {"agents": 3, "max_steps": JAXMARL_EPISODE_STEPS}}
SPREAD_STEP_COUNTS, JAXMARL_STEP_COUNTS = (250_000, 500_000, 1_000_000), (6_000_000, 10_000_000)
# Parley's default batch, epochs and discounts. Its Adam has half of Muon's learning rate, and its own entropy bonus.
ADAPTED_JAXMARL_CONFIG = {
    "NUM_ENVS": 128,
    "NUM_STEPS": 20,
    "UPDATE_EPOCHS": 1,
    "NUM_MINIBATCHES": 4,
    "LR": 0.005,
    "MAX_GRAD_NORM": 1.0,
    "GAMMA": 0.95,
    "GAE_LAMBDA": 0.7,
}

# BenchMARL's default settings of each scenario. Both libraries receive them explicitly.
VMAS_OPTIONS = {
    "navigation": {
        "max_steps": 100,
        "n_agents": 3,
        "collisions": True,
        "agents_with_same_goal": 1,
        "split_goals": False,
        "observe_all_goals": False,
        "shared_rew": False,
        "lidar_range": 0.35,
        "agent_radius": 0.1,
    },
    "balance": {"max_steps": 100, "n_agents": 4, "random_package_pos_on_line": True, "package_mass": 5},
}
MAPPO_STEP_COUNT = 120_000
VMAS_WINDOW_STEPS = 12_000  # two of BenchMARL's batches
VMAS_STEP_COUNTS = (60_000, 120_000, 240_000, 480_000)


def train_to_target(library: str, attempts: Iterable[dict[str, Any]], target: Target, **options: Any) -> Run:
    """Return the first run that reaches `target`, or else the last. `options` are those of `run_trainer`."""
    for settings in attempts:
        if (run := run_trainer(library, settings, target=target, **options)).has_reached(target):
            break
    return run


def train_parley(env: dict[str, Any], device: str, step_counts: Iterable[int], target: Target) -> Run:
    attempts = ({"step_count": step_count, "changes": {"env": env, "device": device}} for step_count in step_counts)
    return train_to_target("parley", attempts, target)


def get_seconds_to_target(run: Run, target: Target) -> float:
    return run.iterations[-1].seconds if run.has_reached(target) else math.inf


def compare_on_spread(jaxmarl_directory: str, jaxmarl_python: str, device: str) -> tuple[float, dict[str, Run]]:
    """Return JaxMARL's shorter time over Parley's, and the runs. A library that misses the target takes infinity."""
    settings = {"directory": jaxmarl_directory, "network": "ff", "device": device, "changes": {}}
    attempts = (
        settings | {"changes": ADAPTED_JAXMARL_CONFIG | {"TOTAL_TIMESTEPS": step_count}}
        for step_count in JAXMARL_STEP_COUNTS
    )
    adapted = train_to_target("jaxmarl", attempts, SPREAD_TARGET, python=jaxmarl_python)
    timeout_seconds = get_seconds_to_target(adapted, SPREAD_TARGET)  # a slower run would not count
    default = run_trainer("jaxmarl", settings, jaxmarl_python, SPREAD_TARGET, timeout_seconds)
    parley = train_parley(SPREAD_ENV, device, SPREAD_STEP_COUNTS, SPREAD_TARGET)
    peer_seconds = min(get_seconds_to_target(run, SPREAD_TARGET) for run in (adapted, default))
    runs = {"jaxmarl_adapted": adapted, "jaxmarl_default": default, "parley": parley}
    return peer_seconds / get_seconds_to_target(parley, SPREAD_TARGET), runs


def compare_on_vmas(scenario: str, benchmarl_python: str, device: str) -> tuple[float, dict[str, Run]]:
    """Return the time of BenchMARL's MAPPO over Parley's time to its final return, and the runs."""
    options = VMAS_OPTIONS[scenario]
    settings = {"algorithm": "mappo", "scenario": scenario, "options": options, "device": device}
    mappo = run_trainer("benchmarl", settings | {"changes": {"max_n_frames": MAPPO_STEP_COUNT}}, benchmarl_python)
    target = Target(mappo.compute_final_return(VMAS_WINDOW_STEPS), VMAS_WINDOW_STEPS)
    env = {"id": "vmas:make_env", "options": options | {"scenario": scenario, "continuous_actions": True}}
    parley = train_parley(env, device, VMAS_STEP_COUNTS, target)
    return mappo.iterations[-1].seconds / get_seconds_to_target(parley, target), {"benchmarl": mappo, "parley": parley}
