"""Format version 1 compatibility: files written by f9c9e16 load and reproduce their recorded outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import pipeline
from pipeline.config.schema import AdvantageParams
from pipeline.storage.advantages import read_rollouts_with_targets
from pipeline.storage.rollouts import read_rollouts
from pipeline.storage.teams import read_history, read_team, save_team
from pipeline.training.advantages import apply_baseline, compute_targets
from pipeline.training.unroll import evaluate_actions
from pipeline.trees import concatenate_trees, index_tree
from tests.helpers import CPU, ROUND_STAGES, TINY, create_round

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/version_1"
BATCH_STEPS = 10**6  # more than any case stores, so each case loads as one batch
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def list_cases(entry_name):
    """Return the names of the cases whose directory contains `entry_name`."""
    cases = sorted(path.parent.name for path in FIXTURE_DIRECTORY.glob(f"*/{entry_name}"))
    assert cases, f"no case in {FIXTURE_DIRECTORY} contains {entry_name}"
    return cases


def read_episodes(case):
    return json.loads((FIXTURE_DIRECTORY / case / "recording.json").read_bytes())["episodes"]


@pytest.mark.parametrize("case", list_cases("recording.json"))
def test_loaded_team_reproduces_recorded_actions_and_groups(case):
    team = pipeline.load_team(FIXTURE_DIRECTORY / case / "team", greedy=True)
    for episode in read_episodes(case):
        team.reset()
        for step in episode:
            actions = team.act(step["observations"], step["infos"])
            assert team.groups == step["groups"]
            assert actions.keys() == step["actions"].keys()
            for agent, expected_action in step["actions"].items():
                np.testing.assert_allclose(actions[agent], expected_action, **TOLERANCE)


@pytest.mark.parametrize("case", list_cases("rollouts"))
def test_recomputed_log_prob_and_value_match_rollouts(case):
    team = read_team(FIXTURE_DIRECTORY / case / "team", CPU)
    (segment,) = read_rollouts(FIXTURE_DIRECTORY / case / "rollouts", team.config.spec, "groups", BATCH_STEPS, CPU)
    assert 0 < segment.traffic.sent.sum() < segment.active.sum()
    log_prob, value = evaluate_actions(team, segment)
    assert_close(log_prob[segment.active], segment.log_prob[segment.active], **TOLERANCE)
    observed = segment.active | segment.continues  # includes final_value
    assert_close(value[observed], segment.value[observed], **TOLERANCE)


@pytest.mark.parametrize("case", list_cases("advantages"))
def test_recomputed_advantages_match_stored_advantages(case):
    directory = FIXTURE_DIRECTORY / case
    spec = read_team(directory / "team", CPU).config.spec
    values = json.loads((directory / "advantage_params.json").read_bytes())
    ((segment, expected),) = read_rollouts_with_targets(
        directory / "rollouts", directory / "advantages", spec, "groups", BATCH_STEPS, CPU
    )
    assert values.pop("step_cost") == 0
    step_count = len(segment.reward) - 1
    length, params, parts = values.pop("fragment") or step_count, AdvantageParams(**values), []
    for start in range(0, step_count, length):  # a fragment of version 1 is a segment
        part = index_tree(segment, slice(start, start + length + 1))
        targets = apply_baseline(compute_targets(part, part.log_prob, part.value, params), part, params)
        parts.append(index_tree(targets, slice(-1)))
    active = segment.active[:-1]
    assert_close(
        index_tree(concatenate_trees(parts), active), index_tree(index_tree(expected, slice(-1)), active), **TOLERANCE
    )


@pytest.mark.parametrize("case", list_cases("team"))
def test_migrated_team_saves_as_version_2_and_reloads(case, tmp_path):
    directory = FIXTURE_DIRECTORY / case / "team"
    team, history = read_team(directory, CPU), read_history(directory)
    save_team(team, history, tmp_path)
    assert json.loads((tmp_path / "team.json").read_bytes())["version"] == 2
    reloaded = read_team(tmp_path, CPU)
    assert (reloaded.config, reloaded.encoder.vocabulary.ids) == (team.config, team.encoder.vocabulary.ids)
    assert_close(reloaded.state_dict(), team.state_dict(), atol=0, rtol=0)
    assert read_history(tmp_path) == history


@pytest.mark.parametrize(("case", "gate"), [("mean_imagination", "random"), ("lstm_sequential", "learned")])
def test_migrated_team_trains_on_in_a_round(case, gate, project):
    source = FIXTURE_DIRECTORY / case / "team"
    env = json.loads((source / "provenance.json").read_bytes())["stages"][0]["params"]["env"]
    rounds = {"old": create_round(), "new": create_round("old", gate, steps=400)}
    train = {"num_envs": 8, "model": {"first_steps": 2, "steps": 1}}
    project.configure(TINY, env=env, rounds=rounds, train=train)
    shutil.copytree(source, project.path / "data/teams/old")
    project.run_round("new", ROUND_STAGES[:-1])
    old, new = project.read_team("old"), project.read_team("new")
    assert new.training_steps >= old.training_steps + 400
    assert not torch.equal(new.core.gru.weight_ih, old.core.gru.weight_ih)
    assert len(read_history(project.path / "data/teams/new")) > len(read_history(source))


@pytest.mark.parametrize("case", list_cases("export"))
@pytest.mark.parametrize("version", [1, 2])
def test_export_reproduces_recorded_actions_and_initiators(case, version, project):
    directory = FIXTURE_DIRECTORY / case / "export"
    manifest = json.loads((directory / "manifest.json").read_bytes())
    if version == 2:  # a new export of the same team keeps every entry of the old manifest
        directory, expected = project.path / "export", manifest | {"version": 2}
        project.run("export", str(FIXTURE_DIRECTORY / case / "team"), "--out", "export")
        manifest = json.loads((directory / "manifest.json").read_bytes())
        assert {key: manifest[key] for key in expected} == expected
    assert (manifest["version"], manifest["groups"]["schedule"]) == (version, "sequential")
    sessions = {name: onnxruntime.InferenceSession(directory / name) for name in manifest["graphs"]}

    def create_input(graph_name, input_name, fill_value=0):
        declaration = manifest["graphs"][graph_name]["inputs"][input_name]
        return np.full(declaration["shape"], fill_value, declaration["dtype"])

    def run_graph(graph_name, **inputs):
        """Run one graph, with zeros for each input that `inputs` omits."""
        defaults = {name: create_input(graph_name, name) for name in manifest["graphs"][graph_name]["inputs"]}
        return sessions[graph_name].run(None, defaults | inputs)

    for episode in read_episodes(case):
        memories = {agent: create_input("think.onnx", "memory") for agent in manifest["roster"]["agents"]}
        for step in episode:
            thoughts, messages, initiators = {}, {}, []
            for agent, observation in step["observations"].items():
                inputs = {"memory": memories[agent], "observation": np.float32([observation])}
                thoughts[agent], messages[agent], gain, _ = run_graph("think.onnx", **inputs)
                if gain[0] > manifest["initiator"]["threshold"]:
                    initiators.append(agent)
            assert initiators == [group[0] for group in step["groups"]]

            integrated = {agent: np.zeros_like(message) for agent, message in messages.items()}
            for group in step["groups"]:
                inputs = {name: create_input("integrate.onnx", name) for name in ("messages", "present")}
                inputs["messages"][0, : len(group)] = [messages[agent][0] for agent in group]
                inputs["present"][0, : len(group)] = True
                (outputs,) = run_graph("integrate.onnx", **inputs)
                for index, agent in enumerate(group):
                    messages[agent] = integrated[agent] = outputs[:, index]

            for agent, expected_action in step["actions"].items():
                inputs = {"thought": thoughts[agent], "integrated": integrated[agent], "memory": memories[agent]}
                _, action, memories[agent] = run_graph(
                    "act.onnx", mask=create_input("act.onnx", "mask", True), **inputs
                )
                np.testing.assert_allclose(action[0], expected_action, **TOLERANCE)
