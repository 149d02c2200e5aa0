import ipaddress
import os
import pickle
import shutil
import subprocess
import sys

import psutil
import pytest
from torch.testing import assert_close

from pipeline.config.schema import Params
from pipeline.errors import ParleyError, RetryableError
from pipeline.storage.layout import compute_digest
from pipeline.training.unroll import evaluate_actions
from pipeline.workers.pool import open_pool, run_job
from pipeline.workers.ray_actors import ray, start_local_ray
from tests.helpers import ROOT, TINY, create_env, create_round, create_team

FAULTY_ENV = """
import sys, time
from pipeline.tasks.secret import Secret

class SensorError(Exception):
    def __init__(self, sensor, code):
        super().__init__(f"{sensor} returned {code}")

class Faulty(Secret):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, actions):
        if self.fault == "exception":
            raise SensorError("lidar", 7)
        if self.fault == "exit":
            sys.exit(0)
        time.sleep(0.4 if self.fault == "slow" else 100)
        return super().step(actions)
"""


@pytest.fixture(autouse=True)
def set_worker_environment(monkeypatch, tmp_path):
    (tmp_path / "faulty_env.py").write_text(FAULTY_ENV)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(tmp_path)]))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def open_test_pool(team, env, **changes):
    params = Params.model_validate(TINY | {"engine": "processes", "workers": 1, "env": env} | changes)
    return open_pool(params, params.get_round("talk"), team, create_env("secret"))


def prepare_training(project, **changes):
    project.configure(TINY, **changes)
    project.run("initialize")
    project.run_round("talk", ["collect", "advantages"])


def test_killed_worker_or_actor_gives_the_bytes_of_an_uninterrupted_run(project, monkeypatch):
    """With V-trace, the workers also collect during each update, so their weights lag."""
    trigger, digests = project.path / "trigger", set()
    env = {"id": "tests.tasks:Crashing", "options": TINY["env"]["options"] | {"trigger": str(trigger)}}
    prepare_training(project, env=env, advantages={"estimator": "vtrace"}, rounds={"talk": create_round(gate="always")})
    monkeypatch.setattr("pipeline.training.trainer.MIN_BOUNDARY_ITERATIONS", 10)
    for engine, kill_iteration in [("processes", None), ("processes", 14), ("ray", 14)]:

        def create_fuse(_, iteration, metrics, kill_iteration=kill_iteration):
            if iteration == kill_iteration:
                trigger.touch()

        monkeypatch.setattr("pipeline.training.callbacks.EarlyStopping.__call__", create_fuse)
        shutil.rmtree(project.path / "data/.snapshots", ignore_errors=True)
        project.configure(project.values, engine=engine)
        project.run("train_channel", "talk")
        assert not trigger.exists()
        files = [project.path / "data/channel/talk" / name for name in ("weights.safetensors", "learning.csv")]
        digests.add(tuple(map(compute_digest, files)))
    assert len(digests) == 1
    project.run_round("talk", ["train_initiator", "evaluate"])
    assert project.read_metrics("talk")["return"] > 1.8


def test_segments_of_workers_with_unequal_shares_form_one_consistent_batch():
    options = {"size": 2, "agents": 3}
    team = create_team(create_env("predator_prey", **options))
    team.set_gate("random", 0.5)
    with open_test_pool(team, {"options": options}, workers=2, train={"num_envs": 5}) as pool:
        pool.collect_segment(3)
        rollout = pool.collect_segment(4)
    segment = rollout.segment
    assert segment.continues.shape == (5, 5, 3) and rollout.totals["env_steps"] <= 20
    log_prob, _ = evaluate_actions(team, segment, rollout.carry)
    assert_close(log_prob[segment.active], segment.log_prob[segment.active])


@pytest.mark.parametrize("engine", ["processes", "ray"])
def test_unpicklable_exception_of_a_worker_is_reported_with_its_cause(engine):
    team, env = create_team(create_env("secret")), {"id": "faulty_env:Faulty", "options": {"fault": "exception"}}
    expected = r"^a worker raised SensorError\('lidar returned 7'\) in .*faulty_env.py, line 16$"
    with open_test_pool(team, env, engine=engine) as pool, pytest.raises(ParleyError, match=expected):
        pool.collect_segment(2)


@pytest.mark.parametrize(
    ("task", "options", "expected"),
    [
        ("faulty_env:Faulty", {"fault": "exit"}, r"a worker raised SystemExit\(0\)"),
        ("tests.tasks:Script", {"corrupt": "reward"}, r"^tests.tasks:Script.*reward"),
    ],
)
def test_job_converts_each_failure_to_one_line(task, options, expected):
    env = Params.model_validate(TINY | {"env": {"id": task, "options": options}}).env
    arguments = map(pickle.dumps, [(env, {}), create_team(create_env(task, **options))])
    with pytest.raises(ParleyError, match=expected):
        run_job(*arguments, 3, (2, 0, False), 100)


def test_timeout_applies_to_each_step_and_prints_the_stack_of_a_hung_worker(monkeypatch, capfd):
    monkeypatch.setenv("PARLEY_WORKER_TIMEOUT", "99")
    team = create_team(create_env("secret"))
    with open_test_pool(team, {"id": "faulty_env:Faulty", "options": {"fault": "slow"}}) as pool:
        assert pool.timeout == 99
        pool.collect_segment(1)
        pool.timeout = 2
        pool.collect_segment(8)
        pool.env_settings = pool.env_settings.replace(b"slow", b"hang")
        pool.reset(0, stagger=False)
        with pytest.raises(RetryableError, match="a step exceeded PARLEY_WORKER_TIMEOUT=2 seconds"):
            pool.collect_segment(1)
    assert 'faulty_env.py", line 19 in step' in capfd.readouterr().err


def test_local_ray_listens_on_loopback_has_no_api_server_and_requires_its_token(project, tmp_path_factory):
    prepare_training(project, engine="ray", workers=1, rounds={"talk": create_round(steps=100)})
    environment = os.environ | {"RAY_ADDRESS": start_local_ray(1).address_info["gcs_address"]}

    def train_on_cluster(environment):
        command = [sys.executable, "-m", "pipeline", "train_channel", "talk"]
        return subprocess.run(command, cwd=project.path, env=environment, capture_output=True, text=True, timeout=180)

    try:
        environment |= {name: value for name, value in os.environ.items() if name.startswith("RAY_AUTH_")}
        assert train_on_cluster(environment).returncode == 0
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        processes = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
        sockets = [socket for process in processes for socket in process.net_connections()]
        hosts = {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}
        assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
        assert not any(word.endswith("/dashboard.py") for process in processes for word in process.cmdline())

        environment = {name: value for name, value in environment.items() if not name.startswith("RAY_AUTH_")}
        environment["HOME"] = str(tmp_path_factory.mktemp("home"))  # contains no .ray/auth_token
        for token in ({}, {"RAY_AUTH_TOKEN": "0" * 64}):
            result = train_on_cluster(environment | token)
            assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
            assert "set RAY_AUTH_TOKEN" in result.stderr.splitlines()[-1]
    finally:
        ray.shutdown()


def test_ray_uv_run_hook_is_disabled(monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    code = (
        "from pipeline.workers.ray_actors import ray;"
        "assert not ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=90)
