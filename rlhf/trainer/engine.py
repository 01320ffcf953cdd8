"""One rank's part of a model in training. `client.Model` calls its methods on every rank at once."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from rlhf.algorithms.losses import Loss, Outputs
from rlhf.config.recipe import EngineConfig, OptimizerConfig
from rlhf.models.compile_check import compiled_matches_eager
from rlhf.models.experts import BalanceCoefficients, Counts
from rlhf.models.heads import PLAIN, HeadOptions
from rlhf.models.kernels.fused_layers import fuse_layers
from rlhf.models.kernels.linear import speed_up_linear_layers
from rlhf.models.networks import Network
from rlhf.models.packing import MicroBatch, pack
from rlhf.runtime.errors import RunError
from rlhf.runtime.topology import Topology
from rlhf.trainer.process_memory import keep_freed_heap, limit_heap_blocks
from rlhf.trainer.recomputation import Recomputation
from rlhf.trainer.replicated import Replicated
from rlhf.trainer.zero import Zero
from rlhf.types import TokenSequence

LossFunction = Callable[[Any, Outputs], Loss]  # of a micro-batch's `loss_inputs` and its outputs


@dataclass(frozen=True)
class Work:
    """The sequences of one micro-batch, and what its loss needs to know. An empty one only joins the collectives."""

    sequences: Sequence[TokenSequence] = ()
    loss_inputs: Any = None


@dataclass(frozen=True, kw_only=True)
class PassSettings:
    """The settings of one pass over a batch, which are the same on every rank."""

    loss: LossFunction | None = None  # in RL, `algorithms.losses.policy_loss`
    returns: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the outputs to return, with one row's shape
    head: HeadOptions = PLAIN
    adapters: bool = True  # False runs the base model without its LoRA
    balance_coefficients: BalanceCoefficients | None = None  # add the experts' load-balancing loss


@dataclass(frozen=True)
class ReplicaResult:
    """What a pass gave on one data-parallel replica's micro-batches."""

    outputs: dict[str, NDArray[np.float32]]  # those that were asked for, with a row for each sampled token
    computed_tokens: int
    terms: dict[str, float]  # of the loss
    sums: dict[str, float]
    expert_counts: Counts | None  # over all replicas


