"""Learning does not depend on the units of rewards and observations, or on how rollouts are split into files."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

from pipeline.communication import gates
from pipeline.envs.contract import Env, Outcome, View
from pipeline.models.normalizer import ObservationNormalizer
from pipeline.models.team import CommunicationConfig
from pipeline.runtime import uniform
from pipeline.storage import rollouts
from pipeline.tasks.secret import Secret
from pipeline.training.episodes import record_episodes
from pipeline.training.trainer import TrainingData
from pipeline.training.unroll import evaluate_actions, score_logs
from pipeline.training.validation import validate_communication
from tests.helpers import (
    TINY,
    create_env,
    create_new_team,
    create_round,
    create_segment,
    create_trainer,
    measure_return,
    run_iterations,
    train_team,
)

SENSOR_STEPS = 12_000


class ScaledSecret(Secret):
    def __init__(self, scale):
        super().__init__(max_steps=3)
        self.scale = scale

    def step(self, actions):
        outcome = super().step(actions)
        return outcome._replace(reward=outcome.reward * self.scale)


class Sensor(Env):
    """One agent earns 1 for selecting the third of [−1, 1] that a value is in. It observes a distorted reading."""

    agents, max_steps, action_space = 1, 1000, Discrete(3)

    def __init__(self, distortion):
        self.distortion, self.is_late = distortion, False
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float64 if distortion == "offset" else np.float32)

    def reset(self, copies, generator):
        self.generator, self.alive = generator, torch.ones(copies, 1, dtype=torch.bool)
        return self._sample_view()

    def step(self, actions):
        reward = (actions == ((self.value + 1) * 1.5).long()).float()
        return Outcome(self._sample_view(), reward, ~self.alive, ~self.alive[:, 0])

    def _sample_view(self):
        self.value, distractor, noise = 2 * uniform(self.generator, 3, len(self.alive), 1) - 1
        reading = {
            "clean": self.value,
            "growth": self.value * (1000 if self.is_late else 1),
            "constant": self.value * self.is_late,
            "outliers": self.value.masked_fill(noise > 0.98, -9999),
            "offset": 5_400_000 + 0.2 * self.value.double(),
            "tiny": 1e-6 * self.value,
        }[self.distortion]
        return View(torch.stack([reading, distractor], 2), self.alive)


class WideCue(Env):
    """The first of 6,000 numbers is the correct action. An episode has 4 steps, and declares no limit."""

    agents, max_steps = 1, None
    observation_space, action_space = Box(0, 1, (6000,)), Discrete(2)

    def reset(self, copies, generator):
        self.generator, self.alive, self.step_count = generator, torch.ones(copies, 1, dtype=torch.bool), 0
        return self._sample_view()

    def step(self, actions):
        reward, self.step_count = (actions == self.cue).float(), self.step_count + 1
        is_done = self.alive & (self.step_count == 4)
        return Outcome(self._sample_view(), reward, is_done, is_done[:, 0])

    def _sample_view(self):
        self.cue = uniform(self.generator, len(self.alive), 1) < 0.5
        return View(torch.nn.functional.pad(self.cue[..., None].float(), (0, 5999)), self.alive)


@pytest.mark.parametrize("gain", ["regret", "value"])
def test_reward_scale_changes_no_weight_and_no_threshold(gain):
    """A power of two changes no rounding, so the results are exactly equal."""
    states = []
    for scale in (1, 2**-14, 2**14):
        torch.manual_seed(0)
        vector_env = create_env("tests.test_units:ScaledSecret", scale=scale)
        team = create_new_team(vector_env)
        for gate in ("random", "threshold"):
            arguments = {"gain": gain if gate == "threshold" else None, "num_envs": 16}
            run_iterations(create_trainer(team, vector_env, gate, 0.3, **arguments), 2)
        states.append(
            {name: value / scale if ".returns." in name else value for name, value in team.state_dict().items()}
        )
    assert_close(states[1:], [states[0]] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_gated_team_learns_at_any_reward_scale(scale):
    vector_env = create_env("tests.test_units:ScaledSecret", scale=scale)
    team = train_team(create_new_team(vector_env), vector_env, 10_000, "random", 0.7)
    assert validate_communication(team, vector_env, 1000, 0)[0]
    train_team(team, vector_env, 7000, "threshold", 0.2)
    assert measure_return(team, vector_env) / scale > 2.8
    assert measure_return(team, vector_env, gates.never) / scale < 2.1


@pytest.mark.parametrize("distortion", ["clean", "growth", "constant", "outliers", "offset", "tiny"])
def test_distorted_reading_is_learned_like_the_clean_one(distortion):
    vector_env = create_env("tests.test_units:Sensor", distortion=distortion)
    team = create_new_team(vector_env, team={"memory": False})
    trainer = create_trainer(team, vector_env, "never")

    def start_late_phase(iteration, metrics):
        vector_env.env.is_late = trainer.completed_steps > SENSOR_STEPS / 4

    trainer.run(TrainingData(SENSOR_STEPS), [start_late_phase])
    segment = record_episodes(team, vector_env, CommunicationConfig(gates.never), 2000, 1, greedy=True, max_steps=1)
    assert segment.reward[0].mean() > 0.95


def test_normalizer_ignores_masked_rows_and_outliers():
    values, mask, normalizer = 50 + 2 * torch.randn(1000, 1), torch.arange(1000) % 2 == 0, ObservationNormalizer(1)
    values[~mask], values[::100] = 0, -9999
    normalizer.update(values, mask)
    normalizer.update(values, torch.zeros_like(mask))
    assert normalizer.mean.item() == pytest.approx(50, abs=0.5) and normalizer.scale.item() == pytest.approx(2, rel=0.3)
    assert normalizer(values).abs().max() == normalizer.limit


def test_nothing_changes_outside_training():
    vector_env = create_env("spread", max_steps=3)
    team = create_new_team(vector_env)
    run_iterations(create_trainer(team, vector_env, "threshold", 0.3, num_envs=4), 1)
    expected, segment = deepcopy(team.state_dict()), create_segment(team, vector_env)
    measure_return(team, vector_env)
    evaluate_actions(team, segment)
    score_logs(team, [segment], CommunicationConfig(team.gate), 0)
    assert_close(team.state_dict(), expected, atol=0, rtol=0)


def test_wide_observations_are_learned_whatever_the_split_of_files(project, tmp_path_factory, monkeypatch):
    env, rounds = {"id": "tests.test_units:WideCue"}, {"solo": create_round(gate="never", steps=0)}
    settings = {"collect": {"episodes": 24}, "evaluate": {"episodes": 16}, "team": {"width": 16}}
    project.configure(TINY, env=env, rounds=rounds, train={"num_envs": 12, "passes": 5}, **settings)
    project.run_all_rounds()
    assert project.read_metrics("solo")["return"] > 3.8

    split, directory = project.copy(tmp_path_factory.mktemp("split")), "data/rollouts/solo"
    monkeypatch.setattr(rollouts, "MAX_PART_VALUES", 1)
    split.run_round("solo", ["collect", "advantages", "train_channel", "train_initiator"])
    assert len(list((split.path / directory).glob("*.parquet"))) == 24
    assert_close(split.read_team("solo").state_dict(), project.read_team("solo").state_dict())
