"""The optimizers, on torch's functional kernels. Its `Optimizer` class imports the compiler, which takes a second.

All state exists from the start and changes in place, as does the learning rate, so a CUDA graph can replay a step.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from pipeline.config.schema import RmspropParams, TrainParams

MIN_MATRIX_SIDE = 16  # a narrower matrix reads an observation or writes an output, and is left to Adam


class Optimizer:
    average_count = 2

    def __init__(self, weights: list[nn.Parameter], lr: Tensor) -> None:
        self.lr = lr
        self.states = {
            weight: [weight.new_zeros(()), *(torch.zeros_like(weight) for _ in range(self.average_count))]
            for weight in weights
        }
        """For each weight, its step count and its running averages."""

    def list_tensors(self) -> list[Tensor]:
        return [tensor for state in self.states.values() for tensor in state]

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """Update each weight that has a gradient, and delete that gradient."""
        rows = [(weight, weight.grad, *state) for weight, state in self.states.items() if weight.grad is not None]
        if rows:
            self._update_weights(*map(list, zip(*rows, strict=True)))
        for weight in self.states:
            weight.grad = None

    def _update_weights(self, *columns: list[Tensor]) -> None:
        """`columns` holds the weights, their gradients, their step counts, and each of their running averages."""
        raise NotImplementedError


class Adam(Optimizer):
    def _update_weights(self, *columns: list[Tensor]) -> None:
        weights, gradients, steps, means, squares = columns
        adam(
            *(weights, gradients, means, squares, [], steps),
            fused=True,
            capturable=self.lr.is_cuda,
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            eps=1e-5,
            amsgrad=False,
            weight_decay=0,
            maximize=False,
        )


class Rmsprop(Optimizer):
    def __init__(self, weights: list[nn.Parameter], lr: Tensor, params: RmspropParams) -> None:
        super().__init__(weights, lr)
        self.params = params

    def _update_weights(self, *columns: list[Tensor]) -> None:
        weights, gradients, steps, momenta, squares = columns
        rmsprop(
            *(weights, gradients, squares, [], momenta, steps),
            foreach=True,
            capturable=self.lr.is_cuda,
            lr=self.lr,
            alpha=self.params.decay,
            eps=self.params.epsilon,
            momentum=self.params.momentum,
            weight_decay=0,
            centered=False,
        )


class Muon(Optimizer):
    """Steps along the orthogonalized momentum of each matrix (after Keller Jordan), so rare directions count too.

    Torch's own reads the learning rate on the host, and processes one matrix at a time in bfloat16.
    """

    MOMENTUM = 0.9
    GAIN = 2.5  # relative to the learning rate that suits Adam
    average_count = 1

    def _update_weights(self, *columns: list[Tensor]) -> None:
        by_shape = defaultdict(list)
        for weight, gradient, _, momentum in zip(*columns, strict=True):
            nesterov = gradient.lerp(momentum.lerp_(gradient, 1 - self.MOMENTUM), self.MOMENTUM)
            by_shape[weight.shape].append((weight, nesterov))
        for (row_count, column_count), pairs in by_shape.items():
            rate = self.lr * (self.GAIN * max(1, row_count / column_count) ** 0.5)
            steps = orthogonalize_matrices(torch.stack([nesterov for _, nesterov in pairs])) * rate
            for (weight, _), step in zip(pairs, steps, strict=True):
                weight -= step


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of `[B, R, C]` near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def create_optimizers(weights: list[nn.Parameter], lr: Tensor, params: TrainParams) -> list[Optimizer]:
    if params.optimizer == "rmsprop":
        return [Rmsprop(weights, lr, params.rmsprop)]
    uses_muon = params.optimizer == "muon"
    matrices = {
        weight: None for weight in weights if uses_muon and weight.ndim == 2 and min(weight.shape) >= MIN_MATRIX_SIDE
    }
    return [Adam([weight for weight in weights if weight not in matrices], lr), Muon(list(matrices), lr)]
