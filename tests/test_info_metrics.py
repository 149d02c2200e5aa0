"""Metrics from `info`, and `env.score`."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import vmas

from pipeline.config.schema import EnvParams
from pipeline.envs.adapters.info_metrics import MAX_INFO_KEYS
from pipeline.envs.registry import create_vector_env
from pipeline.errors import ParleyError
from tests.foreign import Reporter, TupleTeam
from tests.helpers import TINY, create_env, create_round, create_team, create_trainer, run_iterations
from tests.test_adapters import list_seeds, run_policy, wrap_factory

OWN_NAMES = {"return", "team_return", "steps", "agent_steps", "reward"}


def measure_infos(create_infos, **params):
    metrics = run_policy(wrap_factory(partial(Reporter, create_infos), **params), 1)
    return {name: float(values) for name, values in metrics.items() if name not in OWN_NAMES}


def test_a_metric_is_the_mean_of_each_agents_last_value_by_team_and_role():
    def create_infos(env):
        infos = {"scout_0": {"fuel": 10 * env.time, "found": True}, "runner_0": {"fuel": np.float32(2)}}
        return infos | ({"scout_1": {"fuel": np.array([5])}, "early": 1} if env.time == 1 else {"score": 4})

    roles = {"fuel/scout": 12.5, "fuel/runner": 2, "found/scout": 1}
    assert measure_infos(create_infos) == {"fuel": 9, "found": 1, "score": 4} | roles
    assert measure_infos(create_infos, max_steps=1)["fuel/scout"] == 7.5


def test_a_gymnasium_info_holds_the_teams_values_or_one_for_each_agent():
    class Team(TupleTeam):
        def step(self, action):
            return *super().step(action)[:4], {"time": self.time, "loads": [1, 2, 6], "pair": [1, 2]}

    metrics = run_policy(wrap_factory(Team), 8)
    assert set(metrics) - OWN_NAMES == {"time", "loads"}
    assert metrics["time"].equal(metrics["steps"]) and (metrics["loads"] == 3).all()


def test_vmas_infos_equal_those_of_the_bare_environment():
    metrics = run_policy(create_env("vmas:make_env", scenario="balance", max_steps=2), 3)
    env = vmas.make_env("balance", num_envs=3)
    env.reset(seed=list_seeds(1)[0])
    infos = [env.step([torch.ones(3, 2)] * 3)[3] for _ in range(2)][-1]
    assert metrics["pos_rew"].tolist() == pytest.approx(infos[0]["pos_rew"].tolist()) and metrics["pos_rew"].any()


def test_odd_values_are_ignored_and_reserved_keys_are_renamed():
    odd = {"text": "3", "none": None, "nested": {"a": 1}, "ragged": [[1], [1, 2]], "huge": 10**400, 7: 1}
    odd |= {"nan": math.nan, "inf": -math.inf, "large": 1e300, "image": np.ones((3, 3)), "function": print}
    reserved = {"steps": 1, "return": 2, "episodes": 3, "action_loss": 4, "a/b c": 5, "success": 80, "": 6}
    expected = {"info_steps": 1, "info_return": 2, "info_episodes": 3, "info_action_loss": 4, "a_b_c": 5}
    metrics = measure_infos(lambda env: odd | reserved | {"scout_0": "text", "runner_0": None})
    assert metrics == expected | {"success": 80, "info_": 6}


def test_the_number_of_keys_is_bounded_but_includes_the_score():
    metrics = measure_infos(lambda env: {f"item_{index}": 1 for index in range(999)}, score="item_998")
    assert len(metrics) == MAX_INFO_KEYS + 1 and metrics["item_998"] == 1


def test_a_missing_or_nan_value_counts_as_zero_in_evaluation_and_training():
    create = partial(Reporter, lambda env: [{}, {"won": math.nan}, {"won": 1}][env.seed % 3])
    vector_env = wrap_factory(create, score="won")
    assert run_policy(vector_env, 12)["won"].tolist() == [seed % 3 == 2 for seed in list_seeds(12)]
    assert vector_env.env.info_metrics.incomplete_names == {"won"}
    (report,) = run_iterations(create_trainer(create_team(vector_env), vector_env), 1)
    assert 0.15 < report["won"] < 0.5


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, ("steps", True)),
        ({"score": "steps"}, ("steps", True)),
        ({"score": "success"}, ("success", False)),
        ({"score_direction": "maximize"}, ("steps", False)),
        ({"score": "return", "score_direction": "minimize"}, ("return", True)),
    ],
)
def test_params_override_the_tasks_score_and_direction(params, expected):
    env = create_vector_env(EnvParams(id="predator_prey", **params)).env
    assert (env.score, env.lower_is_better) == expected


@pytest.mark.parametrize(
    ("name", "score", "message"),
    [
        ("tests.foreign:Reporter", "distanse", "distanse is unknown.*distance"),
        ("secret", "team_retrun", "team_retrun is unknown.*team_return"),
        ("secret", "agent_steps", "agent_steps is unknown"),
    ],
)
def test_an_unknown_score_is_refused_by_the_probe_of_initialize(name, score, message):
    with pytest.raises(ParleyError, match=f"env.score.*{message}"):
        create_vector_env(EnvParams(id=name, score=score)).probe_episode(torch.Generator())


def test_an_info_value_is_logged_evaluated_and_reported_as_the_score(project):
    env = {"id": "tests.foreign:Reporter", "score": "distance", "score_direction": "minimize"}
    sizes = {"train": {"num_envs": 8}, "collect": {"episodes": 4}, "evaluate": {"episodes": 20}}
    project.configure(TINY, env=env, rounds={"talk": create_round(steps=40)}, **sizes)
    project.repro()
    metrics = project.read_metrics("talk")
    low, high = metrics["ci95"]["distance/runner"]
    assert low < metrics["distance"] < high and metrics["about"]["lower_is_better"]
    assert "distance/runner" in (project.path / "data/results/talk/learning.csv").read_text()
    assert "distance" in (project.path / "data/report/index.html").read_text()
