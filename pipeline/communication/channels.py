"""Group channels: each maps the messages of G groups, `[G, K, M]`, to integrated thoughts of the same shape.

The initiator is member 0. `present` `[G, K]` is None if all members are. An absent member's input must reach nobody.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from pipeline.communication.lstm import BidirectionalLstm
from pipeline.config.schema import ChannelParams
from pipeline.models.distributions import MASKED_LOGIT

SEED_COUNT = 1024  # a random initial state is a row of a table, so that a stored `seed` `[G]` reproduces it


class Channel(nn.Module):
    is_one_way = False
    """Only the initiator sends."""
    is_unordered = False
    """A member's output does not depend on the order of the group."""

    def __init__(self, size: int, params: ChannelParams) -> None:
        super().__init__()


class Lstm(Channel):
    """Reads the members in both directions (ATOC: Jiang and Lu, 2018)."""

    noise: Tensor | None

    def __init__(self, size: int, params: ChannelParams) -> None:
        super().__init__(size, params)
        self.sizes = params.layers
        input_sizes = [size, *(2 * hidden_size for hidden_size in params.layers)]
        self.layers = nn.ModuleList(map(BidirectionalLstm, input_sizes, params.layers))
        self.output = nn.Identity() if input_sizes[-1] == size else nn.Linear(input_sizes[-1], size)
        noise = nn.init.normal_(torch.empty(2, 2, SEED_COUNT, sum(self.sizes)), std=0.1)
        self.register_buffer("noise", noise if params.initial_state == "random" else None)

    def forward(self, messages: Tensor, present: Tensor | None, seed: Tensor | None) -> Tensor:
        states = None
        if self.noise is not None and seed is not None:
            states = self.noise.index_select(2, seed).split(self.sizes, -1)
        for index, layer in enumerate(self.layers):
            messages = layer(messages, present, None if states is None else states[index])
        return self.output(messages)


class Relay(Channel):
    """Passes the initiator's message on unchanged, which checks the wiring."""

    is_one_way = True

    def forward(self, messages: Tensor, present: Tensor | None, seed: Tensor | None) -> Tensor:
        return messages[:, :1].expand_as(messages)


class FeedForward(Channel):
    """Passes the initiator's message through a small network."""

    is_one_way = True

    def __init__(self, size: int, params: ChannelParams) -> None:
        super().__init__(size, params)
        hidden = [part for pair in pairwise([size, *params.layers]) for part in (nn.Linear(*pair), nn.ReLU())]
        self.network = nn.Sequential(*hidden, nn.Linear(params.layers[-1], size), nn.Tanh())

    def forward(self, messages: Tensor, present: Tensor | None, seed: Tensor | None) -> Tensor:
        return self.network(messages[:, :1]).expand_as(messages)


class Mean(Channel):
    """Joins each member's message with the mean of the others' (CommNet: Sukhbaatar et al., 2016)."""

    is_unordered = True

    def __init__(self, size: int, params: ChannelParams) -> None:
        super().__init__(size, params)
        self.join = nn.Linear(2 * size, size)

    def compute_scores(self, messages: Tensor) -> Tensor:
        """`[G, K, K]`: the logit of each member's weight on each other one."""
        return messages.new_zeros(messages.shape[0], messages.shape[1], messages.shape[1])

    def forward(self, messages: Tensor, present: Tensor | None, seed: Tensor | None) -> Tensor:
        excluded = torch.eye(messages.shape[1], device=messages.device).bool()
        if present is not None:
            excluded = excluded | ~present[:, None]
        others = self.compute_scores(messages).masked_fill(excluded, MASKED_LOGIT).softmax(2) @ messages
        return self.join(torch.cat([messages, others], 2)).tanh()


class Attention(Mean):
    """Weights the others by the product of their keys and one's query (TarMAC: Das et al., 2019)."""

    def __init__(self, size: int, params: ChannelParams) -> None:
        super().__init__(size, params)
        self.query, self.key = nn.Linear(size, size), nn.Linear(size, size, bias=False)

    def compute_scores(self, messages: Tensor) -> Tensor:
        return self.query(messages) @ self.key(messages).mT / messages.shape[2] ** 0.5


CHANNELS: dict[str, type[Channel]] = {
    "lstm": Lstm,
    "feed_forward": FeedForward,
    "relay": Relay,
    "mean": Mean,
    "attention": Attention,
}
