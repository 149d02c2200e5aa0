import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline.stages._training import get_event_directory
from pipeline.tasks.secret import Secret
from pipeline.training import live_curves
from pipeline.training import trainer as trainer_module
from pipeline.training.live_curves import LiveCurves
from pipeline.training.trainer import TrainingData
from tests.helpers import create_env, create_new_team, create_trainer

SHARED_GENERATOR = random.Random()


class NoisySecret(Secret):
    """Its rewards draw from the global generators and, as in VMAS, from one that all instances share."""

    def reset(self, copies, generator):
        SHARED_GENERATOR.seed(generator.initial_seed())
        return super().reset(copies, generator)

    def step(self, actions):
        outcome = super().step(actions)
        noise = random.random() + np.random.rand() + float(torch.rand(())) + SHARED_GENERATOR.random()
        return outcome._replace(reward=outcome.reward + noise)


def create_noisy_env():
    return create_env(f"{__name__}:NoisySecret", max_steps=2)


def run_training(directory=None, state=None, steps=256, create_validation_env=create_noisy_env):
    """Return the trainer, and its state at each boundary."""
    torch.manual_seed(0)
    vector_env, states = create_noisy_env(), []
    trainer = create_trainer(create_new_team(vector_env), vector_env, "random", 0.5, num_envs=8, minibatches=1)
    if state:
        trainer.load_state(state)
    if directory is None:
        trainer.run(TrainingData(steps))
    else:
        curves = LiveCurves(directory, trainer, create_validation_env)
        trainer.run(
            TrainingData(steps),
            [curves.record_iteration],
            lambda state: (states.append(state), curves.record_validation()),
        )
    return trainer, states


def read_curves(directory):
    events = EventAccumulator(str(directory)).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.fixture
def frequent_validation(monkeypatch):
    monkeypatch.setattr(trainer_module, "MIN_BOUNDARY_ITERATIONS", 3)
    monkeypatch.setattr(live_curves, "VALIDATION_TIME_SHARE", 1e6)


def test_curves_and_validation_leave_the_weights_bit_identical(tmp_path, frequent_validation):
    expected, actual = (run_training(directory)[0].team.state_dict() for directory in (None, tmp_path))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    curves = read_curves(tmp_path)
    assert len(curves["score/validation"]) >= 2 and curves["score/validation"] == curves["validation/return"]
    assert all(0 < rate < 1 for _, rate in curves["validation/message_rate"])


def test_a_resumed_or_rerun_stage_draws_each_point_once(tmp_path, frequent_validation):
    _, states = run_training(tmp_path)
    expected = read_curves(tmp_path)
    run_training(tmp_path, states[1])
    assert read_curves(tmp_path) == expected
    trainer, _ = run_training(tmp_path, steps=64)
    assert len(read_curves(tmp_path)["training/message_rate"]) == len(trainer.reports)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(("max_steps", "completes"), [(2, True), (10_000, False)])
def test_validation_keeps_to_its_share_of_a_simulated_clock(monkeypatch, max_steps, completes):
    """Each reading of the clock takes a second, and validation reads it once a step."""
    clock = SimpleNamespace(seconds=0, ticks=itertools.count())
    monkeypatch.setattr(live_curves, "time", SimpleNamespace(monotonic=lambda: clock.seconds + next(clock.ticks)))
    vector_env = create_env("secret", max_steps=2)
    trainer = create_trainer(create_new_team(vector_env), vector_env, num_envs=4)
    validator, results = live_curves.TimedValidator(trainer, lambda: create_env("secret", max_steps=max_steps)), []
    for _ in range(40):
        clock.seconds, trainer.completed_steps = clock.seconds + 50, trainer.completed_steps + 100
        results.append(validator.run_if_due())
    assert any(results) == completes
    assert 0 < validator.spent_seconds <= 0.033 * clock.seconds


def test_a_failed_validation_is_reported_once_and_training_continues(tmp_path, frequent_validation, capsys):
    trainer, _ = run_training(tmp_path, create_validation_env=lambda: create_env("secret", misspelt=1))
    assert trainer.completed_steps >= 256
    assert capsys.readouterr().out.count("without validation curves") == 1


def test_the_stages_write_the_curves_of_their_history(finished):
    curves = read_curves(finished.path / "data/tensorboard/workspace/open/train_channel")
    assert {"training/message_rate", "training/entropy_share", "losses/action_loss", "losses/critic_loss"} < {*curves}
    assert curves["score/training"] == curves["training/return"]
    assert curves["score/training"][-1][1] > curves["score/training"][0][1]


def test_a_queued_experiment_writes_outside_its_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    monkeypatch.setenv("DVC_EXP_NAME", "wide")
    assert get_event_directory("train_channel", "open") == tmp_path / "data/tensorboard/wide/open/train_channel"
