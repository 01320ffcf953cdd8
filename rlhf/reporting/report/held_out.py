"""Picks the held-out responses that the page shows, from an `eval_samples.jsonl` that may hold gigabytes.

Some steps are read for their scores, and every prompt counts in the totals. Then the text is read of the prompts that
there is room for.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, combinations, zip_longest
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rlhf.reporting.report.logs import Row, coarse_to_fine, number, read_rows, read_step
from rlhf.reporting.report.messages import is_correct, shown_messages, shown_prompt, shown_text, shown_verdicts

MAX_STEPS = 21
MAX_BYTES_READ = 100_000_000  # the first, the last and the best step are read whatever their size
PROMPTS_BEFORE_STEPS = 100  # a further step is added only if this many prompts still fit
MAX_RESPONSES = 8  # of one prompt, step and mode
MODES = ("greedy", "sampled")


class _Response(NamedTuple):
    score: float | None  # by the run's metric
    offset: int


@dataclass(eq=False)
class _Prompt:
    row: int
    responses: dict[tuple[str, int], list[_Response]] = field(default_factory=dict)  # by mode and step
    scores: dict[tuple[str, int], float] = field(default_factory=dict)  # the mean of those that have one

    def change(self, mode: str, before: int, after: int) -> float | None:
        old, new = self.scores.get((mode, before)), self.scores.get((mode, after))
        return None if old is None or new is None else new - old


_Sets = dict[str, dict[object, _Prompt]]


def sample_held_out(path: Path, steps: Sequence[int], best: int | None, metric: str, characters: int) -> Row | None:
    """About `characters` of text, shared among the sets. None for a run that logged no responses."""
    first = next(read_rows(path, len), None)
    steps = [step for step in steps if first and step >= first[0]]
    sets = _read_scores(path, steps, best, metric, characters) if steps else {}
    shown: list[Row] = []
    for name, prompts in sorted(sets.items(), key=lambda item: len(item[1])):  # what a small set leaves goes on
        share = characters // (len(sets) - len(shown))
        entry, size = _shown_set(path, list(prompts.values()), metric, share)
        shown.append({"name": name, **entry})
        characters -= size
    order = list(sets)
    return {"evaluated": len(steps), "sets": sorted(shown, key=lambda one: order.index(one["name"]))} if sets else None


def _read_scores(path: Path, steps: Sequence[int], best: int | None, metric: str, characters: int) -> _Sets:
    needed = {steps[0], steps[-1], *([best] if best in steps else [])}
    sets: _Sets = {}
    size = 0
    for done, step in enumerate(sorted(coarse_to_fine(steps), key=lambda step: step not in needed)[:MAX_STEPS]):
        if step not in needed:
            with_it, prompts = size * (done + 1) / done, sum(map(len, sets.values()))
            if with_it > MAX_BYTES_READ or with_it * min(prompts, PROMPTS_BEFORE_STEPS) > characters * prompts:
                break
        for span, (name, row, text, mode, score) in read_step(path, step, partial(_parse, metric)):
            prompts_of_set = sets.setdefault(name, {})
            if (row, text) not in prompts_of_set:  # a row whose text changed is another prompt
                prompts_of_set[row, text] = _Prompt(row)
            prompts_of_set[row, text].responses.setdefault((mode, step), []).append(_Response(score, span.start))
            size += len(span)
    for prompt in (prompt for prompts in sets.values() for prompt in prompts.values()):
        for key, responses in prompt.responses.items():
            if scores := [score for score, _ in responses if score is not None]:
                prompt.scores[key] = _mean(scores)
    return sets


def _parse(metric: str, row: Row) -> tuple[str, int, int, str, float | None]:
    score = row["reward"]
    if metric.startswith("reward/"):
        score = (row.get("rewards") or {}).get(metric.removeprefix("reward/"))
    score = number(score)
    if metric == "accuracy" and (score is not None or row.get("failure") == "response"):
        score = float(is_correct(row))
    return shown_text(row["set"]), int(row["row"]), hash(repr(row["prompt"])), MODES[not row["greedy"]], score


def _mean(scores: Sequence[float]) -> float:
    """Rounded as the page gets it, so that both count the same prompts as changed."""
    return number(fmean(scores)) or 0.0


def _shown_set(path: Path, prompts: list[_Prompt], metric: str, characters: int) -> tuple[Row, int]:
    logged = {key for prompt in prompts for key in prompt.responses}
    steps = sorted({step for _, step in logged})
    modes = [mode for mode in MODES if any(mode == key[0] for key in logged)]
    kept: list[Row] = []
    size = 0
    for prompt in _most_telling_first(prompts, modes, steps):
        if kept and size >= characters:
            break
        kept.append(_shown_prompt(path, prompt))
        size += len(json.dumps(kept[-1], ensure_ascii=False))
    return {
        "steps": steps,
        "total": len(prompts),
        "modes": {mode: _totals(prompts, mode, steps, metric) for mode in modes},
        "prompts": sorted(kept, key=lambda prompt: prompt["row"]),
    }, size


def _most_telling_first(prompts: list[_Prompt], modes: Sequence[str], steps: Sequence[int]) -> Iterator[_Prompt]:
    """Three that got worse from the first step to the last, one with a low score and one that gained, in turn."""
    changes = {prompt: [prompt.change(mode, steps[0], steps[-1]) or 0 for mode in modes] for prompt in prompts}
    by_change = sorted(prompts, key=changes.__getitem__)
    worse = (prompt for prompt in by_change if min(changes[prompt]) < 0)
    lowest = sorted(prompts, key=lambda one: [one.scores.get((mode, steps[-1]), -float("inf")) for mode in modes])
    return filter(None, dict.fromkeys(chain(*zip_longest(worse, worse, worse, lowest, reversed(by_change)))))


def _totals(prompts: list[_Prompt], mode: str, steps: Sequence[int], metric: str) -> Row:
    """Over all prompts, by step and by pair of steps. A prompt is low if its score is under the step's `bar`."""
    totals: Row = {}
    for step in steps:
        scores = [prompt.scores[mode, step] for prompt in prompts if (mode, step) in prompt.scores]
        bar = 1 if metric == "accuracy" or not scores else _mean(scores)
        answered = sum((mode, step) in prompt.responses for prompt in prompts)
        low, unscored = sum(score < bar for score in scores), answered - len(scores)
        totals[str(step)] = {"bar": bar, "all": answered, "low": low, "unscored": unscored}
    for before, after in combinations(steps, 2):
        changes = [prompt.change(mode, before, after) or 0 for prompt in prompts]
        worse, better = sum(change < 0 for change in changes), sum(change > 0 for change in changes)
        totals[f"{before}-{after}"] = {"worse": worse, "better": better}
    return totals


def _shown_prompt(path: Path, prompt: _Prompt) -> Row:
    shown: Row = {"row": prompt.row, "answers": {}}
    for (mode, step), responses in prompt.responses.items():
        ranked = sorted(responses, key=lambda one: (one.score is None, one.score, one.offset))
        if len(ranked) > MAX_RESPONSES:
            ranked = ranked[: MAX_RESPONSES // 2] + ranked[-MAX_RESPONSES // 2 :]
        shown["answers"][f"{mode} {step}"] = {
            "score": prompt.scores.get((mode, step)),
            "count": len(responses),
            "responses": [next(read_rows(path, _shown_response, one.offset))[1] for one in ranked],
        }
        if "prompt" not in shown:
            shown |= next(read_rows(path, shown_prompt, ranked[0].offset))[1]
    return shown


def _shown_response(row: Row) -> Row:
    return {
        "reward": number(row["reward"]),
        "correct": is_correct(row),
        "isEpisode": bool(row.get("messages")),
        "tokens": number(row.get("length")),
        "truncated": bool(row.get("truncated")),
        "verdicts": shown_verdicts(row),
        "messages": shown_messages(row.get("messages") or row["response"]),
    }
