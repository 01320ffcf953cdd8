"""Training under DeepSpeed's ZeRO, stages 1 to 3. All that depends on DeepSpeed's engine is here."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.config.recipe import EngineConfig
from rlhf.memory.training import CPU_BUCKET, GPU_BUCKET
from rlhf.models.backbones import layers_of
from rlhf.models.networks import Network
from rlhf.models.precision import round_into
from rlhf.runtime.accelerator import deepspeed
from rlhf.runtime.topology import Topology

_GRADIENT_BUFFERS = ("grad_partitions_flat_buffer", "fp32_groups_gradients_flat")  # of ZeRO-3 and of BF16_Optimizer


class Zero:
    """A network whose optimizer state, and from stage 2 gradients, and at stage 3 weights, are partitioned.

    Its methods are those of `Replicated`, which describes them.
    """

    def __init__(
        self,
        network: Network,
        topology: Topology,
        config: EngineConfig,
        dtype: torch.dtype,
        make_optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None,
        max_grad_norm: float | None,
    ) -> None:
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed reads it even in a world of one
        self._network, self._topology = network, topology
        self._stage, self._rounds = config.zero_stage_on(topology.world_size), dtype == torch.bfloat16
        self._names = {parameter: name for name, parameter in network.named_parameters() if parameter.requires_grad}
        settings = deepspeed_settings(config, topology, dtype, max_grad_norm, sum(map(torch.numel, self._names)))
        if self._stage == 3:
            self._partition_weights(settings, dtype)
        else:
            network.cast_and_move(dtype, topology.device)
        self.optimizer = make_optimizer(list(self._names)) if make_optimizer else None
        self.run: Any = deepspeed.initialize(model=network, optimizer=self.optimizer, config=settings)[0]
        self._engine, self._zero = self.run, self.run.optimizer
        self._engine.set_gradient_accumulation_boundary(False)
        # DeepSpeed rounds the master weights to the nearest bfloat16. ZeRO-3 does so in one method, which is replaced.
        if self._stage == 3 and self._rounds and self.optimizer:
            self._zero._reassign_or_swap_out_partitioned_parameters = self._round_sub_group

    def backward(self, loss: Tensor) -> None:
        # The only scaling anywhere: it undoes DeepSpeed's mean over ranks.
        self._engine.backward(loss * self._topology.world_size, scale_wrt_gas=False)

    def step(self) -> float:
        # DeepSpeed wants to know which backward pass is the last, and the caller decides that only afterwards. So none
        # is marked, and these calls end the accumulation. `managed_gradient_accumulation: false` makes the same ones,
        # but DeepSpeed does not promise to accept it together with ZeRO-3's `overlap_comm`.
        self._engine.set_gradient_accumulation_boundary(True)
        if self._stage >= 2:
            self._zero.finalize_gradient_accumulation_boundary()
        else:
            self._engine.allreduce_gradients()
        self._engine.step()
        self._engine.set_gradient_accumulation_boundary(False)
        if not self._engine.was_step_applied():
            return math.inf
        if self._rounds and self._stage < 3:
            self._round_and_gather_again()
        return float(self._engine.get_global_grad_norm())

    def read(self, parameter: Any, moment: str | None) -> Tensor:
        if moment:
            return deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)
        return deepspeed.utils.safe_get_full_fp32_param(parameter)

    def write(self, parameter: Any, moment: str | None, whole: Tensor) -> None:
        utils = deepspeed.utils
        values, set_weight, set_moment = whole, utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if self._stage == 3:  # its setters for whole tensors fail on a size that the ranks do not divide
            size = parameter.partition_numel()
            own = whole.flatten()[self._topology.rank * size :][:size]
            values = nn.functional.pad(own, (0, size - len(own)))
            set_weight, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        if moment:
            set_moment(parameter, values, moment)
        else:
            set_weight(parameter, values)

    def master_state(self) -> Any:
        return vars(self._zero)

    def gradient_buffers(self) -> Iterator[Any]:
        yield [parameter.grad for parameter in self._names]
        yield [value for name, value in vars(self._zero).items() if name in _GRADIENT_BUFFERS]
        if self._stage == 3:
            yield [bucket.buffer for bucket in self._zero.ipg_buckets.values()]

    def release_prefetched(self) -> None:
        if self._stage == 3:
            self._zero.empty_partition_cache()

    def close(self) -> None:
        self._engine.destroy()  # removes the gradient hooks, which hold the engine from C++, unseen by the collector
        vars(self._zero).clear()

    def _partition_weights(self, settings: dict[str, Any], dtype: torch.dtype) -> None:
        """Cast and partition the network a layer at a time, so that no copy of the whole model is ever made."""
        network = self._network
        # One gather and one set of hooks a layer, not one for each of its parts.
        deepspeed.utils.set_z3_leaf_modules(network, list({type(layer) for layer in layers_of(network.model)}))
        for part in (network.model.get_input_embeddings(), *layers_of(network.model), network):
            for parameter in (parameter for parameter in part.parameters() if not hasattr(parameter, "ds_id")):
                parameter.data = parameter.data.to(dtype)
            deepspeed.zero.Init(module=part, config_dict_or_path=settings, dtype=dtype)
        network.move_buffers(self._topology.device)

    @torch.no_grad()
    def _round_and_gather_again(self) -> None:
        """Under stages 1 and 2, replace the weights that DeepSpeed has just rounded to the nearest."""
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
        parameters, rank = self._zero.fp16_groups[index], self._topology.rank
        sizes = [parameter.partition_numel() for parameter in parameters]
        masters = self._zero.fp32_partitioned_groups_flat[index].data.split(sizes)
        shards = self._zero.fp16_partitioned_groups_flat[index].data.split(sizes)
        for parameter, master, shard in zip(parameters, masters, shards, strict=True):
            round_into(shard, master, self._network.rounding_key, self._names[parameter], rank * len(master))
        self._zero._unflatten_partitioned_parameters(index)


def deepspeed_settings(
    config: EngineConfig, topology: Topology, dtype: torch.dtype, max_grad_norm: float | None, trained_elements: int
) -> dict[str, Any]:
    """Translate the recipe's `train` section into DeepSpeed's config."""
    on_gpu, stage = topology.device.type == "cuda", config.zero_stage_on(topology.world_size)
    host = {"device": "cpu", "pin_memory": on_gpu}
    # Stage 1 reduces its gradients only in `optim_step`, where there is no backward pass left to overlap.
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": on_gpu and stage >= 2}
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
