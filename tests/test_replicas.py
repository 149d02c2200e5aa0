"""Training in several processes: equal to one process on the same data, repeatable, and safe when a follower fails."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from pipeline.config.presets import merge_values, read_preset
from pipeline.config.schema import Params, TrainParams
from pipeline.envs.registry import create_vector_env
from pipeline.errors import ParleyError
from pipeline.models.team import Team, TeamConfig
from pipeline.tasks.secret import Secret
from pipeline.training import hardware
from pipeline.training.learner import Learner
from pipeline.training.trainer import Trainer, TrainingData
from pipeline.trees import index_tree
from pipeline.workers.replicas import open_replicas
from tests.helpers import SHORT_RUN, TINY, create_env, create_team
from tests.test_learner import create_batch


class ThreadReplicas:
    """Two threads that share one team."""

    def __init__(self):
        self.barrier, self.values = threading.Barrier(2, timeout=60), [None, None]

    def reduce_values(self, value, combine):
        index = self.barrier.wait()
        self.values[index] = value
        if self.barrier.wait() == 0:
            self.result = combine(self.values)
        self.barrier.wait()
        return self.result


class FailingFollower(Secret):
    def step(self, actions):
        if multiprocessing.current_process().name.startswith("SpawnProcess"):
            raise KeyError("missing sensor")
        return super().step(actions)


@pytest.fixture
def replicate_small_rounds(monkeypatch):
    monkeypatch.setattr(hardware, "MIN_REPLICATED_WORK", 1)
    monkeypatch.setattr(hardware, "MIN_REPLICA_SIZE", 1)


def create_settings(values):
    params = Params.model_validate(values)
    vector_env = create_vector_env(params.env)
    torch.manual_seed(0)
    return params, Team(TeamConfig.create(vector_env, params)), vector_env


def train_replicated(callback=lambda replicas, iteration, metrics: None, **changes):
    params, team, vector_env = create_settings(merge_values(TINY, changes))
    team.set_gate("threshold", gain="regret")
    with open_replicas(params, params.get_round("talk"), team, vector_env, 1000) as replicas:
        trainer = Trainer(team, vector_env, params.train, params.advantages, 0.5, 0, replicas=replicas)
        trainer.run(TrainingData(1000), [partial(callback, replicas)])
    assert not any(process.is_alive() for process in replicas.processes)
    return trainer


def test_update_of_two_replicas_equals_that_of_one_on_all_environments():
    vector_env = create_env("traffic_junction")
    team = create_team(vector_env, gate="random")
    rollout, targets = create_batch(team, vector_env, episode_count=10)
    params = TrainParams(minibatches=2, prediction=0, optimizer="rmsprop", lr=1e-4)
    whole, shared, replicas = deepcopy(team), deepcopy(team), ThreadReplicas()
    Learner(whole, params).update_weights(rollout, targets)
    learner = Learner(shared, params)

    def update_share(envs):
        rows, share_targets = index_tree((rollout[:4], targets), (slice(None), envs))
        learner.update_weights(type(rollout)(*rows, index_tree(rollout.carry, envs), {}), share_targets, replicas)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(update_share, [slice(4), slice(4, 10)]))
    assert not whole.core.mix.weight.equal(team.core.mix.weight)
    assert_close(shared.state_dict(), whole.state_dict(), atol=2e-5, rtol=1e-3)


def test_replicated_stages_learn_when_to_send(project, replicate_small_rounds):
    project.configure(SHORT_RUN, rounds={name: SHORT_RUN["rounds"][name] for name in ("open", "gated")})
    project.run_all_rounds()
    metrics = project.read_metrics("gated")
    assert metrics["return"] > 2.7 and metrics["controls"]["muted"]["return"] < 2.2
    assert metrics["message_rate"] < 0.25 and 14_000 <= metrics["training_steps"] < 15_000


def test_killed_follower_is_replaced_with_an_identical_result(replicate_small_rounds):
    def kill_follower(replicas, iteration, metrics):
        if iteration == 1:
            replicas.processes[0].kill()

    expected, actual = train_replicated(), train_replicated(kill_follower)
    assert actual.reports == expected.reports and len(actual.reports) > 3
    assert_close(actual.get_state()[0], expected.get_state()[0], atol=0, rtol=0)
    assert expected.reports[0]["training_steps"] > 32 * 4  # more than the leader's share


def test_exception_in_a_follower_is_one_line_with_its_location(replicate_small_rounds):
    with pytest.raises(ParleyError, match=r"KeyError\('missing sensor'\) in .*test_replicas.py, line \d+$"):
        train_replicated(env={"id": "tests.test_replicas:FailingFollower"})


@pytest.mark.parametrize(
    ("changes", "step_count", "expected"),
    [
        ({}, 600_000, 2),
        ({}, 10_000, 1),
        ({"workers": 1}, 600_000, 1),
        ({"workers": 4}, 600_000, 4),
        ({"workers": 64}, 600_000, 8),
        ({"train": {"num_envs": 8}}, 600_000, 1),
        ({"engine": "processes"}, 600_000, 1),
        ({"channel": {"protocol": "groups"}}, 600_000, 1),
    ],
)
def test_only_long_rounds_with_large_batches_are_replicated(changes, step_count, expected):
    params, team, vector_env = create_settings(merge_values(read_preset("quick"), changes))
    team.set_gate("random")
    assert hardware.compute_replica_count(params, team, vector_env, step_count) == expected
