"""The `broadcast` protocol: one packet, one way, to all in range. Each receiver caches each sender's last message."""

import torch
from torch import Tensor, nn

from pipeline.communication.channels import CHANNELS
from pipeline.communication.link_model import LinkModel, LinkState
from pipeline.communication.traffic import Inbox, Traffic
from pipeline.config.schema import ChannelParams
from pipeline.envs.contract import View
from pipeline.models.encoders import initialize_orthogonal
from pipeline.runtime import constant

AGE_SIZE = 3
KEY_SIZE = 16
MAX_SCORE = 5.0
ENTRIES_PER_NEIGHBOUR = 3  # the capacity of a cache, where the environment lists neighbours


class InboxAttention(nn.Module):
    """Attention over the cached messages (TarMAC: Das et al., 2019), and over a null message with score 0."""

    def __init__(self, params: ChannelParams, message_size: int, thought_size: int, width: int) -> None:
        super().__init__()
        self.size = (width + 1) // 2
        self.decoder = nn.Linear(message_size + AGE_SIZE, self.size)
        self.query, self.key = nn.Linear(thought_size, KEY_SIZE), nn.Linear(self.size, KEY_SIZE)
        initialize_orthogonal(self.decoder)

    def forward(self, thought: Tensor, message: Tensor, entries: Tensor, valid: Tensor) -> Tensor:
        """`entries` `[..., R, K, M + AGE_SIZE]` and `valid` `[..., A, K]` give `[..., A, size]`, as in `Inbox`."""
        values = self.decoder(entries).relu()
        weights = self._compute_weights(thought, values, valid.unflatten(-2, (values.shape[-3], -1)))
        return (weights.mT * values).sum(-2) if weights.shape[-2] == 1 else (weights @ values).flatten(-3, -2)

    def _compute_weights(self, thought: Tensor, values: Tensor, valid: Tensor) -> Tensor:
        queries = (self.query(thought) * KEY_SIZE**-0.5).view(*valid.shape[:-1], KEY_SIZE)
        if valid.shape[-2] == 1:  # with a cache for each receiver, projecting its query is cheaper than its entries
            scores = (queries @ self.key.weight * values).sum(-1)[..., None, :] + queries @ self.key.bias[:, None]
        else:
            scores = queries @ self.key(values).mT
        weights = scores.clamp(max=MAX_SCORE).exp() * valid
        return weights / (1 + weights.sum(-1, keepdim=True))


class InboxMean(InboxAttention):
    """The mean of the cached messages (CommNet: Sukhbaatar et al., 2016)."""

    def __init__(self, params: ChannelParams, message_size: int, thought_size: int, width: int) -> None:
        super().__init__(params, message_size, thought_size, width)
        del self.query, self.key

    def _compute_weights(self, thought: Tensor, values: Tensor, valid: Tensor) -> Tensor:
        return valid / valid.sum(-1, keepdim=True).clamp(min=1)


class InboxAsGroup(nn.Module):
    """Runs a group channel on a receiver's own message and its cache. A one-way channel reads the newest entry."""

    def __init__(self, params: ChannelParams, message_size: int, thought_size: int, width: int) -> None:
        super().__init__()
        self.size, self.channel = message_size, CHANNELS[params.kind](message_size, params)
        self.age_encoder = nn.Linear(AGE_SIZE, message_size, bias=False)
        nn.init.zeros_(self.age_encoder.weight)

    def forward(self, thought: Tensor, message: Tensor, entries: Tensor, valid: Tensor) -> Tensor:
        entries = entries.expand(*valid.shape, -1)
        members, present = entries[..., :-AGE_SIZE] + self.age_encoder(entries[..., -AGE_SIZE:]), None
        if self.channel.is_one_way:
            newest = entries[..., -1].masked_fill(~valid, torch.inf).argmin(-1)
            members = members.gather(-2, newest[..., None, None].expand(*newest.shape, 1, self.size))
        else:
            members = torch.cat([message[..., None, :], members], -2)
            present = torch.cat([torch.ones_like(valid[..., :1]), valid], -1).flatten(0, -2)
        return self.channel(members.flatten(0, -3), present, None)[:, 0].view_as(message) * valid.any(-1, keepdim=True)


class Broadcast(nn.Module):
    has_static_shapes = True

    def __init__(self, params: ChannelParams, message_size: int, thought_size: int, width: int) -> None:
        super().__init__()
        channel = {"attention": InboxAttention, "mean": InboxMean}.get(params.kind, InboxAsGroup)
        self.channel, self.link_model = channel(params, message_size, thought_size, width), LinkModel(params)
        self.received_size, self.max_age = self.channel.size, self.link_model.max_age
        self.create_state = self.link_model.create_state
        waits = (age - self.link_model.min_delay for age in range(self.max_age + 1))
        self.age_features = tuple((float(wait <= 0), float(wait == 1), min(wait / 4, 4.0)) for wait in waits)

    def route_messages(
        self, sent: Tensor, view: View, continues: Tensor, state: LinkState, drop: float, generator: torch.Generator
    ) -> tuple[Traffic, LinkState]:
        """One step, `[E, A, ...]`. A broadcast counts as one message, whoever receives it."""
        state = self.link_model.transmit_packets(sent, view, continues, state, drop, generator)
        age, sender = state.age, None
        if view.neighbours is not None and (size := ENTRIES_PER_NEIGHBOUR * view.neighbours.shape[2]) < age.shape[2]:
            age, sender = age.topk(size, largest=False)
        valid = age <= self.max_age
        if self.link_model.is_uniform(view, drop):
            age = age.amin(1, keepdim=True)
        return Traffic(sent, sent.long(), Inbox(age.clamp(max=self.max_age), sender, valid)), state

    def forward(
        self, thought: Tensor, message: Tensor, substitutes: Tensor | None, inbox: Inbox, past_messages: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return what each agent receives `[T, E, A, received_size]`, and the next `past_messages` `[E, W, A, M]`."""
        step_count, num_envs, agent_count, _ = message.shape
        timeline = torch.cat([past_messages, (message if substitutes is None else substitutes).transpose(0, 1)], 1)
        rows = torch.arange(num_envs * timeline.shape[1], device=message.device).view(num_envs, -1)
        sender = torch.arange(agent_count, device=message.device) if inbox.sender is None else inbox.sender
        age = inbox.age.long().clamp(0, self.max_age)
        index = (rows[:, self.max_age :].T[..., None, None] - age) * agent_count + sender.clamp(min=0)
        messages = timeline.flatten(0, 2).index_select(0, index.flatten()).unflatten(0, index.shape)
        return self.aggregate_messages(thought, message, messages, age, inbox.valid), timeline[:, step_count:]

    def aggregate_messages(
        self, thought: Tensor, message: Tensor, cached: Tensor, age: Tensor, valid: Tensor
    ) -> Tensor:
        """`cached` is `[..., R, K, M]`, and `age` `[..., R, K]`."""
        age_features = nn.functional.embedding(age, constant(self.age_features, age.device))
        return self.channel(thought, message, torch.cat([cached, age_features], -1), valid)
