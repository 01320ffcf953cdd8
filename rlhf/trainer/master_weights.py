"""Copies ZeRO's float32 master weights to the model's bfloat16 weights with unbiased rounding.

DeepSpeed rounds to the nearest inside its optimizer step. ZeRO-3 does so in one method, which is replaced. Stages 1
and 2 have no such method, so their shards are rounded and gathered again after the step.
"""

from typing import Any

import torch

from rlhf.models.precision import round_into
from rlhf.runtime.accelerator import deepspeed


class MasterWeights:
    """The master weights of one bfloat16 engine, rounded by its network's `rounding_key`."""

    def __init__(self, engine: Any) -> None:
        self._zero, self._stage = engine.optimizer, engine.zero_optimization_stage()
        self._rank, self._network = engine.global_rank, engine.module
        self._names = {parameter: name for name, parameter in engine.module.named_parameters()}
        if self._stage == 3:
            self._zero._reassign_or_swap_out_partitioned_parameters = self._round_sub_group

    @torch.no_grad()
    def after_step(self) -> None:
        """Under stages 1 and 2, replace the weights that DeepSpeed has just rounded to the nearest."""
        if self._stage == 3:
            return
        for parameter, name in self._names.items():
            if shard := getattr(parameter, "_hp_mapping", None):
                start = shard.lp_fragment_address.start
                round_into(shard.lp_fragment.data, shard.hp_fragment, self._network.rounding_key, name, start)
        zero = self._zero
        if isinstance(zero, deepspeed.runtime.bf16_optimizer.BF16_Optimizer):  # stage 1 without offload
            flat, partitions = zero.bf16_groups_flat, zero.bf16_partitioned_groups
        else:
            flat, partitions = zero.bit16_groups_flat, zero.parallel_partitioned_bit16_groups
        deepspeed.runtime.utils.all_gather_dp_groups(
            flat, partitions, zero.real_dp_process_group, zero.nccl_start_alignment_factor, zero.allgather_bucket_size
        )

    def _round_sub_group(self, index: int) -> None:
        """Round one ZeRO-3 sub-group. Routers that it stores in float32 are rounded too, as the sampler's are."""
        parameters = self._zero.fp16_groups[index]
        sizes = [parameter.partition_numel() for parameter in parameters]
        masters = self._zero.fp32_partitioned_groups_flat[index].data.split(sizes)
        shards = self._zero.fp16_partitioned_groups_flat[index].data.split(sizes)
        for parameter, master, shard in zip(parameters, masters, shards, strict=True):
            round_into(shard, master, self._network.rounding_key, self._names[parameter], self._rank * len(master))
        self._zero._unflatten_partitioned_parameters(index)
