import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch

from pipeline.config.presets import list_presets, read_preset
from pipeline.storage.layout import compute_digest
from tests.helpers import ROOT, ROUND_STAGES, TINY, create_round
from tests.kills import compute_output_digests

SHORT_ROUNDS = {"open": create_round(steps=500), "gated": create_round("open", "learned", 500, 0.2)}


def test_outputs_depend_only_on_the_seed(project):
    digests = []
    for seed in (0, 0, 1):
        shutil.rmtree(project.path / "data", ignore_errors=True)
        project.configure(TINY, rounds=SHORT_ROUNDS, seed=seed, evaluate={"episodes": 20})
        project.repro(report=False)
        for stage in ("robustness", "report"):
            project.run(stage)
        digests.append(compute_output_digests(project.path))
    assert digests[0] == digests[1] and not digests[0].items() & digests[2].items()


@pytest.mark.parametrize(
    ("stage", "replaced", "replacement", "output"),
    [
        ("collect", ["teams/open"], "silent", "rollouts"),
        ("advantages", ["rollouts/gated"], "open", "advantages"),
        ("advantages", ["teams/open"], "silent", "advantages"),
        ("train_channel", ["teams/open"], "silent", "channel"),
        ("train_channel", ["rollouts/gated", "advantages/gated"], "open", "channel"),
        ("train_initiator", ["channel/gated"], "open", "teams"),
        ("evaluate", ["teams/gated"], "open", "results"),
    ],
)
def test_each_stage_uses_its_inputs(finished, tmp_path, stage, replaced, replacement, output):
    project, data = finished.copy(tmp_path), tmp_path / "data"
    for name in replaced:
        shutil.copytree((data / name).with_name(replacement), data / name, dirs_exist_ok=True)
    project.run(stage, "gated")
    file = {"channel": "weights.safetensors", "teams": "weights.safetensors", "results": "summary.json"}
    path = f"data/{output}/gated/{file.get(output, 'part-00000.parquet')}"
    assert compute_digest(tmp_path / path) != compute_digest(finished.path / path)


def test_train_initiator_changes_only_a_team_with_a_learned_gate(finished):
    for name, is_changed in {"silent": False, "open": False, "gated": True}.items():
        first, second = (compute_digest(finished.path / "data" / kind / name) for kind in ("channel", "teams"))
        assert (first != second) == is_changed == (finished.read_team(name).initiator is not None)


def test_null_steps_train_at_least_as_long_as_the_communicating_chain(finished):
    steps = [finished.read_metrics(name)["training_steps"] for name in ("open", "gated", "silent")]
    assert steps[0] < steps[1] <= steps[2]


def test_rollouts_of_another_team_get_the_start_teams_values_and_log_probabilities(finished, tmp_path):
    project, rounds = finished.copy(tmp_path), finished.values["rounds"]
    rounds = rounds | {"gated": rounds["gated"] | {"start": "silent"}}
    project.configure(finished.values, advantages={"estimator": "vtrace"}, rounds=rounds)
    project.run("advantages", "gated")
    rows, advantages = project.read_table("rollouts/gated"), project.read_table("advantages/gated")
    assert (rows.value - advantages.baseline).abs().mean() > 1e-3
    assert (rows.log_prob - advantages.reference_log_prob).abs().mean() > 1e-3


def test_round_trains_with_its_own_options_and_evaluation_uses_more_agents(project):
    env = {"id": "navigation", "options": {"agents": 5, "max_steps": 3}}
    rounds = {"short": create_round(steps=1, env_options={"max_steps": 2})}
    project.configure(TINY, env=env, rounds=rounds, evaluate={"env_options": {"agents": 10}, "episodes": 4})
    project.repro(report=False)
    rows, metrics = project.read_table("rollouts/short"), project.read_metrics("short")
    assert (rows.step.max(), rows.agent.max()) == (1, 4)
    assert (metrics["steps"], metrics["controls"]["always"]["messages_per_episode"]) == (3, 30)


