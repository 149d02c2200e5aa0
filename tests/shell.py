"""Runs `dvc`, `git` and `python` as subprocesses, in a separate project."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from pipeline.config.presets import render_params
from pipeline.config.schema import Params
from tests.helpers import ROOT

IDENTITY = {f"GIT_{role}_{part}": "test@example.com" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}


def create_environment(directory, python=sys.executable):
    path = os.pathsep.join([str(Path(python).parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    overrides = {"PATH": path, "DVC_SITE_CACHE_DIR": str(directory / ".dvc/tmp/site"), "DVC_NO_ANALYTICS": "1"}
    removed = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # without bytecode, every stage compiles its source again
    return {name: value for name, value in os.environ.items() if name not in removed} | IDENTITY | overrides


def run_command(directory, *command, check=True, python=sys.executable):
    """Return the output. `check` is True to require success, False to require failure, or None."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900}
    result = subprocess.run(
        list(map(str, command)), cwd=directory, env=create_environment(directory, python), **options
    )
    assert check is None or (result.returncode == 0) == check, result.stdout
    return result.stdout


def run_repro(directory, *targets, **options):
    """Return the stages that ran, except those that always do."""
    output = run_command(directory, "dvc", "repro", *targets, **options)
    return set(re.findall(r"Running stage '(.+)':", output)) - {"stamp", "validate"}


def commit_all(directory):
    run_command(directory, "git", "add", ".")
    run_command(directory, "git", "commit", "--allow-empty", "-m", "Save")


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def write_params(directory, values):
    (directory / "params.yaml").write_text(render_params(Params.model_validate(values | {"device": "cpu"})))


def create_checkout(directory, values):
    """Copy Parley's source and pipeline to a new git repository, with the params `values`."""
    shutil.copytree(ROOT / "pipeline", directory / "pipeline")
    for name in ("dvc.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore", "data/none"):
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    write_params(directory, values)
    run_command(directory, "git", "init")
    return directory
