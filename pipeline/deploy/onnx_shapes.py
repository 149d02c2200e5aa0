"""Removes the team's leading unit dimensions from the inside of an ONNX graph.

One agent's tensors are tiny, so onnxruntime's time is proportional to the number of nodes. With `[1, 1, 1, H]` tensors,
a third of the nodes only change a shape, and no linear layer is fused with its bias and activation.
"""

import math
from itertools import takewhile
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

Shape = tuple[int, ...]
DYNAMIC = -1
MIN_RANK = 2  # of a matrix product

BROADCASTING_OPS = {
    *("Abs", "Cast", "Clip", "Exp", "Not", "Relu", "Round", "Sigmoid", "Sign", "Tanh"),
    *("Add", "Div", "Less", "LessOrEqual", "MatMul", "Max", "Min", "Mul", "Sub", "Where"),
}
AXIS_OPS = {"Concat", "ReduceMax", "ReduceSum", "Split"}


def remove_unit_dimensions(graph: GraphProto) -> None:
    """Rewrite `graph`, which must have no subgraph, in place. Its inputs, outputs and results stay the same."""
    rewriter = _Rewriter(graph)
    for node in graph.node:
        rewriter.rewrite_node(node)
    for output in graph.output:
        rewriter.nodes.append(helper.make_node("Identity", [rewriter.read_tensor(output.name)], [output.name]))
    used, nodes = {output.name for output in graph.output}, []
    for node in reversed(rewriter.nodes):
        if not used.isdisjoint(node.output):
            used.update(node.input)
            nodes.append(node)
    constants = [numpy_helper.from_array(value, name) for name, value in rewriter.constants.items() if name in used]
    graph.CopyFrom(helper.make_graph(nodes[::-1], graph.name, graph.input, graph.output, constants))


class _Rewriter:
    """Maps each original tensor to a new one with the same elements, and reshapes that only where a node needs it."""

    def __init__(self, graph: GraphProto) -> None:
        self.nodes: list[NodeProto] = []
        self.sources = {tensor.name: f"{tensor.name}/rewritten" for tensor in graph.initializer}
        self.constants = {self.sources[tensor.name]: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.shapes: dict[str, Shape] = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        """Of the original and the new tensors. A shape that `Reshape` cannot express is absent."""
        self.shapes |= {name: value.shape for name, value in self.constants.items()}
        for info in (*graph.input, *graph.value_info, *graph.output):
            shape = tuple(size.dim_value or DYNAMIC for size in info.type.tensor_type.shape.dim)
            if info.type.tensor_type.HasField("shape") and shape.count(DYNAMIC) <= 1:
                self.shapes.setdefault(info.name, shape)

    def rewrite_node(self, original: NodeProto) -> None:
        has_shapes = all(name in self.shapes for name in (*original.input, *original.output) if name)
        if has_shapes and self._is_view(original):
            self.sources[original.output[0]] = self.sources.get(original.input[0], original.input[0])
            return
        node = NodeProto()
        node.CopyFrom(original)
        if has_shapes and node.op_type in BROADCASTING_OPS | AXIS_OPS:
            removed_count = self._reduce_rank(node)
        else:
            node.input[:], removed_count = [self.read_tensor(name) for name in node.input], 0
        for index, name in enumerate(original.output):
            self.sources[name] = node.output[index] = name and f"{name}/rewritten"
            if name in self.shapes:
                self.shapes[node.output[index]] = self.shapes[name][removed_count:]
        self.nodes.append(node)

    def read_tensor(self, name: str, rank: int | None = None) -> str:
        """Return a new tensor with the elements of `name`, and its shape or the last `rank` dimensions of that."""
        source = self.sources.get(name, name)
        if name not in self.shapes:
            return source
        shape = self.shapes[name][-rank:] if rank else self.shapes[name]
        if shape == self.shapes[source]:
            return source
        if (reshaped := f"{source}/{shape}") not in self.shapes:
            self.shapes[reshaped] = shape
            self.nodes.append(helper.make_node("Reshape", [source, self._add_constant(shape)], [reshaped]))
        return reshaped

    def _is_view(self, node: NodeProto) -> bool:
        """Whether the only output has the elements of the first input, in the same order."""
        if node.op_type not in ("Gather", "Reshape", "Split", "Squeeze", "Transpose", "Unsqueeze"):
            return False
        shape, output_shape = self.shapes[node.input[0]], self.shapes[node.output[0]]
        if node.op_type == "Transpose":
            return sum(size != 1 for size in shape) <= 1
        if node.op_type == "Gather":
            return shape[_get_axis(node)] == 1 and math.prod(shape) == math.prod(output_shape)
        return len(node.output) == 1

    def _reduce_rank(self, node: NodeProto) -> int:
        """Remove the leading unit dimensions that all operands share, before any axis, and return their count."""
        operands = node.input[:1] if node.op_type in AXIS_OPS - {"Concat"} else node.input[:]
        shapes = [self.shapes[name] for name in operands if name]
        rank = max(1, *map(len, shapes))
        axes = []  # counted from the end, so that they do not depend on the rank
        if node.op_type in ("Concat", "Split"):
            axes = [_get_axis(node) % rank - rank]
        elif node.op_type in AXIS_OPS:
            listed: Any = self.constants.get(self.read_tensor(node.input[1]), []) if node.input[1:] else []
            axes = [int(axis) % rank - rank for axis in listed] or [-rank]
        unit_counts = [len(list(takewhile(lambda size: size == 1, shape))) for shape in shapes]
        required_ranks = [len(shape) - count for shape, count in zip(shapes, unit_counts, strict=True)]
        new_rank = min(rank, max(MIN_RANK, *required_ranks, *(-axis for axis in axes)))
        node.input[:] = [self.read_tensor(name, new_rank) for name in node.input]
        if new_rank < rank and node.op_type in ("Concat", "Split"):
            next(attribute for attribute in node.attribute if attribute.name == "axis").i = axes[0]
        elif new_rank < rank and axes:
            node.input[1] = self._add_constant(tuple(axes))
        return rank - new_rank

    def _add_constant(self, values: Shape) -> str:
        self.constants[name := f"integers/{values}"] = np.array(values, np.int64)
        return name


def _get_axis(node: NodeProto) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
