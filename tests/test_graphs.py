"""Iterations that are replayed from a CUDA graph equal eager ones. Without a GPU, a tape replaces the graph."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from pipeline.errors import ParleyError
from pipeline.tasks.secret import Secret
from pipeline.training import cuda_graphs
from pipeline.training import trainer as trainer_module
from tests.helpers import TINY, create_env, create_team, create_trainer, run_iterations
from tests.tape import TapeRecorder

BOUNDARY_PERIOD = 3
TRAIN = {"num_envs": 6, "segment_length": 4, "minibatches": 2, "lr": 0.001}
LOSSY = {"delay_steps": [0, 2], "drop": 0.2, "max_senders": 2}
GRID = "predator_prey", {"size": 3, "agents": 3, "max_steps": 5}
CASES = {
    "never": (*GRID, "never", {"channel": {"protocol": "groups"}}, {}),
    "random": (*GRID, "random", {}, {"advantages": {"estimator": "vtrace"}}),
    "learned": (*GRID, "threshold", {}, {}),
    "lossy": ("secret", {"agents": 4}, "threshold", {"channel": LOSSY}, {"optimizer": "adam"}),
    "navigation": ("navigation", {"agents": 6, "max_steps": 3}, "threshold", {"team": {"memory": False}}, {}),
    "junction": ("traffic_junction", {}, "random", {"team": {"core": "gru"}, "channel": {"kind": "mean"}}, {}),
    "continuous": ("spread", {"max_steps": 3, "continuous": True}, "always", {"channel": {"range": 1.0}}, {}),
}
GPU_CASES = {
    "lstm": ("secret", {}, "random", {"channel": {"kind": "lstm", "drop": 0.3}}, {}),
    "relay": ("secret", {}, "random", {"channel": {"kind": "relay", "message_bits": None}}, {"epochs": 2}),
    "rmsprop": ("secret", {}, "random", {}, {"optimizer": "rmsprop", "rmsprop": {"momentum": 0.5}}),
    "bfloat16": ("secret", {}, "random", {}, {"precision": "bfloat16"}),
    "reference": ("simple_reference", {}, "threshold", {}, {}),
    "speaker": ("speaker_listener", {}, "random", {}, {}),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setitem(cuda_graphs.RECORDERS, "cpu", TapeRecorder)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def assert_replay_equals_eager(monkeypatch, device, task, options, gate, sections, train):
    monkeypatch.setattr(trainer_module, "MIN_BOUNDARY_ITERATIONS", BOUNDARY_PERIOD)
    monkeypatch.setattr(trainer_module, "BOUNDARY_EPISODE_LIMITS", 0)
    team, trainers = create_team(create_env(task, **options), **sections).to(device), []
    for _ in range(2):
        torch.manual_seed(0)
        trainers.append(create_trainer(deepcopy(team), create_env(task, **options), gate, 0.4, **TRAIN | train))
    graphed, eager = trainers
    eager.graph = None
    for trainer in trainers:  # a warm-up, a capture, a replay, and two replays after a reset
        run_iterations(trainer, BOUNDARY_PERIOD + 2)

    assert graphed.graph.replay is not None
    tolerance = {"atol": 0, "rtol": 0} if device == "cpu" else {"atol": 2e-3, "rtol": 2e-3}
    assert_close(graphed.reports, eager.reports, **tolerance)
    assert_close(graphed.get_state()[0], eager.get_state()[0], **tolerance)


@pytest.mark.parametrize("name", CASES)
def test_replayed_iterations_equal_eager_ones(monkeypatch, device, name):
    assert_replay_equals_eager(monkeypatch, device, *CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_further_variants_are_captured_on_a_gpu(monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_replay_equals_eager(monkeypatch, "cuda", *GPU_CASES[name])


class DividedReward(Secret):
    def step(self, actions):
        outcome = super().step(actions)
        return outcome._replace(reward=outcome.reward / self.divisor)


class HostRead(Secret):
    def step(self, actions):
        self.max_action = int(actions.max())
        return super().step(actions)


class DynamicShapes(HostRead):
    fixed_shapes = False


def test_nan_inside_a_replay_is_reported_with_its_location(device):
    vector_env = create_env("tests.test_graphs:DividedReward")
    vector_env.env.divisor = torch.ones((), device=device)
    trainer = create_trainer(create_team(vector_env).to(device), vector_env, **TRAIN)

    def invalidate_rewards(iteration, metrics):
        if iteration == 1:
            assert trainer.graph.replay is not None
            vector_env.env.divisor.zero_()

    with pytest.raises(ParleyError, match=r"copy 0, agent 0, step 0: its reward is not finite"):
        run_iterations(trainer, 3, invalidate_rewards)


def test_tape_rejects_a_host_read(monkeypatch):
    monkeypatch.setitem(cuda_graphs.RECORDERS, "cpu", TapeRecorder)
    vector_env = create_env("tests.test_graphs:HostRead")
    with pytest.raises(AssertionError, match="transfers between host and device"):
        run_iterations(create_trainer(create_team(vector_env), vector_env, **TRAIN), 2)


@pytest.mark.parametrize(
    ("task", "sections", "arguments"),
    [
        ("secret", {"channel": {"protocol": "groups"}}, {}),
        ("secret", {}, {"gate": "threshold", "gain": "value"}),
        ("secret", {}, {"advantages": {"baseline": "state_mean"}}),
        ("secret", {"imagination": {"model": "learned", "depth": 1, "width": 8}}, {"model": {"steps": 1}}),
        ("tests.test_graphs:DynamicShapes", {}, {}),
        ("tests.tasks:Echo", {}, {}),
    ],
    ids=["groups", "value_gain", "state_mean", "imagination", "dynamic_shapes", "no_reset_envs"],
)
def test_value_dependent_components_run_eagerly(device, task, sections, arguments):
    vector_env = create_env(task)
    trainer = create_trainer(create_team(vector_env, **sections).to(device), vector_env, **TRAIN | arguments)
    assert trainer.graph is None
    assert len(run_iterations(trainer, 2)) == 2


@pytest.mark.gpu
def test_stages_learn_to_communicate_on_a_gpu(project):
    project.configure(TINY, device="cuda")
    project.repro(report=False)
    controls = project.read_metrics("talk")["controls"]
    assert controls["always"]["return"] > 1.8 and controls["muted"]["return"] < 1.2
