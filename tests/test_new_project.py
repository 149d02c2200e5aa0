"""The files that `parley new` writes. The tutorial's test in test_docs.py trains its example task."""

import json
import tomllib

import pytest

from pipeline import starter
from tests.helpers import ROOT


def read_dependencies(project):
    return tomllib.loads((project.path / "pyproject.toml").read_text())["project"]["dependencies"]


def test_a_preset_adds_its_extra_and_the_users_files_are_kept(project):
    for name in ("README.md", "example_task.py"):
        (project.path / name).write_text("mine")
    assert "example_task.py exists already" in project.get_error("new", ".")
    assert "README.md" in project.run("new", ".", "--preset", "rware_tiny")
    assert {(project.path / name).read_text() for name in ("README.md", "example_task.py")} == {"mine"}
    assert read_dependencies(project) == [f"parley-marl[onnx,rware] @ {ROOT.as_uri()}"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"url": "file:///a.git", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, "git+file:///a.git@1f"),
        ({"url": "file:///a.whl", "archive_info": {"hashes": {"sha256": "2e"}}}, "file:///a.whl#sha256=2e"),
        ({"url": "file:///a", "dir_info": {}, "subdirectory": "b"}, "file:///a#subdirectory=b"),
        (None, None),
    ],
)
def test_an_installed_parley_is_pinned_to_its_source_or_omitted(project, monkeypatch, record, expected):
    (metadata := project.path / "site/parley_marl-0.1.0.dist-info").mkdir(parents=True)
    if record:
        (metadata / "direct_url.json").write_text(json.dumps(record))
    monkeypatch.setattr(starter, "CHECKOUT", metadata.parent)
    project.run("new", ".")
    assert read_dependencies(project) == ([f"parley-marl[onnx] @ {expected}"] if expected else [])
