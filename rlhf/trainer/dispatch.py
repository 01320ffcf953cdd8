"""The lead decides; ranks compute. A replica is sent only its own micro-batches, and results go to the lead alone."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlhf.models.experts import Counts, Prices, balancing_prices
from rlhf.models.planning import plan
from rlhf.runtime.errors import InputError, RunError
from rlhf.trainer.engine import LossFunction, Results, ShardedModel, Work
from rlhf.types import TokenSequence

T = TypeVar("T")
InputsOf = Callable[[list[int]], Any]  # what a loss needs to know of the sequences with these indices

MESSAGES = 16  # a replica's share travels in parts, as each part is copied twice on the way


@dataclass(frozen=True)
class Objective:
    """The sum of `loss` over all micro-batches. `loss` and its inputs are pickled."""

    sequences: Sequence[TokenSequence]
    inputs_of: InputsOf = lambda _: None
    loss: LossFunction | None = None
    units: Sequence[Hashable] | None = None  # sequences with the same entry share a micro-batch


@dataclass(frozen=True)
class Update:
    grad_norm: float  # if it is not finite, the update was not applied
    terms: dict[str, float]  # of the loss
    sums: dict[str, float]
    outputs: list[Tensor]  # each sequence's logprobs or values before the update, in float32
    computed_tokens: int
    expert_counts: Counts | None

    @property
    def token_means(self) -> dict[str, float]:
        sampled = sum(map(len, self.outputs))
        return {name: total / sampled for name, total in self.sums.items()}


@dataclass(frozen=True, kw_only=True)
class _Pass:
    """What every rank is told."""

    model: int
    adapters: bool = True
    loss: LossFunction | None = None
    lr: float | None = None  # None for a pass without a gradient
    prices: Prices | None = None


class Dispatcher:
    """Every rank makes one over the same models, and calls `lead`. The other methods are for rank 0, inside it."""

    def __init__(self, models: Sequence[ShardedModel]) -> None:
        self._models, self._topology = list(models), models[0].topology
        self._in_pass = False

    def lead(self, decide: Callable[[], T]) -> T | None:
        """Rank 0 runs `decide`, and gets its result. The others run the passes that it asks for, until it returns."""
        topology = self._topology
        if not topology.is_lead:
            while order := self._announce(None):
                topology.gather_on_lead(self._run(order, self._receive_share()))
            return None
        try:
            result = decide()
        except (InputError, RunError) as error:
            if not self._in_pass:  # or the others are inside a collective, and the heartbeat ends them
                topology.fail_the_others(error)
            raise
        self._announce(None)
        return result

    def predict(
        self,
        model: ShardedModel,
        sequences: Sequence[TokenSequence],
        adapters: bool = True,
        units: Sequence[Hashable] | None = None,
    ) -> list[Tensor]:
        """The logprob, or the value, of each sampled token, in float64."""
        if not sequences:
            return []
        order = _Pass(model=self._models.index(model), adapters=adapters)
        return [output.double() for output in self._dispatch(order, Objective(sequences, units=units)).outputs]

    def measure(self, model: ShardedModel, objective: Objective) -> Update:
        """With no gradient."""
        return self._dispatch(_Pass(model=self._models.index(model), loss=objective.loss), objective)

    def update(self, model: ShardedModel, objective: Objective, lr: float, balance_coef: float = 0.0) -> Update:
        """One optimizer step."""
        index, prices, sequences = self._models.index(model), None, objective.sequences
        if balance_coef and sequences:  # every micro-batch's balancing loss needs the loads of all
            counts = self._dispatch(_Pass(model=index), Objective(sequences)).expert_counts
            assert counts is not None
            prices = balancing_prices(counts, sum(sequence.length for sequence in sequences), balance_coef)
        return self._dispatch(_Pass(model=index, loss=objective.loss, lr=lr, prices=prices), objective)

    def _dispatch(self, order: _Pass, objective: Objective) -> Update:
        topology, sequences, inputs_of = self._topology, objective.sequences, objective.inputs_of
        budget = self._models[order.model].config.micro_batch_budget
        batches = plan(sequences, budget, topology.replicas, objective.units)
        shares = [batches[replica :: topology.replicas] for replica in range(topology.replicas)]

        def work_of(members: list[int]) -> Work:
            return Work([sequences[index] for index in members], inputs_of(members) if members else None)

        self._in_pass = True
        self._announce(order)
        for rank in range(1, topology.world_size):
            self._send_share(shares[rank // topology.sequence_parallel], work_of, rank)
        everyone = topology.gather_on_lead(self._run(order, list(map(work_of, shares[0]))))
        self._in_pass = False

        results = [result for result in everyone if result]
        outputs: dict[int, Tensor] = {}
        for share, result in zip(shares, results, strict=True):
            indices = [index for members in share for index in members]
            parts = torch.from_numpy(result.outputs).split([sequences[index].length for index in indices])
            outputs.update(zip(indices, parts, strict=True))
        return Update(
            grad_norm=results[0].grad_norm,
            terms=_add_up([result.terms for result in results]),
            sums=_add_up([result.sums for result in results]),
            outputs=[outputs[index] for index in range(len(sequences))],
            computed_tokens=sum(result.computed_tokens for result in results),
            expert_counts=results[0].expert_counts,
        )

    def _run(self, order: _Pass, share: list[Work]) -> Results | None:
        """All ranks of a replica have the same results, so its first answers for them."""
        model = self._models[order.model]
        with nullcontext() if order.adapters else model.network.without_adapters():
            if order.lr is None:
                results = model.predict(share, order.loss)
            else:
                results = model.update(share, order.loss, order.lr, order.prices)
        return None if self._topology.shard else results

    def _announce(self, order: _Pass | None) -> _Pass | None:
        return self._topology.from_lead(lambda: order)

    def _send_share(self, share: list[list[int]], work_of: Callable[[list[int]], Work], rank: int) -> None:
        size = -(-len(share) // MESSAGES)
        for start in range(0, len(share), size):
            self._topology.send((list(map(work_of, share[start : start + size])), start + size < len(share)), rank)

    def _receive_share(self) -> list[Work]:
        share, more = [], True
        while more:
            part, more = self._topology.receive(0)
            share += part
        return share


def _add_up(rows: list[dict[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, value in (item for row in rows for item in row.items()):
        totals[name] += value
    return dict(totals)
