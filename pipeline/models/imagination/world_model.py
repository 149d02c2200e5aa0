"""The environment model: from an observation and an action to the next observation, the reward and the end."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pipeline.envs.spec import FieldSpec
from pipeline.models.encoders import Encoder, Observation
from pipeline.models.normalizer import ObservationNormalizer, invert_scale

PRIOR_LOGIT = 3.0  # an untrained model expects an id to stay the same, and an episode to continue


class Prediction(NamedTuple):
    observation: Observation
    reward: Tensor
    """`[N]`"""
    end: Tensor
    """`[N]`: the probability that the agent's episode ends."""


class NumberDecoder(nn.Module):
    """Predicts the change of a field's numbers."""

    def __init__(self, field: FieldSpec, width: int, action_count: int) -> None:
        super().__init__()
        self.change, self.normalizer = nn.Linear(width, field.size), ObservationNormalizer(field.size)

    def forward(self, hidden: Tensor, current: Tensor, action: Tensor) -> Tensor:
        return current + (self.change(hidden) * self.normalizer.scale).view_as(current)

    def compute_loss(self, hidden: Tensor, current: Tensor, action: Tensor, expected: Tensor) -> Tensor:
        errors = (self(hidden, current, action) - expected).view(len(current), -1)
        return (errors * invert_scale(self.normalizer.scale)).square().sum(1)


class IdDecoder(nn.Module):
    """Predicts each id of a field as a category.

    Besides a free prediction, a cell can keep its id, or copy it from the cells that the action usually moves there:
    an egocentric view shifts and turns, whatever it contains.
    """

    first: Tensor
    offsets: Tensor

    def __init__(self, field: FieldSpec, width: int, action_count: int) -> None:
        super().__init__()
        self.classes, self.cell_count = list(field.classes), field.size // len(field.classes)
        self.output = nn.Linear(width, (sum(self.classes) + 2) * self.cell_count)
        self.sources = nn.Parameter(torch.zeros(action_count, self.cell_count, self.cell_count))
        for name, values in {"first": field.first, "offsets": [*accumulate(self.classes[:-1], initial=0)]}.items():
            self.register_buffer(name, torch.tensor(values, device="cpu")[:, None], persistent=False)

    def forward(self, hidden: Tensor, current: Tensor, action: Tensor) -> Tensor:
        ids = torch.stack([layer.max(1).indices for layer in self._compute_logits(hidden, current, action)], 1)
        return (ids + self.first).transpose(1, 2).reshape(current.shape).to(current.dtype)

    def compute_loss(self, hidden: Tensor, current: Tensor, action: Tensor, expected: Tensor) -> Tensor:
        layers = zip(self._compute_logits(hidden, current, action), self._split_layers(expected).unbind(1), strict=True)
        return torch.stack([cross_entropy(logits, ids, reduction="none").sum(1) for logits, ids in layers]).sum(0)

    def _split_layers(self, ids: Tensor) -> Tensor:
        """`[N, layers, cells]`, counted from 0."""
        return ids.reshape(-1, self.cell_count, len(self.classes)).transpose(1, 2).long() - self.first

    def _compute_logits(self, hidden: Tensor, current: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """`[N, classes, cells]` for each layer."""
        free, keep, move = self.output(hidden).unflatten(1, (-1, self.cell_count)).split([sum(self.classes), 1, 1], 1)
        one_hot = torch.zeros_like(free).scatter(1, self._split_layers(current) + self.offsets, 1.0)
        moved = one_hot @ self.sources.index_select(0, action)
        return (free + (keep + PRIOR_LOGIT) * one_hot + (move + PRIOR_LOGIT) * moved).split(self.classes, 1)


class WorldModel(nn.Module):
    """Also holds the rollout policy, which is distilled from the real one. Texts are passed through unchanged."""

    def __init__(self, fields: dict[str, FieldSpec], action_count: int, width: int) -> None:
        super().__init__()
        self.encoder, self.action = Encoder(fields, width), nn.Embedding(action_count, 2 * width)
        self.body = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.by_name: dict[str, IdDecoder | NumberDecoder] = {
            name: (IdDecoder if field.classes else NumberDecoder)(field, width, action_count)
            for name, field in fields.items()
            if field.kind != "text"
        }
        self.decoders = nn.ModuleList(self.by_name.values())
        self.outcome, self.reward_normalizer = nn.Linear(width, 2), ObservationNormalizer(1)
        nn.init.constant_(self.outcome.bias[1:], -PRIOR_LOGIT)
        self.rollout_policy = nn.Sequential(nn.ReLU(), nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, action_count))

    def update_normalizers(self, observation: dict[str, Tensor], rewards: Tensor, mask: Tensor) -> None:
        self.encoder.update_normalizers(observation, mask)
        self.reward_normalizer.update(rewards, mask)
        for name, decoder in self.by_name.items():
            if isinstance(decoder, NumberDecoder):
                decoder.normalizer.update(observation[name], mask)

    def compute_hidden(self, features: Tensor, action: Tensor) -> Tensor:
        """The input of all decoders. `features` are the encoder's."""
        scale, shift = self.action(action).chunk(2, 1)
        return self.body(torch.addcmul(shift, features, scale))

    def forward(self, observation: Observation, action: Tensor | None = None) -> tuple[Tensor, Prediction]:
        """One step of N rows. Without an `action` `[N]`, the rollout policy's likeliest is taken and returned."""
        features, _ = self.encoder(observation)
        action = self.rollout_policy(features).argmax(1) if action is None else action
        return action, self._predict(observation, features, action)

    def _predict(self, observation: Observation, features: Tensor, action: Tensor) -> Prediction:
        hidden = self.compute_hidden(features, action)
        fields = {name: decoder(hidden, observation[name], action) for name, decoder in self.by_name.items()}
        reward, end = self.outcome(hidden).unbind(1)
        return Prediction({**observation, **fields}, self.reward_normalizer.denormalize(reward), end.sigmoid())


class CopyModel(WorldModel):
    """A control of the same size, which predicts no change, no reward and no end."""

    def _predict(self, observation: Observation, features: Tensor, action: Tensor) -> Prediction:
        zeros = torch.zeros_like(action, dtype=torch.float)
        return Prediction(observation, zeros, zeros)


MODELS = {"learned": WorldModel, "copy": CopyModel}
