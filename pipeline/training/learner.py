"""One update of the whole team on one rollout."""

from collections.abc import Callable
from functools import cached_property
from itertools import compress
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pipeline.config.schema import TrainParams
from pipeline.models.normalizer import compute_mean, compute_moments, standardize
from pipeline.models.team import Carry, Team, TeamInputs
from pipeline.training import hardware
from pipeline.training.collector import Rollout, sum_totals
from pipeline.training.initiator_targets import InitiatorTargets, Labeler
from pipeline.training.losses import LOSSES, Loss
from pipeline.training.optimizers import Optimizer, create_optimizers
from pipeline.training.prediction import PredictionTargets, compute_prediction_loss, compute_prediction_targets
from pipeline.training.segment import Segment, Targets
from pipeline.training.unroll import unroll
from pipeline.trees import concatenate_trees, index_tree, tree_map

DISTILLATION_WEIGHT = 0.5  # a lower weight gains little on predator-prey, and loses much on a junction
INITIATOR_WEIGHT = 0.1
BOUND_PENALTY_WEIGHT = 0.3
BARRIER_WEIGHT = 1.0  # on a task with only penalties, the barrier adds rare errors to sampled actions
ENTROPY_CONTROL_RATE = 0.3


class TrainingBatch(NamedTuple):
    """`[T, E, A, ...]`"""

    inputs: TeamInputs
    active: Tensor
    action: Tensor
    targets: Targets
    """Standardized."""
    prediction: PredictionTargets | None
    initiator: InitiatorTargets | None


class Gradients(NamedTuple):
    """Of the mean loss over `row_count` rows. `flat` concatenates those of the weights that `is_used`."""

    flat: Tensor
    is_used: list[bool]
    row_count: Tensor


class UpdateResult(NamedTuple):
    metrics: dict[str, Tensor]
    """A head's loss is its mean. Its error is from the first minibatch, before any step on this rollout."""
    gains: Tensor | None
    """The initiator's, from the last epoch, with −inf where no agent acts."""
    totals: dict[str, Tensor]
    """As in `Rollout`."""


class Replicas(Protocol):
    """Learners in several processes, each with its own rollout, that update one team in lockstep."""

    def reduce_values[Value, Result](self, value: Value, combine: Callable[[list[Value]], Result]) -> Result:
        """Run `combine` once, on the values of all replicas. Each receives its result, and its changes to the team."""


class SingleReplica:
    def reduce_values[Value, Result](self, value: Value, combine: Callable[[list[Value]], Result]) -> Result:
        return combine([value])


