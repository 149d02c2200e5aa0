"""`make bench`: compares Parley with JaxMARL and BenchMARL. Prints a table, and updates data/bench.json.

Each part measures one ratio, with both libraries run one after the other. Above 1, Parley is the faster.
"""

import argparse
import json
import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import spread, time_to_score
from benchmarks.runs import Run, run_trainer

WEIGHT_TOLERANCE = 0.05

Result = tuple[float, dict[str, dict[str, Any]]]
"""A ratio, and the summary of each run."""


def measure_throughput(workload: spread.Workload, arguments: argparse.Namespace) -> Result:
    if workload.peer == "jaxmarl":
        settings = spread.create_jaxmarl_settings(workload, arguments.device) | {"directory": str(arguments.jaxmarl)}
        peer = run_trainer("jaxmarl", settings, arguments.jaxmarl_python)
    else:
        settings = spread.create_benchmarl_settings(workload, arguments.device)
        peer = run_trainer("benchmarl", settings, arguments.benchmarl_python)
    parley = run_trainer("parley", spread.create_parley_settings(workload, arguments.device))
    if not math.isclose(parley.weight_count or 0, peer.weight_count or 0, rel_tol=WEIGHT_TOLERANCE):
        print(f"Warning: the weight counts differ by over {WEIGHT_TOLERANCE:.0%}; change width in spread.WORKLOADS")
    summaries = summarize_runs({workload.peer: peer, "parley": parley}, workload.batch_steps)
    return parley.compute_throughput() / peer.compute_throughput(), summaries


def measure_time_to_score(arguments: argparse.Namespace) -> Result:
    ratio, runs = time_to_score.compare_on_spread(str(arguments.jaxmarl), arguments.jaxmarl_python, arguments.device)
    return ratio, summarize_runs(runs, time_to_score.SPREAD_TARGET.window_steps)


def measure_vmas(scenario: str, arguments: argparse.Namespace) -> Result:
    ratio, runs = time_to_score.compare_on_vmas(scenario, arguments.benchmarl_python, arguments.device)
    return ratio, summarize_runs(runs, time_to_score.VMAS_WINDOW_STEPS)


def measure_channel(arguments: argparse.Namespace) -> Result:
    from benchmarks import channel  # imports torch

    gated, loop = channel.measure_seconds(rate=0.1)
    always, _ = channel.measure_seconds(rate=1.0, repeat_count=3)
    durations = {"loop": loop, "gated": gated, "always": always}
    return loop / gated, {name: {"seconds": round(seconds, 4)} for name, seconds in durations.items()}


def summarize_runs(runs: dict[str, Run], window_steps: int) -> dict[str, dict[str, Any]]:
    return {name: run.summarize(window_steps) for name, run in runs.items()}


# Each part's reference, and the function that measures it. Its key in the output is PART_vs_REFERENCE.
PARTS: dict[str, tuple[str, Callable[[argparse.Namespace], Result]]] = {
    **{name: (workload.peer, partial(measure_throughput, workload)) for name, workload in spread.WORKLOADS.items()},
    "time_to_score": ("jaxmarl", measure_time_to_score),
    **{f"vmas_{name}": ("benchmarl", partial(measure_vmas, name)) for name in time_to_score.VMAS_OPTIONS},
    "channel": ("loop", measure_channel),
}
DEFAULT_PARTS = {
    "cpu": ["feed_forward", "recurrent", "large_team", "time_to_score", "spread_3", "spread_50", "channel"],
    "cuda": ["recurrent_4096", "spread_3_4096"],
}


def print_result(key: str, result: Result) -> None:
    ratio, summaries = result
    columns = list(next(iter(summaries.values())))
    print(f"\n{key}: {ratio:.2f}\n{'':18}" + "".join(f"{column:>18}" for column in columns))
    for name, summary in summaries.items():
        cells = ("" if summary[column] is None else f"{summary[column]:,}" for column in columns)
        print(f"{name:18}" + "".join(f"{cell:>18}" for cell in cells), flush=True)


def write_result(path: Path, key: str, result: Result) -> None:
    """Keep the results of other parts. The ratio is null if a library did not reach its target."""
    ratio, summaries = result
    ratios = json.loads(path.read_bytes()) if path.exists() else {}
    runs = ratios.pop("runs", {}) | {key: summaries}
    ratios[key] = round(ratio, 2) if 0 < ratio < math.inf else None
    path.write_text(json.dumps(ratios | {"runs": runs}, indent=2) + "\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", choices=DEFAULT_PARTS, default="cpu")
    parser.add_argument("--jaxmarl", type=Path, help="a checkout of JaxMARL")
    parser.add_argument("--jaxmarl-python", help="by default, .venv/bin/python in that checkout")
    parser.add_argument("--benchmarl-python", default="benchmarks/peer_environment/.venv/bin/python")
    parser.add_argument("--output", type=Path, default=Path("data/bench.json"))
    arguments = parser.parse_args()
    available = [name for name, (reference, _) in PARTS.items() if reference != "jaxmarl" or arguments.jaxmarl]
    if unavailable := [name for name in arguments.parts if name not in available]:
        parser.error(f"{unavailable[0]} requires --jaxmarl DIRECTORY, or `make bench JAXMARL=DIRECTORY`")
    arguments.parts = arguments.parts or [name for name in DEFAULT_PARTS[arguments.device] if name in available]
    if arguments.jaxmarl:
        arguments.jaxmarl = arguments.jaxmarl.expanduser()
        arguments.jaxmarl_python = arguments.jaxmarl_python or str(arguments.jaxmarl / ".venv/bin/python")
        if not (arguments.jaxmarl / "baselines/IPPO").is_dir():
            parser.error(f"{arguments.jaxmarl} is not a checkout of JaxMARL: it has no baselines/IPPO")
    interpreters = {"jaxmarl": arguments.jaxmarl_python, "benchmarl": arguments.benchmarl_python}
    for reference in {PARTS[name][0] for name in arguments.parts} & interpreters.keys():
        if not shutil.which(interpreters[reference]):
            parser.error(f"{interpreters[reference]} does not exist: create it, or pass --{reference}-python")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    for name in arguments.parts:
        reference, measure = PARTS[name]
        key, result = f"{name}_vs_{reference}" + "_cuda" * (arguments.device == "cuda"), measure(arguments)
        print_result(key, result)
        write_result(arguments.output, key, result)


if __name__ == "__main__":
    main()
