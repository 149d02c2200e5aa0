"""The initiators' labels, the gates, and the controller of the send rate."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from pipeline.communication import gates
from pipeline.models.initiator import InitiatorOutput, RegretInitiator
from pipeline.models.team import CommunicationConfig, TeamInputs
from pipeline.training import initiator_targets
from pipeline.training.budget import SendRateController
from pipeline.training.collector import Collector, create_training_communication
from pipeline.training.initiator_targets import RegretLabeler, ValueLabeler
from pipeline.training.unroll import replay_segment
from pipeline.training.validation import validate_communication
from pipeline.trees import index_tree, tree_map
from tests.helpers import create_env, create_segment, create_team

FLOATS = {"message_bits": None, "message_size": 4}


def create_labeler(labeler_class, vector_env, send_rate, **sections):
    """Return a labeler, and a collector for its team."""
    team = create_team(vector_env, **sections)
    team.set_gate("random", send_rate, "regret" if labeler_class is RegretLabeler else "value")
    labeler, collector = labeler_class(team), Collector(team, vector_env, 2, autoreset=True)
    labeler.reset(0, 2, vector_env.env.agents)
    collector.reset(0)
    return labeler, collector


def compute_reference_regret(segment, divergence, max_distance):
    """The discounted mean of the teammates' divergence, or with a range the sum over those in range."""
    alive, active, discount = segment.view.alive, segment.active, initiator_targets.REGRET_DISCOUNT
    regret = torch.zeros_like(divergence)
    for step in reversed(range(len(alive))):
        for env, agent in torch.ones_like(alive[0]).nonzero().tolist():
            others = [other for other in range(alive.shape[2]) if other != agent and alive[step, env, other]]
            if max_distance:
                positions = segment.view.positions[step, env]
                others = [other for other in others if (positions[other] - positions[agent]).norm() <= max_distance]
            current = divergence[step, env, others].sum() / (1 if max_distance else max(1, len(others)))
            regret[step, env, agent] = current
            if active[step, env, agent]:
                future = 0 if segment.terminated[step, env, agent] else regret[step + 1, env, agent]
                regret[step, env, agent] = (1 - discount) * current + discount * future
    return regret[active] / regret[active].square().mean().sqrt()


@pytest.mark.parametrize(
    ("task", "options", "max_distance"),
    [
        ("tests.tasks:Script", {"lives": [[2, 9, 3], [1, 3, 3]], "max_steps": 5}, None),
        ("spread", {"agents": 4, "max_steps": 5}, 1.0),
    ],
)
def test_regret_equals_a_loop(task, options, max_distance):
    channel = FLOATS | {"range": max_distance}
    labeler, collector = create_labeler(RegretLabeler, create_env(task, **options), 0.2, channel=channel)
    team, teacher = collector.team, deepcopy(collector.team)
    team.action_head.output.bias.data[0] += 0.3  # the teacher must not follow the team
    first, rollout = collector.collect_segment(4), collector.collect_segment(4)
    labeler.compute_targets(first)
    targets, segment = labeler.compute_targets(rollout), rollout.segment

    joined = tree_map(lambda head, tail: torch.cat([head[:-1], tail]), first.segment, segment)._replace(traffic=None)
    features = replay_segment(teacher, joined, CommunicationConfig(gates.always), torch.Generator()).features[4:]
    with torch.no_grad():
        expected, actual = (
            member.action_head.output(inputs).log_softmax(3)
            for member, inputs in [(teacher, features), (team, rollout.features)]
        )
    divergence = (expected.exp() * (expected - actual)).sum(3)
    assert targets.is_labeled.equal(segment.active)
    reference = compute_reference_regret(segment, divergence, max_distance)
    assert_close(targets.label[segment.active], reference, atol=1e-3, rtol=1e-3)


