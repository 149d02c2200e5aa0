"""Runs experiments in parallel, each on its own share of the cores and GPUs."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import click
import psutil
import torch
from filelock import FileLock, Timeout

from pipeline.commands.repair import remove_incomplete_runs
from pipeline.errors import ParleyError
from pipeline.runtime import count_cores, select_device
from pipeline.storage.experiments import Run, get_cache_directory, read_run
from pipeline.sweep.grid import Experiment
from pipeline.sweep.snapshot import Snapshot

CHECKOUTS, LOGS = Path(".dvc/tmp/sweep/checkouts"), Path(".dvc/tmp/sweep/logs")
JOB_COMMAND = sys.executable, "-m", "pipeline.sweep.job"
POLL_SECONDS = 0.1


class Slot(NamedTuple):
    """The resources of one job."""

    cores: list[int]
    gpu: str | None


def create_slots(experiments: Sequence[Experiment], job_count: int | None) -> list[Slot]:
    """By default there is a slot for each GPU if the experiments use one, and otherwise for each core."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(count_cores()))
    devices = {select_device(experiment.params.device) for experiment in experiments}
    gpus: Sequence[str | None] = []
    if any(device.index is not None for device in devices):  # cuda:N must keep its meaning
        gpus = [None]
    elif torch.device("cuda") in devices:
        indices, visible = range(torch.cuda.device_count()), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = [visible.split(",")[index] if visible else str(index) for index in indices]
    count = min(job_count or len(gpus) or len(cores), len(experiments))
    return [Slot(cores[i % len(cores) :: count], gpus[i % len(gpus)] if gpus else None) for i in range(count)]


def run_experiments(experiments: Sequence[Experiment], slots: Sequence[Slot]) -> tuple[list[Run], dict[str, str]]:
    """Return the finished runs in the order of `experiments`, and the cause of each failure by label."""
    runs, failures, pending, free_slots = {}, {}, deque(experiments), list(slots)
    jobs: dict[subprocess.Popen, tuple[Experiment, Slot]] = {}
    with _claim_checkouts():
        snapshot = Snapshot(CHECKOUTS / "snapshot", [experiment.params for experiment in experiments])
        click.echo(f"Running {len(experiments)} experiments, {len(slots)} at a time. Their logs are in {LOGS}")
        try:
            while pending or jobs:
                while pending and free_slots:
                    experiment, slot = pending.popleft(), free_slots.pop()
                    jobs[_start_job(experiment, slot, snapshot)] = experiment, slot
                time.sleep(POLL_SECONDS)
                for process in [process for process in jobs if process.poll() is not None]:
                    experiment, slot = jobs.pop(process)
                    free_slots.append(slot)
                    try:
                        runs[experiment.name] = _finish_job(process, experiment, snapshot)
                        outcome = f"finished as {runs[experiment.name].name}"
                    except ParleyError as error:
                        failures[experiment.label], outcome = str(error), f"failed: {error}"
                    click.echo(f"[{len(runs) + len(failures)}/{len(experiments)}] {experiment.label} {outcome}")
        finally:
            for process in jobs:
                process.communicate()  # closing its stdin ends a job
    return [runs[experiment.name] for experiment in experiments if experiment.name in runs], failures


@contextmanager
def _claim_checkouts() -> Iterator[None]:
    """A killed sweep's progress is in DVC's run cache and in the checkpoints, so its checkouts can be deleted."""
    if not Path(".dvc").is_dir():
        raise ParleyError(".dvc is missing: go to the project's directory")
    LOGS.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(CHECKOUTS.with_suffix(".lock")).acquire(blocking=False)
    except Timeout:
        raise ParleyError("another sweep is running in this project; wait for it, or stop it") from None
    with lock:
        shutil.rmtree(CHECKOUTS, ignore_errors=True)
        remove_incomplete_runs()
        try:
            yield
        finally:
            shutil.rmtree(CHECKOUTS, ignore_errors=True)


def _start_job(experiment: Experiment, slot: Slot, snapshot: Snapshot) -> subprocess.Popen:
    checkout = CHECKOUTS.absolute() / experiment.name
    snapshot.create_checkout(checkout, experiment.params_text)
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "DVC_ROOT": str(Path.cwd()),  # where the stages keep checkpoints and TensorBoard events
        "DVC_EXP_NAME": experiment.name,
        "DVC_SITE_CACHE_DIR": str(checkout / ".dvc/tmp/site"),
        "PYTHON_CPU_COUNT": str(len(slot.cores)),  # for systems without CPU affinity
    } | ({"CUDA_VISIBLE_DEVICES": slot.gpu} if slot.gpu else {})
    command: list[str | Path] = [*JOB_COMMAND, get_cache_directory(), CHECKOUTS.absolute() / "locks"]
    with _get_log_path(experiment).open("wb") as log:
        process = subprocess.Popen(
            command, cwd=checkout, env=os.environ | variables, stdin=subprocess.PIPE, stdout=log, stderr=log
        )
    if hasattr(psutil.Process, "cpu_affinity"):
        with suppress(psutil.NoSuchProcess):
            psutil.Process(process.pid).cpu_affinity(slot.cores)  # its stages inherit this
    return process


def _finish_job(process: subprocess.Popen, experiment: Experiment, snapshot: Snapshot) -> Run:
    checkout, log_path = CHECKOUTS / experiment.name, _get_log_path(experiment)
    process.communicate()
    try:
        if process.returncode:
            cause = find_cause(log_path.read_text("utf-8", "replace"), process.returncode)
            raise ParleyError(f"{cause} (see {log_path})")
        return read_run(*snapshot.record_experiment(experiment.name, checkout, experiment.params.rounds))
    finally:
        shutil.rmtree(checkout, ignore_errors=True)


def find_cause(log: str, exit_code: int) -> str:
    """Return the last stage's own error if it printed one, and otherwise DVC's, which is the last line."""
    if exit_code < 0:
        return f"its job was killed by signal {-exit_code}"
    stage, output = ["", *re.split(r"Running stage '(.+)':", log)][-2:]
    if errors := re.findall(r"^(?:Error: |(?=[\w.]+(?:Error|Exception)\b))(.+)", output, re.MULTILINE):
        return f"{stage}: {errors[-1]:.500}".removeprefix(": ")
    return output.strip().rpartition("\n")[2][:500]


def _get_log_path(experiment: Experiment) -> Path:
    return LOGS / f"{experiment.name}.log"
