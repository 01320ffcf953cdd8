"""The trainer as rank 0 sees it: `forward`, `forward_backward` and `optim_step` on a model that spans all ranks.

Rank 0 plans the micro-batches, and sends each data-parallel replica only its own. `ranks.run(shard.method, ...)` calls
that method of every rank's own `ShardedModel` and returns the results, and `run_each` gives each rank other arguments.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rlhf.models.experts import Counts, balance_coefficients, balance_metrics
from rlhf.models.heads import PLAIN, HeadOptions, ValueHead
from rlhf.models.planning import plan_micro_batches
from rlhf.models.prefix_tree import attention_pairs
from rlhf.runtime.ranks import Ranks
from rlhf.trainer.engine import LossFunction, PassSettings, ReplicaResult, ShardedModel, Work
from rlhf.types import TokenSequence


@dataclass(frozen=True)
class Batch:
    """The sequences of a pass, and optionally a loss, which is summed over the micro-batches."""

    sequences: Sequence[TokenSequence]
    loss: LossFunction | None = None
    loss_inputs: Callable[[list[int]], Any] = lambda _: None  # from the indices of a micro-batch's sequences
    units: Sequence[Hashable] | None = None  # sequences with the same entry stay in one micro-batch
    columns: tuple[str, ...] = ()  # the sequences' columns that the model reads
    head: HeadOptions = PLAIN


@dataclass(frozen=True)
class PassResult:
    """The outputs and losses of a pass, merged over all ranks."""

    outputs: dict[str, list[Tensor]]  # by name, a float32 tensor for each sequence
    terms: dict[str, float]  # of the loss
    sums: dict[str, float]  # the figures that the loss only logs
    computed_tokens: int  # after shared prefixes are merged
    expert_counts: Counts | None


class Model:
    """Rank 0's handle on a model that spans all ranks, whose passes run on them all. `shard` is rank 0's own share."""

    def __init__(self, ranks: Ranks, shard: ShardedModel) -> None:
        self.ranks, self.shard = ranks, shard
        self.main_output = "values" if isinstance(shard.network.lm_head, ValueHead) else "logprobs"

    def forward(self, batch: Batch, returns: Mapping[str, tuple[int, ...]] = {}, adapters: bool = True) -> PassResult:
        """Run a batch with no gradient, and return its loss terms and the outputs that `returns` names.

        `returns` maps a name to one token's shape, as in `{"logprobs": ()}`. `adapters=False` turns LoRA off.
        """
        return self._run(self.shard.forward, batch, PassSettings(returns=returns, adapters=adapters))

    def predict(
        self,
        sequences: Sequence[TokenSequence],
        adapters: bool = True,
        units: Sequence[Hashable] | None = None,
        head: HeadOptions = PLAIN,
    ) -> list[Tensor]:
        """Return the logprobs of each sequence's sampled tokens, or a critic's values, in float64.

        `adapters=False` turns LoRA off. Sequences with the same entry in `units` stay in one micro-batch.
        """
        if not sequences:
            return []
        result = self.forward(Batch(sequences, units=units, head=head), {self.main_output: ()}, adapters=adapters)
        return [output.double() for output in result.outputs[self.main_output]]

    def forward_backward(
        self, batch: Batch, returns: Mapping[str, tuple[int, ...]] = {}, balance_coef: float = 0.0
    ) -> PassResult:
        """Add the gradient of the batch's loss to what `optim_step` will apply. `returns` is as in `forward`.

        `balance_coef` weights the experts' load-balancing loss, which costs one more forward pass.
        """
        coefficients = None
        if balance_coef and batch.sequences:  # each micro-batch's share of that loss needs the whole batch's loads
            counts = self.forward(Batch(batch.sequences)).expert_counts
            assert counts is not None
            coefficients = balance_coefficients(counts, sum(one.length for one in batch.sequences), balance_coef)
        settings = PassSettings(returns=returns, balance_coefficients=coefficients)
        return self._run(self.shard.forward_backward, batch, settings)

    def optim_step(self, lr: float) -> float:
        """Clip, apply and clear the accumulated gradient, and return its norm before clipping.

        If that is not finite, no weight changes.
        """
        return self.ranks.run(self.shard.optim_step, lr)[0]

    def set_rounding_key(self, key: str) -> None:
        """Set, on every rank, the key that seeds later stochastic rounding of trained weights to bfloat16."""
        self.ranks.run(setattr, self.shard.network, "rounding_key", key)

    def work_metrics(self, batch: Batch, result: PassResult) -> dict[str, float]:
        """Count the tokens that a pass computed, and for a mixture of experts how evenly it used them."""
        network, sequences = self.shard.network, batch.sequences
        metrics: dict[str, float] = {
            "tokens/predicted": sum(one.length for one in sequences),
            "tokens/unshared": sum(len(one.prompt) - 1 + len(one.response) for one in sequences),
            "tokens/computed": result.computed_tokens,
            "tokens/attention_pairs": attention_pairs(network.source.text_config, sequences),
        }
        if result.expert_counts is not None:
            metrics |= balance_metrics(result.expert_counts, network.routing.layers)
        return metrics

    def _run(self, method: Callable[..., ReplicaResult | None], batch: Batch, settings: PassSettings) -> PassResult:
        """Split the batch into micro-batches, call `method` on every rank with its share, and merge the results."""
        topology, sequences = self.ranks.topology, batch.sequences
        settings = replace(settings, loss=batch.loss, head=batch.head)
        budget = self.shard.config.micro_batch_budget
        micro_batches = plan_micro_batches(sequences, budget, topology.replicas, batch.units)
        shares = [micro_batches[replica :: topology.replicas] for replica in range(topology.replicas)]

        def calls() -> Iterator[Callable[[], ReplicaResult | None]]:
            for share in shares:
                call = functools.partial(method, [_work(batch, indices) for indices in share], settings)
                for _ in range(topology.sequence_parallel):  # a replica's ranks each pack their own shard of it
                    yield call

        results = [result for result in self.ranks.run_each(calls()) if result]
        order = [index for share in shares for indices in share for index in indices]
        return PassResult(
            outputs={name: _by_sequence(results, name, sequences, order) for name in settings.returns},
            terms=_add_up([result.terms for result in results]),
            sums=_add_up([result.sums for result in results]),
            computed_tokens=sum(result.computed_tokens for result in results),
            expert_counts=results[0].expert_counts,
        )


def _work(batch: Batch, indices: list[int]) -> Work:
    """Return what a rank is sent for the micro-batch of the sequences with these indices."""
    if not indices:
        return Work()
    return Work([batch.sequences[index].with_only(batch.columns) for index in indices], batch.loss_inputs(indices))


def _by_sequence(
    results: list[ReplicaResult], name: str, sequences: Sequence[TokenSequence], order: list[int]
) -> list[Tensor]:
    """Split one output into a tensor for each sequence. `order` lists the sequences as the replicas ran them."""
    replicas = [torch.from_numpy(result.outputs[name]) for result in results]
    rows = replicas[0] if len(replicas) == 1 else torch.cat(replicas)
    parts = dict(zip(order, rows.split([sequences[index].length for index in order]), strict=True))
    return [parts[index] for index in range(len(sequences))]


def _add_up(rows: list[dict[str, float]]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for row in rows:
        totals.update(row)
    return dict(totals)
