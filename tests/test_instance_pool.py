"""Copies of a Python environment in worker processes."""

import os
import pickle
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import torch
from torch.testing import assert_close

from pipeline.config.schema import EnvParams
from pipeline.envs.registry import create_vector_env
from pipeline.errors import ParleyError, RetryableError
from tests.helpers import ROOT

NUM_ENVS = 5
PARENT_SOURCE = """
import pickle, sys
from pipeline.envs.adapters.worker import Worker

worker = Worker(pickle.load(sys.stdin.buffer), 600)
for request in [("create", {1: None}), ("reset", {1: (0, None)})]:
    worker.send_request(request)
    worker.receive_results()
worker.send_request(("step", {1: {"agent": 0}}))
print(worker.process.pid, flush=True)
worker.receive_results()
"""


def open_env(workers, step_seconds=1.0, name="tests.foreign:GlobalWalk", **options):
    """`GlobalWalk` cannot be created in a worker that has imported torch."""
    options = {"parent_id": os.getpid()} | options if name.endswith("GlobalWalk") else options
    vector_env = create_vector_env(EnvParams(id=name, options=options), workers=workers)
    vector_env.env.pool.measure_step_seconds = lambda: step_seconds
    return closing(vector_env)


def run_steps(vector_env):
    """Include a draw from torch's global generator, as the caller would see it."""
    results = []
    for seed in (0, 1):
        results.append(vector_env.reset(NUM_ENVS, torch.Generator().manual_seed(seed), autoreset=True))
        results += [(vector_env.step(vector_env.sample_actions()), torch.rand(1)) for _ in range(12)]
    return results


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (3, {}),
        (2, {"name": "gymnasium:make", "id": "lbforaging:Foraging-5x5-2p-1f-v3", "max_episode_steps": 4}),
        (2, {"name": "mpe2.simple_speaker_listener_v4:env", "max_cycles": 4}),
    ],
)
def test_results_are_identical_for_any_number_of_workers(workers, options):
    with open_env(1, **options) as local, open_env(workers, **options) as parallel:
        assert_close(run_steps(parallel), run_steps(local), atol=0, rtol=0)
        processes = [worker.process for worker in parallel.env.pool.workers]
        assert len(processes) == workers - 1 and len(set(parallel.env.pool.owners)) == workers
    assert [process.returncode for process in processes] == [0] * (workers - 1)


def test_a_fast_environment_starts_no_worker():
    with open_env(8, step_seconds=1e-5) as vector_env:
        vector_env.reset(256, torch.Generator())
        assert not vector_env.env.pool.workers


def test_the_step_time_is_that_of_one_copy(monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(
        "pipeline.envs.adapters.instance_pool.time", type("Clock", (), {"perf_counter": clock.__next__})
    )
    assert create_vector_env(EnvParams(id="tests.foreign:Countdown")).env.pool.measure_step_seconds() == 1


@pytest.mark.parametrize("fault", ["create", lambda: "cannot be pickled"])
def test_an_environment_that_no_worker_can_create_steps_locally(fault, capsys):
    with open_env(1) as local, open_env(2, fault=fault) as parallel:
        assert_close(run_steps(parallel), run_steps(local), atol=0, rtol=0)
    assert capsys.readouterr().err.count("a new one failed") == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exception", r"raised ZeroDivisionError.*foreign\.py, line"),
        ("crash", "ended by signal 9"),
        ("hang", "a step exceeded PARLEY_WORKER_TIMEOUT=1 seconds"),
    ],
)
def test_a_failure_in_a_worker_is_reported_with_its_cause(fault, message, monkeypatch, capfd):
    monkeypatch.setenv("PARLEY_WORKER_TIMEOUT", "1" if fault == "hang" else "60")
    with open_env(2, fault=fault) as vector_env:
        with pytest.raises(ParleyError, match=message) as error:
            run_steps(vector_env)
        assert isinstance(error.value, RetryableError) == (fault != "exception")
        assert not vector_env.env.pool.workers and ("in step" in capfd.readouterr().err) == (fault == "hang")
        if fault == "crash":  # training retries with a reset
            assert vector_env.reset(NUM_ENVS, torch.Generator()).alive.all() and vector_env.env.pool.workers


def test_a_worker_inside_a_step_exits_when_its_parent_is_killed():
    with open_env(1, fault="hang") as vector_env:
        pickled_config = pickle.dumps(vector_env.env.pool.config)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PARENT_SOURCE], cwd=ROOT, **pipes) as parent:
        parent.stdin.write(pickle.dumps(pickled_config))
        parent.stdin.flush()
        worker = psutil.Process(int(parent.stdout.readline()))
        assert worker.ppid() == parent.pid
        parent.kill()
        parent.communicate(timeout=60)  # the worker holds stderr open until it exits
