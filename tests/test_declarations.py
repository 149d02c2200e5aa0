"""Each stage of dvc.yaml declares all that it uses, and nothing else."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.config.presets import merge_values
from pipeline.errors import EXTRAS
from pipeline.project import list_source, read_stages
from tests.declare_sources import render_pipeline
from tests.helpers import ROOT, ROUND_STAGES

STAGES = read_stages(ROOT / "dvc.yaml")
CACHED_STAGES = [name for name, stage in STAGES.items() if not stage.get("always_changed")]


def is_within(name, declared, separator):
    return name == declared or name.startswith(declared + separator)


def test_source_lists_equal_the_imports():
    assert (ROOT / "dvc.yaml").read_text() == render_pipeline(), "run `make sources`"


def test_commands_contain_no_variable_and_no_shell_syntax():
    assert all(re.fullmatch(r"python -m pipeline \w+", stage["cmd"]) for stage in STAGES.values())


@pytest.fixture(scope="module")
def traces(finished, tmp_path_factory):
    project = finished.copy(tmp_path_factory.mktemp("traces"))
    rounds = merge_values(finished.values["rounds"], {"gated": {"steps": 400}})
    project.configure(finished.values, rounds=rounds, train={"num_envs": None})
    commands = [f"{name} gated" if name in ROUND_STAGES else name for name in CACHED_STAGES]
    options = {"cwd": project.path, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    output = subprocess.check_output([sys.executable, "-m", "tests.trace_stage", *commands], **options)
    return dict(zip(CACHED_STAGES, json.loads(output.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("name", CACHED_STAGES)
def test_stage_declares_the_params_and_source_that_it_uses(traces, name):
    stage, used = json.loads(json.dumps(STAGES[name]).replace("${key}", "gated")), traces[name]
    assert not {"dvc", *EXTRAS} & set(used["packages"])

    files = {Path(file).relative_to(ROOT).as_posix() for file in used["files"] if not file.endswith("__init__.py")}
    assert [file for file in files if not any(is_within(file, dep, "/") for dep in list_source(stage))] == []
    for dep in ("${env.source}", "data/modules.json"):
        assert (dep in stage["deps"]) == ("pipeline/envs/registry.py" in files)

    keys = [key for key, is_value in used["params"].items() if is_value]
    if "data/rounds/scratch.json" in stage["deps"]:
        keys = [key for key in keys if not re.fullmatch(r"rounds\.\w+\.gate", key)]
    assert [key for key in keys if not any(is_within(key, param, ".") for param in stage["params"])] == []
    assert [param for param in stage["params"] if not any(is_within(key, param, ".") for key in used["params"])] == []
