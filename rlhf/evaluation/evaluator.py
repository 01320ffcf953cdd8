"""Scores held-out prompts. It draws no training prompt and no training seed, so it changes nothing in training."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlhf.config.data import SourcesConfig
from rlhf.config.recipe import Recipe
from rlhf.config.rewards import by_name
from rlhf.data.prompts import PromptTable
from rlhf.data.table import RowTable
from rlhf.episodes.dialogue import Task
from rlhf.episodes.worker import RolloutWorker
from rlhf.evaluation.figures import MODES, ScoreAccumulator, lowered_floors, why_no_headline
from rlhf.evaluation.output import encode_group
from rlhf.rewards.scorer import applies
from rlhf.runs.logs import responses_draft
from rlhf.runtime.errors import RunError
from rlhf.runtime.fingerprints import digest
from rlhf.types import Prompt, Sample, by_group

PROMPTS_A_ROUND = 256
Results = dict[str, dict[str, Any]]  # by the set's name


@dataclass(frozen=True)
class EvalSet:
    table: PromptTable
    prompts: Sequence[Prompt]  # those that fit
    dropped: Sequence[int] = ()  # the rows that are too long


EvalSets = dict[str, EvalSet]


class Evaluator:
    """Rank 0 alone has the `sets`. It holds one round of samples at a time."""

    def __init__(self, recipe: Recipe, sets: EvalSets, worker: RolloutWorker, can_be_greedy: bool = True) -> None:
        self._recipe, self._sets, self._worker = recipe, sets, worker
        self._sizes = worker.topology.from_lead(lambda: {name: len(one.prompts) for name, one in sets.items()})
        self._draft = responses_draft(recipe.output_dir)
        sizes = {"greedy": int(can_be_greedy), "sampled": recipe.eval.samples_per_prompt}
        self._group_sizes = {mode: size for mode, size in sizes.items() if size}
        self._rewards = {name: entry for name, entry in by_name(recipe.rewards).items() if not entry.fallback_for}
        self._floors: dict[str, dict[str, float]] = {}  # by set; they outlast an evaluation
        self.fingerprints = {name: rows_fingerprint(one.table, recipe.data) for name, one in sets.items()}

    def evaluate(self, steps_done: int) -> Results:
        """Score every set. The responses are left in `responses_draft(output_dir)`, for the caller to file."""
        from_lead: Callable[..., Any] = self._worker.topology.from_lead
        from_lead(lambda: self._write([], "wb"))
        self._worker.load(steps_done)
        results: Results = {}
        for name, size in self._sizes.items():
            tallies = {mode: ScoreAccumulator(group_size) for mode, group_size in self._group_sizes.items()}
            for mode, start in itertools.product(tallies, range(0, size, PROMPTS_A_ROUND)):
                self._play_round(steps_done, name, mode == "greedy", start, tallies[mode])
            if self._sets:
                results[name] = self._result(name, tallies)
        self._worker.engine.release()
        return from_lead(lambda: results)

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
        prompts = self._sets[name].prompts[start : start + PROMPTS_A_ROUND] if self._sets else []
        asked = {f"{name}/{index}": (index, prompt) for index, prompt in enumerate(prompts, start)}
        tasks = [task for group, (_, prompt) in asked.items() for task in self._tasks(group, prompt, greedy)]
        coming = self._worker.begin(tasks, step + 1)
        coming.generate()
        samples = coming.score()[0]

        def record(group: list[Sample]) -> Iterator[bytes]:
            if not self._recipe.has_rewards:
                group = [replace(sample, reward=None) for sample in group]
            index, prompt = asked[str(group[0].group)]
            tally.add(group, self._rewards_for(prompt))
            return encode_group(step, name, index if prompt.row is None else prompt.row, greedy, prompt, group)

        lines = itertools.chain.from_iterable(map(record, by_group(samples)))
        self._worker.topology.from_lead(lambda: self._write(lines, "ab"))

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


def rows_fingerprint(table: RowTable, data: SourcesConfig) -> str:
    """Hash a set's rows and the keys that choose their columns, wherever its file lies."""
    keys = ("prompt_key", "answer_key", "prompt_template")
    return digest([table.fingerprint, *(str(getattr(table.source, key) or getattr(data, key)) for key in keys)])


def with_verdict(result: dict[str, Any]) -> dict[str, Any]:
    """Add `no_headline` to a set's result if too little of it was scored."""
    reason = why_no_headline(result)
    return result | {"no_headline": reason} if reason else result


def as_metrics(results: Results) -> dict[str, float]:
    figures = {name: result for name, result in results.items() if "rows" in result}  # those of an offline method
    for mode in MODES:
        figures |= {f"{name}/{mode}": result[mode] for name, result in results.items() if mode in result}
    return {
        f"eval/{name}/{key}": value
        for name, result in figures.items()
        for key, value in result.items()
        if isinstance(value, int | float) and key != "samples"
    }
