"""The network that all agents share, and its step, which collection, updates and deployment all run."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.communication import gates
from pipeline.communication.broadcast import Broadcast
from pipeline.communication.groups import GroupExchange
from pipeline.communication.quantization import MessageEncoder
from pipeline.communication.traffic import Traffic
from pipeline.config.schema import ChannelParams, GroupParams, ImaginationParams, Params, TeamParams
from pipeline.envs.contract import View
from pipeline.envs.frozen import Frozen
from pipeline.envs.roster import Roster
from pipeline.envs.spec import Spec
from pipeline.models.critic import Critic
from pipeline.models.distributions import ActionHead
from pipeline.models.encoders import Encoder, Observation
from pipeline.models.imagination.rollouts import ImaginationEncoder
from pipeline.models.initiator import (
    INITIATORS,
    TRACE_DECAYS,
    TRACE_LIMIT,
    TRACE_RATE,
    Feedback,
    Initiator,
    InitiatorOutput,
)
from pipeline.models.recurrent import select_core
from pipeline.runtime import constant, uniform
from pipeline.trees import index_tree, tree_map

if TYPE_CHECKING:
    from pipeline.envs.vector_env import VectorEnv

GateKind = Literal["never", "always", "random", "threshold", "sampled"]


class TeamConfig(Frozen):
    """Everything that defines a team, except its weights."""

    spec: Spec
    roster: Roster
    team: TeamParams = TeamParams()
    groups: GroupParams = GroupParams()
    channel: ChannelParams = ChannelParams()
    imagination: ImaginationParams = ImaginationParams()
    gate: GateKind = "never"
    gain: Literal["regret", "value"] | None = None
    """What the initiator predicts, if the gate has one."""

    @classmethod
    def create(cls, vector_env: "VectorEnv", params: Params) -> "TeamConfig":
        sections = {name: getattr(params, name) for name in cls.model_fields if name in Params.model_fields}
        return cls(spec=vector_env.spec, roster=vector_env.roster, **sections)


class CommunicationConfig(NamedTuple):
    gate: gates.Gate
    substitute: Callable[[Tensor], Tensor] | None = None
    """Replaces the messages `[T, E, A, M]` that other agents receive."""
    offline: Tensor | None = None
    """`[A]`: the agents whose radio has failed. They still decide to send, but no packet leaves or reaches them."""


class Carry(NamedTuple):
    """All state between two steps. Every tensor has E as its first dimension."""

    sender_state: Tensor
    receiver_state: Tensor
    feedback: Feedback
    link_state: Any
    past_messages: Tensor


class TeamInputs(NamedTuple):
    """`[T, E, A, ...]`. With T > 1, `traffic` and `feedback` are those that were recorded step by step."""

    view: View
    continues: Tensor
    traffic: Traffic | None = None
    feedback: Feedback | None = None


class TeamOutput(NamedTuple):
    """`[T, E, A, ...]`"""

    observation: Tensor
    """The normalized fields."""
    feedback: Feedback
    thought: Tensor
    message: Tensor
    initiator: InitiatorOutput | None
    """None unless the gate requested it."""
    traffic: Traffic
    received: Tensor
    features: Tensor


class Team(nn.Module):
    training_steps: Tensor
    """Environment steps of all the rounds that led to this team."""
    threshold: Tensor
    """The gain above which a learned gate opens."""
    send_rate: Tensor
    """The probability with which a random gate opens, and at which a learned gate aims."""
    exploration: Tensor
    """The share of a learned gate's decisions that are random in training."""
    initiator: Initiator | None

    def __init__(self, config: TeamConfig) -> None:
        super().__init__()
        self.config, spec, width, core = config, config.spec, config.team.width, select_core(config.team)
        self.thought_size, imagines = core.get_thought_size(width), config.imagination.model != "none"
        self.encoder = ImaginationEncoder(spec, width, config.imagination) if imagines else Encoder(spec.fields, width)
        self.message_encoder = MessageEncoder(self.thought_size, config.channel)
        self.message_size, self.message_bits = self.message_encoder.size, self.message_encoder.bit_count
        self.protocol: Broadcast | GroupExchange
        if config.channel.protocol == "broadcast":
            self.protocol = Broadcast(config.channel, self.message_size, self.thought_size, width)
        else:
            self.protocol = GroupExchange(
                config.channel, config.groups, self.message_size, self.message_encoder.quantize
            )
        self.core = core(width, self.protocol.received_size)
        self.action_head, self.baseline_head = ActionHead(spec.actions, width), nn.Linear(width, 1)

        observation_size = self.encoder.observation_size
        self.critic = Critic(width, observation_size, spec.state_size, config.team.critic == "central")
        self.future_head, self.teammate_head = nn.Linear(width, observation_size), nn.Linear(width, observation_size)
        self.reward_head = nn.Linear(width, spec.actions.mask_size + 1)
        self.register_buffer("training_steps", torch.tensor(0))
        for name in ("threshold", "send_rate", "exploration"):
            self.register_buffer(name, torch.tensor(0.0))
        self.initiator = INITIATORS[config.gain](self.thought_size, width, self.message_size) if config.gain else None

    @property
    def device(self) -> torch.device:
        return self.training_steps.device

    @property
    def has_static_shapes(self) -> bool:
        """Whether no shape and no branch depends on the values of tensors, as a CUDA graph requires."""
        return self.encoder.has_static_shapes and (self.protocol.has_static_shapes or self.config.gate == "never")

    @property
    def gate(self) -> gates.Gate:
        """The team's own gate, without exploration."""
        return {
            "never": gates.never,
            "always": gates.always,
            "random": gates.create_random_gate(self.send_rate),
            "threshold": gates.create_threshold_gate(self.threshold),
            "sampled": gates.create_sampled_gate(self.threshold),
        }[self.config.gate]

    def set_gate(self, gate: GateKind, send_rate: float = 0, gain: Literal["regret", "value"] | None = None) -> None:
        """Keep the initiator if it predicts `gain` already. Otherwise replace it, with torch's global generator."""
        if gain != self.config.gain:
            sizes = self.thought_size, self.config.team.width, self.message_size
            self.initiator = INITIATORS[gain](*sizes).to(self.device) if gain else None
            self.threshold.fill_(-torch.inf)
        self.config = self.config.model_copy(update={"gate": gate, "gain": gain})
        self.send_rate.fill_(send_rate)

    def simplify_gate(self) -> None:
        """Replace a learned gate whose threshold is infinite with one that needs no initiator."""
        if self.config.gate == "threshold" and self.threshold.isinf():
            self.set_gate("never" if self.threshold > 0 else "always")

    def simulate_link(self, **changes: Any) -> "Team":
        """Return a copy with other values of the channel's link params. Its agents keep their cache's `max_age`."""
        team, channel = deepcopy(self), self.config.channel.model_copy(update=changes)
        team.config = self.config.model_copy(update={"channel": channel})
        if isinstance(team.protocol, Broadcast):
            team.protocol.link_model.configure_link(channel)
        return team

    def create_carry(self, num_envs: int, agent_count: int) -> Carry:
        core, protocol = self.core, self.protocol
        feedback_sizes = protocol.received_size, self.config.team.width, 2 * len(TRACE_DECAYS), self.message_size
        sender_state, receiver_state, *feedback = (
            self.threshold.new_zeros(num_envs, agent_count, size)
            for size in (core.sender_size, core.receiver_size, *feedback_sizes)
        )
        link_state = protocol.create_state(num_envs, agent_count, self.device)
        past_messages = self.threshold.new_zeros(num_envs, protocol.max_age, agent_count, self.message_size)
        return Carry(sender_state, receiver_state, Feedback(*feedback), link_state, past_messages)

    def forward(
        self,
        inputs: TeamInputs,
        carry: Carry,
        communication: CommunicationConfig | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[TeamOutput, Carry]:
        """Run T steps. Without `inputs.traffic`, T is 1, and the gate and the link model draw from `generator`."""
        view, traffic, keep = inputs.view, inputs.traffic, inputs.continues[..., None].float()
        feedback = inputs.feedback or tree_map(lambda values: values * keep, carry.feedback)
        observation = tree_map(lambda field: field.flatten(0, 2), view.observation)
        is_silent = traffic.routing is None if traffic else bool(communication and communication.gate is gates.never)
        normalized, thought, message, carry = self.encode_message(observation, feedback, carry, keep, is_silent)

        initiator_output = None
        if traffic is None:
            assert communication is not None and generator is not None
            predict_gain = cache(lambda: self.predict_gain(thought, message, feedback))
            traffic, carry = self._route_messages(inputs, carry, predict_gain, communication, generator)
            initiator_output = predict_gain() if predict_gain.cache_info().currsize else None

        received = feedback.received  # zeros in a silent team
        if traffic.routing is not None:  # the only path from one agent to another
            substitutes = communication.substitute(message) if communication and communication.substitute else None
            received, past = self.protocol(thought, message, substitutes, traffic.routing, carry.past_messages)
            carry = carry._replace(past_messages=past)
        sent = traffic.sent
        features, carry = self.update_hidden_state(thought, message, sent, received, feedback, carry, keep, is_silent)
        return TeamOutput(normalized, feedback, thought, message, initiator_output, traffic, received, features), carry

    def encode_message(
        self, observation: Observation, feedback: Feedback, carry: Carry, keep: Tensor, is_silent: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Carry]:
        """The part of a step before the channel. Return the normalized fields, the thought and the message."""
        encoded, normalized = (rows.unflatten(0, keep.shape[:3]) for rows in self.encoder(observation))
        states, channel_inputs = (carry.sender_state, carry.receiver_state), [] if is_silent else [feedback.received]
        thought, sender_state = self.core.compute_thought(encoded, channel_inputs, *states, keep)
        message = feedback.message if is_silent else self.message_encoder(thought)
        return normalized, thought, message, carry._replace(sender_state=sender_state)

    def predict_gain(self, thought: Tensor, message: Tensor, feedback: Feedback) -> InitiatorOutput:
        assert self.initiator is not None
        return self.initiator(thought, message, feedback)

    def update_hidden_state(
        self,
        thought: Tensor,
        message: Tensor,
        sent: Tensor,
        received: Tensor,
        last: Feedback,
        carry: Carry,
        keep: Tensor,
        is_silent: bool = False,
    ) -> tuple[Tensor, Carry]:
        """The part of a step after the channel. Return the heads' input."""
        channel_inputs = [] if is_silent else [received, sent := sent[..., None].float()]
        features, receiver_state = self.core.compute_features(thought, channel_inputs, carry.receiver_state, keep)
        traces, last_message = last.traces[-1], last.message[-1]
        if not is_silent:
            with torch.no_grad():
                events = torch.stack([sent[-1], received[-1].abs().amax(-1, keepdim=True).sign()], -2)
                traces = traces.unflatten(-1, (2, -1)) * constant(TRACE_DECAYS, self.device)
                traces = (traces + TRACE_RATE * events * (TRACE_LIMIT - traces)).flatten(-2)
                last_message = last_message.lerp(message[-1], sent[-1])
        feedback = Feedback(received[-1].detach(), features[-1].detach(), traces, last_message)
        return features, carry._replace(receiver_state=receiver_state, feedback=feedback)

    def compute_values(self, features: Tensor, observation: Tensor, inputs: TeamInputs) -> Tensor:
        """The critic's standardized values. An agent that was just truncated has one too."""
        return self.critic(features, observation, inputs.view.state, inputs.view.alive | inputs.continues)

    def _route_messages(
        self,
        inputs: TeamInputs,
        carry: Carry,
        predict_gain: gates.PredictGain,
        communication: CommunicationConfig,
        generator: torch.Generator,
    ) -> tuple[Traffic, Carry]:
        alive = inputs.view.alive
        if communication.gate is gates.never:
            return Traffic(torch.zeros_like(alive), torch.zeros_like(alive, dtype=torch.long), None), carry
        sent = communication.gate(predict_gain, uniform(generator, *alive.shape)) & alive
        drop, offline = self.config.channel.drop, communication.offline
        online = alive if offline is None else alive & ~offline
        step = index_tree((sent & online, inputs.view._replace(observation=None, alive=online), inputs.continues), 0)
        traffic, link_state = self.protocol.route_messages(*step, carry.link_state, drop, generator)
        traffic = index_tree(traffic, None)
        if offline is not None:
            traffic = traffic._replace(sent=traffic.sent | (sent & offline))
        return traffic, carry._replace(link_state=link_state)
