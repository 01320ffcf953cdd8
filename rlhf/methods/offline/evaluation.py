"""The training figures, on held-out rows. Each set counts as one batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlhf.data.examples import ExampleTable
from rlhf.evaluation.evaluator import Results, with_verdict
from rlhf.evaluation.figures import wilson_interval
from rlhf.methods.offline.objective import Objectives, figures
from rlhf.trainer.engine import ShardedModel
from rlhf.types import Example


@dataclass(frozen=True)
class HeldOutSet:
    examples: list[Example]
    dropped: int  # rows
    fingerprint: str


HeldOut = dict[str, HeldOutSet]


def held_out(tables: Mapping[str, ExampleTable]) -> HeldOut:
    sets = {}
    for name, table in tables.items():
        examples = [drawn for drawn in map(table.draw, range(len(table))) if isinstance(drawn, Example)]
        sets[name] = HeldOutSet(examples, len(table) - len(examples), table.fingerprint)
    return sets


class OfflineEvaluator:
    """Rank 0 alone has the `sets`."""

    def __init__(self, sets: HeldOut, model: ShardedModel, objectives: Objectives) -> None:
        self._sets, self._model, self._objectives = sets, model, objectives
        self.fingerprints = {name: one.fingerprint for name, one in sets.items()}

    def evaluate(self, steps_done: int) -> Results:
        results = self._objectives.ranks.lead(lambda: {name: self._score(one) for name, one in self._sets.items()})
        return self._model.topology.from_lead(lambda: results or {})

    def _score(self, rows: HeldOutSet) -> dict[str, Any]:
        objective = self._objectives.of(rows.examples)
        found = figures(self._objectives.ranks.measure(self._model, objective))
        result: dict[str, Any] = {
            "rows": len(rows.examples),
            "dropped_rows": rows.dropped,
            "fingerprint": rows.fingerprint,
            "tokens/response": sum(one.length for one in objective.sequences),
        }
        result |= {name: value for name, value in found.items() if math.isfinite(value)}
        whole = len(rows.examples) + rows.dropped
        for name in result.keys() & {"accuracy", "token_accuracy"}:  # a dropped row counts as wrong
            result[name] *= len(rows.examples) / whole
        if "accuracy" in result:
            result["interval"] = wilson_interval(min(result["accuracy"], 1), whole)
        return with_verdict(result)