def test_team_that_always_sends_has_no_regret():
    labeler, collector = create_labeler(RegretLabeler, create_env("secret"), 1.0)
    assert not labeler.compute_targets(collector.collect_segment(4)).label.any()


@pytest.mark.parametrize("channel", [{"drop": 0.5}, {"max_senders": 1}])
def test_teacher_loses_no_packet(channel):
    labeler, collector = create_labeler(RegretLabeler, create_env("secret"), 1.0, channel=channel)
    rollout = collector.collect_segment(3)
    assert labeler.compute_targets(rollout).label.any()
    is_other = ~torch.eye(3, dtype=torch.bool)
    assert not labeler.carry.link_state.age[:, is_other].any() and collector.carry.link_state.age[:, is_other].any()


def test_regret_initiator_learns_the_difference_that_sending_makes():
    team, kinds = create_team(create_env("secret")), torch.arange(400).view(1, 400, 1) % 2
    initiator = RegretInitiator(team.thought_size, 16, team.message_size)
    feedback, sent = index_tree(team.create_carry(400, 1).feedback, None), torch.rand(1, 400, 1) < 0.3
    thought = torch.eye(team.thought_size)[kinds].requires_grad_()
    optimizer = torch.optim.Adam(initiator.parameters(), 0.03)
    for _ in range(150):  # kind 0 has a high regret that sending does not change
        output = initiator(thought, feedback.message, feedback)
        optimizer.zero_grad()
        initiator.compute_loss(output, sent, torch.where(kinds == 0, 2.0, (~sent).float())).mean().backward()
        optimizer.step()
    assert_close(output.gain, kinds.float(), atol=0.05, rtol=0)
    assert thought.grad is None


