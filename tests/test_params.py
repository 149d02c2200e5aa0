"""`params.yaml`: validation, presets, upgrades, and files as users type them."""

import json
import shutil
import sys

import pytest
from dvc.utils.serialize import load_yaml

from pipeline.config.loading import load_params, resolve_steps
from pipeline.config.presets import list_presets, read_preset, render_preset
from pipeline.config.schema import Params
from tests.helpers import ROOT, TINY, create_round
from tests.shell import replace_text

VERSION_1_PARAMS = """
env: {id: predator_prey, source: data/none}
rounds:
  open: {start: scratch, gate: random, cycles: 160, budget: 0.5, env_options: {}, logs: data/none}
groups: {reach: null}
channel: {message_size: 32}
initiator: {talk_cost: 0.005, episodes: 1024}
train: {episodes: 256, max_steps: null, belief: 1.0}
"""


@pytest.fixture
def params_file(project):
    (project.path / "params.yaml").write_bytes(render_preset("smoke"))
    return project.path / "params.yaml"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"lrr": 0.1}}, "train.lrr is unknown: did you mean lr?"),
        ({"evalute": {}}, "evalute is unknown: did you mean evaluate?"),
        ({"rounds": {"open": {"stesp": 1}}}, "rounds.open.stesp is unknown: did you mean steps?"),
        ({"collect": {"episodes": -3}}, "collect.episodes: should be greater than or equal to 1, not -3"),
        ({"collect": {"episodes": 1e9}}, "collect.episodes: should be less than or equal to 1000000"),
        ({"collect": {"episodes": True}}, "collect.episodes: should be a number"),
        ({"train": {"lr": "0,01"}}, "train.lr: should be a valid number"),
        ({"train": {"optimizer": "adamw"}}, "train.optimizer: should be 'muon', 'adam' or 'rmsprop', not 'adamw'"),
        ({"train": 3}, "train should hold keys and values"),
        ({"device": "gpu"}, "device: should be auto, cpu, cuda or cuda:N, not 'gpu'"),
        ({"rounds": {"gated": {"start": "opne"}}}, "rounds.gated.start: 'opne' is no earlier round; use scratch or"),
        ({"rounds": {"open": {"start": "gated"}}}, "rounds.open.start: 'gated' is no earlier round"),
        ({"rounds": {"../up": create_round()}}, "rounds: rename '../up'"),
        ({"rounds": {"new": {"start": "open"}}}, "rounds.new.gate is missing"),
        ({"rounds": {"gated": {"budget": 0}}}, "rounds.gated.budget: gate: learned requires more than 0"),
        ({"rounds": {"open": {"steps": None}}}, "rounds.open.steps: null requires gate: never"),
        ({"channel": {"kind": "mean", "initial_state": "random"}}, "channel.initial_state: random requires kind: lstm"),
        ({"rounds": {"open": {"env_options": {"sise": 3}}}}, "open.env_options.sise is unknown: did you mean size?"),
        ({"evaluate": {"env_options": {"agents": 0}}}, "evaluate.env_options.agents: should be greater"),
        ({"evaluate": {"env_options": {"vision": 2}}}, "evaluate.env_options changes the observations"),
        ({"env": {"id": "nowhere:make"}}, "env.id: cannot import nowhere:make"),
        ({"env": {"source": "absent"}}, "env.source: there is no file or directory 'absent'"),
        ({"env": {"source": ""}}, "env.source: '' contains the pipeline's outputs"),
        ({"rounds": {"open": {"logs": ".."}}}, "rounds.open.logs: '..' contains the pipeline's outputs"),
    ],
)
def test_validate_names_the_key_and_the_correction(project, changes, message):
    project.configure("smoke", **changes)
    assert message in project.get_error("validate")
    assert not (project.path / "data").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": {"id": "predator_pray"}}, "env.id: predator_pray is unknown: did you mean predator_prey?"),
        ({"env": {"id": "secret", "options": {"agent": 3}}}, "env.options.agent is unknown: did you mean agents?"),
        ({"env": {"id": "tasks/rescue.py:Rescue"}}, "name the module, not its file: tasks.rescue:Rescue"),
        ({"env": {"options": {"size": 4, "agents": 16}}}, "16 agents and the prey"),
        ({"channel": {"range": 2}}, "channel.range requires"),
        (
            {"env": {"id": "gymnasium:make", "options": {"id": "FrozenLake-v1", "is_slippery": "no"}}},
            "env.options.is_slippery: YAML reads no as text; write false",
        ),
    ],
)
def test_initialize_names_what_the_environment_rejects(project, changes, message):
    project.configure(TINY, **changes)
    assert message in project.get_error("initialize")


