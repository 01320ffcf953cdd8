"""Moves models to host memory and back, while vLLM uses their GPUs.

DeepSpeed's `offload_states` needs ZeRO-3, its own Adam and no frozen weights. This empties each tensor's storage in
place, which leaves every view and all of DeepSpeed's bookkeeping as it was.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from rlhf.training.engine import ShardedModel

Parked = list[tuple[UntypedStorage, Tensor]]


def park(models: Sequence[ShardedModel]) -> Parked:
    """Nothing may touch the models until `restore`."""
    device = models[0].topology.device
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)  # DeepSpeed's streams too
    tensors = (tensor for model in models for tensor in _state(model) if tensor.device == device)
    storages = {storage.data_ptr(): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
    parked = []
    for storage in (storage for storage in storages.values() if storage.nbytes() and storage.resizable()):
        copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=on_gpu)
        copy.untyped_storage().copy_(storage)
        storage.resize_(0)
        parked.append((storage, copy))
    return parked


def restore(parked: Parked) -> None:
    for storage, copy in parked:
        storage.resize_(len(copy))
        storage.copy_(copy.untyped_storage())


def _state(model: ShardedModel) -> Iterator[Tensor]:
    for parameter in model.network.parameters():
        yield from _tensors_in([parameter.data, getattr(parameter, "ds_tensor", None)])
    if model.optimizer:
        yield from _tensors_in([model.optimizer.state, vars(model.engine.optimizer)])


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
