"""Detects, without a GPU, tensors that would be created on the CPU while the team is on another device.

The default device is `meta` here, so a tensor that is created without a device cannot be combined with the team's.
"""

import pytest
import torch

from pipeline.communication import gates
from pipeline.models.team import CommunicationConfig
from pipeline.training.advantages import apply_baseline, compute_targets
from pipeline.training.episodes import run_episodes
from pipeline.training.trainer import TrainingData
from pipeline.training.unroll import evaluate_actions, score_logs
from pipeline.training.validation import validate_communication
from tests.helpers import create_env, create_segment, create_team, create_trainer

GROUPS = {"protocol": "groups", "drop": 0.2}
CASES = {
    "broadcast": ("predator_prey", {"max_steps": 3}, {}, {"gate": "threshold"}),
    "lossy": (
        "navigation",
        {"agents": 20, "max_steps": 3},
        {"channel": {"delay_steps": [0, 2], "drop": 0.2, "max_senders": 2, "range": 1.0}},
        {"gate": "threshold", "advantages": {"estimator": "vtrace"}},
    ),
    "one_way": (
        "spread",
        {"max_steps": 3, "continuous": True},
        {"channel": {"kind": "feed_forward"}, "team": {"core": "gru"}},
        {"gate": "random"},
    ),
    "sequential": (
        "navigation",
        {"agents": 6, "max_steps": 3},
        {"channel": GROUPS | {"kind": "lstm", "initial_state": "random"}, "groups": {"schedule": "sequential"}},
        {"gate": "sampled"},
    ),
    "hold": (
        "secret",
        {},
        {"channel": GROUPS, "groups": {"hold": 2, "bandwidth": 1}, "team": {"memory": False}},
        {"gate": "random", "advantages": {"baseline": "state_mean"}},
    ),
    "imagination": (
        "traffic_junction",
        {},
        {"imagination": {"model": "learned", "depth": 2, "width": 8}},
        {"model": {"first_steps": 1, "steps": 1}},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_tensors_are_created_on_the_device_of_the_team(name):
    task, options, sections, arguments = CASES[name]
    vector_env = create_env(task, **options)
    team = create_team(vector_env, **sections)
    trainer = create_trainer(team, vector_env, budget=0.5, num_envs=4, segment_length=2, **arguments)
    communication = CommunicationConfig(gates.always, substitute=lambda messages: messages.roll(1, 1))
    with torch.device("meta"):
        segment = create_segment(team, vector_env, episode_count=3)
        targets = compute_targets(segment, *evaluate_actions(team, segment), trainer.advantages)
        batch = segment, apply_baseline(targets, segment, trainer.advantages)
        trainer.run(TrainingData(1, lambda: [batch], [1]))
        validate_communication(team, vector_env, 0, 0)
        metrics = score_logs(team, [segment], communication, 0) | run_episodes(team, vector_env, communication, 3, 0)
    assert len(trainer.reports) == 2
    assert {tensor.device.type for tensor in [*metrics.values(), *team.state_dict().values()]} == {"cpu"}
