"""Scores held-out prompts. It draws no training prompt and no training seed, so it changes nothing in training."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.config.recipe import Recipe
from rlhf.rollout.dialogue import Task
from rlhf.rollout.eval_figures import Tally, pass_at_k, summarize
from rlhf.rollout.eval_samples import draft_in, encode_group
from rlhf.rollout.intervals import wilson_interval
from rlhf.rollout.worker import RolloutWorker
from rlhf.runtime.errors import RunError
from rlhf.samples import Prompt, Sample, by_group

__all__ = ["EvalSets", "Evaluator", "Results", "as_metrics", "pass_at_k", "summarize", "wilson_interval"]

PROMPTS_A_ROUND = 256
Results = dict[str, dict[str, Any]]  # by the set's name
EvalSets = dict[str, tuple[Sequence[Prompt], int]]  # prompts, and how many were dropped as overlong


class Evaluator:
    """Rank 0 alone has the `sets`. It holds one round of samples at a time."""

    def __init__(self, recipe: Recipe, sets: EvalSets, worker: RolloutWorker) -> None:
        self._recipe, self._sets, self._worker = recipe, sets, worker
        self._sizes = worker.topology.from_lead(lambda: {name: len(prompts) for name, (prompts, _) in sets.items()})
        self._draft = draft_in(recipe.output_dir)

    def evaluate(self, steps_done: int) -> Results:
        """The responses are left in `draft_in(output_dir)`, for the caller to file."""
        from_lead: Callable[..., Any] = self._worker.topology.from_lead
        results: Results = {
            name: {"prompts": len(prompts), "dropped_prompts": dropped}
            for name, (prompts, dropped) in self._sets.items()
        }
        modes = ["greedy", "sampled"] if self._recipe.eval.samples_per_prompt else ["greedy"]
        from_lead(lambda: self._write([], "wb"))
        self._worker.load(steps_done)
        for name, mode in itertools.product(self._sizes, modes):
            tally = Tally()
            for start in range(0, self._sizes[name], PROMPTS_A_ROUND):
                self._play_round(steps_done, name, mode == "greedy", start, tally)
            if self._sets and self._sizes[name]:
                results[name][mode] = tally.figures()
        self._worker.engine.release()
        return from_lead(lambda: results)

    def _play_round(self, step: int, name: str, greedy: bool, start: int, tally: Tally) -> None:
        prompts = self._sets[name][0][start : start + PROMPTS_A_ROUND] if self._sets else []
        asked = {f"{name}/{index}": (index, prompt) for index, prompt in enumerate(prompts, start)}
        tasks = [task for group, (_, prompt) in asked.items() for task in self._tasks(group, prompt, greedy)]
        coming = self._worker.begin(tasks, step + 1)
        coming.generate()
        samples = coming.score()[0]

        def record(group: list[Sample]) -> Iterator[bytes]:
            if not self._recipe.has_rewards:
                group = [replace(sample, reward=None) for sample in group]
            tally.add(group)
            index, prompt = asked[str(group[0].group)]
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


def as_metrics(results: Results) -> dict[str, float]:
    figures = {name: result for name, result in results.items() if "rows" in result}  # those of an offline method
    for mode in ("greedy", "sampled"):
        figures |= {f"{name}/{mode}": result[mode] for name, result in results.items() if mode in result}
    return {
        f"eval/{name}/{key}": value
        for name, result in figures.items()
        for key, value in result.items()
        if key not in ("interval", "intervals", "samples")
    }