@pytest.mark.parametrize("protocol", ["broadcast", "groups"])
@torch.no_grad()
def test_value_labels_of_a_silent_segment_equal_a_replay_with_each_sender(protocol):
    vector_env, channel = create_env("spread", agents=4, max_steps=5), FLOATS | {"protocol": protocol}
    labeler, collector = create_labeler(ValueLabeler, vector_env, 0.0, channel=channel, groups={"bandwidth": 1})
    team, rollout = collector.team, collector.collect_segment(3)
    segment, targets, gains = rollout.segment, labeler.compute_targets(rollout), []
    assert not segment.traffic.sent.any() and targets.is_labeled.sum(2).equal(segment.active.any(2).long())
    for step, env, agent in targets.is_labeled.nonzero().tolist():
        sent = torch.zeros_like(segment.active)
        sent[step, env, agent] = True
        decisions = iter(sent.split(1))
        communication = CommunicationConfig(lambda *_, decisions=decisions: next(decisions))
        sending = replay_segment(team, segment._replace(traffic=None), communication, torch.Generator()).segment
        is_affected = sending.traffic.compute_matrix()[step, env, agent] | sent[step, env]
        gains.append((sending.value - segment.value)[step, env, is_affected].mean())
    gains = torch.stack(gains)
    low, high = gains.aminmax()
    assert high - low > 1e-3
    assert_close(team.initiator.bounds, torch.stack([low, high]))
    assert_close(targets.label[targets.is_labeled], (gains - low) / (high - low), atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", ["equal", "none"])
@torch.no_grad()
def test_equal_value_labels_or_none_give_no_nan(case):
    labeler, collector = create_labeler(ValueLabeler, create_env("secret"), 0.5)
    team, rollout = collector.team, collector.collect_segment(2)
    team.critic.output.weight.zero_()
    if case == "none":
        rollout.segment.view.alive.zero_()
    targets = labeler.compute_targets(rollout)
    assert targets.is_labeled.any() == (case == "equal") and not targets.label.any()
    output = team.initiator(torch.randn(3, team.thought_size), None, None)
    assert not output.gain.any() and team.initiator.compute_loss(output, None, torch.zeros(3)).isfinite().all()


def test_value_initiator_predicts_gains_in_the_units_of_its_bounds():
    initiator = create_team(create_env("secret"), gain="value").initiator
    initiator.bounds.copy_(torch.tensor([-6.0, 4.0]))
    output = initiator(torch.randn(5, initiator.classifier[0].normalized_shape[0]), None, None)
    assert_close(output.gain, 10 * output.probability - 6)


def create_controller(gate, budget):
    team = create_team(create_env("secret"))
    team.set_gate(gate, gain=None if gate == "random" else "value")
    return team, SendRateController(team, budget)


def run_controller(controller, step):
    """`step` returns the message rate and the gains of one iteration."""
    for progress in torch.arange(100) / 100:
        controller.progress.fill_(progress)
        controller.update_gate(*step())


@pytest.mark.parametrize("message_cost", [1, 3])
@pytest.mark.parametrize("budget", [0.03, 0.4, 1])
def test_threshold_meets_the_budget_whatever_a_decision_costs(budget, message_cost):
    team, controller = create_controller("threshold", budget)

    def step():
        gains = torch.rand(5000).masked_fill(torch.arange(5000) < 1000, -torch.inf)  # some agents are not alive
        return message_cost * (gains[1000:] > team.threshold).float().mean(), gains

    run_controller(controller, step)
    assert message_cost * (1 - team.threshold.item()) == pytest.approx(budget, rel=0.12)
    assert team.exploration == 0


@pytest.mark.parametrize("gate", ["threshold", "sampled"])
def test_no_budget_opens_a_gate_for_a_negative_gain(gate):
    (team, controller), gains = create_controller(gate, 1.0), -torch.rand(100)
    run_controller(controller, lambda: (torch.tensor(0.0), gains))
    assert not team.gate(lambda: InitiatorOutput(gains, torch.ones(100), None), torch.rand(100)).any()


def test_sampled_rule_sends_with_the_probability_of_the_classifier():
    team, controller = create_controller("sampled", 0.01)
    output = InitiatorOutput(torch.ones(5000), torch.full((5000,), 0.3), None)
    run_controller(controller, lambda: (torch.tensor(0.3), output.gain))
    assert team.gate(lambda: output, torch.rand(5000)).float().mean() == pytest.approx(0.3, abs=0.03)


def test_random_gate_trains_with_a_rate_for_each_environment_around_the_budget():
    team, _ = create_controller("random", 0.2)
    rates = create_training_communication(team).gate(None, torch.rand(1, 100, 2000)).float().mean(2)
    assert rates.min() < 0.02 and rates.max() > 0.38 and abs(rates.mean() - 0.2) < 0.02


@pytest.mark.parametrize(("gate", "expected"), [(gates.never, 0.05), (gates.always, 0.85)])
def test_exploration_replaces_a_share_of_the_decisions(gate, expected):
    exploring = gates.add_exploration(gate, torch.tensor(0.2), torch.tensor(0.25))
    assert exploring(None, torch.rand(1, 100, 200)).float().mean() == pytest.approx(expected, abs=0.01)


def test_initiator_runs_only_if_the_gate_requires_it():
    vector_env = create_env("secret")
    team = create_team(vector_env, gain="regret")
    segment, calls = index_tree(create_segment(team, vector_env), slice(1)), []
    team.initiator.register_forward_hook(lambda *arguments: calls.append(arguments))
    for gate, expected in [(gates.always, 0), (gates.create_sampled_gate(team.threshold), 1)]:
        inputs = TeamInputs(segment.view, segment.continues)
        team(inputs, team.create_carry(6, 3), CommunicationConfig(gate), torch.Generator())
        assert len(calls) == expected


def test_validation_rejects_messages_without_effect_and_counts_its_steps():
    vector_env = create_env("secret")
    team = create_team(vector_env)
    torch.nn.init.zeros_(team.action_head.output.weight)
    is_useful, step_count = validate_communication(team, vector_env, 600, 0)
    assert not is_useful and step_count >= 600
