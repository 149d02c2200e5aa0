"""`python -m tests.kills N` kills `dvc repro` at N random times, and compares it with an uninterrupted run."""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import psutil
import torch

from pipeline.storage.layout import compute_digest
from tests.helpers import TINY, Project, create_round
from tests.shell import create_checkout, create_environment, replace_text, run_repro

OUTPUTS = ["rollouts", "advantages", "channel", "teams", "results", "robustness", "report"]
ROUNDS = {"open": create_round(steps=50_000), "gated": create_round("open", "learned", 40_000, 0.2)}
SIGNALS = {
    "SIGKILL": lambda pid: os.killpg(pid, signal.SIGKILL),
    "SIGINT": lambda pid: os.killpg(pid, signal.SIGINT),
    "SIGKILL to DVC only": lambda pid: os.kill(pid, signal.SIGKILL),
}


def create_project(directory, rounds):
    create_checkout(directory, TINY | {"rounds": rounds})
    replace_text(directory / "pipeline/storage/checkpoints.py", "INTERVAL_SECONDS = 10", "INTERVAL_SECONDS = 0")
    return directory


def compute_output_digests(directory):
    return {name: compute_digest(directory / "data" / name) for name in OUTPUTS}


def compute_reference_digests(directory, rounds):
    project = Project(create_project(directory, rounds))
    project.values = {"rounds": rounds}
    project.repro(report=False)
    for stage in ("robustness", "report"):
        project.run(stage)
    return compute_output_digests(directory)


def restore_sigint():
    """A background job inherits SIG_IGN."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def measure_cpu_seconds(process):
    try:
        return sum(sum(member.cpu_times()[:4]) for member in [process, *process.children(recursive=True)])
    except psutil.Error:
        return 0


def run_with_kills(directory, generator, max_seconds):
    """Run `parley repair` and `dvc repro` until it succeeds, and yield a description of each kill.

    Each attempt is killed after a random CPU time, so the kills do not depend on the machine's load.
    """
    while True:
        repair_output, limit = Project(directory).run("repair"), generator.uniform(0.3, max_seconds)
        with tempfile.NamedTemporaryFile("w+") as log:
            environment = create_environment(directory) | {"PYTHONUNBUFFERED": "1"}
            options = {"cwd": directory, "env": environment, "start_new_session": True, "preexec_fn": restore_sigint}
            process = psutil.Popen(["dvc", "repro"], stdout=log, stderr=subprocess.STDOUT, **options)
            while (is_running := process.poll() is None) and (remaining := limit - measure_cpu_seconds(process)) > 0:
                time.sleep(max(0.1, min(remaining, 2)))
            if is_running:
                SIGNALS[kind := generator.choice(list(SIGNALS))](process.pid)
                if not psutil.wait_procs([process], timeout=3)[0]:  # a stage that is exiting ignores SIGINT
                    SIGNALS[kind := "SIGKILL"](process.pid)
            if process.wait() == 0:
                return
            output = Path(log.name).read_text()
        assert is_running, output
        stage = ["dvc", *re.findall(r"Running stage '(\w+)", output)][-1]
        yield [stage, kind, *["after a resume"] * ("Resuming" in output), *["after a repair"] * bool(repair_output)]


def main(kill_count):
    torch.set_num_threads(1)  # as in a stage
    kills = []
    with tempfile.TemporaryDirectory() as root:
        expected = compute_reference_digests(Path(root, "reference"), ROUNDS)
        while len(kills) < kill_count:
            directory = create_project(Path(root, str(len(kills))), ROUNDS)
            kills += islice(run_with_kills(directory, random.Random(len(kills)), 11), kill_count - len(kills))
            Project(directory).run("repair")
            run_repro(directory)
            assert compute_output_digests(directory) == expected
            print(f"{len(kills)} kills so far, and this run ended with the uninterrupted run's bytes", flush=True)
    print(dict(Counter(label for labels in kills for label in labels).most_common()))


if __name__ == "__main__":
    main(int(sys.argv[1]))
