"""The gated delta rule of recurrent layers: flash-linear-attention's kernel where it works, and else PyTorch's."""

import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.packing import to_device
from rlhf.runtime.errors import first_line

log = logging.getLogger(__name__)

Kernel = Callable[..., tuple[Tensor, Tensor]]
PROBE_LENGTHS = (700, 324)  # the kernel tunes itself on its first input, so that has many chunks
TOLERANCE = 0.05  # of a tensor's norm, in bfloat16


@dataclass(frozen=True)
class Boundaries:
    """Where the sequences of a packed row begin and end. The copy on the host spares the kernel a wait for the GPU."""

    on_device: Tensor
    on_host: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Boundaries":
        offsets = [0, *itertools.accumulate(lengths)]
        return cls(to_device(offsets, device), torch.tensor(offsets))


class DeltaRule:
    """Maps five inputs and each sequence's first state to the outputs and the last states.

    The inputs are the query, key, value, log of the decay and write strength, each [sequences, tokens, heads, ...].
    A token whose five inputs are 0 leaves the state as it is.
    """

    def __init__(self, chunked: Kernel, stepwise: Kernel) -> None:
        """Both are transformers' functions. The first is unwrapped, or it would take a kernel that fails here."""
        self._plain, self._stepwise = plain_pytorch(chunked), stepwise

    def takes_packed(self, inputs: Sequence[Tensor]) -> bool:
        """True if such inputs may come as one row of sequences, with `Boundaries`."""
        return self._kernel(inputs) is not None

    def __call__(
        self, inputs: Sequence[Tensor], state: Tensor | None, boundaries: Boundaries | None = None
    ) -> tuple[Tensor, Tensor]:
        if boundaries is None and inputs[0].shape[1] == 1 and not torch.is_grad_enabled():
            return _run(self._stepwise, inputs, state)
        return _run(self._kernel(inputs) or self._plain, inputs, state, boundaries)

    def _kernel(self, inputs: Sequence[Tensor]) -> Kernel | None:
        _, key, value, *_ = inputs
        if not _suits_kernel(key):
            return None
        return _checked_kernel(self._plain, key.device, *key.shape[-2:], value.shape[-1])


def plain_pytorch(function: Kernel) -> Kernel:
    """Return the PyTorch code behind one of transformers' functions that choose a kernel themselves."""
    if isinstance(function, nn.Module):  # the `kernels` package turns it into a module that calls it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _suits_kernel(key: Tensor) -> bool:
    """In float32 the kernel would multiply in TF32."""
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
def _checked_kernel(plain: Kernel, device: torch.device, heads: int, key_size: int, value_size: int) -> Kernel | None:
    """Return flash-linear-attention's kernel if it matches PyTorch here, forward and backward. Warn if not.

    Trying it is surer than a list of versions: some releases refuse the backward pass on Hopper under Triton 3.4 to
    3.7.0, and earlier ones return wrong gradients there.
    """
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        distance = _distance(chunk_gated_delta_rule, plain, device, heads, key_size, value_size)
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
        "Recurrent layers run in plain PyTorch, which is much slower and takes more memory, because "
        "flash-linear-attention %s",
        fault,
    )
    return None


# The caller may be decoding, or inside a checkpointed layer, which counts the tensors that are saved.
@torch.inference_mode(False)
@torch.enable_grad()
def _distance(kernel: Kernel, plain: Kernel, device: torch.device, heads: int, key_size: int, value_size: int) -> float:
    """The largest relative error among the kernel's results and gradients, on two packed sequences."""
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
        alone = [_run(plain, sequence, state) for sequence, state in zip(sequences, states.split(1), strict=True)]
        joined = torch.cat([output for output, _ in alone], 1), torch.cat([state for _, state in alone])
        actual, expected = ((*each, *torch.autograd.grad(each, leaves, upstream)) for each in (packed, joined))
    with torch.no_grad():
        pairs = zip(actual, expected, strict=True)
        return torch.stack([(ours - exact).float().norm() / exact.float().norm() for ours, exact in pairs]).max().item()
