"""Evaluates a model on held-out sets. No training prompt or seed is drawn, so training is not affected."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from rlhf.chat.template import ChatFormat
from rlhf.config.data import SourcesConfig
from rlhf.config.recipe import Recipe
from rlhf.config.rewards import by_name
from rlhf.data import eval_sets
from rlhf.data.examples import ExampleTable
from rlhf.data.prompts import PromptTable
from rlhf.data.table import RowTable
from rlhf.evaluation.figures import MODES, ScoreAccumulator, lowered_floors, why_no_headline, wilson_interval
from rlhf.evaluation.output import encode_group
from rlhf.methods.offline import OfflineLoss, loss_metrics
from rlhf.rewards.scorer import Scorer, applies, needs_reference
from rlhf.runs.logs import responses_draft
from rlhf.runtime.errors import RunError
from rlhf.runtime.fingerprints import digest
from rlhf.runtime.interrupts import interruptibly
from rlhf.samplers.openai.engine import FAILURE as ENDPOINT_FAILURE
from rlhf.trainer.client import Model
from rlhf.types import Example, Prompt, Sample, Task, by_group

PROMPTS_A_ROUND = 256
Results = dict[str, dict[str, Any]]  # by the set's name


@dataclass(frozen=True)
class EvalSet:
    """A held-out set of prompts."""

    table: PromptTable
    prompts: Sequence[Prompt]  # those that fit
    dropped: Sequence[int] = ()  # the rows that are too long


EvalSets = dict[str, EvalSet]


class Rollouts(Protocol):
    """Where held-out responses come from: the policy's engine, or an endpoint."""

    def sync(self, version: int) -> None: ...

    def start(self, tasks: Sequence[Task], on_finished: Callable[[Sample], None]) -> Callable[[], list[Sample]]: ...

    def release(self) -> None: ...


class Evaluator:
    """Samples and scores responses to held-out prompts. It holds one round of samples at a time."""

    def __init__(
        self, recipe: Recipe, sets: EvalSets, rollouts: Rollouts, scorer: Scorer, can_be_greedy: bool = True
    ) -> None:
        self._recipe, self._sets, self._rollouts, self._scorer = recipe, sets, rollouts, scorer
        self._draft = responses_draft(recipe.output_dir)
        sizes = {"greedy": int(can_be_greedy), "sampled": recipe.eval.samples_per_prompt}
        self._group_sizes = {mode: size for mode, size in sizes.items() if size}
        self._rewards = {name: entry for name, entry in by_name(recipe.rewards).items() if not entry.fallback_for}
        self._floors: dict[str, dict[str, float]] = {}  # by set; they outlast an evaluation
        self.fingerprints = {name: rows_fingerprint(one.table, recipe.data) for name, one in sets.items()}

    def evaluate(self, steps_done: int) -> Results:
        """Score every set. The responses are left in `responses_draft(output_dir)`, for the caller to file."""
        self._write([], "wb")
        self._rollouts.sync(steps_done)
        results: Results = {}
        for name, held_out in self._sets.items():
            tallies = {mode: ScoreAccumulator(group_size) for mode, group_size in self._group_sizes.items()}
            for mode, start in itertools.product(tallies, range(0, len(held_out.prompts), PROMPTS_A_ROUND)):
                self._play_round(steps_done, name, mode == "greedy", start, tallies[mode])
            results[name] = self._result(name, tallies)
        self._rollouts.release()
        return results

    def _result(self, name: str, tallies: dict[str, ScoreAccumulator]) -> dict[str, Any]:
        held_out = self._sets[name]
        result = {
            "prompts": len(held_out.prompts),
            "dropped_prompts": len(held_out.dropped),
            "fingerprint": self.fingerprints[name],
        }
        if not held_out.prompts:
            return with_verdict(result)
        if not self._recipe.has_rewards:
            return result | {mode: tally.counts() | {"outages": 0} for mode, tally in tallies.items()}
        for row in held_out.dropped:
            rewards = self._rewards_for(held_out.table.prompt(row, None))
            for tally in tallies.values():
                tally.add([], rewards)
        floors = self._floors[name] = lowered_floors(self._floors.get(name, {}), tallies.values())
        return with_verdict(result | {mode: tally.figures(floors) for mode, tally in tallies.items()})

    def _rewards_for(self, prompt: Prompt) -> list[str]:
        return [name for name, entry in self._rewards.items() if applies(entry, prompt)]

    def _play_round(self, step: int, name: str, greedy: bool, start: int, tally: ScoreAccumulator) -> None:
        prompts = self._sets[name].prompts[start : start + PROMPTS_A_ROUND]
        asked = {f"{name}/{index}": (index, prompt) for index, prompt in enumerate(prompts, start)}
        tasks = [task for group, (_, prompt) in asked.items() for task in self._tasks(group, prompt, greedy)]
        samples = self._rollouts.start(tasks, self._scorer.start)()
        answered = [sample for sample in samples if ENDPOINT_FAILURE not in sample.details]
        interruptibly(lambda: self._scorer.finish(answered, step + 1))

        def record(group: list[Sample]) -> Iterator[bytes]:
            if not self._recipe.has_rewards:
                group = [replace(sample, reward=None) for sample in group]
            index, prompt = asked[str(group[0].group)]
            tally.add(group, self._rewards_for(prompt))
            return encode_group(step, name, index if prompt.row is None else prompt.row, greedy, prompt, group)

        self._write(itertools.chain.from_iterable(map(record, by_group(samples))), "ab")

    def _tasks(self, group: str, prompt: Prompt, greedy: bool) -> list[Task]:
        config, rollout = self._recipe.eval, self._recipe.rollout
        task = partial(Task, group=group, prompt=prompt, max_tokens=config.max_new_tokens or rollout.max_new_tokens)
        if greedy:
            return [task(member=0, temperature=0.0)]
        temperature = config.temperature or rollout.temperature
        return [
            task(member=member, temperature=temperature, top_p=config.top_p, top_k=config.top_k)
            for member in range(config.samples_per_prompt)
        ]

    def _write(self, lines: Iterable[bytes], mode: str) -> None:
        try:
            self._draft.parent.mkdir(parents=True, exist_ok=True)
            with self._draft.open(mode) as file:
                file.writelines(lines)
        except OSError as error:
            with suppress(OSError):
                self._draft.unlink()  # the checkpoint that follows may need its room
            raise RunError(f"{self._draft} could not be written: {error.strerror}.") from None


