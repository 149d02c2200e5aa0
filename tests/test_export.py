"""What `parley export` selects, and what its manifest attributes to the team. `test_live.py` runs the graphs."""

import json
import shutil
from contextlib import chdir

import pandas as pd
import pytest
from dvc.repo import Repo

from pipeline.deploy import onnx_export
from pipeline.storage import layout
from tests.shell import IDENTITY, commit_all, replace_text, run_command


@pytest.fixture
def evaluated(finished, project, monkeypatch):
    """The teams and results of `finished`. No graph is written, since an ONNX export takes seconds."""
    monkeypatch.setattr(onnx_export, "_export_graph", lambda *_: {})
    for directory in (layout.TEAMS, layout.RESULTS):
        shutil.copytree(finished.path / directory, project.path / directory)
    return project


def export_manifest(project, *arguments):
    directory = project.run("export", *arguments).rpartition("The export is in ")[2].strip()
    return json.loads((project.path / directory / "manifest.json").read_bytes())


def hash_weights(directory):
    return layout.compute_checksums(directory, ["weights.safetensors"])["weights.safetensors"]


def test_manifest_holds_the_weights_hash_the_commit_and_the_score(evaluated):
    manifest, metrics = export_manifest(evaluated), evaluated.read_metrics("gated")
    assert manifest["weights_sha256"] == hash_weights(evaluated.path / "data/teams/gated")
    assert (manifest["commit"], manifest["gate"], manifest["greedy"]) == (None, "threshold", True)
    assert manifest["score"] == {
        "metric": "return",
        "value": metrics["return"],
        "ci95": metrics["ci95"]["return"],
        "messages_per_episode": metrics["messages_per_episode"],
        "conditions": metrics["about"],
    }
    run_command(evaluated.path, "git", "init")
    (evaluated.path / "params.yaml").write_text("seed: 0")
    commit_all(evaluated.path)
    shutil.copytree(evaluated.path / "data/teams/gated", evaluated.path / "colleague")
    commit = run_command(evaluated.path, "git", "rev-parse", "HEAD").strip()
    assert export_manifest(evaluated, "data/teams/gated") == manifest | {
        "commit": commit,
        "has_uncommitted_changes": False,
    }
    assert export_manifest(evaluated, "colleague") == manifest | {"score": None, "greedy": False}
    (evaluated.path / "params.yaml").write_text("seed: 1")
    assert export_manifest(evaluated)["has_uncommitted_changes"]


@pytest.mark.parametrize("change", ["weights", "link", "curve", "no_results"])
def test_score_of_another_team_or_of_damaged_results_is_null(evaluated, change):
    team, results = evaluated.path / "data/teams/gated", evaluated.path / "data/results/gated"
    if change == "weights":
        shutil.copytree(team.with_name("open"), team, dirs_exist_ok=True)
    elif change == "link":
        replace_text(team / "team.json", '"drop": 0.0', '"drop": 0.5')
    elif change == "curve":
        replace_text(results / "curve.csv", "learned", "random")
    else:
        shutil.rmtree(results)
    assert "The manifest's score is null: data/results/gated" in evaluated.run("export")
    assert export_manifest(evaluated)["score"] is None


def test_each_point_of_the_curve_is_exported_with_its_own_score(evaluated):
    curve = pd.read_csv(evaluated.path / "data/results/gated/curve.csv")
    assert set(curve["gate"]) == {"learned", "random"}
    for row in curve.itertuples():
        option = "--threshold" if row.gate == "learned" else "--send-rate"
        manifest = export_manifest(evaluated, option, f"{row.setting:.6g}")
        score = manifest["score"]
        expected = row.score, row.low, row.high, row.messages_per_episode
        assert (score["value"], *score["ci95"], score["messages_per_episode"]) == pytest.approx(expected)
        if row.gate == "learned":
            assert manifest["initiator"] == {"threshold": pytest.approx(row.setting, rel=1e-5), "sampled": False}
        elif 0 < row.setting < 1:
            assert (manifest["gate"], manifest["send_rate"]) == ("random", pytest.approx(row.setting, rel=1e-5))
        else:
            assert manifest["gate"] == ("always" if row.setting else "never")
    for option in ("--threshold", "--send-rate"):
        manifest = export_manifest(evaluated, option, "0.12345")
        assert (manifest["score"], manifest["greedy"]) == (None, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--threshold 1 --send-rate 1", "give only one"),
        ("--threshold nan", "must be a finite float32"),
        ("--send-rate 1.5", "must be between 0 and 1; got 1.5"),
        ("open --threshold 1", "requires a learned gate"),
        ("gatde", "gatde is not a round in data/teams, a directory with team.json, or a DVC experiment"),
    ],
)
def test_invalid_selection_is_one_error(evaluated, arguments, message):
    assert message in evaluated.get_error("export", *arguments.split())
    assert not (evaluated.path / "data/export").exists()


def test_experiment_is_exported_without_touching_the_workspace(evaluated, monkeypatch):
    for name, value in (IDENTITY | {"DVC_SITE_CACHE_DIR": str(evaluated.path / ".dvc/tmp/site")}).items():
        monkeypatch.setenv(name, value)
    expected, teams = export_manifest(evaluated), evaluated.path / "data/teams"
    shutil.rmtree(evaluated.path / "data/export")
    run_command(evaluated.path, "git", "init")
    with chdir(evaluated.path), Repo.init() as repository:
        repository.add(["data/teams/gated", "data/teams/open", "data/results/gated/metrics.json"])
        commit_all(evaluated.path)
        commit = repository.experiments.save(name="low-loss")
    shutil.rmtree(teams / "gated")
    (teams / "open").rename(teams / "gated")
    digest = layout.compute_digest(teams)

    origin = {"commit": commit, "has_uncommitted_changes": False, "experiment": "low-loss"}
    assert export_manifest(evaluated, "low-loss") == expected | origin
    assert export_manifest(evaluated, "low-loss:open")["weights_sha256"] == hash_weights(teams / "gated")
    assert sorted(path.name for path in (evaluated.path / "data/export").iterdir()) == [
        "low-loss-gated",
        "low-loss-open",
    ]
    assert layout.compute_digest(teams) == digest
    assert "has no round talk" in evaluated.get_error("export", "low-loss:talk")
    assert "or a DVC experiment" in evaluated.get_error("export", "high-loss")
    shutil.rmtree(evaluated.path / ".dvc/cache")
    assert "is not in DVC's cache" in evaluated.get_error("export", "low-loss")
