"""Gated DeltaNet (linear attention) layers over a prefix tree, with Ulysses sequence parallelism.

A branch's convolution reads its ancestors' last inputs, and its delta rule starts from its parent's last state. The
delta rule uses flash-linear-attention's kernel where that works, and `delta_rule` otherwise. The convolution uses
causal-conv1d's kernel where that is installed.
"""

import functools
import inspect
import itertools
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.models.families import family_of, modules_of_class
from rlhf.models.kernels.delta_rule import CHUNK, chunked_delta_rule
from rlhf.models.packing import to_device
from rlhf.models.prefix_tree import Indices, PrefixTree
from rlhf.runtime.errors import first_line

log = logging.getLogger(__name__)

# (inputs [sequences, tokens, channels], weight [channels, width]) -> the activated outputs, shaped as the inputs
Convolution = Callable[[Tensor, Tensor], Tensor]

Kernel = Callable[..., tuple[Tensor, Tensor]]
PROBE_LENGTHS = (700, 324)  # the kernel tunes itself on its first input, so that has many chunks
TOLERANCE = 0.05  # the relative error that the kernel may have, in bfloat16

MIN_FILL = 0.75  # a padded row in a batch of segments is at least this full


@dataclass(frozen=True)
class Boundaries:
    """The offsets of the sequences in a packed row (`cu_seqlens`). The host's copy avoids a wait for the GPU."""

    on_device: Tensor
    on_host: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Boundaries":
        """Return the boundaries of consecutive sequences of these lengths."""
        offsets = [0, *itertools.accumulate(lengths)]
        return cls(to_device(offsets, device), torch.tensor(offsets))


class DeltaRule:
    """The gated delta rule, which maps inputs and each sequence's initial state to outputs and final states.

    The five inputs are the query, key, value, log of the decay and write strength, each [sequences, tokens, heads,
    ...]. A token whose five inputs are 0 leaves the state as it is.
    """

    def __init__(self, stepwise: Kernel) -> None:
        """Take transformers' token-by-token implementation of the rule, for decoding."""
        self._stepwise = stepwise

    def accepts_packed(self, inputs: Sequence[Tensor]) -> bool:
        """Return True if the kernel for these inputs takes several sequences in one row, with `Boundaries`."""
        return self._kernel(inputs) is not None

    def __call__(
        self, inputs: Sequence[Tensor], state: Tensor | None, boundaries: Boundaries | None = None
    ) -> tuple[Tensor, Tensor]:
        if boundaries is None and inputs[0].shape[1] == 1 and not torch.is_grad_enabled():
            return _run(self._stepwise, inputs, state)
        if kernel := self._kernel(inputs):
            return _run(kernel, inputs, state, boundaries)
        return chunked_delta_rule(inputs, state)

    def _kernel(self, inputs: Sequence[Tensor]) -> Kernel | None:
        _, key, value, *_ = inputs
        if not _suits_kernel(key):
            return None
        return _checked_kernel(key.device, *key.shape[-2:], value.shape[-1])


def plain_pytorch(function: Kernel) -> Kernel:
    """Return the PyTorch code behind one of transformers' functions that choose a kernel themselves."""
    if isinstance(function, nn.Module):  # the `kernels` package turns it into a module that calls it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _suits_kernel(key: Tensor) -> bool:
    """Return True for bfloat16 on a GPU. In float32, flash-linear-attention would multiply in TF32."""
    return key.is_cuda and key.dtype == torch.bfloat16


def _run(
    kernel: Kernel, inputs: Sequence[Tensor], state: Tensor | None, boundaries: Boundaries | None = None
) -> tuple[Tensor, Tensor]:
    query, key, value, decay, strength = inputs
    options: dict[str, Any] = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    if boundaries is not None:
        options |= {"cu_seqlens": boundaries.on_device, "cu_seqlens_cpu": boundaries.on_host}
    return kernel(query, key, value, g=decay, beta=strength, **options)


