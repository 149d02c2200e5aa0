"""Fits imagination's environment model, and distills its rollout policy, on the steps of a segment."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from pipeline.config.schema import ModelParams
from pipeline.models.encoders import Encoder
from pipeline.runtime import uniform
from pipeline.training.optimizers import Adam
from pipeline.training.segment import Segment
from pipeline.trees import find_rows, select_rows, tree_map

MINIBATCH_SIZE = 256
OUTCOME_WEIGHT = 10  # a reward or an end is one number beside a field's many, and matters more


class WorldModelLearner:
    def __init__(self, encoder: Encoder, params: ModelParams) -> None:
        assert encoder.imagination is not None
        self.encoder, self.imagination, self.model = encoder, encoder.imagination, encoder.imagination.model
        weights = list(self.model.parameters())
        self.optimizer = Adam(weights, weights[0].new_full((), params.lr))

    def update_weights(self, segment: Segment, step_count: int, generator: torch.Generator) -> dict[str, Tensor]:
        """Each minibatch is drawn from all steps of all agents."""
        rows, losses = find_rows(segment.active), []
        flat = tree_map(lambda part: part.flatten(0, 2), (segment.view.observation, segment.reward, segment.active))
        self.model.update_normalizers(*flat)
        for noise in uniform(generator, step_count if len(rows) else 0, MINIBATCH_SIZE):
            loss = self._compute_loss(segment, rows[(noise * len(rows)).long()])
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
            self.optimizer.apply_gradients()
            losses.append(loss.detach())
        return {"model_loss": torch.stack(losses).mean()} if losses else {}

    def _compute_loss(self, segment: Segment, rows: Tensor) -> Tensor:
        model, observation = self.model, segment.view.observation
        current, action, reward, ended = select_rows(
            (observation, segment.action, segment.reward, segment.terminated), rows, 3
        )
        expected = select_rows(observation, rows + segment.reward[0].numel() * ~ended, 3)
        action, (features, _) = (
            self.imagination.index_actions(action),
            model.encoder(self.encoder.tokenize_texts(current)),
        )
        hidden = model.compute_hidden(features, action)
        field_loss = sum(
            part.compute_loss(hidden, current[key], action, expected[key]) for key, part in model.by_name.items()
        )
        predicted_reward, end_logit = model.outcome(hidden).unbind(1)
        outcome_loss = (predicted_reward - model.reward_normalizer(reward)[:, 0]).square().mean()
        outcome_loss = outcome_loss + binary_cross_entropy_with_logits(end_logit, ended.float())
        # The recorded actions are samples of the real policy. A terminated agent has no next observation.
        distillation_loss = cross_entropy(model.rollout_policy(features.detach()), action)
        return (field_loss * ~ended).float().mean() + OUTCOME_WEIGHT * outcome_loss + distillation_loss
