"""An interrupted stage resumes from its checkpoint, and writes the bytes of an uninterrupted run."""

import errno
import random
import resource
import shutil
import subprocess
import sys
from itertools import count, islice
from types import SimpleNamespace

import pytest

from pipeline.config.presets import merge_values
from pipeline.storage import checkpoints
from pipeline.storage.layout import compute_digest
from pipeline.training import trainer
from pipeline.training.learner import Learner
from tests import kills
from tests.helpers import ROOT, TINY, Project, create_round
from tests.shell import create_environment, replace_text, run_repro

MINIGRID = {"id": "gymnasium:make", "options": {"id": "minigrid:MiniGrid-GoToDoor-5x5-v0"}, "max_steps": 3}
LEARNED = {"open": create_round(steps=0), "talk": create_round("open", "learned", steps=300, budget=0.2)}
LAGGING_WORKERS = {"engine": "processes", "workers": 1, "advantages": {"estimator": "vtrace"}}
SETTINGS = {
    "random gate": {},
    "passes": {"train": {"passes": 3, "optimizer": "rmsprop", "rmsprop": {"momentum": 0.5}}},
    "early stop": {"train": {"early_stop": {"patience": 4, "min_delta": 9}}},
    "text and imagination": {
        "env": MINIGRID,
        "imagination": {"model": "learned", "width": 8, "depth": 1},
        "train": {"model": {"first_steps": 2, "steps": 1}},
    },
    "lagging workers": LAGGING_WORKERS,
    "regret": {"rounds": LEARNED},
    "automatic budget": {"rounds": LEARNED | {"talk": create_round("open", "learned", 1500, "auto")}},
    "regret with lagging workers": {"rounds": LEARNED} | LAGGING_WORKERS,
    "sampled groups": {
        "rounds": LEARNED,
        "channel": {"protocol": "groups"},
        "initiator": {"gain": "value", "rule": "sampled"},
    },
    "offline regret": {"rounds": LEARNED | {"talk": LEARNED["talk"] | {"steps": 0}}, "train": {"passes": 7}},
}


@pytest.fixture
def updates(monkeypatch):
    """Counts the updates, and raises KeyboardInterrupt after those in `interrupts`. Boundaries are 2 updates apart."""
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "MIN_BOUNDARY_ITERATIONS", 2)
    monkeypatch.setattr(trainer, "BOUNDARY_EPISODE_LIMITS", 0)
    monkeypatch.setattr("pipeline.stages._initiator.validate_communication", lambda *_: (True, 10))
    update_weights, state = Learner.update_weights, SimpleNamespace(count=0, interrupts=set())

    def update_or_interrupt(*arguments, **options):
        result = update_weights(*arguments, **options)
        state.count += 1
        if state.count in state.interrupts:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Learner, "update_weights", update_or_interrupt)
    return state


def prepare_training(project, **changes):
    """Run all that precedes the stage which trains the round `talk`, and return that stage."""
    defaults = {"rounds": {"talk": create_round(steps=150)}, "train": {"num_envs": 8}}
    project.configure(TINY, **merge_values(defaults, changes) | {"rounds": (defaults | changes)["rounds"]})
    project.run("initialize")
    if is_learned := "open" in project.values["rounds"]:
        shutil.copytree(project.path / "data/teams/scratch", project.path / "data/teams/open")
    project.run_round("talk", ["collect", "advantages", *["train_channel"] * is_learned])
    return "train_initiator" if is_learned else "train_channel"


def list_checkpoints(project):
    return list(project.path.glob("data/.snapshots/*"))


@pytest.mark.parametrize("name", SETTINGS)
def test_resumed_training_writes_the_same_bytes(project, tmp_path_factory, updates, name):
    stage = prepare_training(project, **SETTINGS[name])
    interrupted, updates.count = project.copy(tmp_path_factory.mktemp("interrupted")), 0
    project.run(stage, "talk")
    update_count, updates.count = updates.count, 0
    updates.interrupts = {5} if "workers" in name else {2, 6}
    assert [interrupted.invoke(stage, "talk").exit_code for _ in updates.interrupts] == [1] * len(updates.interrupts)
    assert "Resuming" in interrupted.run(stage, "talk")
    assert updates.count <= update_count + 2 * len(updates.interrupts)
    for output in ("data/channel", "data/teams"):
        assert compute_digest(interrupted.path / output) == compute_digest(project.path / output)


