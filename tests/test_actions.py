import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from pipeline.envs.spec import ActionSpec
from pipeline.models.distributions import ActionDistribution, ActionHead
from pipeline.models.sampler import sample_classes

UNIFORMS = torch.tensor([0.9805273, 0.9360957, 0.3257875, 0.2859951, 0.3042560, 0.0846587]).view(2, 3, 1)


def create_distribution(output, mask=None, **spec):
    """`output` is `[N, mask_size]`."""
    return ActionDistribution(ActionHead(ActionSpec(**spec), 4), output.T, mask)


def test_sampler_matches_the_reference_values():
    logits = torch.tensor([[0.1, 0.2, 0.7]])
    assert sample_classes(logits, [3], UNIFORMS[:1], sample_count=3)[..., 0].tolist() == [[2, 2, 1]]
    logits = torch.tensor([[0.1, 0.2, 0.7], [0.3, 0.4, 0.3]]).log() - torch.tensor([[50], [25]])
    assert sample_classes(logits, [3], UNIFORMS, sample_count=3)[..., 0].tolist() == [[2, 2, 2], [0, 1, 0]]


def test_each_branch_follows_its_own_probabilities_and_the_seed():
    logits = torch.tensor([[0.2, 0.8, 0.5, 0.3, 0.2]]).log()
    first, second = (
        sample_classes(logits, [2, 3], torch.Generator().manual_seed(1), sample_count=20000)[0] for _ in range(2)
    )
    assert first.equal(second)
    assert_close(torch.cat([branch.bincount() / 20000 for branch in first.T]), logits[0].exp(), atol=0.01, rtol=0)


@given(
    st.lists(st.tuples(st.floats(-1e4, 1e4), st.booleans()), min_size=1, max_size=9).filter(
        lambda classes: any(allowed for _, allowed in classes)
    ),
    st.sampled_from([0.0, 0.5, 1 - 2**-24]),
)
def test_masked_action_is_never_sampled(classes, noise):
    logits, mask = (torch.tensor([part]) for part in zip(*classes, strict=True))
    assert mask[0, sample_classes(logits, [len(classes)], torch.full((1, 1, 1), noise), mask=mask).item()]
    distribution = create_distribution(logits, mask, branches=(len(classes),))
    assert mask[0, int(distribution.sample(torch.full((1, 1), noise)))] and mask[0, int(distribution.compute_mode())]


@pytest.mark.parametrize(
    ("logits", "mask", "message"),
    [
        (torch.ones(2, 3, dtype=torch.long), None, "floats"),
        (None, None, "floats"),
        (torch.tensor([[0, 1, 2], [0, torch.nan, 1]]), None, "NaN"),
        (torch.ones(2, 4), None, r"\[N, 3\]"),
        (torch.ones(3, 3), None, "noise"),
        (torch.ones(2, 3), torch.ones(1, 3, dtype=torch.bool), "mask"),
        (torch.ones(2, 3), torch.zeros(2, 3, dtype=torch.bool), "no action"),
    ],
)
def test_invalid_logits_are_rejected(logits, mask, message):
    with pytest.raises(ValueError, match=message):
        sample_classes(logits, [3], UNIFORMS, sample_count=3, mask=mask)


def test_log_probability_entropy_and_divergence_are_sums_over_the_branches():
    outputs, actions = torch.randn(2, 6, 5), torch.stack([torch.randint(2, (6,)), torch.randint(3, (6,))], 1)
    first, second = (create_distribution(output, branches=(2, 3)) for output in outputs)
    branches, others = ([Categorical(logits=part) for part in output.split([2, 3], 1)] for output in outputs)
    assert_close(first.compute_log_prob(actions.float()), sum(map(Categorical.log_prob, branches, actions.T)))
    assert_close(first.compute_entropy(), sum(branch.entropy() for branch in branches))
    assert_close(first.compute_divergence(second), sum(map(kl_divergence, branches, others)))


def test_log_barrier_raises_only_the_available_classes_below_a_quarter_of_uniform():
    output = torch.tensor([[0.3, 0.7, 0.5, 0.5, 1e-20, 1], [0.05, 0.95, 0.1, 0.3, 0.6, 1]]).log().requires_grad_()
    mask = torch.tensor([[True] * 5 + [False]] * 2)
    barrier = create_distribution(output, mask, branches=(2, 4)).compute_log_barrier()
    assert_close(barrier, torch.tensor([1 / 12 / 1e-20, 1 / 8 / 0.05]).log() / torch.tensor([3, 2]))
    barrier.sum().backward()
    assert_close(output.grad, torch.tensor([[0, 0, 1 / 6, 1 / 6, -1 / 3, 0], [-0.475, 0.475, 0, 0, 0, 0]]))


def test_masked_action_has_no_probability_and_no_gradient():
    output = torch.zeros(1, 3, requires_grad=True)
    distribution = create_distribution(output, torch.tensor([[False, True, True]]), branches=(3,))
    assert distribution.compute_log_prob(torch.zeros(1, 1)).exp() == 0
    assert distribution.compute_entropy_share(torch.ones(1)).item() == pytest.approx(1)
    (distribution.compute_entropy() + distribution.compute_log_prob(torch.ones(1, 1))).backward()
    assert_close(output.grad, torch.tensor([[0, 0.5, -0.5]]))


@torch.no_grad()
def test_continuous_actions_keep_their_bounds_and_their_probabilities_sum_to_one():
    distribution = create_distribution(torch.full((20000, 1), 0.8), low=(2.0,), high=(6.0,))
    actions = distribution.sample(distribution.head.draw_noise(torch.Generator().manual_seed(0), 20000))
    at_low, at_high = (distribution.compute_log_prob(torch.full((20000, 1), bound))[0].exp() for bound in (2.0, 6.0))
    between = distribution.compute_log_prob(torch.linspace(2.0001, 5.9999, 20000)[:, None]).exp().mean() * 4
    assert actions.min() >= 2 and actions.max() == 6
    assert float((actions == 6).float().mean()) == pytest.approx(float(at_high), abs=0.01)
    assert float(at_low + between + at_high) == pytest.approx(1, abs=1e-3)
