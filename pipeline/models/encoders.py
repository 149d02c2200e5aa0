"""From the fields of an observation to one feature vector."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from pipeline.envs.spec import FieldSpec
from pipeline.envs.text import unpack_texts
from pipeline.models.fields import ENCODERS, Tokens
from pipeline.models.vocabulary import PADDING, Vocabulary, split_words

if TYPE_CHECKING:
    from pipeline.models.imagination.rollouts import Imagination

Observation = Mapping[str, Tensor | Tokens]
"""Fields `[N, ...]`. A text is UTF-8 bytes, or already tokenized."""


def initialize_orthogonal(*modules: nn.Module, gain: float = 1.0) -> None:
    """Torch's default initialization shrinks the signal in each layer, and a message passes through many."""
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, (nn.Linear, nn.Conv2d)) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)


def concatenate_features(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class Encoder(nn.Module):
    imagination: "Imagination | None"

    def __init__(self, fields: dict[str, FieldSpec], width: int) -> None:
        super().__init__()
        self.text_fields = [name for name, field in fields.items() if field.kind == "text"]
        self.vocabulary, has_context = Vocabulary(), bool(self.text_fields)
        self.has_static_shapes, self.imagination = not self.text_fields, None
        self.by_name = {name: ENCODERS[field.kind](field, width, has_context) for name, field in fields.items()}
        self.parts = nn.ModuleList(self.by_name.values())
        sizes = [part.size for part in self.by_name.values()]
        self.observation_size = sum(sizes)
        self.mix = nn.Sequential(nn.Linear(sum(sizes), width), nn.ReLU(inplace=True), nn.Linear(width, width))
        initialize_orthogonal(self, gain=2**0.5)
        # Each field starts with equal variance, so that an image does not dominate two numbers beside it.
        for columns, size in zip(self.get_parameter("mix.0.weight").data.split(sizes, 1), sizes, strict=True):
            columns.mul_((sum(sizes) / len(sizes) / size) ** 0.5)

    def update_normalizers(self, observation: dict[str, Tensor], mask: Tensor) -> None:
        for name, part in self.by_name.items():
            part.update_normalizer(observation[name], mask)

    def update_vocabulary(self, observation: dict[str, Tensor]) -> None:
        for name in self.text_fields:
            texts = dict.fromkeys(unpack_texts(observation[name].flatten(0, -2)))
            self.vocabulary.add_words(word for text in texts for word in split_words(text))

    def tokenize_texts(self, observation: Observation) -> Observation:
        texts = {name: text for name in self.text_fields if isinstance(text := observation[name], Tensor)}
        return {**observation, **{name: self._tokenize_field(text) for name, text in texts.items()}}

    def forward(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """Return the features `[N, H]`, and the normalized fields `[N, observation_size]` without gradients."""
        observation = self.tokenize_texts(observation)
        texts = {name: self.by_name[name](observation[name]) for name in self.text_fields}
        context = sum(texts.values()) if texts else None
        parts = {
            part: texts[name] if name in texts else part(observation[name], context)
            for name, part in self.by_name.items()
        }
        normalized = [part.normalize_features(features.detach()) for part, features in parts.items()]
        return self.mix(concatenate_features(list(parts.values()))), concatenate_features(normalized)

    def _tokenize_field(self, packed: Tensor) -> Tokens:
        indices: dict[str, int] = {}
        index = [indices.setdefault(text, len(indices)) for text in unpack_texts(packed)]
        ids = [self.vocabulary.encode_text(text) or [PADDING] for text in indices or [""]]
        padded = pad_sequence([torch.tensor(row, device="cpu") for row in ids], True, PADDING)
        return Tokens(padded.to(packed.device), torch.tensor(index, dtype=torch.long, device=packed.device))
