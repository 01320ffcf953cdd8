"""Warns, once each, of the signs that a policy has found a hole in its reward."""

import textwrap
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from rlhf.evaluation.headline import interval_of, written
from rlhf.types import Sample, by_group

STEPS = 10  # over which winners are counted
LEAST_PROMPTS, LEAST_SHARE = 5, 0.25  # of the prompts on which any response won
REWARD_STEPS = 5  # that are averaged for the training reward around an evaluation
ADVICE = "Read rollouts.jsonl, and run `rlhf verify RECIPE --audit`."


class HackWatch:
    def __init__(self) -> None:
        self._wins: deque[set[tuple[int, int]]] = deque(maxlen=STEPS)  # hashes of a response and of its task
        self._said: set[str] = set()

    def after_step(self, samples: Sequence[Sample]) -> Iterator[str]:
        """Prompts with one reference count once, as one answer is rightly paid on all of them."""
        wins, texts = set(), {}
        for group in by_group(sample for sample in samples if (sample.reward or 0) > 0):
            prompt, best = group[0].prompt, max(sample.reward or 0 for sample in group)
            task = hash(repr(prompt.content if prompt.reference is None else prompt.reference))
            for text in (sample.response.strip() for sample in group if sample.reward == best):
                wins.add((hash(text), task))
                texts[hash(text)] = text
        self._wins.append(wins)
        recent = set[tuple[int, int]]().union(*self._wins)
        tasks = len({task for _, task in recent})
        for key, count in Counter(key for key, _ in recent if key in texts).most_common(1):
            if count >= max(LEAST_PROMPTS, LEAST_SHARE * tasks) and self._is_new("winner"):
                shown = textwrap.shorten(texts[key][:1000], 80, placeholder=" …")
                yield f"One response wins on {count} different prompts, so the reward may be gamed: {shown!r}. {ADVICE}"

    def after_evaluation(
        self, results: Mapping[int, dict[str, Any]], rewards: Mapping[int, float], metric: str = "accuracy"
    ) -> Iterator[str]:
        """Both are by step. A fall counts once it leaves the interval of the best evaluation before it."""
        *earlier, now = sorted(results)
        for name, result in results[now].items():
            mode = "sampled" if "sampled" in result else "greedy"
            figures = {step: results[step].get(name, {}).get(mode, {}) for step in (*earlier, now)}
            scored = [step for step in earlier if interval_of(figures[step], metric)]
            if not scored or metric not in figures[now]:
                continue
            best = max(scored, key=lambda step: figures[step][metric])
            span = max(1, min(REWARD_STEPS, (now - best) // 2))
            then, lately = (
                [rewards[s] for s in range(at, at + span) if s in rewards] for at in (best + 1, now - span + 1)
            )
            low, _ = interval_of(figures[best], metric) or ()
            has_fallen = figures[now][metric] < low
            if has_fallen and then and lately and fmean(lately) > fmean(then) and self._is_new("held-out"):
                yield (
                    f"The reward may be gamed: since step {best} it has risen from {fmean(then):.3g} to "
                    f"{fmean(lately):.3g}, while held-out {metric} ({name}) fell from "
                    f"{written(figures[best][metric], metric)} to {written(figures[now][metric], metric)}. {ADVICE}"
                )

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new
