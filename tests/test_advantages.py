import pytest
import torch
from torch.testing import assert_close

from pipeline.config.schema import AdvantageParams, TrainParams
from pipeline.envs.contract import View
from pipeline.training.advantages import apply_baseline, compute_targets
from pipeline.training.losses import LOSSES
from pipeline.training.segment import Segment, shift_forward
from pipeline.training.state_means import StateMeans
from pipeline.trees import index_tree, tree_map
from tests.helpers import create_env, create_segment, create_team

ESTIMATORS = ["monte_carlo", "gae", "vtrace"]


def create_episodes(rewards, observations=None, truncated=False):
    """Return a segment of one agent, from the rewards and the observations of each episode."""
    shape = (max(map(len, rewards)) + 1, len(rewards), 1)
    reward, observation, alive, is_last, zeros = (torch.zeros(shape) for _ in range(5))
    for env, values in enumerate(rewards):
        reward[: len(values), env, 0] = torch.tensor(values)
        observation[: len(values), env, 0] = torch.tensor(observations[env]) if observations else 0
        alive[: len(values), env], is_last[len(values) - 1, env] = 1, 1
    view, terminated = View({"observation": observation}, alive.bool()), is_last.bool() & (not truncated)
    continues = shift_forward(view.alive & ~terminated)
    return Segment(view, continues, None, None, reward, terminated, is_last.bool() & truncated, zeros, zeros)


def list_targets(segment, log_prob=None, **settings):
    """Return each field as a list, one episode after another."""
    params = AdvantageParams(**{"estimator": "monte_carlo", "gamma": 0.5, "credit": "individual"} | settings)
    targets = compute_targets(segment, segment.log_prob if log_prob is None else log_prob, segment.value, params)
    targets = apply_baseline(targets, segment, params)
    return tree_map(lambda dense: dense.transpose(0, 1)[segment.active.transpose(0, 1)].tolist(), targets)


def test_later_episode_does_not_overwrite_an_earlier_one():
    segment = create_episodes([[1, 2], [4]])
    assert list_targets(segment._replace(value=segment.value + 7), baseline="none").advantage == [2, 2, 4]


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(("truncated", "target"), [(True, 10), (False, 1)])
def test_only_truncation_bootstraps(estimator, truncated, target):
    segment = create_episodes([[1]], truncated=truncated)._replace(value=torch.tensor([3.0, 10]).view(2, 1, 1))
    assert list_targets(segment, gamma=0.9, estimator=estimator).critic_target == pytest.approx([target])


def test_return_excludes_the_next_agent_in_the_slot():
    segment = create_episodes([[1, 100]])
    segment.terminated[0] = True
    assert list_targets(segment).critic_target == [1, 100]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_truncated_episode_bootstraps_from_its_final_observation_and_not_from_the_next_episode(estimator):
    segment = create_episodes([[1, 0, 100]])._replace(value=torch.tensor([3.0, 10, 50, 70]).view(4, 1, 1))
    segment.truncated[0], segment.view.alive[1] = True, False
    assert list_targets(segment, estimator=estimator).critic_target == [6, 100]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_segment_end_bootstraps_from_the_critic(estimator):
    segment = create_episodes([[1, 1, 1, 1, 1]])
    segment = index_tree(segment._replace(value=segment.value + 100), slice(3))
    assert list_targets(segment, gamma=1, estimator=estimator, trace_decay=1).critic_target == [102, 101]


def test_episode_reward_counts_once():
    assert list_targets(create_episodes([[8, 8, 8]]), reward="episode").critic_target == [2, 4, 8]


@pytest.mark.parametrize(("credit", "expected"), [("individual", [1, 5, 2]), ("team", [3, 3, 2]), ("mixed", [2, 4, 2])])
def test_credit_shares_the_mean_reward_of_the_live_agents(credit, expected):
    segment = tree_map(lambda dense: dense.transpose(1, 2), create_episodes([[1, 2], [5]]))
    assert list_targets(segment, credit=credit, gamma=0).critic_target == expected


def test_state_mean_is_the_mean_return_of_the_other_visits():
    segment = create_episodes([[0, 8], [1, 2], [3]], observations=[[0.101, 5], [0.104, 6], [0.109]])
    targets = list_targets(segment, baseline="state_mean")
    assert targets.critic_target == [4, 8, 2, 2, 3]
    # The first steps share a cell. The second ones do not, and get the other episode's return at that step.
    assert targets.baseline == targets.baseline_target == [2.5, 2, 3.5, 8, 3]
    assert targets.advantage == [1.5, 6, -1.5, -6, 0]


def test_epsilon_is_the_width_of_a_cell():
    segment = create_episodes([[1], [2], [9]], observations=[[0.11], [0.19], [0.5]])
    assert list_targets(segment, baseline="state_mean", epsilon=0.1).baseline == [2, 1, 1.5]
    assert list_targets(segment, baseline="state_mean", epsilon=0.01).baseline == [5.5, 5, 1.5]


def test_state_means_over_several_batches_equal_those_over_one():
    vector_env = create_env("predator_prey", size=4, agents=2, max_steps=9)
    segment = create_segment(create_team(vector_env), vector_env, episode_count=20)
    returns = torch.randn_like(segment.reward)
    batches = [index_tree((segment, returns), (slice(None), envs)) for envs in (slice(7), slice(7, None))]
    means = StateMeans(batches, 0.01)
    actual = torch.cat([means.compute_baseline(*batch, index) for index, batch in enumerate(batches)], 1)
    expected = StateMeans([(segment, returns)], 0.01).compute_baseline(segment, returns)
    assert_close(actual[segment.active], expected[segment.active])


@pytest.mark.parametrize("baseline", ["critic", "none"])
@pytest.mark.parametrize("loss", ["ppo", "policy_gradient"])
def test_vtrace_gives_the_true_gradient_on_an_off_policy_bandit(loss, baseline):
    logits, payoffs = torch.tensor([0.5, -0.5], requires_grad=True), torch.tensor([1.0, 3.0])
    actions = torch.tensor([0] + [1] * 4)  # exactly as often as the behavior policy takes them
    segment = create_episodes([[float(payoffs[action])] for action in actions])
    log_prob, behavior = logits.log_softmax(0)[actions], torch.tensor([0.2, 0.8]).log()[actions]
    segment = segment._replace(log_prob=behavior[:, None].expand(2, -1, -1), value=segment.value + 0.7)
    current = log_prob.detach()[:, None].expand(2, -1, -1)
    targets = list_targets(segment, current, estimator="vtrace", max_ratio=100, baseline=baseline)
    reference, advantage = torch.tensor(targets.reference_log_prob), torch.tensor(targets.advantage)
    estimated = torch.autograd.grad(LOSSES[loss](log_prob, reference, advantage, TrainParams()).mean(), logits)
    assert_close(estimated, torch.autograd.grad(-logits.softmax(0) @ payoffs, logits))
