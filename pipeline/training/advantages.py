"""From a segment's rewards to its targets. An estimator gives returns, and a baseline is subtracted from them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline import estimators
from pipeline.config.schema import AdvantageParams
from pipeline.training.segment import Segment, Targets
from pipeline.training.state_means import StateMeans

TEAM_SHARES = {"individual": 0.0, "mixed": 0.5, "team": 1.0}

Estimator = Callable[[Tensor, Tensor, Tensor, Tensor, AdvantageParams], tuple[Tensor, Tensor]]
"""From rewards, discounts, values (with one more row) and log importance ratios to returns and advantages."""


def estimate_gae(
    rewards: Tensor, discounts: Tensor, values: Tensor, log_ratios: Tensor, params: AdvantageParams
) -> tuple[Tensor, Tensor]:
    advantages = estimators.gae(rewards, discounts, values, params.trace_decay if params.estimator == "gae" else 1.0)
    return values[:-1] + advantages, advantages


def estimate_vtrace(
    rewards: Tensor, discounts: Tensor, values: Tensor, log_ratios: Tensor, params: AdvantageParams
) -> tuple[Tensor, Tensor]:
    limits = {"lambda_": params.trace_decay, "rho_bar": params.max_ratio, "rho_bar_pg": params.max_ratio}
    return estimators.vtrace(rewards, discounts, values, log_ratios, **limits)


ESTIMATORS: dict[str, Estimator] = {"monte_carlo": estimate_gae, "gae": estimate_gae, "vtrace": estimate_vtrace}


def estimate_targets(
    segment: Segment, params: AdvantageParams, evaluation: tuple[Tensor, Tensor] | None = None
) -> Targets:
    """`evaluation` holds the learning team's log-probabilities and values, if they differ from the collected ones."""
    log_prob, value = evaluation or (segment.log_prob, segment.value)
    assert log_prob is not None and value is not None
    return apply_baseline(compute_targets(segment, log_prob, value, params), segment, params)


def compute_targets(segment: Segment, log_prob: Tensor, value: Tensor, params: AdvantageParams) -> Targets:
    """Return targets with the critic as baseline. `log_prob` and `value` are those of the team that will learn."""
    active = segment.active
    behavior_log_prob = log_prob if segment.log_prob is None else segment.log_prob
    # In a row without an action, the value replaces the reward and the discount is 0. So a truncated agent
    # bootstraps from its final observation, and never from the next agent in its slot.
    rewards = torch.where(active, _assign_rewards(segment, params), value)
    discounts = params.gamma * (active & ~segment.terminated)
    log_ratios = torch.where(active, log_prob - behavior_log_prob, 0)
    values = pad(value, (0, 0, 0, 0, 0, 1))
    returns, advantage = ESTIMATORS[params.estimator](rewards, discounts, values, log_ratios, params)
    # V-trace's advantage already contains π/μ, so PPO's ratio must not contain it again.
    return Targets(advantage, value, returns, returns, log_prob if params.estimator == "vtrace" else behavior_log_prob)


def apply_baseline(
    targets: Targets,
    segment: Segment,
    params: AdvantageParams,
    state_means: StateMeans | None = None,
    batch_index: int = 0,
) -> Targets:
    """Replace the critic with `params.baseline`. `state_means` may cover many batches, of which this is one."""
    if params.baseline == "critic":
        return targets
    baseline = torch.zeros_like(targets.baseline)
    if params.baseline == "state_mean":
        state_means = state_means or StateMeans([(segment, targets.critic_target)], params.epsilon)
        baseline = state_means.compute_baseline(segment, targets.critic_target, batch_index)
        targets = targets._replace(baseline_target=baseline)
    shift = targets.baseline - baseline
    if params.estimator == "vtrace" and segment.log_prob is not None:
        shift = shift * (targets.reference_log_prob - segment.log_prob).exp().clamp(max=params.max_ratio)
    return targets._replace(advantage=targets.advantage + shift, baseline=baseline)


def _assign_rewards(segment: Segment, params: AdvantageParams) -> Tensor:
    rewards = segment.reward
    if params.reward == "episode":
        rewards = rewards * (segment.terminated | segment.truncated)
    team_mean = rewards.sum(2, keepdim=True) / segment.view.alive.sum(2, keepdim=True).clamp(min=1)
    return rewards.lerp(team_mean, TEAM_SHARES[params.credit])
