"""The real `dvc`, on a copy of the checkout with the outputs of `finished`."""

import json
import re
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import pytest

from pipeline import supervision
from pipeline.config.presets import merge_values
from pipeline.config.sources import MODULES, render_digests
from pipeline.errors import ParleyError
from pipeline.project import read_stages
from pipeline.storage.checkpoints import Checkpoint
from tests.helpers import ROOT, SHORT_RUN, TINY, Project, create_round
from tests.shell import (
    commit_all,
    create_checkout,
    create_environment,
    replace_text,
    run_command,
    run_repro,
    wait_until,
    write_params,
)

SINGLE_ROUND = TINY | {"rounds": {"gated": create_round(steps=500)}, "evaluate": {"episodes": 20, "greedy": True}}
# Every stage except `validate` executes `ACTION`.
ENV_SOURCE = """
import os, pathlib, time
from pipeline.tasks.secret import Secret
import settings

def create_env():
    if os.environ["DVC_STAGE"] != "validate":
        exec(settings.ACTION)
    return Secret(agents=settings.AGENTS)
"""


def commit_outputs(directory, values):
    for stage in ("robustness", "report"):
        Project(directory).run(stage)
    create_checkout(directory, values)
    run_command(directory, "dvc", "commit", "--force")
    commit_all(directory)
    return directory


@pytest.fixture(scope="module")
def reproduced(finished, tmp_path_factory):
    return commit_outputs(finished.copy(tmp_path_factory.mktemp("dvc")).path, SHORT_RUN)


@pytest.fixture(scope="module")
def reproduced_single_round(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("single_round"))
    project.configure(SINGLE_ROUND)
    project.repro(report=False)
    return commit_outputs(project.path, SINGLE_ROUND)


@pytest.fixture
def directory(reproduced, tmp_path):
    return shutil.copytree(reproduced, tmp_path / "project")


@pytest.fixture
def small_directory(reproduced_single_round, tmp_path):
    """The time of every DVC command is proportional to the number of stages."""
    return shutil.copytree(reproduced_single_round, tmp_path / "project")


def read_gated_metrics(directory):
    return json.loads((directory / "data/results/gated/metrics.json").read_text())


def list_changed_stages(directory):
    return set(json.loads(run_command(directory, "dvc", "status", "--json"))) - {"validate"}


def create_custom_project(directory, action="pass"):
    create_checkout(directory, TINY | {"env": {"id": "mine:create_env"}})
    (directory / "mine.py").write_text(ENV_SOURCE)
    (directory / "settings.py").write_text(f"AGENTS = 3\nACTION = {action!r}\n")
    return directory


def test_second_repro_runs_nothing(small_directory):
    run_command(small_directory, "python", "-c", "import pipeline.config.presets, pipeline.envs.spec")
    (small_directory / "pipeline/models/.DS_Store").touch()
    (small_directory / "data/teams/gated/.DS_Store").touch()
    assert run_repro(small_directory) == set()
    assert run_command(small_directory, "git", "status", "--short") == ""


def test_change_reruns_only_dependent_stages_and_reverting_restores_from_the_cache(directory):
    expected = read_gated_metrics(directory)
    replace_text(directory / "params.yaml", "budget: 0.2", "budget: 0.1")
    assert run_repro(directory) == {
        "collect@gated",
        "train_channel@gated",
        "train_initiator@gated",
        "evaluate@gated",
        "robustness",
        "report",
    }
    assert read_gated_metrics(directory) != expected
    run_command(directory, "git", "checkout", "params.yaml")
    replace_text(directory / "pipeline/analysis/templates/report.html", "<h2>", "<h2> ")
    assert run_repro(directory) == {"report"}
    assert read_gated_metrics(directory) == expected


def test_changed_steps_affect_another_round_only_if_its_steps_are_null(directory):
    write_params(directory, merge_values(SHORT_RUN, {"rounds": {"gated": {"steps": 77}}}))
    Project(directory).run("validate")
    expected = {f"train_{part}@{name}" for part in ("channel", "initiator") for name in ("silent", "gated")}
    assert list_changed_stages(directory) == expected | {"robustness", "report"}


def test_editing_a_module_that_the_environment_imports_reruns_its_stages(tmp_path):
    directory = create_custom_project(tmp_path)
    assert run_repro(directory, "initialize") == {"initialize"}
    action = "pathlib.Path('settings.py').write_text('AGENTS = 12')"
    replace_text(directory / "settings.py", "'pass'", repr(action))
    assert "settings.py changed while initialize ran" in run_command(directory, "dvc", "repro", check=False)
    assert "initialize" in list_changed_stages(directory)


