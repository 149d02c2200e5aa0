"""Parley installed from a wheel or a git URL, and the project that `parley new` makes outside the checkout."""

import json
import shutil
import site
import sys
import venv

import pytest

from tests.helpers import ROOT, ROUND_STAGES, TINY, Project, create_round
from tests.kills import compute_output_digests
from tests.shell import commit_all, create_checkout, replace_text, run_command, run_repro, write_params
from tests.test_params import VERSION_1_PARAMS

VALUES = TINY | {"rounds": {"open": create_round(steps=500)}, "evaluate": {"episodes": 20}}


def run_uv(directory, *arguments):
    """Run the uv that `make` installed, or else the one on PATH, with no cache and no package index."""
    uv = shutil.which("uv", path=ROOT / ".tools/bin") or shutil.which("uv")
    assert uv, "uv is neither in .tools/bin nor on PATH; run `make setup`"
    run_command(directory, uv, *arguments, "--no-cache", "--no-index", "--no-build-isolation")


def install_and_create_project(root, requirement):
    """Install `requirement` into a new venv that imports its dependencies from ours, and run `parley new`."""
    venv.create(root / "env", symlinks=True)
    python, packages = root / "env/bin/python", next(root.glob("env/lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    run_uv(root, "pip", "install", "--python", python, "--no-deps", requirement)
    run_command(root, root / "env/bin/parley", "new", "my project", "--preset", "smoke")
    directory, package = root / "my project", packages / "pipeline"
    assert str(package) in run_command(directory, python, "-c", "import pipeline; print(pipeline.__file__)")
    return directory, python, package


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    run_uv(root, "build", "--wheel", "--python", sys.executable, "--out-dir", root / "dist", ROOT)
    directory, python, package = install_and_create_project(root, *root.glob("dist/*.whl"))
    write_params(directory, VALUES)
    expected = {"initialize", "robustness", "report", *(f"{name}@open" for name in ROUND_STAGES)}
    assert run_repro(directory, python=python) == expected
    commit_all(directory)
    return directory, python, package


def test_git_url_installs_and_a_new_project_runs_an_experiment_at_once(tmp_path):
    repository = create_checkout(tmp_path / "repository", VALUES)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, repository)
    commit_all(repository)
    directory, python, _ = install_and_create_project(tmp_path, f"git+{repository.as_uri()}")
    run_command(directory, "dvc", "exp", "run", "-S", "seed=1", "validate", python=python)
    assert (directory / "data/rounds/gated.json").exists()


def test_project_contains_no_source(installed):
    directory, _, _ = installed
    assert [path.name for path in directory.rglob("*.py")] == ["example_task.py"]
    assert (directory / "data/report/index.html").exists()
    assert "analytics = false" in (directory / ".dvc/config").read_text()
    run_command(directory, "dvc", "plots", "show")
    assert "exists already" in Project(directory).get_error("new", ".")


def test_push_and_pull_restore_every_output_without_training(installed, tmp_path):
    directory, python, _ = installed
    run_command(directory, "dvc", "remote", "add", "--default", "storage", tmp_path / "storage")
    commit_all(directory)
    run_command(directory, "dvc", "push")
    run_command(directory, "git", "clone", ".", clone := tmp_path / "clone")
    run_command(clone, "dvc", "pull")
    assert run_repro(clone, python=python) == set()
    assert compute_output_digests(clone) == compute_output_digests(directory)


def test_package_upgrade_reruns_the_affected_stages(installed, tmp_path):
    original, python, package = installed
    directory = shutil.copytree(original, tmp_path / "project")
    replace_text(package / "training/losses.py", "import torch", "import torch  # newer")
    replace_text(package / "templates/dvc.yaml", "report\n    params:\n", "report\n    params:\n      - seed\n")
    assert "run `parley new --upgrade .`" in run_command(directory, "dvc", "repro", python=python, check=False)
    run_command(directory, python, "-m", "pipeline", "new", "--upgrade", ".")
    run_command(directory, python, "-m", "pipeline", "stamp")
    changed_stages = set(json.loads(run_command(directory, "dvc", "status", "--json"))) - {"stamp", "validate"}
    assert changed_stages == {"train_channel@open", "train_initiator@open", "report"}
    assert (directory / "dvc.yaml.bak").exists()


def test_upgrade_of_a_version_1_project_keeps_the_users_files_and_lists_the_steps(project):
    project.run("new", ".")
    expected = (project.path / "dvc.yaml").read_text()
    (project.path / "dvc.yaml").write_text("stages: {stamp: {cmd: python -m pipeline stamp}}")
    (project.path / ".dvcignore").write_text("__pycache__\n*.tmp")
    (project.path / "params.yaml").write_text(VERSION_1_PARAMS)
    assert "run `parley new --upgrade .`" in project.get_error("stamp")
    assert "rounds.open.cycles: use steps" in project.get_error("new", "--upgrade", ".")
    files = [(project.path / name).read_text() for name in ("dvc.yaml", ".dvcignore", "params.yaml")]
    assert files == [expected, "__pycache__\n*.tmp\n.DS_Store\n", VERSION_1_PARAMS]
