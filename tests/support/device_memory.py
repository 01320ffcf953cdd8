"""How much of a device's memory a model holds."""

import gc

import torch


def bytes_on_device(model):
    """Count the storages that a model's parameters and optimizer reach through DeepSpeed's objects and containers."""
    parameters = list(model.network.parameters())
    waiting = [model.backend, *parameters, *(getattr(each, "ds_tensor", None) for each in parameters)]
    seen, sizes = {}, {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            waiting.append(value.grad if value.is_leaf else None)
            if value.device.type == model.topology.device.type:
                sizes[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        elif isinstance(value, dict | list | tuple) or type(value).__module__.startswith(
            ("deepspeed", "torch.optim", "rlhf.trainer")
        ):
            waiting += gc.get_referents(value)
    return sum(sizes.values())
