"""Lets a call of a model say how its Gated DeltaNet layers carry state, as `attention` does for attention.

Transformers has no interface for that, so two functions of the model's file are wrapped. A call that brings no
`recurrence` reaches them as it would have. The convolution takes causal-conv1d's kernel where that is installed.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from rlhf.models.delta_rule import DeltaRule, plain_pytorch
from rlhf.models.families import family_of, modules_of_class

# (inputs [sequences, tokens, channels], weight [channels, width]) -> the activated outputs, shaped as the inputs
Convolution = Callable[[Tensor, Tensor], Tensor]


class Recurrence(Protocol):
    """Tensors have a row for each token of the call."""

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor: ...

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor: ...


def accept_recurrence(backbone: Any) -> None:
    for module in modules_of_class(backbone, family_of(backbone.config).recurrent):
        _wrap_functions(sys.modules[type(module).__module__])
        module.register_forward_pre_hook(_name_the_layer, with_kwargs=True)


def _name_the_layer(module: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, keywords | {"layer": module.layer_idx}


def _plain_on_a_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Transformers 5.17 gives an installed GPU kernel even a CPU's tensors, such as those of the doctor's oracle."""
    plain = plain_pytorch(function)

    def call(first: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return (plain if first.is_cpu else function)(first, *arguments, **keywords)

    return call


@functools.cache
def _wrap_functions(source: Any) -> None:
    rule = DeltaRule(source.torch_chunk_gated_delta_rule, _plain_on_a_cpu(source.torch_recurrent_gated_delta_rule))
    convolve, chunked = _plain_on_a_cpu(source.causal_conv1d_fn), _plain_on_a_cpu(source.torch_chunk_gated_delta_rule)

    def causal_conv1d_fn(*arguments: Any, recurrence: Recurrence | None = None, **keywords: Any) -> Tensor:
        if recurrence is None:
            return convolve(*arguments, **keywords)
        inputs, weight, bias = arguments
        assert bias is None

        def convolution(inputs: Tensor, weight: Tensor) -> Tensor:
            return convolve(inputs.mT, weight, None, activation=keywords["activation"]).mT

        return recurrence.convolve(inputs[0].mT, weight, convolution, keywords["layer"]).mT[None]

    def chunk_gated_delta_rule(*states: Tensor, recurrence: Recurrence | None = None, **keywords: Any) -> Any:
        if recurrence is None:
            return chunked(*states, **keywords)
        query, key, value = (tensor[0] for tensor in states)
        if (copies := value.shape[1] // key.shape[1]) > 1:  # so that each head can go to any rank
            query, key = (tensor.repeat_interleave(copies, dim=1) for tensor in (query, key))
        inputs = query, key, value, keywords["g"][0], keywords["beta"][0]
        return recurrence.scan(inputs, rule, keywords["layer"])[None], None

    source.causal_conv1d_fn, source.torch_chunk_gated_delta_rule = causal_conv1d_fn, chunk_gated_delta_rule
