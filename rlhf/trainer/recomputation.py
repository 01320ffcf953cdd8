"""Activation checkpointing, of only as many layers as a micro-batch and the free memory demand."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.config.recipe import EngineConfig
from rlhf.memory.training import layers_to_recompute, pass_bytes
from rlhf.models.backbones import layers_of
from rlhf.models.networks import Network
from rlhf.runtime.topology import Topology


class Recomputation:
    """Recomputes a network's first `layers` layers, and the other layers' experts, in the backward pass.

    Unless the recipe decides, `layers` is the fewest with which a micro-batch fits in memory.
    """

    def __init__(self, network: Network, config: EngineConfig, topology: Topology, dtype: torch.dtype) -> None:
        self._shape = network.shape
        self._config, self._topology, self._itemsize = config, topology, dtype.itemsize
        trained = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
        # Below stage 3, the gradient accumulators are made anew in each update.
        accumulator = {3: 0, 2: 4 / topology.world_size}.get(config.zero_stage_on(topology.world_size), 4)
        compiled = bool(network.lm_head.compiled)
        parts = pass_bytes(self._shape, config, self._itemsize, topology.world_size, trained, compiled)
        self._reserved = trained * accumulator + sum(parts.values())
        self._free_bytes: float | None = None
        self.layers = self._shape.layers if config.activation_checkpointing else 0
        for index, layer in enumerate(layers_of(network.model)):
            # Inside ZeRO-3's hooks, so that a recomputed layer is gathered no more often than any other.
            layer.forward = functools.partial(self._run, index, False, layer.forward)
            # Experts would keep views of their weights, and so all that ZeRO-3 has gathered, until the backward pass.
            for name, experts in layer.named_modules():
                if name.rpartition(".")[2] == "experts":
                    experts.forward = functools.partial(self._run, index, True, experts.forward)

    def measure_free_memory(self) -> None:
        """Record the least GPU memory that any rank has for activations, for `choose_layers`. Every rank must call it.

        Ranks must agree, as recomputing repeats Ulysses's exchanges. It does nothing on a CPU, or if the recipe sets
        `train.activation_checkpointing`.
        """
        if self._config.activation_checkpointing is None and (free := free_bytes(self._topology.device)) is not None:
            self._free_bytes = min(self._topology.gather(free)) - self._reserved

    def choose_layers(self, tokens: int) -> None:
        """Set `layers` to the fewest to recompute so that `tokens` on this rank fit in the memory last measured.

        It does nothing on a CPU, or if the recipe sets `train.activation_checkpointing`.
        """
        if self._free_bytes is not None:
            self.layers = layers_to_recompute(self._shape, self._config, tokens, self._free_bytes, self._itemsize)

    def _run(
        self, index: int, is_experts: bool, forward: Callable[..., Tensor], /, *arguments: Any, **keywords: Any
    ) -> Tensor:
        """Run layer `index` or its experts. The first `layers` are checkpointed whole, the rest in their experts."""
        if (index < self.layers) != is_experts and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)
        return forward(*arguments, **keywords)


def free_bytes(device: torch.device) -> float | None:
    """Return the GPU memory that PyTorch could still allocate, or None on a CPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(allowed, free + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)