@pytest.fixture
def supervise_stage(directory, monkeypatch):
    monkeypatch.chdir(directory)
    monkeypatch.setattr(supervision, "_exit_with_dvc", lambda *_: None)
    monkeypatch.setattr("pipeline.project.PACKAGE", directory / "pipeline")
    for name in ("mine.py", "map.txt", "logs/a.csv"):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    write_params(
        directory, merge_values(SHORT_RUN, {"env": {"source": "map.txt"}, "rounds": {"open": {"logs": "logs"}}})
    )
    MODULES.write_text(render_digests([Path("mine.py")]))
    return partial(supervision.supervise_stage, parent_pid=0)


def test_edit_of_any_input_during_a_stage_fails_it(supervise_stage):
    for file in ("params.yaml", "map.txt", "logs/a.csv", "logs/new.csv", "pipeline/models/critic.py", "mine.py"):
        with supervise_stage("collect@open"):
            Path("pipeline/analysis/report.py").touch()  # not an input
        with pytest.raises(ParleyError, match=f"{file} changed while"), supervise_stage("collect@open"):
            Path(file).touch()


def test_checkpoint_survives_an_edit_of_params_but_not_of_the_environment(supervise_stage):
    checkpoint = Checkpoint("settings", [])
    for file, is_kept in [("params.yaml", True), ("map.txt", False)]:
        with pytest.raises(ParleyError, match="changed while"), supervise_stage("train_channel@open"):
            checkpoint.write(({}, {}), f"{Path.cwd()}:train_channel@open")
            Path(file).touch()
        assert checkpoint.path.exists() == is_kept


def test_edit_after_validate_fails_the_stages_that_depend_on_its_output(supervise_stage):
    replace_text(Path("params.yaml"), f"steps: {SHORT_RUN['rounds']['gated']['steps']},", "steps: 77,")
    with (
        pytest.raises(ParleyError, match=r"rounds/silent\.json is out of date"),
        supervise_stage("train_channel@silent"),
    ):
        pass
    Path("mine.py").write_text("# edited")
    with pytest.raises(ParleyError, match=r"modules\.json is out of date"), supervise_stage("evaluate@open"):
        pass


def test_stage_exits_when_only_dvc_is_killed(tmp_path):
    directory = create_custom_project(tmp_path, "pathlib.Path('pid').write_text(f'{os.getpid()} '); time.sleep(100)")
    project, pid_file = Project(directory), directory / "pid"
    with subprocess.Popen(["dvc", "repro"], cwd=directory, env=create_environment(directory)) as dvc:
        try:
            wait_until(lambda: pid_file.exists() and pid_file.read_text())
            stage = psutil.Process(int(pid_file.read_text()))
            assert "DVC is running" in project.get_error("repair")
        finally:
            dvc.kill()
        wait_until(lambda: not stage.is_running() or stage.status() == psutil.STATUS_ZOMBIE, timeout=5)
    project.run("repair")
    assert not (directory / ".dvc/tmp/rwlock").exists()