CHANGES = {
    "nothing": lambda path: None,
    "evaluation": lambda path: replace_text(path / "params.yaml", "episodes: 200", "episodes: 9"),
    "params": lambda path: replace_text(path / "params.yaml", "minibatches: 2", "minibatches: 1"),
    "inputs": lambda path: replace_text(path / "data/teams/scratch/provenance.json", "initialize", "other"),
    "env.source": lambda path: (path / "map.txt").write_text("edited"),
    "module": lambda path: (path / "resumed_env.py").write_text("from pipeline.tasks.secret import *"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_input_restarts_training_and_replaces_the_checkpoint(project, updates, monkeypatch, change):
    (project.path / "map.txt").touch()
    (project.path / "resumed_env.py").write_text("from pipeline.tasks.secret import Secret")
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.delitem(sys.modules, "resumed_env", raising=False)
    prepare_training(project, env={"id": "resumed_env:Secret" if change == "module" else "secret", "source": "map.txt"})
    updates.interrupts = {4}
    project.invoke("train_channel", "talk")
    CHANGES[change](project.path)
    is_resumed = "Resuming from the checkpoint after iteration 3" in project.run("train_channel", "talk")
    assert is_resumed == (change in ("nothing", "evaluation")) and len(list_checkpoints(project)) == 1


def test_final_checkpoint_depends_on_the_code_and_stays_until_the_next_stage(project, monkeypatch):
    stage = prepare_training(project)
    assert ["Resuming" in project.run(stage, "talk") for _ in range(2)] == [False, True]
    (project.path / "losses.py").write_text("# edited")
    monkeypatch.setattr("pipeline.training.losses.__file__", str(project.path / "losses.py"))
    assert "Resuming" not in project.run(stage, "talk")
    project.run("train_initiator", "talk")
    assert list_checkpoints(project) == []


def test_queued_experiments_keep_separate_checkpoints_in_the_project(project, tmp_path_factory, monkeypatch):
    root = Project(tmp_path_factory.mktemp("root"))
    monkeypatch.setenv("DVC_ROOT", str(root.path))
    for seed, experiment in enumerate([project, Project(tmp_path_factory.mktemp("other"))]):
        experiment.run(prepare_training(experiment, seed=seed), "talk")
    assert len(list_checkpoints(root)) == 2 and list_checkpoints(project) == []


def test_full_disk_is_a_one_line_error_and_keeps_the_last_checkpoint(project, updates, monkeypatch):
    prepare_training(project)
    fsync, calls = checkpoints.os.fsync, count()

    def fail_fourth_call(descriptor):
        if next(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(checkpoints.os, "fsync", fail_fourth_call)
    assert "the disk is full" in project.get_error("train_channel", "talk")
    assert "after iteration 3" in project.run("train_channel", "talk")


def run_with_limit(project, limit, size, *arguments):
    """Return the command's error, or an empty string."""

    def set_limits():
        resource.setrlimit(limit, (size, size))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command, environment = [sys.executable, "-m", "pipeline", *arguments], create_environment(project.path)
    options = {"capture_output": True, "text": True, "preexec_fn": set_limits}
    result = subprocess.run(command, cwd=project.path, env=environment | {"PYTHONPATH": str(ROOT)}, **options)
    assert "Traceback" not in result.stderr
    return result.stderr.strip().rpartition("\n")[2] if result.returncode else ""


def test_failed_write_keeps_the_old_rollouts(project):
    prepare_training(project)
    expected = compute_digest(project.path / "data/rollouts")
    assert "the disk is full" in run_with_limit(project, resource.RLIMIT_FSIZE, 2000, "collect", "talk")
    assert compute_digest(project.path / "data/rollouts") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_DATA")
def test_run_that_exceeds_a_memory_limit_is_rejected_by_the_first_stage(project):
    for width, expected in [(64, ""), (2048, "lower train.num_envs, team.width or the number of agents")]:
        project.configure("secret", team={"width": width})
        assert (
            run_with_limit(project, resource.RLIMIT_DATA, 2 * 10**9, "initialize").rpartition("free: ")[2] == expected
        )


def test_episodes_that_exceed_the_disk_are_rejected(project, monkeypatch):
    prepare_training(project)
    usage = shutil.disk_usage(".")._replace(free=10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    project.configure(project.values, collect={"episodes": 10**6})
    assert project.get_error("collect", "talk").endswith("of disk, and 10.00 MB is free: lower collect.episodes")


def test_dvc_repro_writes_the_same_bytes_after_kills(tmp_path):
    """`python -m tests.kills 50` is the long form."""
    rounds = {"open": create_round(steps=8000)}
    directory = kills.create_project(tmp_path / "killed", rounds)
    assert len(list(islice(kills.run_with_kills(directory, random.Random(0), max_seconds=5), 3))) == 3
    Project(directory).run("repair")
    run_repro(directory)
    assert kills.compute_output_digests(directory) == kills.compute_reference_digests(tmp_path / "reference", rounds)
    assert list_checkpoints(Project(directory)) == []
