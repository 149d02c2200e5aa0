"""Saving and loading a team, and the errors for files that are damaged or inconsistent."""

import json
import pickle
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from torch.testing import assert_close

import pipeline
from pipeline.errors import ParleyError
from pipeline.storage.layout import compute_checksums
from pipeline.storage.teams import WEIGHTS, read_history, read_team, read_team_for, save_team
from tests.helpers import CPU, ROOT, create_env, create_team


@pytest.fixture
def saved_team(tmp_path):
    channel = {"kind": "lstm", "initial_state": "random", "protocol": "groups"}
    team = create_team(create_env("navigation", agents=5), channel=channel, gate="threshold", gain="regret")
    save_team(team, [{"round": "open", "return": 1.5}], tmp_path)
    return team


def update_config(directory, key, value):
    """Set the entry of `team.json` that the dotted `key` names."""
    content = json.loads((directory / "team.json").read_bytes())
    *parents, last = [int(part) if part.isdigit() else part for part in key.split(".")]
    reduce(lambda entry, part: entry[part], parents, content)[last] = value
    (directory / "team.json").write_text(json.dumps(content))


def replace_weights(directory, content):
    """Write other weights together with their correct checksum."""
    (directory / WEIGHTS).write_bytes(content)
    update_config(directory, "checksums", compute_checksums(directory, [WEIGHTS]))


def test_saved_team_loads_unchanged_and_draws_no_random_numbers(saved_team, tmp_path):
    state = torch.get_rng_state()
    loaded = read_team(tmp_path, CPU)
    assert torch.equal(torch.get_rng_state(), state)
    assert loaded.config == saved_team.config
    assert_close(dict(loaded.named_buffers()), dict(saved_team.named_buffers()), atol=0, rtol=0)
    assert_close(loaded.state_dict(), saved_team.state_dict(), atol=0, rtol=0)
    assert all(weight.requires_grad for weight in loaded.parameters())
    assert read_history(tmp_path) == [{"round": "open", "return": "1.5"}]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["learning.csv", "team.json", WEIGHTS]


def test_zeroed_weights_and_truncated_history_are_rejected(saved_team, tmp_path):
    content = (tmp_path / WEIGHTS).read_bytes()
    (tmp_path / WEIGHTS).write_bytes(content[:-8192] + bytes(4096) + content[-4096:])
    with pytest.raises(ParleyError, match=r"weights\.safetensors is damaged"):
        pipeline.load_team(tmp_path)
    (tmp_path / "learning.csv").write_text("round,return\n")
    with pytest.raises(ParleyError, match=r"learning\.csv is damaged"):
        read_history(tmp_path)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(2), r"scalar baseline head: baseline_head\.bias should be .*\[1\], and is .*\[2\]"),
        (torch.zeros(1).double(), r"baseline_head\.bias should be torch\.float32"),
        (torch.full((1,), torch.nan), r"baseline_head\.bias is not finite"),
    ],
)
def test_invalid_tensor_is_named(saved_team, tmp_path, tensor, message):
    replace_weights(tmp_path, save(load_file(tmp_path / WEIGHTS) | {"baseline_head.bias": tensor}))
    with pytest.raises(ParleyError, match=message):
        read_team(tmp_path, CPU)


def test_pickled_weights_are_not_executed(saved_team, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    replace_weights(tmp_path, pickle.dumps(Payload()))
    with pytest.raises(ParleyError, match="does not hold a team's weights"):
        pipeline.load_team(tmp_path)
    assert not (tmp_path / "executed").exists()


def test_team_for_another_environment_is_rejected(saved_team, tmp_path):
    with pytest.raises(ParleyError, match="does not fit the environment: their observations and actions"):
        read_team_for(create_env("spread").spec, tmp_path, CPU)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 99, "has format version 99"),
        ("channel.kind", "os:system", "channel.kind"),
        ("team.width", 10**9, "team.width"),
        ("spec.fields.observation.shape", [-1, -54], "positive shapes"),
        ("spec.fields", {}, "at least one field"),
        ("spec.actions.high", [], "does not describe"),
        ("roster.roles", [], "at least one role"),
        ("roster.roles.0.agents", [], "an agent in each"),
        ("vocabulary", 7, "does not describe"),
    ],
)
def test_invalid_config_is_named(saved_team, tmp_path, key, value, message):
    update_config(tmp_path, key, value)
    with pytest.raises(ParleyError, match=rf"team\.json.*{message}"):
        pipeline.load_team(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits all allocations on Linux only")
def test_loading_imports_little_and_rejects_huge_sizes_under_a_memory_limit(saved_team, tmp_path):
    changes = [
        ("spec.fields.observation.shape", [30_000_000]),
        ("spec.actions.branches", [10**9]),
        ("spec.state_size", 10**9),
        ("team.width", 2048),
        ("roster.roles.0.observation_space.shape", [30_000, 30_000]),
        ("roster.roles.0.action_space", {"type": "discrete", "n": 10**9}),
        ("roster.roles.0.action_space", {"type": "multi_discrete", "nvec": [10**9]}),
    ]
    directories = [tmp_path / str(index) for index in range(len(changes))]
    for directory, change in zip(directories, changes, strict=True):
        directory.mkdir()
        save_team(saved_team, [], directory)
        update_config(directory, *change)
    code = """
import resource, sys, psutil
sys.modules["dvc"] = None
from pipeline import load_team
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**27, -1))
team = load_team(".")
assert len(team.act([[0] * team.spec.fields["observation"].size] * 7)) == 7
assert not {"sympy", "torch._dynamo", "pandas"} & sys.modules.keys()
for directory in sys.argv[1:]:
    try:
        load_team(directory)
    except ValueError as error:
        print(error)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", code, *directories], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, text=True, timeout=120
    )
    assert [" should be " in line or "_space has " in line for line in output.splitlines()] == [True] * len(changes)
