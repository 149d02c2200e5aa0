"""The CPU time and peak memory of every stage and protocol, at a usual size and at ten times that size.

Each stage runs in a fork of a process that has imported all stages, so the figures exclude the imports.
"""

import argparse
import cProfile
import gc
import io
import multiprocessing
import re
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from pipeline import cli, project
from pipeline.config.presets import merge_values, render_params
from pipeline.config.schema import NO_FILE, Params

# With `steps: 0`, the initiator trains on the stored rollouts even if messages do not help this barely trained team.
ROUND = {"start": "scratch", "gate": "random", "steps": 640, "budget": 0.5, "env_options": {}, "logs": NO_FILE}
BASE = {
    "device": "cpu",
    "env": {"id": "predator_prey", "options": {"size": 10, "agents": 5, "vision": 1, "max_steps": 20}},
    "rounds": {"open": ROUND, "gated": ROUND | {"start": "open", "gate": "learned", "steps": 0, "budget": 0.1}},
    "collect": {"episodes": 16},
    "train": {"num_envs": 16, "passes": 1},
    "evaluate": {"episodes": 16},
}
PROTOCOLS: dict[str, dict[str, Any]] = {
    "broadcast": {},
    "parallel_groups": {"channel": {"protocol": "groups"}},
    "sequential_groups": {"channel": {"protocol": "groups", "kind": "lstm"}, "groups": {"schedule": "sequential"}},
}
SIZES: dict[str, dict[str, int]] = {
    "usual": {},
    "agents": {"agents": 50},
    "episode": {"max_steps": 200},
    "observation": {"size": 21, "vision": 6},  # 380 numbers instead of 38
}
LOG_AGENTS, LOG_STEPS, LOG_WIDTH, LOG_ACTIONS = 5, 40, 38, 5


class Cost(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float


def write_logs(path: Path, row_count: int) -> dict[str, Any]:
    """Write random logs, and return the params that train on them."""
    generator, shape = np.random.default_rng(0), (row_count // (LOG_STEPS * LOG_AGENTS), LOG_STEPS, LOG_AGENTS)
    episode, step, agent = np.indices(shape).reshape(3, -1)
    observations = generator.random(len(step) * LOG_WIDTH, np.float32)
    columns = {
        "episode": episode,
        "step": step,
        "agent": agent,
        "observation": pa.FixedSizeListArray.from_arrays(observations, LOG_WIDTH),
        "action": generator.integers(LOG_ACTIONS, size=len(step)),
        "reward": generator.random(len(step)),
        "terminated": step == LOG_STEPS - 1,
        "truncated": np.zeros(len(step), bool),
    }
    pq.write_table(pa.table(columns), path)
    options = {
        "agents": LOG_AGENTS,
        "observation_space": {"type": "box", "shape": [LOG_WIDTH]},
        "action_space": {"type": "discrete", "n": LOG_ACTIONS},
    }
    return {
        "device": "cpu",
        "env": {"id": "logs", "options": options},
        "rounds": {"open": ROUND | {"steps": 0, "logs": str(path)}},
        "train": {"loss": "imitation", "passes": 1},
    }


def iterate_cases(directory: Path, log_row_count: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for protocol, changes in PROTOCOLS.items():
        for size, options in SIZES.items():
            yield f"{protocol}.{size}", merge_values(BASE, changes | {"env": {"options": options}})
    yield "logs.usual", write_logs(directory / "usual.parquet", log_row_count)
    yield "logs.rows", write_logs(directory / "rows.parquet", 10 * log_row_count)


def measure_command(arguments: list[str], profile_path: Path | None) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(run_command, arguments, profile_path).result()


def run_command(arguments: list[str], profile_path: Path | None) -> Cost:
    """Run `parley` with `arguments`. The peak memory is what that adds to this process."""
    initial_bytes, run = psutil.Process().memory_info().rss, partial(cli.main, arguments, standalone_mode=False)
    sys.stdout = sys.stderr = io.StringIO()
    if profile_path:
        profile = cProfile.Profile()
        profile.runcall(run)
        profile.dump_stats(profile_path)
    else:
        run()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.process_time(), (peak_bytes - initial_bytes) / 1e6)


def measure_case(case: str, params: Params, stages: dict[str, Any], profile_directory: Path | None) -> Iterator[Cost]:
    """Yield the cost of each of `stages`: its total time over the rounds, and its highest peak."""
    costs: dict[str, list[Cost]] = {name: [] for name in stages}
    round_stages = [name for name, stage in stages.items() if "${key}" in str(stage)]
    first_index = list(stages).index(round_stages[0])
    commands = [[name] for name in stages if name not in round_stages]
    commands[first_index:first_index] = [[name, round_name] for round_name in params.rounds for name in round_stages]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("params.yaml").write_text(render_params(params), encoding="utf-8")
        for command in commands:
            profile_path = profile_directory and profile_directory / ".".join([case, *command, "prof"])
            costs[command[0]].append(measure_command(command, profile_path))
    for stage_costs in costs.values():
        yield Cost(sum(cost.cpu_seconds for cost in stage_costs), max(cost.peak_megabytes for cost in stage_costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases by name")
    parser.add_argument("--log-rows", type=int, default=100_000, help="rows of the smaller logs")
    parser.add_argument("--profile", type=lambda text: Path(text).resolve(), help="a directory for cProfile's files")
    arguments = parser.parse_args()
    if arguments.profile:
        arguments.profile.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    stages = project.read_stages(project.TEMPLATES / project.DVC_FILE)
    for module in ("torch._dynamo", *(f"pipeline.stages.{name}" for name in stages)):
        import_module(module)
    gc.freeze()  # as a stage does after its imports
    print(f"{'CPU s, peak MB':30}" + "".join(f"{name:>16}" for name in stages), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        for case, values in iterate_cases(Path(directory), arguments.log_rows):
            if re.search(arguments.pattern, case):
                costs = measure_case(case, Params.model_validate(values), stages, arguments.profile)
                print(f"{case:30}" + "".join(f"{seconds:10.2f}{peak:6.0f}" for seconds, peak in costs), flush=True)
    gc.unfreeze()  # Triton's extension module reports frozen objects as leaks at exit


if __name__ == "__main__":
    main()
