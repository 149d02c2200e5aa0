"""The examples of the manual, run as they are written."""

import re
import runpy
import shlex
import sys
from contextlib import chdir

from ruamel.yaml import YAML

from benchmarks.tables import rewrite_tables
from pipeline.config.presets import merge_values, read_preset
from pipeline.config.schema import TrainParams
from pipeline.config.upgrade import DELETED_INITIATOR_KEYS, REPLACED_KEYS
from pipeline.tasks.speaker_listener import create_env
from tests import document_params
from tests.helpers import ROOT, ROUND_STAGES, create_round
from tests.shell import run_command


def list_code_blocks(page):
    """Return the language and the text of each block."""
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def save_script(project, source):
    """The file's name is in the comment on the first line."""
    (project.path / source.split()[1]).write_text(source)


def run_shortened_pipeline(project):
    """Stands for `dvc repro`, which test_installation.py runs in a new project."""
    values = YAML(typ="safe").load(project.path / "params.yaml")
    assert values["rounds"]["gated"]["budget"] == "auto" and TrainParams(**values["train"]) == TrainParams()
    rounds = {"silent": {"steps": 2500}, "open": {"steps": 25_000}, "gated": {"steps": 10_000}}
    project.configure(merge_values(values, {"rounds": rounds}), evaluate={"episodes": 50}, workers=1)
    project.repro()


def run_tutorial_command(project, line):
    """Run one line of a `sh` block, and return its output. Parley's commands run in this process."""
    match shlex.split(line):
        case ["cd", directory]:
            project.path /= directory
        case ["dvc", "repro"]:
            run_shortened_pipeline(project)
        case ["parley", *arguments]:
            return project.run(*arguments)
        case arguments:
            return run_command(project.path, *arguments)


def test_tutorial_leads_from_a_new_project_to_exported_agents_that_communicate(project, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    outputs, yaml = {}, YAML(typ="safe")
    for language, block in list_code_blocks("tutorial.md"):
        if language == "sh":
            outputs |= {line: run_tutorial_command(project, line) for line in block.splitlines()}
        elif language == "yaml":
            project.configure(merge_values(yaml.load(project.path / "params.yaml"), yaml.load(block)))
        else:
            save_script(project, block)
    assert "problems     none" in outputs["parley check"] and "blocked_share" in outputs["dvc metrics show"]
    silent, gated = project.read_metrics("silent"), project.read_metrics("gated")
    scores = {name: control["blocked_share"] for name, control in gated["controls"].items()}
    assert scores["always"] > 0.9 and gated["blocked_share"] > 0.7  # so short a round has not learned when to send
    assert scores["muted"] < 0.4 and silent["blocked_share"] < 0.4
    sent_steps = re.findall(r"^door (\d) message b.* guard (\d)$", outputs["python run_agents.py"], re.MULTILINE)
    assert len({door for door, guarded_door in sent_steps if door == guarded_door}) > 1


def test_logs_example_is_imitated(project):
    blocks = dict(list_code_blocks("logs.md"))
    save_script(project, blocks["python"])
    project.configure(read_preset("quick"), **YAML(typ="safe").load(blocks["yaml"]))
    with chdir(project.path):
        runpy.run_path("write_logs.py")
    assert "300 episodes, 3,000 rows" in project.run("check")
    project.repro()
    assert project.read_metrics("walk")["action_error"] < 0.1


def test_load_team_example_prints_each_broadcast(project, capsys):
    rounds = {"gated": create_round(gate="always", steps=0, budget=1)}
    project.configure(read_preset("speaker_listener"), rounds=rounds, collect={"episodes": 4})
    project.run("initialize")
    project.run_round("gated", ROUND_STAGES[:-1])
    with chdir(project.path):
        exec(dict(list_code_blocks("teams.md"))["python"], {"env": create_env()})
    assert capsys.readouterr().out.count("['speaker_0', 'listener_0']") == 25


def test_results_tables_match_the_recorded_runs():
    with chdir(ROOT):
        page = (ROOT / "docs/results.md").read_text()
        assert page.count("<!-- table:") == 9 and rewrite_tables(page) == page


def test_params_reference_is_current():
    page = document_params.PAGE.read_text()
    assert page == document_params.render_page(), "run `python -m tests.document_params`"
    assert "| `rounds.<name>.budget` | number, `auto` | required | ≥ 0, ≤ 1 | messages per" in page


def test_changelog_names_every_replaced_param():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [key for key in (*REPLACED_KEYS, *DELETED_INITIATOR_KEYS) if f"{key}`" not in changelog] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w ]", "", heading).replace(" ", "-") for heading in headings], page.name
