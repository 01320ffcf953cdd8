"""Moves models to host memory and back, while vLLM uses their GPUs.

DeepSpeed's `offload_states` needs ZeRO-3, its own Adam and no frozen weights. This empties each tensor's storage in
place, which leaves every view and all of DeepSpeed's bookkeeping as it was.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from rlhf.trainer.engine import ShardedModel

# Torch rounds each pinned block up to a power of two and keeps it, so storages share blocks of one such size.
CHUNK_BYTES = 2**26

Offloaded = list[tuple[UntypedStorage, list[Tensor] | int]]  # with its contents, or just its size if it held gradients


def offload(models: Sequence[ShardedModel], keep: ShardedModel | None = None) -> Offloaded:
    """Move the models' state to the host, and free their gradient buffers unless those hold a gradient.

    The compute weights of `keep` stay, and can still be gathered. Nothing else may be touched until `reload`.
    A second call moves what the first one left.
    Pass the result, that of every call, to `reload`: it holds the only copy of what was moved.
    """
    device = models[0].topology.device
    on_gpu = device.type == "cuda"
    for model in models:
        model.backend.release_prefetched()
    if on_gpu:
        torch.cuda.synchronize(device)  # DeepSpeed's streams too
    offloaded: Offloaded = []
    between_updates = [model for model in models if not model.has_gradient]
    for storage in _storages((tensor for model in between_updates for tensor in _gradients(model)), device).values():
        offloaded.append((storage, storage.nbytes()))
        storage.resize_(0)
    kept = _storages(_weights(keep), device) if keep else {}
    state = _storages((tensor for model in models for tensor in _state(model)), device)
    block = torch.empty(0, dtype=torch.uint8)
    for storage in (storage for address, storage in state.items() if address not in kept):
        rest, copies = _as_bytes(storage), []
        while len(rest):
            if not len(block):
                block = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=on_gpu)
            size = min(len(rest), len(block))
            copies.append(block[:size].copy_(rest[:size]))
            rest, block = rest[size:], block[size:]
        storage.resize_(0)
        offloaded.append((storage, copies))
    return offloaded


def reload(offloaded: Offloaded) -> None:
    """Move back to the device what `offload` moved, and allocate the freed gradient buffers again."""
    for storage, copies in offloaded:
        if isinstance(copies, int):
            storage.resize_(copies)
            _as_bytes(storage).zero_()  # ZeRO-1 adds the next gradients to it
            continue
        sizes = [len(copy) for copy in copies]
        storage.resize_(sum(sizes))
        for piece, copy in zip(_as_bytes(storage).split(sizes), copies, strict=True):
            piece.copy_(copy)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storages(tensors: Iterable[Tensor], device: torch.device) -> dict[int, UntypedStorage]:
    """Return the storages that can be emptied on `device`, by address."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.device == device)
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes() and storage.resizable()}


def _weights(model: ShardedModel) -> Iterator[Tensor]:
    for parameter in model.network.parameters():
        yield from _tensors_in([parameter.data, getattr(parameter, "ds_tensor", None)])


def _state(model: ShardedModel) -> Iterator[Tensor]:
    """Yield the tensors whose contents must be kept: weights, optimizer state, and any gradient not yet applied."""
    yield from _weights(model)
    if model.optimizer:
        yield from _tensors_in([model.optimizer.state, model.backend.master_state()])
    if model.has_gradient:
        yield from _gradients(model)


def _gradients(model: ShardedModel) -> Iterator[Tensor]:
    """Yield the tensors that hold gradients. ZeRO-3's outlive an update, as do those of ZeRO-1 in bfloat16."""
    if model.optimizer:
        yield from _tensors_in(list(model.backend.gradient_buffers()))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
