"""A start-up check that compiled layers match eager PyTorch on this machine, whose GPU may never have been tested."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.families import Family, family_of
from rlhf.models.heads import HeadOptions, LogprobHead
from rlhf.models.kernels.compiling import warn_eager_fallback
from rlhf.models.kernels.fused_layers import NORM_BEFORE, fuse_layers
from rlhf.models.networks import Network
from rlhf.runtime.errors import first_line

MAX_TOKENS = 8192  # kernels are chosen for the first size that they see, so that should be a pass's
HEAD_TOKENS, HEAD_WIDTH = 512, 32
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}  # relative error; rounding takes about a tenth of it


def compiled_matches_eager(network: Network, dtype: torch.dtype, device: torch.device, tokens: int) -> bool:
    """Return True if compiled layers give the outputs and gradients of eager PyTorch. Otherwise log a warning.

    A copy of each kind of fused layer, and of the head, is run on `tokens` random tokens.
    """
    tokens = min(max(tokens, 2), MAX_TOKENS)
    expected = list(_probe(network, dtype, device, tokens, compile=False))
    try:
        actual = list(_probe(network, dtype, device, tokens, compile=True))
    except Exception as error:  # a kernel that builds may still fail to load or launch
        fault = f"does not run: {first_line(error)}"
    else:
        pairs = zip(actual, expected, strict=True)
        distances = [_relative_error(ours.float(), theirs.float()) for ours, theirs in pairs]
        distance = torch.tensor([0.0, *distances]).max()
        if distance <= TOLERANCE[dtype]:
            return True
        fault = f"differs from eager PyTorch by {distance:.1%}"
    warn_eager_fallback(fault)
    return False


@torch.enable_grad()
def _probe(network: Network, dtype: torch.dtype, device: torch.device, tokens: int, compile: bool) -> Iterator[Tensor]:
    """Yield the outputs and gradients of one norm, MLP, attention layer and head, on seeded random inputs."""
    config, generator = network.model.config, torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def with_gradients(output: Tensor, *inputs: Tensor) -> Iterator[Tensor]:
        gradients = torch.autograd.grad(output, inputs, noise(*output.shape).to(output.dtype))
        return (tensor.detach() for tensor in (output, *gradients))

    family = family_of(config)
    for kind, block in _blocks(network.model, family):
        copies = copy.deepcopy(block).to(device, dtype)
        trained = [weight for weight in copies.parameters() if weight.requires_grad]
        for weight in trained:
            if not weight.any():  # LoRA starts with such a factor, which would hide the other's gradient
                weight.data = noise(*weight.shape) / weight.shape[-1]
        module: Any = list(copies.values())[-1]
        hidden = noise(1, tokens, len(module.weight) if kind == family.norm else config.hidden_size).requires_grad_()
        angles = noise(1, tokens, module.head_dim // 2).repeat(1, 1, 2) if kind == family.attention else None
        if compile:
            fuse_layers(copies, compile=True, config=config)
        yield from with_gradients(_run(copies, hidden, angles), hidden, *trained)
        if adapted := [layer for layer in copies.modules() if hasattr(layer, "lora_A")]:  # the reference's variant
            for layer in adapted:
                layer.enable_adapters(False)  # type: ignore[operator]
            yield _run(copies, hidden.detach(), angles)

    if isinstance(network_head := network.lm_head, LogprobHead):
        weight = nn.Parameter(noise(config.vocab_size, HEAD_WIDTH) / HEAD_WIDTH**0.5)
        head = LogprobHead(weight, network_head.temperature, network_head.cap)
        head.compiled = compile
        hidden = noise(HEAD_TOKENS, HEAD_WIDTH).requires_grad_()
        targets = torch.randint(config.vocab_size, (HEAD_TOKENS,), generator=generator, device=device)
        for entropy_gradient in (False, True):
            yield from with_gradients(head(hidden, targets, HeadOptions(entropy_gradient)), hidden, weight)


def _blocks(model: nn.Module, family: Family) -> list[tuple[str, nn.ModuleDict]]:
    """Return a (class name, modules) pair for each kind of norm, MLP and attention layer that gets fused.

    The modules are one example of that kind, preceded by its input norm if it has one.
    """
    blocks = {}
    for path, module in model.named_modules():
        if (kind := type(module).__name__) in (family.norm, family.mlp, family.attention):
            parent, _, name = path.rpartition(".")
            norm_name = NORM_BEFORE.get(name, "")
            norm: Any = getattr(model.get_submodule(parent), norm_name, None)
            before = {norm_name: norm} if type(norm).__name__ == family.norm else {}
            blocks[kind, bool(before)] = kind, nn.ModuleDict(before | {name: module})
    return list(blocks.values())


def _run(block: nn.ModuleDict, hidden: Tensor, angles: Tensor | None) -> Tensor:
    """Run one of `_blocks`. An attention layer needs the `angles` of its rotary embedding."""
    *norms, module = block.values()
    for norm in norms:
        hidden = norm(hidden)
    if angles is None:
        return module(hidden)
    rotation = angles.cos(), angles.sin()
    return module(hidden, position_embeddings=rotation, attention_mask=None, attention=_mock_attention)[0]


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-20)).item()


def _mock_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    """Combine query, key and value linearly. A real softmax would amplify rounding errors into a false alarm."""
    return query + (key + value).repeat_interleave(query.shape[2] // key.shape[2], dim=2)
