"""A CUDA graph around a whole iteration: its kernels are captured once, and then launched in one call."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pipeline.runtime import defer_checks
from pipeline.trees import tree_map

Metrics = dict[str, Tensor]


class CudaRecorder:
    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()

    def warm_up(self, function: Callable[[], Metrics]) -> Metrics:
        """What is allocated on first use, such as an optimizer's state, must exist before the capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = function()
        torch.cuda.current_stream().wait_stream(self.stream)
        return result

    def capture(self, function: Callable[[], None], generators: Iterable[torch.Generator]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.16":  # later releases register generators themselves
            for generator in generators:
                graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=self.stream):
            function()
        return graph.replay


RECORDERS: dict[str, Any] = {"cuda": CudaRecorder}


class GraphedFunction:
    """The first call runs `function` eagerly, the second captures it, and later ones replay it.

    A replay runs no Python. So `function` may change only tensors in place, `generators`, and tensor attributes of
    `owners`, which are copied back into static buffers. The result's `is_valid` says whether all checks passed.
    """

    def __init__(
        self, function: Callable[[], Metrics], owners: list[object], generators: list[torch.Generator]
    ) -> None:
        self.function, self.owners, self.generators = function, owners, generators
        self.recorder = RECORDERS[generators[0].device.type]()
        self.buffers: tuple[dict[str, Any], ...] | None = None
        self.replay: Callable[[], None] | None = None

    def __call__(self) -> Metrics:
        if self.buffers is None:
            result = self.recorder.warm_up(self.function)
            self.buffers = tree_map(Tensor.clone, tuple(map(_select_tensor_attributes, self.owners)))
            return result
        self._store_state()  # a reset has replaced the attributes
        self.replay = self.replay or self.recorder.capture(self._run_captured, self.generators)
        self.replay()
        return self.result

    def _run_captured(self) -> None:
        with defer_checks() as conditions:
            self.result = self.function()
        self.result["is_valid"] = torch.stack(conditions).all()
        self._store_state()

    def _store_state(self) -> None:
        assert self.buffers is not None
        copies: list[tuple[Tensor, Tensor]] = []

        def queue_copy(buffer: Tensor, value: Tensor) -> None:
            if value is not buffer:  # it may be a view of another buffer, so it is cloned before any is written
                copies.append((buffer, value.clone()))

        for owner, buffers in zip(self.owners, self.buffers, strict=True):
            tree_map(queue_copy, buffers, vars(owner))
            vars(owner).update(buffers)
        for buffer, value in copies:
            buffer.copy_(value)


def _select_tensor_attributes(owner: object) -> dict[str, Any]:
    attributes = {}
    for name, value in vars(owner).items():
        tree_map(lambda tensor, name=name, value=value: attributes.update({name: value}), value)
    return attributes
