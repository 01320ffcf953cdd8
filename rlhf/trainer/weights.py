"""The policy's weights as engines and model folders take them: whole tensors, a bucket at a time."""

import copy
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from rlhf.config.recipe import LoraConfig
from rlhf.models.heads import LogprobHead
from rlhf.models.lora.adapters import SCORE, Adapter, Targets
from rlhf.models.lora.merging import is_within
from rlhf.models.lora.tokens import ROWS
from rlhf.models.networks import Network
from rlhf.models.precision import cast_trained
from rlhf.models.weight_io import NamedTensor, buckets, default_permissions
from rlhf.runtime.accelerator import deepspeed
from rlhf.trainer.engine import ShardedModel
from rlhf.trainer.offload import Offloaded, offload, reload

BUCKET_BYTES = 2**28
FILE_BYTES = 2**31


class NetworkWeights:
    """Gathers a network's weights as whole tensors, and writes them as a model or an adapter.

    If the network is partitioned, every rank must make the same calls, and only one is given `writes`.
    """

    def __init__(self, network: Network, lora: LoraConfig | None, dtype: torch.dtype, writes: bool = True) -> None:
        self._network, self._lora, self._dtype, self._writes = network, lora, dtype, writes

    def in_bfloat16(self) -> Self:
        """Return a view of the same weights that gives them in bfloat16."""
        view = copy.copy(self)
        view._dtype = torch.bfloat16
        return view

    def module_weights(self) -> Iterator[NamedTensor]:
        """Yield the merged parameters and the buffers, under their names in the network."""
        return itertools.chain(self._parameters(), self._network.named_buffers())

    def named_weights(self, merge_adapter: bool = True) -> Iterator[NamedTensor]:
        """Yield the weights with the names and the layout of the published checkpoint."""
        layout, device = self._network.layout, next(self._network.parameters()).device
        yield from layout.convert((layout.whole_name(n), w) for n, w in self._parameters(merge_adapter))
        yield from layout.convert((name, buffer.to(device)) for name, buffer in layout.buffers.items())

    def save(self, folder: Path, merge_adapter: bool = True) -> None:
        """Write the weights, config and tokenizer to `folder`, as a Hugging Face model."""
        weights = self.named_weights(merge_adapter)
        try:
            if self._writes:
                folder.mkdir(parents=True, exist_ok=True)
                self._network.source.save_description(folder, self._dtype, self._is_untied)
                write_weights(self._network.layout.completed(weights), folder)
        finally:
            for _ in weights:  # every rank joins every gather, also one that does not write or has failed to
                pass

    def save_adapter(self, folder: Path) -> None:
        """Write the LoRA weights to `folder`, as a PEFT adapter."""
        adapter = self._gather_adapter()
        if self._writes:
            adapter.write(folder, self._network.source.base_name)

    def _gather_adapter(self) -> Adapter:
        assert self._lora
        network, whole = self._network, self._network.layout.whole_name
        factors = {whole(name): pair for name, pair in self._factors().items()}
        linear, experts = ([whole(f"model.{name}") for name in names] for names in vars(network.targets).values())
        if network.source.family.vllm_adapters:  # no other layer has these short names
            linear = list(self._lora.target_modules)
        rows = {whole(name).removesuffix(".weight"): rows for name, rows in self._token_rows().items()}
        ids = network.trained_tokens.ids if network.trained_tokens else []
        replaced = {}
        if network.lm_head.weight.requires_grad:
            replaced[SCORE] = dict(self._gathered([("weight", network.lm_head.weight)]))
        lora = self._lora
        adapter = Adapter(factors, Targets(linear, experts), lora.rank, lora.effective_alpha, ids, rows, replaced)
        if start := network.starting_adapter:
            adapter = adapter.including(start, self._weights_within(list(start.replaced)))
        return adapter

    def export(self, folder: Path) -> None:
        """Write the merged model to `folder`, and its LoRA adapter to `folder/adapter` if PEFT can express it."""
        # The adapter is gathered first, so that no rank waits in a gather after a write has failed.
        adapter = self._gather_adapter() if self._lora and self._network.has_portable_adapter else None
        self.save(folder)
        if adapter and self._writes:
            adapter.write(folder / "adapter", self._network.source.base_name)
            self._network.source.save_beside_adapter(folder / "adapter")

    @property
    def _is_untied(self) -> bool:
        network = self._network
        return "lm_head.weight" in dict(network.named_parameters()) and isinstance(network.lm_head, LogprobHead)

    def _weights_within(self, modules: list[str]) -> dict[str, Tensor]:
        """Return the merged weights of some of the whole model's modules. A tied head is among them."""
        if not modules:
            return {}
        network, whole = self._network, self._network.layout.whole_name
        weights = {whole(name): weight.cpu() for name, weight in self._parameters() if is_within(whole(name), modules)}
        for name, parameter in network.named_parameters():
            if parameter is network.lm_head.weight and whole(name) in weights:
                weights[whole("lm_head.weight")] = weights[whole(name)]
        return weights

    def _token_rows(self) -> dict[str, Tensor]:
        """Return the rows of the trained tokens, by the name of the weight that they belong in."""
        rows = self._gathered((name, p) for name, p in self._network.named_parameters() if name.endswith(ROWS))
        return {f"{name.removesuffix(ROWS)}weight": tensor for name, tensor in rows}

    def _parameters(self, merge_adapter: bool = True) -> Iterator[NamedTensor]:
        """Yield each base parameter whole, with its LoRA update and trained token rows merged in if asked."""
        factors, rows = (self._factors(), self._token_rows()) if merge_adapter else ({}, {})
        # PEFT wraps a layer once for each of its weights that has an adapter.
        adapted = {
            f"{_unwrapped_name(name)}.{getattr(layer, 'parameter_name', 'weight')}": (layer, factors[name])
            for name, layer in self._network.adapted_layers.items()
            if name in factors
        }
        parameters, tokens = self._network.named_parameters(), self._network.trained_tokens
        bases = (
            (_unwrapped_name(name), p) for name, p in parameters if ".lora_" not in name and not name.endswith(ROWS)
        )
        for name, weight in self._gathered(bases):
            if name in adapted:
                weight = self._cast(name, weight + _lora_delta(*adapted[name]))
            if tokens and name in rows:
                weight = weight.index_copy(0, tokens.index(weight.device), rows[name])
            yield name, weight

    def _cast(self, name: str, weight: Tensor) -> Tensor:
        return cast_trained(weight, self._dtype, self._network.rounding_key, name)

    def _factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the whole LoRA matrices A and B of each adapted layer, by its name."""
        whole = dict(self._gathered((name, p) for name, p in self._network.named_parameters() if ".lora_" in name))
        return {
            name: (whole[f"{name}.lora_A.default.weight"], whole[f"{name}.lora_B.default.weight"])
            for name in self._network.adapted_layers
        }

    def _gathered(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> Iterator[NamedTensor]:
        """Yield each parameter whole, in the dtype that is written."""
        for bucket in buckets(parameters, BUCKET_BYTES):
            with deepspeed.zero.GatheredParameters([parameter for _, parameter in bucket]):
                # Leaving the block only drops the parameter's reference to the gathered memory.
                whole = [(name, parameter.data, parameter.requires_grad) for name, parameter in bucket]
            for name, weight, is_trained in whole:
                yield name, self._cast(name, weight) if is_trained else weight.to(self._dtype)


class PolicyWeights(NetworkWeights):
    """The policy's weights as a sampler takes them. Offloading also moves `others`, the models on the same device."""

    def __init__(self, model: ShardedModel, lora: LoraConfig | None, others: Sequence[ShardedModel] = ()) -> None:
        super().__init__(model.network, lora, model.dtype, model.topology.rank == 0)
        self._model, self._others = model, others
        self._offloaded: Offloaded = []

    def offload(self, keep_weights: bool = False) -> None:
        self._offloaded += offload([self._model, *self._others], self._model if keep_weights else None)

    def reload(self) -> None:
        reload(self._offloaded)
        self._offloaded = []

    def _gathered(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> Iterator[NamedTensor]:
        self._model.backend.release_prefetched()
        return super()._gathered(parameters)


def write_weights(weights: Iterable[NamedTensor], folder: Path) -> None:
    """Write `weights` into the existing `folder`: as `model.safetensors`, or in files of about 2 GiB and an index."""
    files: dict[str, str] = {}
    for number, bucket in enumerate(buckets(weights, FILE_BYTES), 1):
        file = f"model-{number:05}.safetensors"
        with default_permissions(folder / file) as path:
            save_file({name: tensor.contiguous() for name, tensor in bucket}, path, {"format": "pt"})
        files |= {name: file for name, _ in bucket}
    if len(set(files.values())) == 1:
        (folder / file).replace(folder / "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _unwrapped_name(name: str) -> str:
    return name.replace(".base_layer", "")


def _lora_delta(layer: Any, factors: tuple[Tensor, Tensor]) -> Tensor:
    """Return what a LoRA layer adds to its base weight, in float32."""
    down, up = (factor.float() for factor in factors)
    if not hasattr(layer, "parameter_name"):
        return up @ down * layer.scaling["default"]
    # PEFT stacks the experts' factors. An expert's matrix is [out, in], unless its family transposes it.
    experts, transposed = layer.num_experts, getattr(layer.get_base_layer(), "is_transposed", False)
    change = torch.einsum("ore,eri->eoi", up.unflatten(1, (-1, experts)), down.unflatten(0, (experts, -1)))
    return (change.mT if transposed else change) * layer.scaling["default"]