@functools.cache
def _checked_kernel(device: torch.device, heads: int, key_size: int, value_size: int) -> Kernel | None:
    """Return flash-linear-attention's kernel if it matches PyTorch here, forward and backward. Warn if not.

    Trying it is surer than a list of versions: some releases refuse the backward pass on Hopper under Triton 3.4 to
    3.7.0, and earlier ones return wrong gradients there.
    """
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        distance = _kernel_error(chunk_gated_delta_rule, device, heads, key_size, value_size)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a kernel may fail to import, build, load or launch
        is_absent = isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "fla"
        fault = "is not installed. Run `pip install flash-linear-attention`"
        if not is_absent:
            fault = f"does not run here: {first_line(error)}"
    else:
        if distance <= TOLERANCE:
            return chunk_gated_delta_rule
        fault = f"differs from PyTorch here by {distance:.0%}. Upgrade it and Triton"
    log.warning(
        "Recurrent layers run in plain PyTorch, which is slower and takes more memory, because "
        "flash-linear-attention %s",
        fault,
    )
    return None


# The caller may be decoding, or inside a checkpointed layer, which counts the tensors that are saved.
@torch.inference_mode(False)
@torch.enable_grad()
def _kernel_error(kernel: Kernel, device: torch.device, heads: int, key_size: int, value_size: int) -> float:
    """Return the largest relative error of `kernel` against PyTorch, in outputs and gradients, on random inputs."""
    generator, tokens = torch.Generator().manual_seed(0), sum(PROBE_LENGTHS)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    inputs = [noise(1, tokens, heads, size).bfloat16() for size in (key_size, key_size, value_size)]
    inputs += [-0.1 * noise(1, tokens, heads).sigmoid(), noise(1, tokens, heads).sigmoid().bfloat16()]
    states = noise(len(PROBE_LENGTHS), heads, key_size, value_size)
    leaves = [tensor.requires_grad_() for tensor in (*inputs, states)]
    upstream = noise(1, tokens, heads, value_size).bfloat16(), noise(*states.shape)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        packed = _run(kernel, inputs, states, Boundaries.of(PROBE_LENGTHS, device))
        sequences = zip(*(tensor.split(PROBE_LENGTHS, 1) for tensor in inputs), strict=True)
        alone = list(map(chunked_delta_rule, sequences, states.split(1)))
        joined = torch.cat([output for output, _ in alone], 1), torch.cat([state for _, state in alone])
        actual, expected = ((*each, *torch.autograd.grad(each, leaves, upstream)) for each in (packed, joined))
    with torch.no_grad():
        pairs = zip(actual, expected, strict=True)
        return torch.stack([(ours - exact).float().norm() / exact.float().norm() for ours, exact in pairs]).max().item()


class Recurrence(Protocol):
    """The two token-mixing operations of a recurrent layer, for one forward pass. Tensors have a row per token.

    An implementation knows which earlier token each token continues from, as `Attention` does for attention.
    """

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        """Apply the causal convolution of layer `layer` to inputs of [tokens, channels]."""

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        """Apply the delta rule of layer `layer` to its five inputs, and return [tokens, heads, value size]."""


def accept_recurrence(backbone: Any) -> None:
    """Make the backbone's recurrent layers use the `recurrence` argument that is passed to its forward.

    Transformers has no interface for that, so two functions of the model's module are wrapped. A call without the
    argument behaves as before.
    The wrapping holds for the whole process. A model without recurrent layers is left alone.
    """
    for module in modules_of_class(backbone, family_of(backbone.config).recurrent):
        _wrap_functions(sys.modules[type(module).__module__])
        module.register_forward_pre_hook(_pass_layer_index, with_kwargs=True)


