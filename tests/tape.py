"""A CPU substitute for a CUDA graph: it records torch's operations, and replays them without any other Python."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

HOST_TRANSFERS = {"tolist", "numpy", "cpu", "tensor", "as_tensor", "new_tensor"}
DYNAMIC_SHAPES = {"nonzero", "_unique2", "unique_consecutive", "bincount", "masked_select", "repeat_interleave"}


class HostTransferCheck(TorchFunctionMode):
    """Rejects the transfers that dispatch no operation on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in HOST_TRANSFERS, f"{function.__name__} transfers between host and device"
        return function(*args, **kwargs or {})


class OperationLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        is_transfer = name in ("_local_scalar_dense", "equal") or (name == "lift_fresh" and args[0].ndim)
        assert not is_transfer, f"{name} transfers between host and device"
        assert name not in DYNAMIC_SHAPES, f"the shape of {name} depends on the data"
        if name.startswith(("index_put", "_index_put")) or name == "index":
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask is used as an index"
        for index, argument in enumerate(operation._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                tensors = tree_leaves(args[index] if index < len(args) else kwargs[argument.name])
                self.overwritten += [(tensor.data, tensor.detach().clone()) for tensor in tensors]
        result = operation(*args, **kwargs)
        if not operation.is_view and operation.namespace == "aten" and torch.Tag.inplace_view not in operation.tags:
            detached = tree_map_only(Tensor, lambda tensor: tensor.data, (args, kwargs, tree_leaves(result)))
            self.calls.append((operation, *detached, torch.is_grad_enabled()))
        return result

    def undo_writes(self):
        for tensor, previous in reversed(self.overwritten):
            tensor.copy_(previous)

    def replay(self):
        for operation, args, kwargs, outputs, is_grad_enabled in self.calls:
            with torch.set_grad_enabled(is_grad_enabled):
                results = operation(*args, **kwargs)
            for output, result in zip(outputs, tree_leaves(results), strict=True):
                if isinstance(output, Tensor) and result is not None:
                    output.copy_(result)


class TapeRecorder:
    """As on a GPU, a capture leaves tensors and generators unchanged."""

    def warm_up(self, function):
        return function()

    def capture(self, function, generators):
        states = [(generator, generator.get_state()) for generator in generators]
        with HostTransferCheck(), OperationLog() as log:
            function()
        log.undo_writes()
        for generator, state in states:
            generator.set_state(state)
        return log.replay