class Learner:
    """`decay` and `entropy_boost` are tensors that change in place, so that a CUDA graph reads them at each replay."""

    def __init__(self, team: Team, params: TrainParams, labeler: Labeler | None = None) -> None:
        self.team, self.params, self.labeler = team, params, labeler
        excluded = set(team.encoder.imagination.model.parameters() if team.encoder.imagination else ())
        self.weights = [weight for weight in team.parameters() if weight not in excluded]
        self.lr = torch.ones((), device=team.device)
        # `decay` scales the learning rate, the entropy bonus, and the losses that fade out.
        self.decay, self.entropy_boost = torch.ones((), device=team.device), torch.zeros((), device=team.device)

    @cached_property
    def optimizers(self) -> list[Optimizer]:
        """Created on demand, since only the leading replica steps them."""
        return create_optimizers(self.weights, self.lr, self.params)

    def update_weights(self, rollout: Rollout, targets: Targets, replicas: Replicas | None = None) -> UpdateResult:
        team, params, segment, replicas = self.team, self.params, rollout.segment, replicas or SingleReplica()
        batch = self._create_batch(rollout, targets, replicas)
        self.lr.copy_(params.lr * self.decay)
        count = min(params.minibatches, batch.active.shape[1])
        size = hardware.compute_minibatch_size(team, batch.active.numel() // count)
        uses_bfloat16 = hardware.selects_bfloat16(params.precision, team.device, size)
        loss_name = "imitation" if segment.log_prob is None else params.loss
        # With no reward, the standardized advantages are mostly the critic's error, which can suppress any action.
        has_reward = replicas.reduce_values((segment.reward * segment.active).any(), _merge_flags)
        barrier_weight = ~has_reward * (0.0 if loss_name == "imitation" else BARRIER_WEIGHT)
        minibatches = [_select_envs(batch, rollout.carry, slice(index, None, count)) for index in range(count)]

        records: list[dict[str, Tensor]] = []
        gains: list[Tensor] = []
        for index, (minibatch, carry) in enumerate(minibatches * params.epochs):
            gradients, record, gain = self._compute_gradients(
                minibatch, carry, LOSSES[loss_name], barrier_weight, uses_bfloat16, index
            )
            replicas.reduce_values(gradients, self._apply_gradients)
            records.append(record)
            gains += [] if gain is None else [gain]
        metrics = {name: torch.stack([row[name] for row in records if name in row]).mean() for name in records[0]}
        assert segment.traffic is not None
        metrics["message_rate"] = compute_mean(segment.traffic.message_count, segment.active)
        result = UpdateResult(metrics, torch.cat(gains[-count:]) if gains else None, rollout.totals)
        return replicas.reduce_values((result, segment.active.sum()), _merge_results)

    def update_normalizers(self, segment: Segment) -> None:
        """Between batches only, so that an update recomputes the collected log-probabilities."""
        observation, state = tree_map(lambda part: part.flatten(0, 2), (segment.view.observation, segment.view.state))
        active = segment.active.flatten()
        self.team.encoder.update_vocabulary(observation)
        self.team.encoder.update_normalizers(observation, active)
        if self.team.critic.state_normalizer is not None and state is not None:
            self.team.critic.state_normalizer.update(state, active)

    def control_entropy(self, entropy_share: Tensor) -> None:
        """Raise the entropy bonus while the entropy is below a falling share of its maximum."""
        deficit = self.params.entropy_floor * self.decay - entropy_share
        self.entropy_boost.add_(ENTROPY_CONTROL_RATE * deficit).clamp_(min=0)

    @torch.no_grad()
    def _create_batch(self, rollout: Rollout, targets: Targets, replicas: Replicas) -> TrainingBatch:
        """Standardize over the whole rollout, and cut whole episodes into segments."""
        team, segment, active, returns = self.team, rollout.segment, rollout.segment.active, self.team.critic.returns
        moments = replicas.reduce_values((targets.critic_target, targets.advantage, active), self._update_scales)
        targets = targets._replace(
            advantage=standardize(targets.advantage, active, moments),
            critic_target=returns(targets.critic_target),
            baseline_target=returns(targets.baseline_target),
        )
        prediction = compute_prediction_targets(team, rollout) if self.params.prediction else None
        initiator = self.labeler.compute_targets(rollout) if self.labeler else None
        batch = TrainingBatch(rollout.inputs, active, segment.action, targets, prediction, initiator)

        step_count, length = len(active) - 1, self.params.segment_length
        if step_count <= length:
            return index_tree(batch, slice(step_count))
        # The last row has no live agent, so it pads the last segments.
        rows = torch.arange(step_count + -step_count % length, device=team.device).clamp(max=step_count)
        return tree_map(lambda tensor: tensor[rows.view(-1, length).T].flatten(1, 2), batch)

    def _update_scales(self, parts: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Update the scale of the returns, and return the mean and the standard deviation of the advantages."""
        team, (returns, advantages, active) = self.team, concatenate_trees(parts, 1)
        team.critic.returns.update(returns, active, [team.critic.output, team.baseline_head])
        return compute_moments(advantages, active)

    def _apply_gradients(self, parts: list[Gradients]) -> None:
        """Average the replicas' gradients by their rows, clip the norm, and step."""
        flat, is_used, row_count = parts[0]
        for part in parts[1:]:
            row_count = row_count + part.row_count
            flat.lerp_(part.flat, part.row_count / row_count.clamp(min=1))
        flat *= (self.params.max_grad_norm / torch.linalg.vector_norm(flat)).clamp(max=1)
        weights = list(compress(self.weights, is_used))
        for weight, gradient in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight)
        for optimizer in self.optimizers:
            optimizer.apply_gradients()

    def _compute_gradients(
        self,
        batch: TrainingBatch,
        carry: Carry,
        policy_loss: Loss,
        barrier_weight: Tensor,
        uses_bfloat16: bool,
        index: int,
    ) -> tuple[Gradients, dict[str, Tensor], Tensor | None]:
        """Return the gradients, the metrics and the initiator's gains of an update's gradient step `index`."""
        team, params = self.team, self.params
        inputs, active, action, targets, _, _ = batch
        with torch.autocast(team.device.type, torch.bfloat16, enabled=uses_bfloat16):
            observation, thought, message, features = unroll(team, inputs, carry)
            distribution = team.action_head(features, inputs.view.mask)
            baselines = team.baseline_head(features.detach())[..., 0].float()
            values = team.compute_values(features, observation, inputs)
            log_prob = torch.where(active, distribution.compute_log_prob(action), targets.reference_log_prob)
            terms = {
                "action": policy_loss(log_prob, targets.reference_log_prob, targets.advantage, params),
                "baseline": (baselines - targets.baseline_target).square(),
                "critic": (values - targets.critic_target).square(),
            }
            if batch.prediction is not None:
                prediction = compute_prediction_loss(team, features, action, active, batch.prediction, self.decay)
                terms["prediction"] = params.prediction * prediction
        losses, gain = {name: compute_mean(term, active) for name, term in terms.items()}, None
        regularizer = -(params.entropy + self.entropy_boost) * distribution.compute_entropy()
        if team.action_head.branches:
            regularizer = regularizer + barrier_weight * distribution.compute_log_barrier()
        if team.action_head.continuous_size:
            regularizer = regularizer + BOUND_PENALTY_WEIGHT * distribution.compute_bound_penalty()
        if self.labeler and batch.initiator and team.initiator and inputs.traffic and inputs.feedback:
            output = team.predict_gain(thought, message, inputs.feedback)
            errors = team.initiator.compute_loss(output, inputs.traffic.sent, batch.initiator.label)
            losses["initiator"], gain = INITIATOR_WEIGHT * compute_mean(errors, batch.initiator.is_labeled), output.gain
            distillation = self.labeler.compute_distillation_loss(batch.initiator, distribution, inputs.view.mask)
            regularizer = regularizer + DISTILLATION_WEIGHT * distillation
        loss = sum(losses.values(), self.decay * compute_mean(regularizer, active))
        gradients = torch.autograd.grad(loss, self.weights, allow_unused=True)
        flat = torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])

        with torch.no_grad():
            metrics = {f"{name}_loss": loss.detach() for name, loss in losses.items()}
            if index < params.minibatches:
                metrics["entropy_share"] = distribution.compute_entropy_share(active)
            if index == 0:
                distances = team.action_head.compute_distance(distribution.compute_mode(), action, inputs.view.mask)
                metrics["action_error"] = compute_mean(distances, active)
                for name in ("baseline", "critic"):
                    metrics[f"{name}_error"] = losses[name].sqrt() * team.critic.returns.scale
            gains = None if gain is None else gain.masked_fill(~active, -torch.inf).flatten()
        return Gradients(flat, [gradient is not None for gradient in gradients], active.sum()), metrics, gains


def _select_envs(batch: TrainingBatch, carry: Carry, envs: slice) -> tuple[TrainingBatch, Carry]:
    return tree_map(lambda tensor: tensor[:, envs].contiguous(), batch), index_tree(carry, envs)


def _merge_flags(flags: list[Tensor]) -> Tensor:
    return torch.stack(flags).any()


def _merge_results(parts: list[tuple[UpdateResult, Tensor]]) -> UpdateResult:
    """Each part is a replica's result and its row count, by which the metrics are weighted."""
    results, row_counts = zip(*parts, strict=True)
    if len(results) == 1:
        return results[0]
    metrics, gains, totals = zip(*results, strict=True)
    means = tree_map(lambda *values: compute_mean(torch.stack(values), torch.stack(row_counts)), *metrics)
    return UpdateResult(means, concatenate_trees(gains), sum_totals(totals))
