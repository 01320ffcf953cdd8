"""Evaluates a model on held-out sets. No training prompt or seed is drawn, so training is not affected."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from rlhf.config.recipe import Recipe
from rlhf.config.rewards import by_name
from rlhf.evaluation.figures import Results, ScoreAccumulator, lowered_floors, why_no_headline, wilson_interval
from rlhf.evaluation.held_out import EvalSets, HeldOutExamples, rows_fingerprint
from rlhf.evaluation.output import encode_group
from rlhf.methods.offline import OfflineLoss, loss_metrics
from rlhf.rewards.scorer import Scorer, applies
from rlhf.runs.logs import responses_draft
from rlhf.runs.writing import write_error
from rlhf.runtime.interrupts import interruptibly
from rlhf.samplers.openai import FAILURE as ENDPOINT_FAILURE
from rlhf.trainer.client import Model
from rlhf.types import Prompt, Sample, Task, by_group

PROMPTS_PER_ROUND = 256  # of one set and mode, which are scored together
MAX_GROUPS_IN_FLIGHT = 512  # over all sets and modes, which bounds the samples that are in memory


class ResponseSource(Protocol):
    """A generator of held-out responses: the policy's `Rollouts`, which documents these calls, or an endpoint."""

    def sync(self, version: int) -> None: ...

    def start(self, tasks: Sequence[Task], on_finished: Callable[[Sample], None]) -> Callable[[], list[Sample]]: ...


@dataclass(frozen=True)
class _Round:
    """Consecutive prompts of one held-out set in one mode, whose responses are being generated."""

    set_name: str
    mode: str
    prompts: dict[str, tuple[int, Prompt]]  # each with its index in the set, by group
    wait: Callable[[], list[Sample]]


