"""A round starts from a colleague's team directory."""

import shutil

import pytest
import torch

from pipeline.storage import layout
from pipeline.storage.teams import read_team
from tests.helpers import CPU, SHORT_RUN, Project, create_round


@pytest.fixture
def project(tmp_path, finished):
    """A project beside the directory `colleague`, which holds a trained team."""
    shutil.copytree(finished.path / "data/teams/open", tmp_path / "colleague")
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project")


def configure_start(project, start, gate="always", steps=0, **changes):
    project.configure(SHORT_RUN, rounds={"tuned": create_round(start, gate, steps)}, **changes)


def read_copy(project, start):
    return read_team(project.path / layout.get_start_directory(start), CPU)


@pytest.mark.parametrize("start", ["../colleague", "teams/colleague", "colleague", "{root}/colleague"])
def test_copy_has_the_weights_of_the_source_and_the_radio_of_params(project, start):
    source, start = project.path.parent / "colleague", start.format(root=project.path.parent)
    if not (project.path / start).exists():
        shutil.copytree(source, project.path / start)
    configure_start(project, start, channel={"drop": 0.3, "delay_steps": [0, 1]})
    project.run("validate")
    project.run("validate")
    team = read_copy(project, start)
    assert (team.config.channel.drop, team.config.channel.delay_steps) == (0.3, [0, 1])
    torch.testing.assert_close(team.state_dict(), read_team(source, CPU).state_dict())


def test_team_adapts_to_a_smaller_payload_and_its_source_is_unchanged(project):
    source = project.path.parent / "colleague"
    digest = layout.compute_digest(source)
    configure_start(project, "../colleague", steps=8000, channel={"message_bits": 12})
    project.repro(report=False)
    metrics = project.read_metrics("tuned")
    assert metrics["about"]["message_bits"] == 12
    assert metrics["ci95"]["return"][0] > metrics["controls"]["swapped"]["ci95"]["return"][1]
    assert metrics["training_steps"] > 16_000 and layout.compute_digest(source) == digest


def test_dependency_changes_with_the_source_and_only_then(project, finished):
    configure_start(project, "../colleague")
    digests = []
    for name in ("open", "open", "gated"):
        shutil.copytree(finished.path / "data/teams" / name, project.path.parent / "colleague", dirs_exist_ok=True)
        project.run("validate")
        digests.append(layout.compute_digest(project.path / "data/colleague"))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("start", "changes", "message"),
    [
        ("../absent", {}, "start: there is no file or directory '../absent'"),
        ("colleague", {}, "start: 'colleague' is no earlier round"),
        ("../project/../../{name}/colleague", {}, "give the path {root}/colleague"),
        ("../colleague", {"channel": {"protocol": "groups"}}, "set channel.protocol: broadcast"),
        ("../colleague", {"channel": {"message_bits": 8}, "gate": "learned"}, "has message_bits: 32"),
        ("../colleague", {"env": {"id": "spread"}}, "../colleague does not fit the environment"),
    ],
)
def test_unusable_start_is_refused_by_validate(project, start, changes, message):
    names = {"root": project.path.parent, "name": project.path.parent.name}
    configure_start(project, start.format(**names), **changes)
    assert message.format(**names) in project.get_error("validate")


def test_copy_replaces_no_other_team(project, finished):
    shutil.copytree(finished.path / "data/teams/gated", own := project.path / "data/colleague")
    configure_start(project, "../colleague")
    assert "its copy cannot be kept in data/colleague" in project.get_error("validate")
    assert read_team(own, CPU).config.gate == "threshold"