def test_version_1_params_give_the_upgrade_steps(project):
    (project.path / "params.yaml").write_text(VERSION_1_PARAMS)
    error = project.get_error("validate")
    keys = ["rounds.open.cycles", "groups.reach", "channel.message_size", "initiator.talk_cost", "train.belief"]
    assert "is from Parley 0.1" in error and all(key in error for key in keys)


@pytest.mark.parametrize("name", list_presets())
def test_preset_sets_only_the_task_and_the_rounds_and_its_file_has_every_key(project, name):
    values = read_preset(name)
    architecture = {"atoc": {"channel", "groups", "team", "initiator"}, "imagination": {"imagination"}}
    architecture |= {"kilobot": {"channel"}, "water_linked_m64": {"channel"}}
    assert set(values) - {"evaluate"} == {"env", "rounds"} | architecture.get(name, set())
    assert set(values.get("evaluate", {})) <= {"env_options"}
    project.run("preset", name)
    params = load_params(project.path / "params.yaml")
    assert params == resolve_steps(Params.model_validate(values))
    assert params.model_dump(exclude_unset=True) == params.model_dump()

    totals = {"scratch": 0}
    for key, round_ in params.rounds.items():
        totals[key] = totals[round_.start] + round_.steps
    assert totals["silent"] == max(totals.values())
    if name == "ablation":
        assert totals["always"] == totals["random"] == totals["gated"]


def test_checked_in_params_are_valid_and_have_every_key():
    params = load_params(ROOT / "params.yaml")
    assert params.model_dump(exclude_unset=True) == params.model_dump()


def test_preset_keeps_every_edited_file(project):
    for text in ("seed: 1", "seed: 2"):
        (project.path / "params.yaml").write_text(text)
        project.run("preset", "ablation")
    project.run("preset", "smoke")
    assert sorted(path.read_text() for path in project.path.glob("*.bak")) == ["seed: 1", "seed: 2"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1e-06", 1e-6), ("1E-6", 1e-6), ("0.000001", 1e-6), (".5", 0.5), ("+2", 2), ("010", 10), ("1_000", 1000)],
)
def test_parley_and_dvc_read_the_same_number(params_file, text, expected):
    replace_text(params_file, "temperature: 1.0", f"temperature: {text}")
    params_file.write_text(params_file.read_text(), encoding="utf-8-sig", newline="\r\n")
    values = load_yaml(params_file)
    assert load_params(params_file).train.temperature == values["train"]["temperature"] == expected
    assert load_params(params_file) == resolve_steps(Params.model_validate(values))


def test_anchors_merge_keys_and_empty_mappings_are_read(params_file):
    params_file.write_text(
        "rounds:\n  first: &round {start: scratch, gate: never, steps: 5, budget: 0, logs: data/none, env_options: }\n"
        "  second: {<<: *round, steps: 6}\nenv: {options: {date: 2024-01-02}}"
    )
    rounds = load_params(params_file).rounds
    assert rounds["second"] == rounds["first"].model_copy(update={"steps": 6}) and rounds["first"].env_options == {}


