import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline.estimators import accumulate_backward, gae, scan_backward, vtrace


def create_trajectory(seed, steps):
    generator = torch.Generator().manual_seed(seed)
    rewards, values, log_ratios, ends = torch.randn(4, steps + 1, 3, generator=generator)
    return rewards[:-1], 0.9 * (ends[:-1] < 1), values, log_ratios[:-1]


trajectories = st.builds(create_trajectory, st.integers(0, 10**6), st.integers(1, 8))


@given(st.integers(0, 10**6), st.integers(1, 70))
def test_parallel_scan_equals_the_loop(seed, steps):
    terms, decays, _, _ = create_trajectory(seed, steps)
    assert_close(scan_backward(terms, decays), accumulate_backward(terms, decays))


@given(trajectories, st.floats(0, 1))
def test_gae_is_the_weighted_sum_of_td_errors(data, lambda_):
    rewards, discounts, values, _ = data
    expected = torch.zeros_like(rewards)
    for t in range(len(rewards)):
        for k in range(t, len(rewards)):
            td_error = rewards[k] + discounts[k] * values[k + 1] - values[k]
            expected[t] += (discounts[t:k] * lambda_).prod(0) * td_error
    assert_close(gae(rewards, discounts, values, lambda_), expected)


@given(trajectories, st.floats(0, 1))
def test_on_policy_vtrace_has_the_targets_of_gae(data, lambda_):
    rewards, discounts, values, log_ratios = data
    targets, _ = vtrace(rewards, discounts, values, 0 * log_ratios, lambda_=lambda_)
    assert_close(targets, values[:-1] + gae(rewards, discounts, values, lambda_))


def test_vtrace_matches_reference_values():
    rewards, values = torch.arange(5.0), torch.tensor([0.0, 1, 2, 3, 4, 1])
    targets, advantages = vtrace(rewards, torch.full((5,), 0.9), values, rewards - 2.5, rho_bar=3.7, rho_bar_pg=2.2)
    assert targets.tolist() == pytest.approx([0.200182, 2.709682, 8.513628, 11.932397, 7.33], abs=1e-5)
    assert advantages.tolist() == pytest.approx([0.200182, 1.709682, 6.513628, 10.876614, 1.98], abs=1e-5)


def test_values_without_a_bootstrap_are_rejected():
    with pytest.raises(ValueError, match="3 rows"):
        gae(torch.ones(2), torch.ones(2), torch.ones(2), 1.0)


@pytest.mark.parametrize("decays", [0.5, torch.tensor(0.5), torch.full((2,), 0.5), torch.full((3, 1), 0.5)])
def test_accumulate_backward_broadcasts_decays(decays):
    terms = torch.tensor([[1.0, 0], [2, 0], [4, 8]])
    assert accumulate_backward(terms, decays).tolist() == [[3, 2], [4, 4], [4, 8]]
