import contextlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from pipeline.config.loading import load_params
from pipeline.storage.experiments import Run
from pipeline.sweep import records, scheduler
from pipeline.sweep.grid import create_experiments, parse_grid
from pipeline.sweep.page import write_sweep
from tests.helpers import SHORT_RUN, Project, create_round
from tests.shell import commit_all, replace_text, run_command, write_params

BUDGET = "rounds.gated.budget"
GATES = {"silent": "never", "open": "random", "gated": "learned"}


def create_metrics(steps, bits, task="hunt"):
    values = {"steps": steps, "bits_per_episode": bits, "messages_per_episode": bits / 32, "training_steps": 30}
    about = {"task": task, "score": "steps", "lower_is_better": True}
    return values | {"version": 2, "about": about, "controls": {"muted": values | {"steps": 40}}}


def create_run(seed, params, scores, task="hunt"):
    """Seeds differ by 5 steps, which hides the differences between settings from an unpaired test."""
    metrics, learning, params = {}, {}, {"seed": seed} | params
    for (name, gate), score, bits in zip(GATES.items(), scores, (0, 2000, 64), strict=True):
        params |= {f"rounds.{name}.gate": gate, f"rounds.{name}.start": "open" if name == "gated" else "scratch"}
        metrics[name] = create_metrics(score * (1 + seed / 100) + 5 * seed, bits, task)
        history = {"steps": [99, 30 + seed, None, 10 + seed], "training_steps": [5, 10, 20 + seed, 30]}
        learning[name] = pd.DataFrame({"round": ["earlier", name, name, name], "iteration": range(4), **history})
    return Run(f"{params}", params, {}, metrics, learning)


def create_budget_runs(seed_count=3):
    settings = {8: 14, 16: 13}
    return [create_run(seed, {BUDGET: key}, (30, 12, settings[key])) for key in settings for seed in range(seed_count)]


def get_arms(runs):
    return {records.get_label(arm, records.list_swept_keys(runs)): arm for arm in records.list_sweep_arms(runs)}


@pytest.fixture
def configured(tmp_path, monkeypatch):
    write_params(tmp_path, SHORT_RUN | {"seed": 4})
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[0,2],1", [[0, 2], 1]),
        ("null,32", [None, 32]),
        ("1e-6, 0.5", [1e-6, 0.5]),
        ("tasks.hunt:create,'a,b=c',no", ["tasks.hunt:create", "a,b=c", "no"]),
        ("{size: 3},{}", [{"size": 3}, {}]),
    ],
)
def test_values_are_parsed_as_yaml(text, expected):
    assert parse_grid([f"+key={text}"]) == [{"key": value} for value in expected]


def test_the_grid_has_each_combination_and_seed_once(configured):
    experiments = create_experiments(["channel.delay_steps=[0,2],1,1", "channel.message_bits=null"], 2)
    values = [(item.params.channel.delay_bounds, item.params.seed) for item in experiments]
    assert values == [([0, 2], 4), ([0, 2], 5), ([1, 1], 4), ([1, 1], 5)]
    assert re.fullmatch(r"sweep-delay_steps-0-2-message_bits-null-seed-4-\w{6}", experiments[0].name)
    (configured.path / "params.yaml").write_text(experiments[0].params_text)
    assert load_params() == experiments[0].params and experiments[0].params.channel.message_bits is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["channel.drop=0,2"], "channel.drop=2: channel.drop: should be less"),
        (["drop=0"], "did you mean channel.drop"),
        (["channel.dorp=0"], "did you mean drop"),
        (["rounds.gatd.budget=0.1"], "rounds.gatd is unknown: did you mean gated"),
        (["env.options.chanse=1"], "did you mean chance"),
        (["env.source=missing"], "there is no file"),
        (["device.index=1"], "device is a value, not a section"),
        (["channel.drop"], "expected KEY=A,B"),
        (["channel.delay_steps=[0,2"], "expected KEY=A,B"),
        (["seed=1,2"], "use --seeds"),
        (["channel.drop=0", "channel.drop=0.1"], "given twice"),
    ],
)
def test_an_invalid_grid_fails_before_any_experiment(configured, options, expected):
    assert expected in configured.get_error("sweep", *(f"-S{option}" for option in options))
    assert [path.name for path in configured.path.iterdir()] == ["params.yaml"]


