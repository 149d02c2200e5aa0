"""Runs a driver of `benchmarks.trainers` in a new process, and derives speeds and times from its iterations."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

WARM_UP_SHARE = 0.2  # of the iterations, which include compilation and do not count for the throughput
# Each library chooses its thread count, and none compiles its Python source at every start.
REMOVED_VARIABLES = ("OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE")


class Iteration(NamedTuple):
    seconds: float
    """Wall time since the process was started."""
    step_count: int
    mean_return: float


class Target(NamedTuple):
    """A mean return over the training episodes of the last `window_steps` environment steps."""

    mean_return: float
    window_steps: int


@dataclass
class Run:
    iterations: list[Iteration] = field(default_factory=list)
    weight_count: int | None = None
    """None if the run was stopped early."""

    def compute_throughput(self) -> float:
        """Return environment steps per second, over the whole iterations after the warm-up."""
        first, last = self.iterations[int(WARM_UP_SHARE * len(self.iterations))], self.iterations[-1]
        return (last.step_count - first.step_count) / (last.seconds - first.seconds)

    def compute_final_return(self, window_steps: int) -> float:
        first_step = self.iterations[-1].step_count - window_steps
        returns = [iteration.mean_return for iteration in self.iterations if iteration.step_count > first_step]
        return fmean([value for value in returns if not math.isnan(value)] or [math.nan])

    def has_reached(self, target: Target) -> bool:
        has_full_window = self.iterations[-1].step_count >= target.window_steps
        return has_full_window and self.compute_final_return(target.window_steps) >= target.mean_return

    def summarize(self, window_steps: int) -> dict[str, Any]:
        last, final_return = self.iterations[-1], self.compute_final_return(window_steps)
        return {
            "steps_per_second": round(self.compute_throughput()) if len(self.iterations) > 1 else None,
            "start_up_seconds": round(self.iterations[0].seconds, 2),
            "seconds": round(last.seconds, 2),
            "steps": last.step_count,
            "weights": self.weight_count,
            "return": None if math.isnan(final_return) else round(final_return, 3),
        }


def run_trainer(
    library: str,
    settings: dict[str, Any],
    python: str = sys.executable,
    target: Target | None = None,
    timeout_seconds: float = math.inf,
) -> Run:
    """Train to the end, or to the first iteration that reaches `target` or ends after `timeout_seconds`."""
    command, run = [python, "-m", f"benchmarks.trainers.{library}", json.dumps(settings)], Run()
    environ = {name: value for name, value in os.environ.items() if name not in REMOVED_VARIABLES}
    with tempfile.TemporaryDirectory() as cache_directory, tempfile.TemporaryFile("w+") as errors:
        environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory  # so that every run includes its whole compilation
        start_time = time.time()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environ, text=True) as process:
            for record in (json.loads(line) for line in process.stdout or [] if line.startswith("{")):
                if "weight_count" in record:
                    run.weight_count = record["weight_count"]
                    continue
                run.iterations.append(Iteration(record.pop("time") - start_time, **record))
                if (target and run.has_reached(target)) or run.iterations[-1].seconds > timeout_seconds:
                    process.terminate()
                    return run
        if process.returncode:
            errors.seek(0)
            raise SystemExit(f"{errors.read()}\n{library} exited with status {process.returncode}")
    return run
