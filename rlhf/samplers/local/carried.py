"""What recurrent layers carry from token to token in the local engine: a convolution's last inputs, and a state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.models.delta_rule import DeltaRule
from rlhf.models.recurrence import Convolution

Carried = dict[tuple[int, str], Tensor]  # of one sequence, by layer and by "inputs" or "state"


class Continuations:
    """For a prefill. Each stretch is (what it starts from, its length, where to leave its own), in the call's order."""

    def __init__(self, stretches: Sequence[tuple[Carried, int, Carried]]) -> None:
        self._stretches, self._lengths = stretches, [length for _, length, _ in stretches]

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        outputs, blank = [], inputs.new_zeros(weight.shape[1] - 1, inputs.shape[1])
        for (before, length, after), own in zip(self._stretches, inputs.split(self._lengths), strict=True):
            read = torch.cat([before.get((layer, "inputs"), blank), own])
            after[layer, "inputs"] = read[length:].clone()
            outputs.append(convolution(read[None], weight)[0, -length:])
        return torch.cat(outputs)

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        outputs, parts = [], (tensor[None].split(self._lengths, dim=1) for tensor in inputs)
        for (before, _, after), *own in zip(self._stretches, *parts, strict=True):
            output, state = rule(own, before[layer, "state"][None] if before else None)
            after[layer, "state"] = state[0]
            outputs.append(output[0])
        return torch.cat(outputs)


class RowStates:
    """For decoding, where each token of a call continues its own row."""

    def __init__(self, example: Carried) -> None:
        self._rows = {key: tensor.new_empty(0, *tensor.shape) for key, tensor in example.items()}

    def resize(self, slots: int, live: int) -> None:
        """Make room for `slots` rows, keeping the states of the first `live`."""
        for key, before in self._rows.items():
            if len(before) != slots:
                self._rows[key] = before.new_empty(slots, *before.shape[1:])
                self._rows[key][:live] = before[:live]

    def start(self, row: int, carried: Carried) -> None:
        for key, rows in self._rows.items():
            rows[row] = carried[key]

    def move(self, source: int, target: int) -> None:
        for rows in self._rows.values():
            rows[target] = rows[source]

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        before = self._rows[layer, "inputs"][: len(inputs)]
        read = torch.cat([before, inputs[:, None]], dim=1)
        before.copy_(read[:, 1:])
        return convolution(read, weight)[:, -1]

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        states = self._rows[layer, "state"][: len(inputs[0])]
        output, after = rule([tensor[:, None] for tensor in inputs], states)
        states.copy_(after)
        return output[:, 0]
