"""Detects an environment whose seeded reset depends on its previous episode, as lbforaging's does."""

import pickle
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from pipeline.envs.seeding import seed_global_generators


def depends_on_previous_episode(instance: Any, create_instance: Callable[[], Any]) -> bool:
    """Return whether the seed determines the first observations of a new instance, but not those of a used one.

    This is false for an environment that ignores its seed, such as one that cycles through a list of levels.
    """

    def observe_new_instance(seed: int) -> bytes:
        seed_global_generators(0)
        with closing(create_instance()) as new_instance:
            return _observe_reset(new_instance, seed)

    with suppress(Exception):  # an error recurs in the first episode, and is reported there
        if any(_observe_reset(instance, seed) != _observe_reset(instance, seed) for seed in (0, 1)):
            expected = observe_new_instance(0)
            return observe_new_instance(0) == expected and any(observe_new_instance(s) != expected for s in (1, 2, 3))
    return False


def _observe_reset(instance: Any, seed: int) -> bytes:
    seed_global_generators(seed)
    return pickle.dumps(instance.reset(seed=seed)[0])