class Evaluator:
    """Samples and scores responses to held-out prompts. Servers work on several sets and both modes side by side."""

    def __init__(
        self, recipe: Recipe, sets: EvalSets, rollouts: ResponseSource, scorer: Scorer, can_be_greedy: bool = True
    ) -> None:
        self._recipe, self._sets, self._rollouts, self._scorer = recipe, sets, rollouts, scorer
        self._draft = responses_draft(recipe.output_dir)
        sizes = {"greedy": int(can_be_greedy), "sampled": recipe.eval.samples_per_prompt}
        self._group_sizes = {mode: size for mode, size in sizes.items() if size}
        self._rewards = {name: entry for name, entry in by_name(recipe.rewards).items() if not entry.fallback_for}
        self._floors: dict[str, dict[str, float]] = {}  # by set, and kept from one evaluation to the next
        self.fingerprints = {name: rows_fingerprint(one.table, recipe.data) for name, one in sets.items()}

    def evaluate(self, steps_done: int) -> Results:
        """Sample and score every held-out set with the current weights, and return the figures by the set's name.

        `steps_done` is the number of steps trained so far. The responses are left in the file
        `responses_draft(output_dir)`, which the caller moves into the log. The engine is not released, so that the next
        step samples without another weight sync.
        """
        self._write_draft([], "wb")
        self._rollouts.sync(steps_done)
        sizes = self._group_sizes.items()
        scores = {name: {mode: ScoreAccumulator(size) for mode, size in sizes} for name in self._sets}
        for round_ in self._started_rounds():
            self._score_round(steps_done, round_, scores[round_.set_name][round_.mode])
        return {name: self._result(name, scores[name]) for name in self._sets}

    def _started_rounds(self) -> Iterator[_Round]:
        """Yield every round, by set and then by mode, once as many later ones have started as the bound allows."""
        started: deque[_Round] = deque()
        for (name, held_out), mode in itertools.product(self._sets.items(), self._group_sizes):
            for start in range(0, len(held_out.prompts), PROMPTS_PER_ROUND):
                prompts = held_out.prompts[start : start + PROMPTS_PER_ROUND]
                while sum(len(round_.prompts) for round_ in started) + len(prompts) > MAX_GROUPS_IN_FLIGHT:
                    yield started.popleft()
                asked = {f"{name}/{index}": (index, prompt) for index, prompt in enumerate(prompts, start)}
                tasks = [task for group, (_, prompt) in asked.items() for task in self._tasks(group, prompt, mode)]
                started.append(_Round(name, mode, asked, self._rollouts.start(tasks, self._scorer.start)))
        while started:
            yield started.popleft()

    def _result(self, name: str, scores: dict[str, ScoreAccumulator]) -> dict[str, Any]:
        """Return a set's counts, and its figures in each mode of `scores`. A dropped prompt counts as wrong."""
        held_out = self._sets[name]
        result = {
            "prompts": len(held_out.prompts),
            "dropped_prompts": len(held_out.dropped),
            "fingerprint": self.fingerprints[name],
        }
        if not held_out.prompts:
            return _noting_no_headline(result)
        if not self._recipe.has_rewards:
            return result | {mode: accumulator.counts() | {"outages": 0} for mode, accumulator in scores.items()}
        for row in held_out.dropped:
            rewards = self._rewards_for(held_out.table.prompt(row, None))
            for accumulator in scores.values():
                accumulator.add([], rewards)
        floors = self._floors[name] = lowered_floors(self._floors.get(name, {}), scores.values())
        return _noting_no_headline(result | {mode: accumulator.figures(floors) for mode, accumulator in scores.items()})

    def _rewards_for(self, prompt: Prompt) -> list[str]:
        """Return the names of the rewards that apply to `prompt`, without the fallbacks."""
        return [name for name, entry in self._rewards.items() if applies(entry, prompt)]

    def _score_round(self, step: int, round_: _Round, scores: ScoreAccumulator) -> None:
        """Wait for a round's samples and score them. Add them to `scores` and to the draft."""
        samples = round_.wait()
        answered = [sample for sample in samples if ENDPOINT_FAILURE not in sample.details]
        interruptibly(lambda: self._scorer.finish(answered, step + 1))
        if not self._recipe.has_rewards:
            samples = [replace(sample, reward=None) for sample in samples]
        lines = []
        for group in by_group(samples):
            index, prompt = round_.prompts[str(group[0].group)]
            scores.add(group, self._rewards_for(prompt))
            row = index if prompt.row is None else prompt.row
            lines.append(encode_group(step, round_.set_name, row, round_.mode == "greedy", prompt, group))
        self._write_draft(itertools.chain.from_iterable(lines), "ab")

    def _tasks(self, group: str, prompt: Prompt, mode: str) -> list[Task]:
        config, rollout = self._recipe.eval, self._recipe.rollout
        task = partial(Task, group=group, prompt=prompt, max_tokens=self._recipe.response_limit(prompt.source_key)[1])
        if mode == "greedy":
            return [task(member=0, temperature=0.0)]
        temperature = config.temperature or rollout.temperature
        return [
            task(member=member, temperature=temperature, top_p=config.top_p, top_k=config.top_k)
            for member in range(config.samples_per_prompt)
        ]

    def _write_draft(self, lines: Iterable[bytes], mode: str) -> None:
        try:
            self._draft.parent.mkdir(parents=True, exist_ok=True)
            with self._draft.open(mode) as file:
                file.writelines(lines)
        except OSError as error:
            with suppress(OSError):
                self._draft.unlink()  # the checkpoint that follows may need the disk space
            raise write_error(self._draft, error) from None


class OfflineEvaluator:
    """Computes the training loss and its figures on held-out rows. Each set counts as one batch."""

    def __init__(self, sets: dict[str, HeldOutExamples], model: Model, loss: OfflineLoss) -> None:
        self._sets, self._model, self._loss = sets, model, loss
        self.fingerprints = {name: held_out.fingerprint for name, held_out in sets.items()}

    def evaluate(self, steps_done: int) -> Results:
        """Return the loss and its figures on each set, under the model's current weights."""
        return {name: self._result(held_out) for name, held_out in self._sets.items()}

    def _result(self, held_out: HeldOutExamples) -> dict[str, Any]:
        batch, kept = self._loss.batch_of(held_out.examples), len(held_out.examples)
        result: dict[str, Any] = {
            "rows": kept,
            "dropped_rows": held_out.dropped,
            "fingerprint": held_out.fingerprint,
            "tokens/response": sum(sequence.length for sequence in batch.sequences),
        }
        metrics = loss_metrics(self._model.forward(batch))
        result |= {name: value for name, value in metrics.items() if math.isfinite(value)}
        whole = kept + held_out.dropped
        for name in result.keys() & {"accuracy", "token_accuracy"}:  # a dropped row counts as wrong
            result[name] *= kept / whole
        if "accuracy" in result:
            result["interval"] = wilson_interval(min(result["accuracy"], 1), whole)
        return _noting_no_headline(result)


def _noting_no_headline(result: dict[str, Any]) -> dict[str, Any]:
    """Return a set's result, with a reason under `no_headline` if too little was scored to rank a model by it."""
    reason = why_no_headline(result)
    return result | {"no_headline": reason} if reason else result
