"""An encoder that looks ahead (I2A: Weber et al., 2017), with one imagined rollout for each of K actions."""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.config.schema import ImaginationParams
from pipeline.envs.spec import Spec
from pipeline.errors import ParleyError
from pipeline.models.encoders import Encoder, Observation
from pipeline.models.fields import Tokens
from pipeline.models.imagination.deduplication import find_unique_rows, select_observations
from pipeline.models.imagination.world_model import MODELS
from pipeline.runtime import call_in_float32
from pipeline.trees import select_rows, tree_map

MAX_ACTIONS = 32


class ImaginedRollouts(NamedTuple):
    """`[N, K, D, ...]`: the result of each of D imagined steps. Steps after an end are undefined."""

    action: Tensor
    """Its row in `Imagination.actions`."""
    observation: dict[str, Tensor]
    """The fields that are not text."""
    reward: Tensor
    end: Tensor


class Imagination(nn.Module):
    actions: Tensor
    """`[K, branches]`: every action."""

    def __init__(self, spec: Spec, width: int, params: ImaginationParams) -> None:
        super().__init__()
        if spec.actions.low:
            raise ParleyError("imagination.model: continuous actions cannot be enumerated; set it to none")
        if (count := math.prod(spec.actions.branches)) > MAX_ACTIONS:
            raise ParleyError(f"imagination.model: {count:,} actions are more than {MAX_ACTIONS}; set it to none")
        self.action_count, self.depth = count, params.depth
        actions = torch.tensor([*product(*map(range, spec.actions.branches))], device="cpu")
        self.register_buffer("actions", actions, persistent=False)
        self.model = MODELS[params.model](spec.fields, count, params.width)
        self.frame_encoder = Encoder(spec.fields, params.code_size)
        self.lstm = nn.LSTM(params.code_size + 2, params.code_size, batch_first=True)
        self.output = nn.Linear(count * params.code_size, width)

    def index_actions(self, actions: Tensor) -> Tensor:
        """Map `[N, branches]` to rows of `actions`."""
        return (actions[:, None] == self.actions).all(2).byte().argmax(1)

    @torch.no_grad()
    def imagine(self, observation: Observation, rows: Tensor) -> ImaginedRollouts:
        """Compute the rollouts of `rows` of the tokenized `observation`, in one batch and without gradients."""
        action: Tensor = torch.arange(self.action_count, device=rows.device).repeat(len(rows))
        observation = select_observations(observation, rows[:, None].expand(-1, self.action_count).flatten())
        steps = []
        for depth in range(self.depth):
            if depth:  # many actions change nothing, and from here on the observation determines the action
                unique, inverse = find_unique_rows(observation)
                action, (observation, reward, end) = self.model(select_observations(observation, unique))
                observation = select_observations(observation, inverse)
                action, reward, end = select_rows((action, reward, end), inverse, 1)
            else:
                _, (observation, reward, end) = self.model(observation, action)
            fields = {name: values for name, values in observation.items() if isinstance(values, Tensor)}
            steps.append(ImaginedRollouts(action, fields, reward, end))
        return tree_map(lambda *parts: torch.stack(parts, 1).unflatten(0, (len(rows), self.action_count)), *steps)

    def forward(self, observation: Observation) -> Tensor:
        """Encode the rollouts as `[N, H]`. The LSTM reads each one from its end backwards."""
        rows, inverse = find_unique_rows(observation)
        rollouts = tree_map(lambda part: part.flatten(0, 1), self.imagine(observation, rows))
        texts = {name: field for name, field in observation.items() if isinstance(field, Tokens)}
        frames = select_observations(texts, rows[:, None].expand(-1, self.action_count * self.depth).flatten())
        frames = {**frames, **tree_map(lambda part: part.flatten(0, 1), rollouts.observation)}
        unique, frame_index = find_unique_rows(frames)
        encoded = self.frame_encoder(select_observations(frames, unique))[0].index_select(0, frame_index)

        outcomes = torch.stack([self.model.reward_normalizer(rollouts.reward).view_as(rollouts.end), rollouts.end], 2)
        end_count = (outcomes[..., 1:] > 0.5).float().cumsum(1)
        earlier_end_count = nn.functional.pad(end_count, (0, 0, 1, 0))[:, :-1]
        steps = [encoded.unflatten(0, rollouts.end.shape) * (end_count == 0), outcomes * (earlier_end_count == 0)]
        codes = call_in_float32(self.lstm, torch.cat(steps, 2).flip(1))[0][:, -1]
        return self.output(codes.reshape(-1, self.output.in_features)).index_select(0, inverse)


class ImaginationEncoder(Encoder):
    imagination: Imagination

    def __init__(self, spec: Spec, width: int, params: ImaginationParams) -> None:
        super().__init__(spec.fields, width)
        self.has_static_shapes, self.imagination = False, Imagination(spec, width, params)

    def update_normalizers(self, observation: dict[str, Tensor], mask: Tensor) -> None:
        super().update_normalizers(observation, mask)
        self.imagination.frame_encoder.update_normalizers(observation, mask)

    def forward(self, observation: Observation) -> tuple[Tensor, Tensor]:
        observation = self.tokenize_texts(observation)
        features, normalized = super().forward(observation)
        return features + self.imagination(observation), normalized