@pytest.mark.parametrize(
    ("device", "experiment_count", "job_count", "expected"),
    [
        ("cpu", 9, None, [([2], None), ([3], None), ([6], None), ([7], None)]),
        ("cpu", 2, None, [([2, 6], None), ([3, 7], None)]),
        ("cpu", 9, 5, [([2], None), ([3], None), ([6], None), ([7], None), ([2], None)]),
        ("auto", 9, None, [([2, 6], "5"), ([3, 7], "1")]),
        ("cuda", 9, 3, [([2, 7], "5"), ([3], "1"), ([6], "5")]),
        ("cuda:1", 9, None, [([2, 3, 6, 7], None)]),
    ],
)
def test_slots_divide_the_cores_and_gpus(configured, monkeypatch, device, experiment_count, job_count, expected):
    [experiment] = create_experiments([], 1)
    experiment = replace(experiment, params=experiment.params.model_copy(update={"device": device}))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 6, 7}, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("pipeline.runtime._has_cuda_kernels", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,1")
    assert scheduler.create_slots([experiment] * experiment_count, job_count) == expected


@pytest.mark.parametrize(
    ("output", "exit_code", "expected"),
    [
        ("Error: training diverged\n", 1, "collect@open: training diverged"),
        ("Traceback:\n  raise\nnumpy.AxisError: axis 2\n", 1, "collect@open: numpy.AxisError: axis 2"),
        ("", 1, "exited with -9"),
        ("", -9, "its job was killed by signal 9"),
    ],
)
def test_the_cause_comes_from_the_stage_that_failed(output, exit_code, expected):
    log = f"Running stage 'initialize':\nValueError: handled\nRunning stage 'collect@open':\n{output}exited with -9\n"
    assert scheduler.find_cause(log, exit_code) == expected


def test_comparisons_pair_the_common_seeds():
    arms = get_arms(runs := create_budget_runs(4)[1:])
    assert list(arms) == ["silent", "open", "gated budget=8", "gated budget=16"]
    pair = records.create_pairs(arms).set_index(["first", "second"]).loc["gated budget=16", "gated budget=8"]
    first, second = ([run.metrics["gated"]["steps"] for run in part] for part in (runs[4:], runs[:3]))
    expected = stats.ttest_rel(first, second)
    assert (pair.seeds, pair.wins, pair.is_baseline) == (3, 3, False)
    assert [pair.low, pair.high, pair.p_value] == pytest.approx([*expected.confidence_interval(), expected.pvalue])
    assert pair.p_value < 0.05 < stats.ttest_ind(first, second).pvalue


def test_each_setting_has_its_own_baseline_and_different_tasks_are_not_compared():
    settings = [("hunt", 5, 30), ("hunt", 9, 50), ("race", 5, 70)]
    runs = [create_run(0, {"id": task, "size": size}, (s, s - 1, s - 2), task) for task, size, s in settings]
    pairs = records.create_pairs(get_arms(runs))
    assert sorted(pairs[pairs.is_baseline].difference) == [-2] * 3 + [-1] * 3
    assert pairs.difference.abs().max() < 25


def test_learning_curves_share_their_steps_and_omit_earlier_rounds():
    curves = records.create_learning(get_arms(create_budget_runs()), [BUDGET]).query("setting == 'open'")
    values = curves.pivot(index="seed", columns="training_steps", values="value")
    assert values.columns.tolist() == [10, 20, 30]
    assert values.to_numpy().tolist() == [[30 + seed, 20 + seed, 10 + seed] for seed in range(3)]


def test_the_page_has_verdicts_and_keeps_user_text_as_text(tmp_path):
    runs = create_budget_runs() + [create_run(seed, {BUDGET: "<b>$_%&#"}, (30, 12, 20)) for seed in (0, 1)]
    with contextlib.chdir(tmp_path):
        write_sweep(runs, {"<i>": "<script>"})
    page, latex = ((tmp_path / "data/sweep" / name).read_text() for name in ("index.html", "table.tex"))
    assert re.findall(r'<span class="(\w+)">', page) == ["better"] * 5 + ["worse"]
    assert page.count("<svg") == 2 and "<script>" not in page and "<i>" not in page and "<b>$" not in page
    assert r"gated budget=\textless{}b\textgreater{}\$\_\%\&\# & 2 & 22.6 $\pm$ 33.0 & 64.0 & 2.00" in latex
    results = pd.read_parquet(tmp_path / "data/sweep/results.parquet")
    assert not results.duplicated(["setting", "seed", "condition", "metric"]).any()
    silent = results.query("round == 'silent' and condition == 'own' and metric == 'steps'")
    assert silent.value.tolist() == pytest.approx([30, 35.3, 40.6]) and silent[BUDGET].isna().all()


def test_one_seed_without_a_training_score_gives_a_page_without_intervals(tmp_path):
    [run, _] = create_budget_runs(1)
    run.learning = {name: history.drop(columns="steps") for name, history in run.learning.items()}
    with contextlib.chdir(tmp_path):
        write_sweep([run], {})
    page = (tmp_path / "data/sweep/index.html").read_text()
    assert "One seed gives no interval" in page and page.count("<svg") == 1 and not re.search(r"\bnan\b", page)


def test_a_job_exits_with_the_scheduler():
    script = "from pipeline.sweep.job import exit_with_parent; exit_with_parent()"
    result = subprocess.run([sys.executable, "-c", script], input=b"", capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (1, b"")


STUB_FILES = {
    ".dvc/config": "[core]\nanalytics = false\ncheck_update = false\n",
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
    ".gitignore": "/data/*\n!/data/results\nmetrics.json\nlearning.csv\n",
    "dvc.yaml": """
stages:
  evaluate:
    foreach: ${rounds}
    do:
      cmd: python stub.py ${key} ${item.budget} ${train.epochs}
      deps: [stub.py, "${env.source}"]
      outs:
        - data/results/${key}/metrics.json
        - data/results/${key}/learning.csv
      metrics:
        - data/results/${key}/summary.json: {cache: false}
        - data/results/${key}/curve.csv: {cache: false}
  report:
    cmd: cp data/results/gated/summary.json data/report
    deps: [data/results/gated/summary.json]
    outs: [data/report]
""",
    "data/map.txt": "100",
    "stub.py": f"""
import json, os, pathlib, sys
name, budget, version = sys.argv[1:]
with open(os.environ["DVC_ROOT"] + "/data/calls", "a") as file:
    print(name, budget, os.process_cpu_count(), file=file)
if budget == "0.4":
    raise ValueError("the stub rejects 0.4")
directory = pathlib.Path("data/results", name)
directory.mkdir(parents=True, exist_ok=True)
steps = round(int(open("data/map.txt").read()) * float(budget))
(directory / "metrics.json").write_text(json.dumps({create_metrics(0, 64)!r} | dict(steps=steps, version=int(version))))
for file in ("learning.csv", "summary.json", "curve.csv"):
    (directory / file).write_text(f"round,iteration,steps,training_steps\\n{{name}},0,{{steps}},30\\n")
""",
}


def test_sweeps_commits_experiments_and_the_workspace_are_compared_also_in_a_clone(tmp_path, monkeypatch):
    """Real DVC, with a stub in place of the stages. `train.epochs` sets the version of its metrics."""
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "site"))
    source, clone = tmp_path / "source", tmp_path / "clone"
    for name, text in STUB_FILES.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    rounds = {"open": create_round(budget=0.7), "gated": create_round("open", "learned", budget=0.1)}
    env = {"id": "secret", "source": "data/map.txt"}
    write_params(source, {"env": env, "rounds": rounds, "train": {"epochs": 2}})

    def run_dvc(directory, *commands):
        """Run all `commands` in one process, which imports DVC once."""
        script = "import sys; from dvc.cli import main; sys.exit(any(main(line.split()) for line in sys.argv[1:]))"
        run_command(directory, sys.executable, "-c", script, *commands)

    def read_means(directory, *options):
        output = Project(directory).run("compare", "--round", "gated", *options)
        return sorted(pd.read_csv(directory / "data/comparison/table.csv")["mean"]), output

    def read_workspace():
        return [run_command(source, "git", *line.split()) for line in ("status --short", "diff HEAD", "stash list")]

    run_command(tmp_path, "git", "init", "--bare", "--initial-branch=main", "origin.git")
    run_command(source, "git", "init", "--initial-branch=main")
    run_command(source, "git", "remote", "add", "origin", tmp_path / "origin.git")
    assert "need a git commit" in Project(source).get_error("sweep", "--seeds", "1")
    commit_all(source)

    replace_text(source / "params.yaml", "# The run.", "# An uncommitted edit.")
    workspace = read_workspace()
    result = Project(source).invoke("sweep", "--seeds", "1", "-j", "2", "-S", f"{BUDGET}=0.3,0.4")
    expected = f"1 of 2 experiments failed, first {BUDGET}=0.4 seed=0: evaluate@gated: ValueError: the stub"
    assert result.exit_code == 1 and expected in result.output
    assert "the stub rejects 0.4" in (source / "data/sweep/index.html").read_text()
    output = Project(source).run("sweep", "--seeds", "1", "-S", f"{BUDGET}=0.3")
    [experiment_name] = re.findall(r"finished as (sweep-budget-0.3-seed-0-\w{6})\n", output)
    calls = pd.read_csv(source / "data/calls", sep=" ", names=["round", "budget", "cores"])
    assert sorted(calls.budget) == [0.3, 0.4, 0.7] and calls.cores.max() <= np.ceil(os.process_cpu_count() / 2)
    assert read_workspace() == workspace

    applied = shutil.copytree(source, tmp_path / "applied")
    run_dvc(applied, f"exp apply {experiment_name}", "status --quiet")
    assert "gated,0,30,30" in (applied / "data/report").read_text()

    add_remote = "remote add --local --default shelf ../shelf"
    run_dvc(source, add_remote, "repro")
    commit_all(source)
    commit_all(source)
    run_command(source, "git", "push", "origin", "main")
    run_dvc(source, f"exp run -S {BUDGET}=0.2", "push -A", "exp push origin -A")
    run_command(tmp_path, "git", "clone", "origin.git", "clone")
    run_dvc(clone, add_remote, "pull -A", "exp pull origin -A")
    means, output = read_means(clone)
    assert means == [10, 20, 30] and "Left out" not in output

    replace_text(source / "params.yaml", "epochs: 2", "epochs: 1")
    run_dvc(source, "repro")
    error = Project(source).get_error("compare")
    assert "version 1 (workspace)" in error and "--metrics-version" in error

    replace_text(source / "data/results/gated/metrics.json", "20", "21")
    means, output = read_means(source, "--metrics-version", "2")
    assert means == [10, 20, 30] and "workspace, data/results/gated/metrics.json does not match its checksum" in output
