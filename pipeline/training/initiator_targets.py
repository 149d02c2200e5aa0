"""What an initiator learns from: regret against an always-sending teacher, or the critic's ΔQ."""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.communication import gates
from pipeline.communication.link_model import compute_reachability
from pipeline.estimators import accumulate_backward
from pipeline.models.distributions import ActionDistribution
from pipeline.models.initiator import ClassifierInitiator
from pipeline.models.normalizer import compute_mean, invert_scale
from pipeline.models.team import Carry, CommunicationConfig, Team, TeamInputs
from pipeline.runtime import derive_seed, uniform
from pipeline.training.collector import Rollout
from pipeline.training.unroll import iterate_rows
from pipeline.trees import index_tree

REGRET_DISCOUNT = 0.7
BOUNDS_RATE = 0.1


class InitiatorTargets(NamedTuple):
    """`[T + 1, E, A, ...]`"""

    label: Tensor
    is_labeled: Tensor
    teacher_features: Tensor | None


class Labeler:
    has_static_shapes = True

    def __init__(self, team: Team) -> None:
        self.team, self.generator = team, torch.Generator(team.device)

    def reset(self, seed: int, num_envs: int, agent_count: int) -> None:
        """Call whenever the environments are reset."""
        self.generator.manual_seed(derive_seed(seed, "labels"))

    def compute_targets(self, rollout: Rollout) -> InitiatorTargets:
        raise NotImplementedError

    def compute_distillation_loss(
        self, targets: InitiatorTargets, distribution: ActionDistribution, mask: Tensor | None
    ) -> Tensor | float:
        return 0.0


class RegretLabeler(Labeler):
    """An agent's regret is the discounted KL divergence from the teacher's policy to its teammates' policies.

    The teacher is the team as it was at the start, always sending, on the same observations. Its packets are neither
    lost nor collide.
    """

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        self.teacher = team.simulate_link(drop=0.0, max_senders=None).requires_grad_(False)

    def reset(self, seed: int, num_envs: int, agent_count: int) -> None:
        super().reset(seed, num_envs, agent_count)
        self.carry = self.teacher.create_carry(num_envs, agent_count)

    def compute_targets(self, rollout: Rollout) -> InitiatorTargets:
        segment, view, active = rollout.segment, rollout.segment.view, rollout.segment.active
        always, unrouted = CommunicationConfig(gates.always), segment._replace(traffic=None)
        _, outputs, carries = zip(
            *iterate_rows(self.teacher, unrouted, self.carry, always, self.generator), strict=True
        )
        features, self.carry = torch.cat([output.features for output in outputs]), carries[-1]
        teacher = self.teacher.action_head(features, view.mask)
        divergence = teacher.compute_divergence(self.team.action_head(rollout.features, view.mask)) * view.alive

        reachable = compute_reachability(view, self.team.config.channel.range)
        if reachable is None:
            totals = divergence.sum(2, keepdim=True) - divergence
            current = totals / (view.alive.sum(2, keepdim=True) - 1).clamp(min=1)
        else:  # only those in range count
            reachable = reachable & ~torch.eye(active.shape[2], dtype=torch.bool, device=active.device)
            current = (divergence[..., None] * reachable).sum(2)
        terms = current * torch.where(active, 1 - REGRET_DISCOUNT, 1.0)
        regret = accumulate_backward(terms, REGRET_DISCOUNT * (active & ~segment.terminated))
        regret = regret * invert_scale(compute_mean(regret.square(), active).sqrt())
        return InitiatorTargets(regret, active, features)

    def compute_distillation_loss(
        self, targets: InitiatorTargets, distribution: ActionDistribution, mask: Tensor | None
    ) -> Tensor:
        return self.teacher.action_head(targets.teacher_features, mask).compute_divergence(distribution)


class ValueLabeler(Labeler):
    """ΔQ: the critic's value with an agent's message minus the value without, averaged over the agents it affects.

    One random agent of each environment and step is labeled, whether or not it sent, so a closed gate can reopen.
    """

    has_static_shapes = False

    def compute_targets(self, rollout: Rollout) -> InitiatorTargets:
        segment, initiator = rollout.segment, self.team.initiator
        assert segment.traffic is not None and isinstance(initiator, ClassifierInitiator)
        carry, rows = index_tree(rollout.carry, slice(segment.action.shape[1])), []
        for index in range(len(segment.action)):
            view, continues, sent = index_tree(
                (segment.view, segment.continues, segment.traffic.sent), slice(index, index + 1)
            )
            *row, carry = self._label_step(TeamInputs(view, continues), sent, carry)
            rows.append(row)
        gains, is_labeled = map(torch.cat, zip(*rows, strict=True))
        is_labeled &= segment.active
        if is_labeled.any():  # the bounds follow whole batches, never a minibatch
            rate = BOUNDS_RATE if initiator.bounds.any() else 1.0
            initiator.bounds.lerp_(torch.stack(gains[is_labeled].aminmax()), rate)
        low, high = initiator.bounds
        return InitiatorTargets(((gains - low) * invert_scale(high - low)).clamp(0, 1), is_labeled, None)

    def _label_step(self, inputs: TeamInputs, sent: Tensor, carry: Carry) -> tuple[Tensor, Tensor, Carry]:
        priority = uniform(self.generator, *sent.shape) * inputs.view.alive
        is_chosen = torch.zeros_like(sent).scatter(2, priority.argmax(2, keepdim=True), True)
        state, results = self.generator.get_state(), []
        for decisions in (sent | is_chosen, sent & ~is_chosen, sent):
            self.generator.set_state(state)  # all three runs draw the same losses
            communication = CommunicationConfig(lambda predict_gain, noise, decisions=decisions: decisions)  # type: ignore[misc]
            output, next_carry = self.team(inputs, carry, communication, self.generator)
            results.append((output, self.team.compute_values(output.features, output.observation, inputs)))
        (sending, value_with), (silent, value_without), _ = results
        is_affected = (is_chosen | (sending.received != silent.received).any(-1)) & inputs.view.alive
        gain = ((value_with - value_without) * is_affected).sum(2) / is_affected.sum(2).clamp(min=1)
        return gain[..., None].expand_as(sent), is_chosen & sending.traffic.sent, next_carry


LABELERS: dict[str, type[Labeler]] = {"regret": RegretLabeler, "value": ValueLabeler}


def create_labeler(team: Team) -> Labeler | None:
    return LABELERS[team.config.gain](team) if team.config.gain else None