def create_alias_chain(template):
    links = (f"a{level + 1}: &a{level + 1} " + template.format(", ".join([f"*a{level}"] * 9)) for level in range(9))
    return "\n".join(["a0: &a0 {key: 1}", *links, "seed: *a9"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seed: 0", "seed:\xa00", r"YAML does not read '\xa0' as a space"),
        ("\n  width: 64", "\n\xa0\xa0width: 64", r"YAML does not read '\xa0' as a space"),
        ("\n  width: 64", "\n\twidth: 64", "params.yaml, line"),
        ("seed: 0", "seed:0", "params.yaml, line"),
        ("seed: 0", "seed: 0\nseed: 2", 'duplicate key "seed"'),
        ("  gated:", "  2:", "rounds.2: YAML does not read this name as text"),
        ("  gated:", "  Gated:", "rename 'Gated'"),
        ("max_steps: null", "max_steps: None", "env.max_steps: should be a valid integer"),
        ("temperature: 1.0", "temperature: 10%", "train.temperature: should be a valid number"),
        ("device: auto", "device: “auto”", "device: should be auto"),
        ("  segment_length: 20", "", "train.segment_length is missing: add it"),
        ("size: 4", "size: 2024-13-45", "line 7: invalid timestamp: month must be in 1..12"),
        ("size: 4", "size: !!int abc", "line 7: invalid int"),
        ("size: 4", "size: !!bool abc", "line 7: invalid bool"),
        ("size: 4", "size: !!timestamp abc", "line 7: "),
        ("size: 4", "size: !!python/name:os.getcwd", "line 7: could not determine a constructor"),
        ("size: 4", "? [{a: 1}]\n    : 4", "params.yaml, line"),
        ("size: 4", "size: " + "9" * 5000, "line 7: invalid int"),
        ("size: 4", "size: " + "[" * 1000 + "]" * 1000, "exceeds 20 levels"),
        ("size: 4", "size: &cycle [*cycle]", "exceeds 20 levels"),
        ("seed: 0", create_alias_chain("[{}]"), "or 100,000 values"),
        ("seed: 0", create_alias_chain("{{<<: [{}]}}"), "or 100,000 values"),
        ("seed: 0", "seed: " + "x" * 10**4, "seed: should be a valid integer"),
        ("seed: 0", "seed: " + "x" * 10**6, "exceeds 262,144 bytes"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_malformed_yaml_gives_one_short_line(project, params_file, old, new, cause):
    shutil.copy(ROOT / "dvc.yaml", project.path)
    replace_text(params_file, old, new)
    assert cause in (error := project.get_error("validate")) and len(error) < 300


def test_unreadable_params_give_one_line(project, params_file):
    params_file.write_text(params_file.read_text(), encoding="utf-16")
    assert "UTF-8" in project.get_error("validate")
    params_file.unlink()
    assert "params.yaml is missing" in project.get_error("validate")
    params_file.mkdir()
    assert "cannot access params.yaml" in project.get_error("validate")


USER_MODULES = {
    "tracked_factory.py": (
        "import gymnasium, importlib, tracked_editable\n"
        "importlib.import_module('tracked_' + 'dynamic')\n"
        "gymnasium.register('Tracked-v0', 'tracked_package.lake:Lake')\n"
    ),
    "tracked_dynamic.py": "",
    "tracked_package/__init__.py": "",
    "tracked_package/lake.py": (
        "from gymnasium.envs.toy_text import FrozenLakeEnv\n"
        "class Lake(FrozenLakeEnv):\n"
        "    def step(self, action):\n"
        "        from . import rewards\n"
    ),
    "tracked_package/rewards.py": "import tracked_namespace.constants",
    "tracked_namespace/constants.py": "",
}


def test_validate_finds_registered_dynamic_deferred_and_external_modules(project, tmp_path_factory, monkeypatch):
    external = tmp_path_factory.mktemp("external") / "tracked_editable.py"
    for name, text in (USER_MODULES | {"tracked_package/unused.py": "", external: ""}).items():
        (project.path / name).parent.mkdir(exist_ok=True)
        (project.path / name).write_text(text)
    monkeypatch.setattr(sys, "path", [str(external.parent), *sys.path])
    project.configure(TINY, env={"id": "gymnasium:make", "options": {"id": "tracked_factory:Tracked-v0"}})
    project.run("validate")
    files = json.loads((project.path / "data/modules.json").read_text())
    assert {file for file in files if "tracked_" in file} == {*USER_MODULES, str(external)}
    assert not [file for file in files if "gymnasium" in file or file.startswith(str(ROOT / "pipeline"))]
