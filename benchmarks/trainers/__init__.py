"""One driver for each library. A driver takes its settings as one JSON argument, and prints a line for each iteration.

The drivers of other libraries run in those libraries' environments, so they cannot import Parley's dependencies.
"""

import json
import math
import time

JAXMARL_EPISODE_STEPS = 26  # its simple_spread ends one step after its max_steps of 25


def print_iteration(step_count: int, mean_return: float = math.nan) -> None:
    """`step_count` is cumulative. `mean_return` is an agent's return in an episode, or NaN if no episode ended."""
    print(json.dumps({"time": time.time(), "step_count": step_count, "mean_return": mean_return}), flush=True)


def print_weight_count(weight_count: int) -> None:
    print(json.dumps({"weight_count": weight_count}), flush=True)
