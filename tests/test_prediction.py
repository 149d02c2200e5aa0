"""The targets of the self-supervised losses."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.training.prediction import compute_prediction_targets
from pipeline.training.unroll import replay_segment
from tests.helpers import create_env, create_segment, create_team


def is_in_range(view, step, env, sender, receiver, max_distance):
    if view.neighbours is not None and receiver not in view.neighbours[step, env, sender]:
        return False
    return not max_distance or torch.dist(*view.positions[step, env, [sender, receiver]]) <= max_distance


@pytest.mark.parametrize(
    ("task", "options", "max_distance"),
    [
        ("tests.tasks:Script", {"lives": [[2, 9, 3], [1, 3, 3]], "max_steps": 5}, None),
        ("spread", {"agents": 4, "max_steps": 3}, 1.0),
        ("navigation", {"agents": 7, "max_steps": 3}, None),
    ],
)
def test_teammate_target_equals_a_loop_over_the_senders_in_range(task, options, max_distance):
    vector_env = create_env(task, **options)
    team = create_team(vector_env, channel={"range": max_distance})
    team.set_gate("always", 1.0)
    segment = create_segment(team, vector_env, episode_count=2)
    rollout, active = replay_segment(team, segment, None, None), segment.active
    targets = compute_prediction_targets(team, rollout)
    for step, env, agent in active.nonzero().tolist():
        others = [other for other in active[step, env].nonzero()[:, 0].tolist() if other != agent]
        senders = [other for other in others if is_in_range(segment.view, step, env, other, agent, max_distance)]
        expected = rollout.observation[step, env, senders].sum(0) / max(1, len(senders)) ** 0.5
        assert_close(targets.teammates[step, env, agent], expected)