@pytest.mark.parametrize("name", list_presets())
def test_preset_runs_with_tiny_rounds(project, monkeypatch, name):
    monkeypatch.setattr("pipeline.stages._initiator.validate_communication", lambda *_: (True, 0))
    rounds = {key: {"steps": 1} for key in read_preset(name)["rounds"]}
    train = {"num_envs": 2, "segment_length": 3, "minibatches": 1, "model": {"first_steps": 1, "steps": 1}}
    project.configure(name, env={"max_steps": 3}, rounds=rounds, train=train, evaluate={"episodes": 2})
    project.run("validate")
    project.run("initialize")
    for key in rounds:
        project.run_round(key, ROUND_STAGES[:-1])
    project.run("evaluate", key)
    last_round = project.values["rounds"][key] | {"start": "scratch", "gate": "never", "budget": 0}
    project.configure(project.values, rounds={key: last_round})
    project.run("report")
    agent_count = project.read_metrics(key)["about"]["agents"]
    assert 0 < (project.path / "data/report/replay.svg").read_text().count('class="agent"') <= agent_count


def test_early_stopping_on_logs_requires_a_metric_that_changes(finished, tmp_path):
    project, rounds = finished.copy(tmp_path), {"offline": create_round(steps=0, logs="data/rollouts/open")}
    project.configure(finished.values, rounds=rounds, train={"passes": 12, "early_stop": {"patience": 3}})
    assert "train.early_stop cannot watch return; watch action_error" in project.get_error("validate")
    early_stop = {"patience": 3, "watch": "action_error"}
    project.configure(project.values, train={"early_stop": early_stop, "loss": "imitation", "num_envs": 128})
    project.run_round("offline", ROUND_STAGES[:3])
    errors = pd.read_csv(tmp_path / "data/channel/offline/learning.csv").action_error
    assert errors.is_unique and len(errors) == min(12, errors.idxmin() + 1 + 3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")
@pytest.mark.parametrize("command", [["initialize"], *([stage, "gated"] for stage in ROUND_STAGES)])
def test_unavailable_cuda_is_a_one_line_error(project, command):
    project.configure("smoke", device="cuda")
    (project.path / "data/channel/gated").mkdir(parents=True)
    assert "device: cuda was requested" in project.get_error(*command)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("protocol", "schedule"), [("broadcast", "parallel"), ("groups", "parallel"), ("groups", "sequential")]
)
def test_every_stage_runs_on_a_gpu_and_its_team_runs_without_one(project, protocol, schedule):
    rounds = {"open": create_round(steps=10_000, budget=1.0), "gated": create_round("open", "learned", 4000)}
    project.configure(TINY, device="cuda", rounds=rounds, channel={"protocol": protocol}, groups={"schedule": schedule})
    project.repro()
    project.configure(project.values, device="cpu")
    project.run("evaluate", "gated")
    assert project.read_metrics("gated")["controls"]["always"]["return"] > 1.8


@pytest.mark.gpu
def test_checkpoint_from_a_gpu_resumes_without_one(project):
    project.configure(TINY, device="cuda")
    project.run("initialize")
    project.run_round("talk", ROUND_STAGES[:3])
    project.configure(TINY, device="cpu")
    assert "Resuming from the checkpoint" in project.run("train_channel", "talk")


def run_python(project, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"PYTHONPATH": str(ROOT)} | variables
    options = {"capture_output": True, "text": True, "check": True}
    return subprocess.run([sys.executable, *arguments], cwd=project.path, env=environment, **options)


@pytest.mark.parametrize("command", [["--help"], ["validate"], ["train_initiator", "open"]])
def test_command_does_not_import_torch(finished, tmp_path, command):
    imports = run_python(finished.copy(tmp_path), "-X", "importtime", "-m", "pipeline", *command).stderr
    assert " click" in imports and " torch" not in imports


@pytest.mark.parametrize(("variables", "expected"), [({}, 1), ({"OMP_NUM_THREADS": "2", "MKL_DYNAMIC": "FALSE"}, 2)])
def test_stage_uses_one_thread_unless_the_user_sets_more(project, variables, expected):
    project.configure(TINY)
    run_python(project, "-m", "pipeline", "initialize", **variables)
    assert f'"threads": {expected}' in (project.path / "data/teams/scratch/provenance.json").read_text()