def response_budget(recipe: Recipe) -> tuple[str, int]:
    """Return the recipe key that limits a held-out response's tokens, and its value."""
    if recipe.eval.max_new_tokens:
        return "eval.max_new_tokens", recipe.eval.max_new_tokens
    return "rollout.max_new_tokens", recipe.rollout.max_new_tokens


def open_eval_sets(recipe: Recipe, chat: ChatFormat, prompt_budget: Callable[[str, int], int]) -> EvalSets:
    """Open and tokenize the sets in `data.eval`. `prompt_budget` gives a prompt's most tokens beside a response's."""
    if not recipe.data.eval:
        return {}
    sets = eval_sets(recipe.data, chat, prompt_budget(*response_budget(recipe)), needs_reference(recipe.rewards))
    return {
        name: EvalSet(kept.table, kept, sorted(set(range(len(kept.table))) - set(kept.rows)))
        for name, (kept, _) in sets.items()
    }


@dataclass(frozen=True)
class HeldOutExamples:
    """A held-out set of SFT's rows or preference pairs, as tokens."""

    examples: list[Example]
    dropped: int  # the rows that could not be used
    fingerprint: str

    @classmethod
    def of(cls, table: ExampleTable) -> "HeldOutExamples":
        examples = [drawn for drawn in map(table.draw, range(len(table))) if isinstance(drawn, Example)]
        return cls(examples, len(table) - len(examples), table.fingerprint)


class OfflineEvaluator:
    """Computes the training loss and its figures on held-out rows. Each set counts as one batch."""

    def __init__(self, sets: dict[str, HeldOutExamples], model: Model, loss: OfflineLoss) -> None:
        self._sets, self._model, self._loss = sets, model, loss
        self.fingerprints = {name: held_out.fingerprint for name, held_out in sets.items()}

    def evaluate(self, steps_done: int) -> Results:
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
        return with_verdict(result)


def rows_fingerprint(table: RowTable, data: SourcesConfig) -> str:
    """Hash a set's rows and the keys that choose their columns, wherever its file lies."""
    keys = ("prompt_key", "answer_key", "prompt_template")
    return digest([table.fingerprint, *(str(getattr(table.source, key) or getattr(data, key)) for key in keys)])


def with_verdict(result: dict[str, Any]) -> dict[str, Any]:
    """Add `no_headline` to a set's result if too little of it was scored."""
    reason = why_no_headline(result)
    return result | {"no_headline": reason} if reason else result


def as_metrics(results: Results) -> dict[str, float]:
    """Flatten an evaluation's results into metrics named `eval/SET/MODE/FIGURE`."""
    figures = {name: result for name, result in results.items() if "rows" in result}  # those of an offline method
    for mode in MODES:
        figures |= {f"{name}/{mode}": result[mode] for name, result in results.items() if mode in result}
    return {
        f"eval/{name}/{key}": value
        for name, result in figures.items()
        for key, value in result.items()
        if isinstance(value, int | float) and key != "samples"
    }
