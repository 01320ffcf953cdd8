"""A network on DeepSpeed. All ranks call its methods together, each with its replica's share of the micro-batches."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from rlhf.algorithms.losses import Loss
from rlhf.config.recipe import EngineConfig, OptimizerConfig
from rlhf.models.backbones import layers_of
from rlhf.models.compile_check import compiled_matches_eager
from rlhf.models.experts import Counts, Prices
from rlhf.models.kernels.fused_layers import fuse_layers
from rlhf.models.kernels.linear import speed_up_linear_layers
from rlhf.models.networks import Network
from rlhf.models.packing import MicroBatch, pack
from rlhf.runtime.accelerator import deepspeed
from rlhf.runtime.topology import Topology
from rlhf.trainer.allocator import limit_heap_blocks, settle_heap
from rlhf.trainer.master_weights import MasterWeights
from rlhf.trainer.recomputation import Recomputation
from rlhf.trainer.release import release_after_job
from rlhf.trainer.settings import deepspeed_settings, make_optimizer
from rlhf.types import TokenSequence

LossFunction = Callable[[Any, Tensor], Loss]  # of a micro-batch's `loss_inputs`, and its rows of outputs


@dataclass(frozen=True)
class Work:
    """One micro-batch. An empty one only joins the collectives."""

    sequences: Sequence[TokenSequence] = ()
    loss_inputs: Any = None


@dataclass(frozen=True)
class Results:
    """Of one replica's share."""

    outputs: NDArray[np.float32]  # the logprob, or the value, of each sampled token before any update
    computed_tokens: int
    terms: dict[str, float] = field(default_factory=dict)  # of the loss
    sums: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0  # of all replicas' gradient; if it is not finite, the update was not applied
    expert_counts: Counts | None = None  # of all replicas


