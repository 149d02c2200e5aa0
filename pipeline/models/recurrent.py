"""Cores: the layers and memories before and after the channel. Tensors are `[T, E, A, ...]`, and states `[E, A, ...]`.

`keep` `[T, E, A, 1]` is 0 where an agent is new, which resets its state. `channel_inputs` is empty in a silent team,
where they would be zeros.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from pipeline.config.schema import TeamParams
from pipeline.estimators import scan_backward
from pipeline.models.encoders import concatenate_features, initialize_orthogonal
from pipeline.runtime import call_in_float32

MAX_SEQUENTIAL_STEPS = 64  # on a GPU. Up to about here, a loop launches fewer kernels than a parallel scan


def apply_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """`inputs` may omit the last columns, if they are zeros."""
    is_complete = inputs.shape[-1] == layer.in_features
    return linear(inputs, layer.weight if is_complete else layer.weight[:, : inputs.shape[-1]], layer.bias)


class LinearScan(torch.autograd.Function):
    """hₜ = decayₜ · hₜ₋₁ + inputₜ: the only loop over time in an update."""

    @staticmethod
    def forward(ctx: Any, decays: Tensor, inputs: Tensor, initial: Tensor) -> Tensor:
        states = initial.new_empty(len(decays) + 1, *initial.shape)
        states[0] = initial
        for decay, term, previous, state in zip(decays, inputs, states, states[1:], strict=False):
            torch.addcmul(term, decay, previous, out=state)
        ctx.save_for_backward(decays, states)
        return states[1:]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (decays, states), gradient = ctx.saved_tensors, gradients[0].clone()
        for t in reversed(range(1, len(decays))):
            gradient[t - 1].addcmul_(decays[t], gradient[t])
        return gradient * states[:-1], gradient, decays[0] * gradient[0]


def scan_in_parallel(decays: Tensor, inputs: Tensor, initial: Tensor) -> Tensor:
    """`LinearScan` in log₂ T steps."""
    inputs = torch.cat([torch.addcmul(inputs[:1], decays[:1], initial), inputs[1:]])
    return scan_backward(inputs.flip(0), decays.flip(0)).flip(0)


class MinGru(nn.Module):
    """A GRU whose gate reads only the input (Feng et al., 2024). The gate's bias starts with a range of time scales."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.update_gate, self.candidate = nn.Linear(input_size, size), nn.Linear(input_size, size)
        self.update_gate.bias = nn.Parameter(torch.linspace(-3, 1, size, device="cpu"))

    def forward(self, inputs: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        update = apply_linear(self.update_gate, inputs).float().sigmoid()
        decays, terms = torch.addcmul(keep, keep, update, value=-1), update * apply_linear(self.candidate, inputs)
        if len(inputs) == 1:
            return torch.addcmul(terms, decays, state)
        is_parallel = inputs.is_cuda and len(inputs) > MAX_SEQUENTIAL_STEPS
        return (scan_in_parallel if is_parallel else LinearScan.apply)(decays, terms, state)


class Core(nn.Module):
    is_time_parallel = True
    """Whether one call can process many steps."""
    sender_size = receiver_size = 0

    def __init__(self, width: int, received_size: int) -> None:
        super().__init__()

    @staticmethod
    def get_thought_size(width: int) -> int:
        return width

    def compute_thought(
        self, encoded: Tensor, channel_inputs: list[Tensor], sender_state: Tensor, receiver_state: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the thought, and the last sender state. `channel_inputs` holds the previous step's `received`."""
        return encoded.relu(), sender_state

    def compute_features(
        self, thought: Tensor, channel_inputs: list[Tensor], state: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the heads' input, and the last receiver state. `channel_inputs` holds `received` and `sent`."""
        raise NotImplementedError


class MinGruCore(Core):
    """A message depends on the sender memory alone, so an update runs each layer once over all steps."""

    def __init__(self, width: int, received_size: int) -> None:
        super().__init__(width, received_size)
        thought_size = self.get_thought_size(width)
        self.sender_size, self.receiver_size = thought_size - width, width
        self.sender_memory = MinGru(width + received_size, self.sender_size)
        self.mix, self.receiver_memory = nn.Linear(thought_size + received_size + 1, width), MinGru(width, width)
        self.output = nn.Linear(2 * width, width)
        initialize_orthogonal(self.mix, self.output)

    @staticmethod
    def get_thought_size(width: int) -> int:
        return width + (width + 1) // 2

    def compute_thought(
        self, encoded: Tensor, channel_inputs: list[Tensor], sender_state: Tensor, receiver_state: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        encoded = encoded.relu()
        states = self.sender_memory(concatenate_features([encoded, *channel_inputs]), sender_state, keep)
        return torch.cat([encoded, states], -1), states[-1]

    def compute_features(
        self, thought: Tensor, channel_inputs: list[Tensor], state: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        mixed = apply_linear(self.mix, concatenate_features([thought, *channel_inputs])).relu_()
        states = self.receiver_memory(mixed, state, keep)
        return self.output(torch.cat([mixed, states], -1)).relu_(), states[-1]


class GruCore(Core):
    """One memory after the channel, which the next thought reads. Gradients cross every hop, and T must be 1."""

    is_time_parallel = False

    def __init__(self, width: int, received_size: int) -> None:
        super().__init__(width, received_size)
        self.receiver_size = width
        self.state_input, self.gru = nn.Linear(width, width, bias=False), nn.GRUCell(width + received_size, width)
        for gate in (*self.gru.weight_ih.data.chunk(3), *self.gru.weight_hh.data.chunk(3)):
            nn.init.orthogonal_(gate)

    def compute_thought(
        self, encoded: Tensor, channel_inputs: list[Tensor], sender_state: Tensor, receiver_state: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        return (encoded + self.state_input(receiver_state * keep)).relu(), sender_state

    def compute_features(
        self, thought: Tensor, channel_inputs: list[Tensor], state: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs = concatenate_features([thought, *channel_inputs[:1]]).flatten(0, 2)
        inputs = pad(inputs, (0, self.gru.input_size - inputs.shape[1]))
        state = call_in_float32(self.gru, inputs, (state * keep).flatten(0, 2)).view_as(state)
        return state[None], state


class FeedForwardCore(Core):
    def __init__(self, width: int, received_size: int) -> None:
        super().__init__(width, received_size)
        self.mix = nn.Linear(width + received_size, width)
        initialize_orthogonal(self.mix, gain=2**0.5)

    def compute_features(
        self, thought: Tensor, channel_inputs: list[Tensor], state: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        return apply_linear(self.mix, concatenate_features([thought, *channel_inputs[:1]])).relu_(), state


def select_core(params: TeamParams) -> type[Core]:
    return {"min_gru": MinGruCore, "gru": GruCore}[params.core] if params.memory else FeedForwardCore