class ShardedModel:
    """A network and its optimizer on one rank, whole or partitioned by ZeRO. Without an `optimizer` it is frozen."""

    def __init__(
        self,
        network: Network,
        topology: Topology,
        config: EngineConfig,
        optimizer: OptimizerConfig | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.network, self.topology, self.config = network, topology, config
        self.dtype: torch.dtype = dtype or network.model.dtype
        self.has_gradient = False  # accumulated, and not yet applied
        self._is_mid_pass = False
        network.train(optimizer is not None)
        if optimizer is None:
            network.requires_grad_(False)
        wanted = topology.device.type == "cuda" if config.compile is None else config.compile
        tokens = config.micro_batch_budget // topology.sequence_parallel
        self.compiled = wanted and compiled_matches_eager(network, self.dtype, topology.device, tokens)
        network.lm_head.compiled, network.deterministic = self.compiled, config.deterministic
        fuse_layers(network.model, self.compiled)
        speed_up_linear_layers(network)
        self.recomputation = Recomputation(network, config, topology, self.dtype)

        make = functools.partial(make_optimizer, config=optimizer) if optimizer else None
        max_grad_norm = optimizer.max_grad_norm if optimizer else None
        self.backend: Replicated | Zero
        stage = config.zero_stage_on(topology.world_size)
        if stage == 3 or (stage > 0 and optimizer):  # the lower stages partition nothing of a frozen model
            self.backend = Zero(network, topology, config, self.dtype, make, max_grad_norm)
        else:
            self.backend = Replicated(network, topology, self.dtype, make, max_grad_norm)
        self.optimizer = self.backend.optimizer
        if topology.device.type == "cpu":
            keep_freed_heap()

    @torch.no_grad()
    def forward(self, share: Sequence[Work], settings: PassSettings) -> ReplicaResult | None:
        """Run `share`, this data-parallel replica's micro-batches, with no gradient. Every rank must call it.

        The replica's first rank returns the outputs and losses, and its other sequence-parallel ranks return None.
        """
        totals = _Totals(share, settings, self.topology.device)
        with self._running(settings):
            for work, batch in self._packed(share):
                rows = self._forward(batch, settings.head)
                self._compute_loss(work, batch, rows, settings, totals)
        return self._result(totals)

    def forward_backward(self, share: Sequence[Work], settings: PassSettings) -> ReplicaResult | None:
        """Run this replica's micro-batches, and accumulate their losses' gradient. Returns what `forward` does."""
        totals = _Totals(share, settings, self.topology.device)
        with self._running(settings):
            self.has_gradient = True
            self.recomputation.measure_free_memory()
            for work, batch in self._packed(share):
                self.recomputation.choose_layers(len(batch.tokens))
                rows = self._forward(batch, settings.head)
                loss = self._compute_loss(work, batch, rows, settings, totals)
                # Every rank must run the backward pass, even if it has no loss, or one that ignores the outputs.
                zero = rows[:0].sum()
                self.backend.backward(zero if loss is None else zero + loss.to(rows.dtype))
        return self._result(totals)

    def optim_step(self, lr: float) -> float:
        """Apply and clear the accumulated gradient, and return its norm. If that is not finite, no weight changes."""
        assert self.optimizer is not None
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        with self._running(PassSettings()):
            grad_norm = self.backend.step()
        self.has_gradient = False
        return grad_norm

    def _packed(self, share: Sequence[Work]) -> Iterator[tuple[Work, MicroBatch]]:
        """Yield each micro-batch with this rank's packed shard of it."""
        topology = self.topology
        if topology.device.type == "cpu":
            lengths = (len(each.prompt) + len(each.response) for work in share for each in work.sequences)
            limit_heap_blocks(max(lengths, default=0))
        for work in share:
            yield work, pack(work.sequences, topology.shard, topology.sequence_parallel, topology.device)

    def _forward(self, batch: MicroBatch, options: HeadOptions) -> Tensor:
        """Return the head's rows for all the micro-batch's sampled tokens, so that a loss sees whole samples.

        The network runs the transformer and then its head. A row has the token's logprob at the sampling temperature,
        and its entropy. Only this shard's rows carry a gradient. The other shards' ranks supply the rest of it.
        """
        group = self.topology.sequence_group
        own = self.backend.run(batch, group, options)
        if group is None or not batch.outputs:
            return own
        rows = own.new_zeros(batch.outputs, own.shape[1]).index_copy_(0, batch.rows, own.detach())
        dist.all_reduce(rows, group=group)
        return rows.index_copy(0, batch.rows, own)

    def _compute_loss(
        self, work: Work, batch: MicroBatch, rows: Tensor, settings: PassSettings, totals: "_Totals"
    ) -> Tensor | None:
        """Record a micro-batch's outputs and loss in `totals`, and return the loss, or None if it has none."""
        if not work.sequences:
            return None
        balance_terms = {}
        if settings.balance_coefficients is not None:
            rows, balance_terms = rows[:, :-1], {"loss/balance": rows[:, -1].sum()}
        outputs = self.network.lm_head.name_outputs(rows, settings.head)
        totals.add_outputs(batch, outputs)
        if settings.loss is None or totals.loss_error:
            return None
        try:
            loss = settings.loss(work.loss_inputs, outputs)
        except Exception as error:  # it may be a user's. The pass must go on, as other ranks wait in its collectives.
            totals.loss_error = error
            return None
        loss = Loss(loss.terms | balance_terms, loss.sums)
        totals.add_loss(loss)
        return torch.stack(list(loss.terms.values())).sum()

    def discard_gradient(self) -> None:
        """Clear the accumulated gradient without a step.

        DeepSpeed has no call that does so at every stage, so this adds NaN to the gradient, and the step is skipped.
        """
        if self.has_gradient:
            token = np.zeros(1, np.int32)
            self.forward_backward([Work([TokenSequence(token, token)])], PassSettings(loss=_nan_loss))
            self.optim_step(0.0)

    def close(self) -> None:
        """Free the weights, the optimizer's state and DeepSpeed's buffers."""
        self.backend.close()
        # A traceback that a notebook keeps can still reach the objects, so they are emptied too.
        for parameter in self.network.parameters():
            parameter.data, parameter.grad = parameter.data.new_empty(0), None
            vars(parameter).clear()
        if self.optimizer:
            self.optimizer.state.clear()
            self.optimizer.param_groups.clear()

    @contextmanager
    def _running(self, settings: PassSettings) -> Iterator[None]:
        """Set up a pass. If it breaks off, DeepSpeed's state is undefined, and so every later pass is refused."""
        if self._is_mid_pass:
            raise RunError("An earlier failure left the model in the middle of a pass. Load it anew.")
        self._is_mid_pass = True
        self.network.routing.begin(self.topology.device, settings.balance_coefficients)
        with nullcontext() if settings.adapters else self.network.without_adapters():
            yield
        self._is_mid_pass = False

    def _result(self, totals: "_Totals") -> ReplicaResult | None:
        """End a pass: add up the experts' counts over all ranks, and return the result on a replica's first rank."""
        counts = self.network.routing.counts
        if counts is not None:
            dist.all_reduce(counts)
        result = totals.result(None if counts is None else counts.cpu().numpy())
        return result if self.topology.shard == 0 else None


class _Totals:
    """Collects a pass's outputs and losses on the device, so that the host never waits for a GPU between micro-batches.

    The outputs go into tensors that are allocated first: small ones left among the activations would fragment the heap.
    """

    def __init__(self, share: Sequence[Work], settings: PassSettings, device: torch.device) -> None:
        count = sum(sequence.length for work in share for sequence in work.sequences)
        self._outputs = {
            name: torch.empty(count, *shape, dtype=torch.float32, device=device)
            for name, shape in settings.returns.items()
        }
        self.loss_error: Exception | None = None
        self._filled = self._computed = 0
        self._terms: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}

    def add_outputs(self, batch: MicroBatch, outputs: Outputs) -> None:
        for name, kept in self._outputs.items():
            kept[self._filled : self._filled + batch.outputs] = outputs[name].detach()
        self._filled += batch.outputs
        self._computed += batch.computed

    def add_loss(self, loss: Loss) -> None:
        for totals, values in ((self._terms, loss.terms), (self._sums, loss.sums)):
            for name, value in values.items():
                totals[name] = totals.get(name, 0) + value.detach().double()

    def result(self, expert_counts: Counts | None) -> ReplicaResult:
        """Copy the results to the host, or raise the error of the loss function."""
        if self.loss_error:
            raise self.loss_error
        terms, sums = ({name: t.item() for name, t in totals.items()} for totals in (self._terms, self._sums))
        outputs = {name: tensor.cpu().numpy() for name, tensor in self._outputs.items()}
        return ReplicaResult(outputs, self._computed, terms, sums, expert_counts)


def _nan_loss(inputs: None, outputs: Outputs) -> Loss:
    """Return a loss whose gradient is NaN."""
    return Loss({"loss": next(iter(outputs.values())).sum() * math.nan}, {})


def make_optimizer(parameters: list[nn.Parameter], config: OptimizerConfig) -> torch.optim.Optimizer:
    if config.name == "sgd":
        return torch.optim.SGD(parameters, config.lr, weight_decay=config.weight_decay)
    return torch.optim.AdamW(parameters, config.lr, config.betas, config.eps, config.weight_decay, fused=True)
