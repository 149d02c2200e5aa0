"""Creates the environment that `env.id` and `env.options` describe."""

from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cache, partial
from pkgutil import resolve_name
from statistics import median
from typing import Any

import torch

from pipeline.config.schema import EnvParams
from pipeline.envs.adapters.base import Adapter, InstanceAdapter
from pipeline.envs.contract import Env
from pipeline.envs.factory import Factory
from pipeline.envs.seeding import seed_global_generators
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError
from pipeline.runtime import count_cores

TIMED_STEPS = 7
# Keyed by the package and name of a base class, so that only the library in use is imported.
ADAPTERS = {
    ("pettingzoo", "ParallelEnv"): "pettingzoo_env:PettingZooEnv",
    ("pettingzoo", "AECEnv"): "pettingzoo_env:PettingZooEnv",
    ("gymnasium", "Env"): "gymnasium_env:GymnasiumEnv",
    ("vmas", "Environment"): "vmas_env:VmasEnv",
}


def create_vector_env(
    params: EnvParams,
    overrides: Mapping[str, Any] | None = None,
    key: str = "env.options",
    *,
    workers: int | None = None,
    render: bool = False,
) -> VectorEnv:
    """`overrides` replace entries of `params.options`. `key` is the param that errors in the options name.

    A slow Python environment steps in at most `workers` processes, by default one for each core. With `render`,
    an adapter returns frames of its first copy, if the environment renders `rgb_array`.
    """
    factory = Factory(params.id, {**params.options, **(overrides or {})}, key)
    factory.check_options()
    with torch.random.fork_rng(devices=[]):
        seed_global_generators(0)
        env = _adapt_env(factory(num_envs=1), factory, params)
    env.max_steps = params.max_steps or env.max_steps
    vector_env = VectorEnv(env, params.id, params.fields, params.state)
    if isinstance(env, InstanceAdapter):
        env.pool.max_processes = workers or count_cores()
        env.pool.measure_step_seconds = cache(partial(_measure_step_seconds, params, overrides))
    if render and isinstance(env, Adapter):
        env.enable_rendering()
    if params.score not in (None, env.score):
        if not env.playable:
            raise ParleyError(f"env.score: set it to null; without a simulator, the score is {env.score}")
        env.score, env.lower_is_better = str(params.score), False
    if params.score_direction:
        env.lower_is_better = params.score_direction == "minimize"
    return vector_env


def _measure_step_seconds(params: EnvParams, overrides: Mapping[str, Any] | None) -> float:
    """Time a separate copy under random actions. An error recurs in the real copies, and is reported there."""
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        vector_env: Any = create_vector_env(params, overrides, workers=1)
        with closing(vector_env):
            vector_env.reset(1, torch.Generator().manual_seed(0), autoreset=True)
            durations = []
            for _ in range(TIMED_STEPS):
                vector_env.step(vector_env.sample_actions())
                durations.append(vector_env.env.pool.local_seconds)
            return median(durations)
    return 0


def _adapt_env(first: Any, factory: Factory, params: EnvParams) -> Env:
    if isinstance(first, Env):
        for attribute in ("agents", "max_steps", "observation_space", "action_space"):
            if not hasattr(first, attribute):
                raise ParleyError(f"env.id: {params.id} must set {attribute}")
        return first
    try:
        for base in type(first).__mro__:
            if adapter := ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)):
                return resolve_name(f"pipeline.envs.adapters.{adapter}")(first, factory, params.state)
        raise ParleyError(
            f"env.id: {params.id} returned a {type(first).__name__}; it must return one PettingZoo, Gymnasium or VMAS "
            "environment, or a pipeline.envs.contract.Env"
        )
    except ParleyError:
        getattr(first, "close", lambda: None)()
        raise
