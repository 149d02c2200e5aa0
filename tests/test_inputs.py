"""Sizes beyond the limits, damaged files, and untrusted teams."""

import errno
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from safetensors.torch import load, save

import pipeline
from pipeline.config.loading import load_params
from pipeline.errors import ParleyError
from pipeline.storage.layout import compute_checksums
from tests.helpers import ROOT, TINY, create_round
from tests.shell import run_command
from tests.tasks import Script


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env": {"id": "spread", "options": {"agents": 10**9}}}, "agents: should be less than or equal to 10000"),
        ({"env": {"id": "tests.tasks:Script", "options": {"max_steps": 10**6}}}, "100,000"),
        ({"env": {"id": "secret", "max_steps": 10**6}}, "env.max_steps: should be less than or equal to 100000"),
        ({"train": {"num_envs": 10**7}}, "train.num_envs: should be less than or equal to 1000000"),
        ({"team": {"width": 10**5}}, "team.width: should be less than or equal to 4096"),
        ({"train": {"num_envs": 10**6, "segment_length": 10**5}}, "is free: lower train.num_envs"),
    ],
)
def test_size_beyond_a_limit_is_rejected_before_training(project, changes, cause):
    project.configure(TINY, **changes)
    assert cause in project.get_error("initialize")


def test_too_many_agents_for_the_memory_are_rejected_before_training(project, monkeypatch):
    monkeypatch.setattr("pipeline.capacity.measure_free_memory", lambda _: 10**9)
    project.configure(TINY, evaluate={"env_options": {"agents": 10_000}})
    assert project.get_error("validate").endswith("1.0 GB is free: lower the agents in evaluate.env_options")
    project.configure(TINY, env={"id": "secret", "options": {"agents": 10_000}})
    assert project.get_error("initialize").endswith("or the number of agents")


def test_failed_allocation_is_a_one_line_error(project, monkeypatch):
    project.configure(TINY)
    monkeypatch.setattr("pipeline.stages.initialize.save_team", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory: lower train.num_envs" in project.get_error("initialize")


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
@pytest.mark.parametrize("command", [["validate"], ["initialize"], ["new", "project"]])
def test_read_only_project_is_a_one_line_error(project, monkeypatch, code, command):
    """File modes would not restrict root, so the system call fails instead."""

    def fail(path, *_):
        raise OSError(code, os.strerror(code), path)

    project.configure(TINY)
    monkeypatch.setattr(os, "mkdir", fail)
    assert project.get_error(*command).endswith(f": {os.strerror(code)}")


def test_non_finite_reward_stops_the_round_and_leaves_no_team(project, monkeypatch):
    monkeypatch.setattr("pipeline.storage.checkpoints.INTERVAL_SECONDS", 10**6)  # whatever the load of the machine
    project.configure(TINY, env={"id": "tests.tasks:Script"})
    project.run("initialize")
    project.run_round("talk", ["collect", "advantages"])
    project.configure(project.values, rounds={"talk": create_round(env_options={"corrupt": "reward"})})
    error = project.get_error("train_channel", "talk")
    assert all(part in error for part in ("Script", "agent 1", "step 1", "reward"))
    assert not list(project.path.glob("data/channel/*")) and not list(project.path.glob("data/.snapshots/*"))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def overwrite_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 4 : len(data) // 4 + 40] = b"\xff" * 40
    path.write_bytes(data)


def write_empty_object(path):
    path.write_text("{}")


@pytest.mark.parametrize("corrupt", [truncate_file, overwrite_bytes, write_empty_object, Path.unlink])
@pytest.mark.parametrize(
    ("file", "stage"),
    [
        ("teams/open/team.json", "collect"),
        ("teams/open/weights.safetensors", "advantages"),
        ("teams/open/provenance.json", "train_channel"),
        ("advantages/gated/part-00000.parquet", "train_channel"),
        ("channel/gated/learning.csv", "train_initiator"),
        ("teams/gated/weights.safetensors", "evaluate"),
    ],
)
def test_error_names_a_damaged_file(finished, tmp_path, file, stage, corrupt):
    project = finished.copy(tmp_path)
    corrupt(tmp_path / "data" / file)
    assert file in project.get_error(stage, "gated")


class PicklePayload:
    def __reduce__(self):
        return Path("executed").touch, ()


def test_untrusted_team_executes_no_code(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished.path / "data/teams/gated", tmp_path / "team"))
    weights, config = Path("weights.safetensors").read_bytes(), json.loads(Path("team.json").read_text())
    name = "action_head.output.weight"
    for content, changes, expected in [
        (pickle.dumps(PicklePayload()), {}, "does not hold a team's weights"),
        (save(load(weights) | {name: load(weights)[name] * torch.nan}), {}, f"{name} is not finite"),
        (weights, {"channel": {"kind": "os:system"}}, r"team\.json: channel"),
        (weights, {"team": {"width": 10**9}}, r"team\.json: team"),
    ]:
        Path("weights.safetensors").write_bytes(content)
        checksums = compute_checksums(Path(), config["checksums"])
        Path("team.json").write_text(json.dumps(config | changes | {"checksums": checksums}))
        with pytest.raises(ParleyError, match=expected):
            pipeline.load_team(".")
    assert not Path("executed").exists()


def test_provenance_lists_each_stage_that_trained_the_team(finished):
    stages = json.loads((finished.path / "data/teams/gated/provenance.json").read_text())["stages"]
    expected = ["initialize", "train_channel@open", "train_channel@gated", "train_initiator@gated"]
    assert [stage["stage"] for stage in stages] == expected
    params = load_params(finished.path / "params.yaml").model_dump(mode="json")
    assert stages[0]["params"]["channel"] == params["channel"] and stages[3]["params"]["train"] == params["train"]
    assert stages[3]["params"]["rounds"] == {"gated": params["rounds"]["gated"] | {"env_options": []}}
    for stage in stages:
        assert stage["params"]["seed"] == 0 and stage["device"].startswith("cpu")
        assert torch.__version__.startswith(stage["packages"]["torch"]) and "parley-marl" in stage["packages"]


class MarkupField(Script):
    observation_space = Dict({'"><script>': Box(0, 100, (1,))})
    action_space = Discrete(3)

    def _create_view(self):
        view = super()._create_view()
        return view._replace(observation={'"><script>': view.observation})


def test_field_names_are_escaped_in_the_report(project):
    env, rounds = {"id": "tests.test_inputs:MarkupField"}, {"one": create_round(steps=0)}
    imagination, train = {"model": "learned", "width": 8, "depth": 1}, {"model": {"first_steps": 1}}
    project.configure(TINY, env=env, rounds=rounds, imagination=imagination, train=train, evaluate={"episodes": 4})
    project.repro()
    page = (project.path / "data/report/index.html").read_text()
    assert '"><script>' not in page and "&#34;&gt;&lt;script&gt;" in page


@pytest.mark.skipif(not shutil.which("make"), reason="requires make")
def test_make_gives_a_downloaded_archive_a_repository_with_a_commit(tmp_path):
    for name in ("Makefile", "pyproject.toml", "uv.lock", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    plan = subprocess.check_output(["make", "--dry-run"], cwd=tmp_path, text=True)
    positions = [plan.index(text) for text in ("uv sync --frozen", "git init", "parley repair", "dvc repro")]
    assert positions == sorted(positions)
    run_command(tmp_path, "make", ".git")
    assert "Makefile" in run_command(tmp_path, "git", "ls-tree", "HEAD")