class ShardedModel:
    """Without an `optimizer` it is frozen."""

    def __init__(
        self,
        network: Network,
        topology: Topology,
        config: EngineConfig,
        optimizer: OptimizerConfig | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed reads it even in a world of one
        self.network, self.topology, self.config = network, topology, config
        self.dtype: torch.dtype = dtype or network.model.dtype
        self._max_grad_norm = optimizer.max_grad_norm if optimizer else None
        network.train(optimizer is not None)
        if optimizer is None:
            network.requires_grad_(False)
        wanted = topology.device.type == "cuda" if config.compile is None else config.compile
        tokens = config.micro_batch_budget // topology.sequence_parallel
        self.compiled = wanted and compiled_matches_eager(network, self.dtype, topology.device, tokens)
        network.lm_head.compiled = self.compiled  # type: ignore[assignment]
        fuse_layers(network.model, self.compiled)
        speed_up_linear_layers(network)
        self.recomputation = Recomputation(network, config, topology, self.dtype)

        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        elements = sum(parameter.numel() for parameter in trained)
        settings = deepspeed_settings(config, topology, self.dtype, self._max_grad_norm, elements)
        if config.zero_stage == 3:
            # One gather and one set of hooks a layer, not one for each of its parts.
            deepspeed.utils.set_z3_leaf_modules(network, list({type(layer) for layer in layers_of(network.model)}))
        elif optimizer is None:
            settings["zero_optimization"] = {"stage": 0}
        self._place(settings)
        self.optimizer = make_optimizer(trained, optimizer) if optimizer else None
        self.engine: Any = deepspeed.initialize(model=network, optimizer=self.optimizer, config=settings)[0]
        release_after_job(self.engine)
        self._master_weights = MasterWeights(self.engine) if optimizer and self.dtype == torch.bfloat16 else None
        if topology.device.type == "cpu":
            settle_heap()

    @torch.no_grad()
    def predict(self, share: Sequence[Work], loss_of: LossFunction | None = None) -> Results:
        tally = _Tally(share, self.topology.device)
        self.network.routing.begin(self.topology.device)
        for work, batch, _ in self._packed(share):
            rows = self._forward(batch)
            tally.add(batch, rows, loss_of(work.loss_inputs, rows) if loss_of and work.sequences else None)
        return tally.results(self._expert_counts())

    def update(
        self, share: Sequence[Work], loss_of: LossFunction | None, lr: float, prices: Prices | None = None
    ) -> Results:
        """One optimizer step on the sum of the losses of all replicas' micro-batches. `prices` add a balancing loss."""
        tally = _Tally(share, self.topology.device)
        self.network.routing.begin(self.topology.device, prices)
        self.recomputation.measure_room()
        for work, batch, is_last in self._packed(share):
            self.recomputation.fit(len(batch.tokens))
            self.engine.set_gradient_accumulation_boundary(is_last)
            rows = self._forward(batch)
            loss = None
            if loss_of and work.sequences:
                loss = loss_of(work.loss_inputs, rows if prices is None else rows[:, :-1])
                if prices is not None:
                    loss.terms["loss/balance"] = rows[:, -1].sum()
            total = torch.stack(list(loss.terms.values())).sum().to(rows.dtype) if loss else rows.sum()
            tally.add(batch, rows, loss)
            # The only scaling anywhere: it undoes DeepSpeed's mean over ranks.
            self.engine.backward(total * self.topology.world_size, scale_wrt_gas=False)
            if not is_last:
                self.engine.step()  # counts the micro-batch; off the boundary it changes no weight
        return tally.results(self._expert_counts(), self._step(lr))

    def release_prefetched(self) -> None:
        """Forward passes with no update after them leave ZeRO-3's gathers in flight, and a new gather would fail."""
        if self.config.zero_stage == 3:
            self.engine.optimizer.empty_partition_cache()

    def _place(self, settings: dict[str, Any]) -> None:
        """A part at a time, so that neither the host nor, under ZeRO-3, a device holds a copy of the whole model."""
        network, device, partitioned = self.network, self.topology.device, self.config.zero_stage == 3
        for part in (network.model.get_input_embeddings(), *layers_of(network.model), network):
            for parameter in (parameter for parameter in part.parameters() if not hasattr(parameter, "ds_id")):
                parameter.data = parameter.data.to(None if partitioned else device, self.dtype)
            if partitioned:
                deepspeed.zero.Init(module=part, config_dict_or_path=settings, dtype=self.dtype)
        for buffer_owner in network.modules():  # in their own dtype: RoPE's frequencies and a router's bias need theirs
            for name, buffer in list(buffer_owner.named_buffers(recurse=False)):
                setattr(buffer_owner, name, buffer.to(device))

    def _expert_counts(self) -> Counts | None:
        if (counts := self.network.routing.counts) is None:
            return None
        dist.all_reduce(counts)
        return counts.cpu().numpy()

    def _step(self, lr: float) -> float:
        """Applies the accumulated gradient unless its norm, which is returned, is not finite."""
        assert self.optimizer is not None
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if self.config.zero_stage > 0:
            self.engine.step()
            if not self.engine.was_step_applied():
                return math.inf
            if self._master_weights:
                self._master_weights.after_step()
            return float(self.engine.get_global_grad_norm())
        # Without ZeRO, DeepSpeed neither reports the norm nor checks it.
        gradients = [parameter.grad for parameter in self.network.parameters() if parameter.grad is not None]
        grad_norm = torch.nn.utils.get_total_norm(gradients).item()
        if math.isfinite(grad_norm):
            self.engine.step()
        else:
            self.engine.zero_grad()
        return grad_norm

    def _packed(self, share: Sequence[Work]) -> Iterator[tuple[Work, MicroBatch, bool]]:
        """This rank's shard of each micro-batch, and whether it is the last."""
        topology = self.topology
        if topology.device.type == "cpu":
            lengths = (len(each.prompt) + len(each.response) for work in share for each in work.sequences)
            limit_heap_blocks(max(lengths, default=0))
        for number, work in enumerate(share, 1):
            batch = pack(work.sequences, topology.shard, topology.sequence_parallel, topology.device)
            yield work, batch, number == len(share)

    def _forward(self, batch: MicroBatch) -> Tensor:
        """Rows for all the micro-batch's sampled tokens, so a loss always sees whole samples.

        Only this shard's rows carry a gradient. The other shards' ranks supply the rest of it.
        """
        group = self.topology.sequence_group
        own = self.engine(batch, group)
        if group is None or not batch.outputs:
            return own
        rows = own.new_zeros(batch.outputs, own.shape[1]).index_copy_(0, batch.rows, own.detach())
        dist.all_reduce(rows, group=group)
        return rows.index_copy(0, batch.rows, own)


class _Tally:
    """Keeps results on the device until the last pass, so that the host never waits for a GPU in between.

    The outputs go into one tensor that is made first: small ones left among the activations would fragment the heap.
    """

    def __init__(self, share: Sequence[Work], device: torch.device) -> None:
        count = sum(sequence.length for work in share for sequence in work.sequences)
        self._outputs = torch.empty(count, dtype=torch.float32, device=device)
        self._filled = self._computed = 0
        self._terms: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, batch: MicroBatch, rows: Tensor, loss: Loss | None = None) -> None:
        self._outputs[self._filled : self._filled + len(rows)] = rows[:, 0]
        self._filled += len(rows)
        self._computed += batch.computed
        for totals, values in ((self._terms, loss.terms), (self._sums, loss.sums)) if loss else ():
            for name, value in values.items():
                totals[name] = totals.get(name, 0) + value.double()

    def results(self, expert_counts: Counts | None, grad_norm: float = 0.0) -> Results:
        terms, sums = ({name: t.item() for name, t in totals.items()} for totals in (self._terms, self._sums))
        return Results(self._outputs.cpu().numpy(), self._computed, terms, sums, grad_norm, expert_counts)