def test_repair_keeps_finished_stages(small_directory):
    project, lock, rwlock = Project(small_directory), small_directory / "dvc.lock", small_directory / ".dvc/tmp/rwlock"
    content, stage_count = lock.read_bytes(), len(read_stages(ROOT / "dvc.yaml"))
    assert project.run("repair") == "" and lock.read_bytes() == content
    for damaged in (b"", content[:20], content[:8191].rstrip(), content[:-2], content[:8192].ljust(9999, b"\0")):
        lock.write_bytes(damaged)
        assert f"with {stage_count} stages" in project.run("repair")
    shutil.move(small_directory / ".dvc/cache/runs", small_directory / ".dvc/tmp/runs")  # as in a clone
    assert list_changed_stages(small_directory) == set()

    shutil.move(small_directory / ".dvc/tmp/runs", small_directory / ".dvc/cache/runs")
    run_command(small_directory, "git", "rm", "--force", "dvc.lock")
    commit_all(small_directory)
    lock.write_bytes(content[: len(content) // 2].rstrip())
    rwlock.write_text('{"write": {"data/teams": {"pi')
    project.run("repair")
    assert run_repro(small_directory) == set()


def test_repair_removes_incomplete_run_cache_entries(project):
    runs = project.path / ".dvc/cache/runs/ab"
    for name in ("empty", "partial", "complete"):
        (runs / name).mkdir(parents=True)
    (runs / "partial/.entry.tmp").write_text("cmd: pyth")
    (runs / "complete/entry").touch()
    project.run("repair")
    assert sorted(runs.rglob("*")) == [runs / "complete", runs / "complete/entry"]


def test_invalid_params_stop_the_pipeline_at_validate(small_directory):
    replace_text(small_directory / "params.yaml", "\n  lr:", "\n  lrr:")
    output = run_command(small_directory, "dvc", "repro", check=False)
    assert "train.lrr is unknown" in output and output.count("Running stage") == 1


def test_metrics_fit_a_terminal_and_plots_render(directory):
    table = run_command(directory, "dvc", "metrics", "show").strip().splitlines()
    assert set(table[0].split()) == {"Path", "return", "messages", "muted", "always", "random", "swapped"}
    assert len(table) == 4 and max(map(len, table)) < 100
    run_command(directory, "dvc", "plots", "show")
    assert "Score against messages, gated" in (directory / "dvc_plots/index.html").read_text()


def test_short_commands_of_the_manual_run_as_written(small_directory):
    text = "".join((ROOT / page).read_text() for page in ("README.md", "docs/experiments.md"))
    lines = re.findall(r"^(?:dvc exp run -S|dvc exp show|dvc metrics|parley preset) .*", text, re.MULTILINE)
    commands = sorted({tuple(shlex.split(line, comments=True)) for line in lines})  # the preset comes last
    assert len(commands) >= 5
    Project(small_directory).run("preset", "smoke")
    for command in commands:
        if command[0] == "parley":
            Project(small_directory).run(*command[1:])
        else:
            run_command(small_directory, *command, *["validate"] * (command[:3] == ("dvc", "exp", "run")))
    assert "traffic_junction" in (small_directory / "params.yaml").read_text()


def test_queued_experiment_runs_the_code_as_queued_and_survives_the_manuals_clean_up(small_directory):
    def run_experiment(name, setting, *arguments):
        run_command(small_directory, "dvc", "exp", "run", "--name", name, "-S", setting, *arguments)

    baseline = read_gated_metrics(small_directory)
    run_experiment("queued", "evaluate.episodes=32", "--queue")
    run_experiment("invalid", "train.lr=-1", "--queue")
    (small_directory / "pipeline/analysis/controls.py").write_text("raise SystemExit(1)")
    run_command(small_directory, "dvc", "exp", "run", "--run-all", check=None)
    run_command(small_directory, "git", "checkout", "pipeline")
    run_experiment("partial", "rounds.gated.steps=5", "validate")
    run_command(small_directory, "git", "checkout", "HEAD", ".")
    commit_all(small_directory)  # from here on, `dvc exp show` omits those experiments
    output = run_command(small_directory, "python", "-m", "pipeline", "compare", "--round", "gated")
    assert "Left out: invalid, failed" in output and "Left out: partial, unfinished" in output
    means = sorted(pd.read_csv(small_directory / "data/comparison/table.csv")["mean"])

    cached_files = set(small_directory.glob(".dvc/cache/files/*/*/*"))
    run_command(small_directory, "dvc", "exp", "remove", "partial")
    run_command(small_directory, "dvc", "gc", "--all-commits", "--all-experiments", "--force")
    assert set(small_directory.glob(".dvc/cache/files/*/*/*")) < cached_files
    run_command(small_directory, "dvc", "exp", "apply", "queued")
    assert run_repro(small_directory) == set() and (queued := read_gated_metrics(small_directory))["episodes"] == 32
    assert means == pytest.approx(sorted([baseline["return"], queued["return"]]), abs=0.01)


@pytest.mark.parametrize("name", ["x'; touch made; '$(touch made)", "../../pipeline/models"])
def test_round_name_is_neither_a_command_nor_a_path(small_directory, name):
    replace_text(small_directory / "params.yaml", "  gated:", f'  "{name}":')
    target = [] if "/" in name else ["--single-item", f"collect@{name}"]
    assert "rename" in run_command(small_directory, "dvc", "repro", *target, check=False) or not target
    assert not (small_directory / "made").exists() and (small_directory / "pipeline/models/team.py").exists()
