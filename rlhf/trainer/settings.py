"""The recipe's training keys as DeepSpeed and PyTorch take them."""

import math
from typing import Any

import torch
from torch import nn

from rlhf.config.recipe import EngineConfig, OptimizerConfig, Recipe
from rlhf.memory.training import CPU_BUCKET, GPU_BUCKET
from rlhf.runtime.topology import Topology


def deepspeed_settings(
    config: EngineConfig, topology: Topology, dtype: torch.dtype, max_grad_norm: float | None, trained_elements: int
) -> dict[str, Any]:
    on_gpu = topology.device.type == "cuda"
    host = {"device": "cpu", "pin_memory": on_gpu}
    zero: dict[str, Any] = {"stage": config.zero_stage, "overlap_comm": on_gpu and config.zero_stage >= 2}
    # DeepSpeed allocates the whole bucket, however small the model is.
    zero["reduce_bucket_size"] = min(GPU_BUCKET if on_gpu else CPU_BUCKET, max(trained_elements, 1))
    if not on_gpu:
        # Small buckets stay in the cache, and gloo gains nothing from large ones.
        zero |= {"allgather_bucket_size": 2**24, "sub_group_size": 2**24}
    if config.offload != "none":
        zero["offload_optimizer"] = host
    if config.offload == "all":
        zero["offload_param"] = host
    return {
        # Micro-batches are counted by the caller, so DeepSpeed's batch sizes mean nothing here.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm or 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice a micro-batch
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # PyTorch's fused AdamW needs no compiler
    }


def make_optimizer(parameters: list[nn.Parameter], config: OptimizerConfig) -> torch.optim.Optimizer:
    if config.name == "sgd":
        return torch.optim.SGD(parameters, config.lr, weight_decay=config.weight_decay)
    return torch.optim.AdamW(parameters, config.lr, config.betas, config.eps, config.weight_decay, fused=True)


def schedule_factor(recipe: Recipe, updates_done: int, updates_left: int) -> float:
    """For a model that has had `updates_done`, and has `updates_left` to come, counting the next.

    An update that it missed, in the critic's warm-up or by a skip, is in neither, so the rate still falls to 0.
    """
    warmup = recipe.optimizer.warmup_steps * updates_of_a_step(recipe)
    return share_of_peak(recipe.optimizer.schedule, updates_done, warmup, updates_done + updates_left)


def updates_of_a_step(recipe: Recipe) -> int:
    return recipe.train.updates_per_step * recipe.train.passes_per_step


def share_of_peak(schedule: str, updates_done: int, warmup: int, updates: int) -> float:
    """The share of the peak learning rate that the next update uses."""
    if updates_done < warmup:
        return (updates_done + 1) / warmup
    updates = max(updates, updates_done + 1)  # the run's length may be an estimate, and this update is in it
    progress = (updates_done - warmup) / (updates - warmup)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
