"""Torch's bidirectional LSTM, made to skip absent members without packing or a change of shape."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pipeline.runtime import call_in_float32

# For the input, forget, cell and output gates. An open forget gate carries the first message to the last member.
GATE_GAINS, GATE_BIASES = (1, 1, 0.5, 1), (0, 2, 0, 1)


class BidirectionalLstm(nn.Module):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, batch_first=True, bidirectional=True)
        for weights in self.lstm.all_weights:
            gates = zip(GATE_GAINS, GATE_BIASES, *(weight.data.chunk(4) for weight in weights), strict=True)
            for gain, initial_bias, input_weight, state_weight, bias, second_bias in gates:
                nn.init.normal_(input_weight, std=gain * input_size**-0.5)
                nn.init.normal_(state_weight, std=gain * hidden_size**-0.5 / 2)
                bias.fill_(initial_bias)
                second_bias.zero_()

    def forward(self, inputs: Tensor, present: Tensor | None, state: Tensor | None) -> Tensor:
        """Map `[G, K, input_size]` to `[G, K, 2 · hidden_size]`. `state` is `[h and c, direction, G, hidden_size]`."""
        if present is None:
            # oneDNN builds a kernel for each new number of groups, so that number is rounded up to one of a few.
            group_count = len(inputs)
            padding = (0, 0, 0, -group_count % 2 ** max(3, group_count.bit_length() - 4))
            initial = None if state is None else tuple(pad(state, padding))
            return call_in_float32(partial(self.lstm, hx=initial), pad(inputs, (0, 0, *padding)))[0][:group_count]
        # Each direction must read the absent members last, so a group runs twice: with them at its end and its start.
        indices = torch.cat([_partition_indices(present), _partition_indices(~present)])[..., None]
        doubled = torch.cat([inputs, inputs])
        doubled = doubled.scatter(1, indices.expand_as(doubled), doubled)
        outputs = self.forward(doubled, None, None if state is None else torch.cat([state, state], 2))
        forward, backward = outputs.gather(1, indices.expand_as(outputs)).chunk(2)
        return torch.cat([forward.chunk(2, 2)[0], backward.chunk(2, 2)[1]], 2)


def _partition_indices(is_first: Tensor) -> Tensor:
    """Each member's index after a stable partition that puts those with `is_first` `[G, K]` before the others."""
    first_count = is_first.long().cumsum(1)
    return torch.where(is_first, first_count, first_count[:, -1:] + (~is_first).long().cumsum(1)) - 1
