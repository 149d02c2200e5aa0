"""An encoder for each kind of observation field."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, layer_norm, pad

from pipeline.envs.spec import FieldSpec
from pipeline.models.normalizer import ObservationNormalizer
from pipeline.models.vocabulary import CAPACITY, PADDING
from pipeline.runtime import call_in_float32

CELL_SIZE = 16  # of the embedding of a grid cell
TEXT_SIZE = 32  # of the embedding of a word, and of a text


class Tokens(NamedTuple):
    """The texts of N rows, with each distinct text stored once."""

    ids: Tensor
    """`[U, L]`, padded at the end."""
    text_index: Tensor
    """`[N]`: the text of each row."""


class FieldEncoder(nn.Module):
    """Maps a field `[N, ...]` to `[N, size]`. `context` `[N, TEXT_SIZE]` encodes the observation's texts, if any."""

    size: int

    def update_normalizer(self, values: Tensor, mask: Tensor) -> None:
        """Follow the rows of `values` at which `mask` is true, if the field has a scale."""

    def normalize_features(self, features: Tensor) -> Tensor:
        """Return the output at unit scale, as an input of the critic and a target of prediction."""
        return layer_norm(features, features.shape[-1:])


class Vector(FieldEncoder):
    def __init__(self, field: FieldSpec, width: int, has_context: bool) -> None:
        super().__init__()
        self.size, self.normalizer = field.size, ObservationNormalizer(field.size)

    def forward(self, values: Tensor, context: Tensor | None) -> Tensor:
        return self.normalizer(values)

    def update_normalizer(self, values: Tensor, mask: Tensor) -> None:
        self.normalizer.update(values, mask)

    def normalize_features(self, features: Tensor) -> Tensor:
        return features


def _compute_offsets(field: FieldSpec) -> Tensor:
    """What turns each id of `field` into a row of one table."""
    starts = accumulate(field.classes, initial=0)
    return torch.tensor([start - first for start, first in zip(starts, field.first, strict=False)], device="cpu")


class Category(FieldEncoder):
    """One-hot for each entry, scaled to about the variance of a normalized vector."""

    offsets: Tensor
    gains: Tensor

    def __init__(self, field: FieldSpec, width: int, has_context: bool) -> None:
        super().__init__()
        self.size = sum(field.classes)
        self.register_buffer("offsets", _compute_offsets(field), persistent=False)
        self.register_buffer("gains", torch.tensor([min(count**0.5, 4.0) for count in field.classes]))

    def forward(self, ids: Tensor, context: Tensor | None) -> Tensor:
        columns = ids.reshape(-1, len(self.offsets)).long() + self.offsets
        return self.gains.new_zeros(len(columns), self.size).scatter(1, columns, self.gains.expand_as(columns))

    def normalize_features(self, features: Tensor) -> Tensor:
        return features


class Grid(FieldEncoder):
    """Embeds the ids of each cell, modulates the cells by any text (FiLM), and convolves."""

    offsets: Tensor

    def __init__(self, field: FieldSpec, width: int, has_context: bool) -> None:
        super().__init__()
        self.register_buffer("offsets", _compute_offsets(field), persistent=False)
        self.cells = nn.Parameter(torch.empty(sum(field.classes), CELL_SIZE))
        nn.init.normal_(self.cells, std=len(field.classes) ** -0.5)
        self.film = nn.Linear(TEXT_SIZE, 2 * CELL_SIZE) if has_context else None
        self.shape = rows, columns = field.shape[:2]
        self.layers, self.size = _create_convolutions(CELL_SIZE, rows, columns, width), width

    def forward(self, ids: Tensor, context: Tensor | None) -> Tensor:
        rows = ids.reshape(-1, len(self.offsets)).long() + self.offsets
        cells = embedding_bag(rows, self.cells, mode="sum").view(-1, *self.shape, CELL_SIZE)
        if self.film is not None:
            scale, shift = self.film(context)[:, None, None].chunk(2, 3)
            cells = torch.addcmul(shift, cells, scale).relu()
        return self.layers(cells.permute(0, 3, 1, 2))


class Image(FieldEncoder):
    """Normalizes each color channel, and convolves."""

    def __init__(self, field: FieldSpec, width: int, has_context: bool) -> None:
        super().__init__()
        self.field = field
        _, rows, columns, channels = field.arrange_image(torch.empty(1, *field.shape, device="meta")).shape
        self.normalizer = ObservationNormalizer(channels, scale=255 if field.dtype == "uint8" else 1)
        self.layers, self.size = _create_convolutions(channels, rows, columns, width), width

    def forward(self, pixels: Tensor, context: Tensor | None) -> Tensor:
        pixels = self.field.arrange_image(pixels)
        return self.layers(self.normalizer(pixels).view(pixels.shape).permute(0, 3, 1, 2))

    def update_normalizer(self, values: Tensor, mask: Tensor) -> None:
        self.normalizer.update(self.field.arrange_image(values), mask)


def _create_convolutions(channels: int, rows: int, columns: int, width: int) -> nn.Sequential:
    """Halve both sides until they are at most 4, then flatten, which keeps the spatial layout."""
    layers: list[nn.Module] = []
    while not layers or max(rows, columns) > 4:
        stride, features = 2 if max(rows, columns) > 4 else 1, 32 if layers else 16
        layers += [nn.Conv2d(channels, features, 3, stride, padding=1), nn.ReLU(inplace=True)]
        channels, rows, columns = features, -(-rows // stride), -(-columns // stride)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * rows * columns, width), nn.ReLU(inplace=True))


class Text(FieldEncoder):
    """A GRU's state after the last word, plus the sum of the embeddings, so that each word counts from the start."""

    def __init__(self, field: FieldSpec, width: int, has_context: bool) -> None:
        super().__init__()
        self.size, self.embedding = TEXT_SIZE, nn.Embedding(CAPACITY, TEXT_SIZE)
        self.gru = nn.GRU(TEXT_SIZE, TEXT_SIZE, batch_first=True)

    def forward(self, tokens: Tokens, context: Tensor | None = None) -> Tensor:
        is_word = (tokens.ids != PADDING).float()
        is_last = is_word - pad(is_word[:, 1:], (0, 1))  # all zeros for an empty text, which encodes to zeros
        embedded = self.embedding(tokens.ids)
        weights = is_word / is_word.sum(1, keepdim=True).clamp(min=1).sqrt()
        texts = (call_in_float32(self.gru, embedded)[0] * is_last[..., None] + embedded * weights[..., None]).sum(1)
        return texts.index_select(0, tokens.text_index)


ENCODERS = {"vector": Vector, "category": Category, "grid": Grid, "image": Image, "text": Text}