def _pass_layer_index(module: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, keywords | {"layer": module.layer_idx}


def _plain_on_a_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a transformers function so that CPU tensors run its PyTorch code.

    Transformers 5.17 passes even CPU tensors, such as those of the doctor's oracle, to an installed GPU kernel.
    """
    plain = plain_pytorch(function)

    def call(first: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return (plain if first.is_cpu else function)(first, *arguments, **keywords)

    return call


@functools.cache
def _wrap_functions(source: Any) -> None:
    """Patch the convolution and delta rule in the transformers module `source` to call a given `recurrence`."""
    rule = DeltaRule(_plain_on_a_cpu(source.torch_recurrent_gated_delta_rule))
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


def packed_recurrence(tree: PrefixTree, device: torch.device, sequence_group: Any = None) -> Recurrence:
    """Return the `Recurrence` for one micro-batch's prefix tree, sequence-parallel if given a process group."""
    local = TreeRecurrence(tree, device)
    return local if sequence_group is None else _Ulysses(local, sequence_group)


@dataclass(eq=False)
class _Segment:
    """A run of consecutive tokens of the tree with no fork inside."""

    tokens: Indices
    parent: "_Segment | None"
    height: int = 0  # segments on the longest path from here down to a leaf


@dataclass(frozen=True)
class _Call:
    """The segments of one call of the delta rule: in one row with boundaries, or each padded in a row of its own."""

    segments: list[_Segment]
    widths: list[int]  # with their padding
    boundaries: Boundaries | None


class TreeRecurrence:
    """The `Recurrence` over a prefix tree: each segment continues from the final state of its parent segment."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._device, self._size, self._segments = device, len(tree), _segments(tree)
        self._plans: dict[bool, tuple[list[_Call], Tensor, Tensor]] = {}
        self._with_history: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        if (reach := weight.shape[1] - 1) not in self._with_history:
            # The last `reach` tokens up to the end of each segment. Before the root there are zeros.
            paths: dict[_Segment | None, Indices] = {None: np.full(reach, self._size, np.int32)}
            for segment in self._segments:
                paths[segment] = np.concatenate([paths[segment.parent], segment.tokens])[len(segment.tokens) :]
            self._with_history[reach] = self._reordering([(paths[s.parent], s.tokens, 0) for s in self._segments])
        there, back = self._with_history[reach]
        return _gather_rows(convolution(_gather_rows(inputs, there)[None], weight)[0], back)

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        if (packed := rule.accepts_packed(inputs)) not in self._plans:
            self._plans[packed] = self._plan(packed)
        calls, there, back = self._plans[packed]
        sizes = [sum(call.widths) for call in calls]
        _, key, value, *_ = inputs
        zero_state = key.new_zeros(*key.shape[1:], value.shape[2], dtype=torch.float32)
        outputs, states = [], dict[_Segment | None, Tensor]({None: zero_state})
        for call, *parts in zip(calls, *(_gather_rows(tensor, there).split(sizes) for tensor in inputs), strict=True):
            first = torch.stack([states[segment.parent] for segment in call.segments])
            rows = 1 if packed else len(call.segments)
            output, last = rule([part.unflatten(0, (rows, -1)) for part in parts], first, call.boundaries)
            outputs.append(output.flatten(0, 1))
            states.update(zip(call.segments, last.unbind(), strict=True))
        return _gather_rows(torch.cat(outputs), back)

    def _plan(self, packed: bool) -> tuple[list[_Call], Tensor, Tensor]:
        """Return the delta rule's calls, and the indices that reorder the tree's tokens into those calls and back.

        Flash-linear-attention compiles again for each number of rows, so it gets each level of the tree as one row.
        """
        calls = []
        for level in _levels(self._segments):
            if packed:
                lengths = [len(segment.tokens) for segment in level]
                calls.append(_Call(level, lengths, Boundaries.of(lengths, self._device)))
            else:
                calls += [_Call(batch, [len(batch[0].tokens)] * len(batch), None) for batch in _batches(level)]
        pieces = [
            (segment.tokens[:0], segment.tokens, width - len(segment.tokens))
            for call in calls
            for segment, width in zip(call.segments, call.widths, strict=True)
        ]
        return calls, *self._reordering(pieces)

    def _reordering(self, pieces: list[tuple[Indices, Indices, int]]) -> tuple[Tensor, Tensor]:
        """Return the indices that lay `pieces` out in one row, and those that restore the tree's order from that row.

        Each piece is (context tokens whose outputs are dropped, its own tokens, the number of padding tokens after).
        """
        there, back, start = [], np.empty(self._size, np.int64), 0
        for before, own, padding in pieces:
            there += [before, own, np.full(padding, self._size, np.int32)]
            back[own] = start + len(before) + np.arange(len(own))
            start += len(before) + len(own) + padding
        return to_device(np.concatenate(there), self._device), to_device(back, self._device)


def _gather_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return `tensor[indices]`, where the index `len(tensor)` gives a row of zeros.

    It uses an embedding lookup, which adds a repeated row's gradients in a fixed order.
    """
    table = nn.functional.pad(tensor.flatten(1), (0, 0, 0, 1))
    return nn.functional.embedding(indices, table, padding_idx=len(tensor)).unflatten(1, tensor.shape[1:])


def _segments(tree: PrefixTree) -> list[_Segment]:
    """Split the tree at every fork into segments, in depth-first order."""
    cuts = 1 + np.flatnonzero((np.diff(tree.positions) != 1) | (np.diff(tree.ends) != 0))
    segments: list[_Segment] = []
    for tokens in np.split(np.arange(len(tree), dtype=np.int32), cuts):
        parent = segments[-1] if segments else None
        while parent and tree.ends[parent.tokens[0]] <= tokens[0]:
            parent = parent.parent
        segments.append(_Segment(tokens, parent))
    for segment in reversed(segments):
        if segment.parent:
            segment.parent.height = max(segment.parent.height, segment.height + 1)
    return segments


def _levels(segments: list[_Segment]) -> list[list[_Segment]]:
    """Group segments by their height above the leaves, highest first, so that parents run before their children.

    Within a level the longest segment comes first.
    """
    ordered = sorted(segments, key=lambda segment: (-segment.height, -len(segment.tokens)))
    return [list(level) for _, level in itertools.groupby(ordered, key=lambda segment: segment.height)]


def _batches(level: list[_Segment]) -> list[list[_Segment]]:
    """Split segments, which must be sorted longest first, into batches of similar length that need little padding."""
    batches = [[level[0]]]
    for segment in level[1:]:
        if max(len(segment.tokens), CHUNK) < MIN_FILL * len(batches[-1][0].tokens):
            batches.append([])
        batches[-1].append(segment)
    return batches


class _Ulysses:
    """A sequence-parallel `Recurrence`: each rank runs `local` on all tokens for its share of the channels or heads."""

    def __init__(self, local: Recurrence, group: Any) -> None:
        self._local, self._group = local, group

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        # causal-conv1d takes channels in eights.
        own = self._split_heads(weight[None], 8)[self._group.rank(), 0]
        return self._to_tokens(
            self._local.convolve(self._to_heads(inputs, 8), own, convolution, layer), inputs.shape[1]
        )

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        return self._to_tokens(self._local.scan(list(map(self._to_heads, inputs)), rule, layer), inputs[0].shape[1])

    def _split_heads(self, tensor: Tensor, unit: int) -> Tensor:
        """Reshape [tokens, heads, ...] to [ranks, tokens, heads per rank, ...], padded to multiples of `unit` heads."""
        ranks = self._group.size()
        padded = nn.functional.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, -tensor.shape[1] % (ranks * unit)))
        return padded.unflatten(1, (ranks, -1)).transpose(0, 1)

    def _to_heads(self, tensor: Tensor, unit: int = 1) -> Tensor:
        return _AllToAll.apply(self._split_heads(tensor, unit), self._group).flatten(0, 1)

    def _to_tokens(self, tensor: Tensor, heads: int) -> Tensor:
        shares = _AllToAll.apply(tensor.unflatten(0, (self._group.size(), -1)), self._group)
        return shares.transpose(0, 1).flatten(1, 2)[:, :heads]


class _AllToAll(torch.autograd.Function):
    """A differentiable all-to-all that sends entry i of the first dimension to rank i."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, sent.new_empty(sent.shape)
        dist.all_to_all_single(received, sent.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
