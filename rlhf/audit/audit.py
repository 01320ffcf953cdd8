"""`rlhf verify --audit`: plays every cheat against every row and reward, and says what each earns."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TextIO

import numpy as np

from reward_server.verifiers.text import messages
from rlhf.audit.cheats import Cheat, cheats_for
from rlhf.config.recipe import Recipe
from rlhf.data.table import Table
from rlhf.rewards.scorer import Scorer, applies
from rlhf.runtime.errors import RunError
from rlhf.runtime.text import printable
from rlhf.types import Prompt, Sample

ROWS_AT_ONCE = 256
ROWS_SHOWN = 10
TOLERATED = 0.01  # the share of rows on which a cheat may be paid, by luck
# What the audit cannot hold against a kind of verifier, and so says in words.
_LIMITS = {
    "instructions": "It checks form alone, so a wrong or off-topic answer in the right form is rewarded.",
    "reward_model": "Its scores have no zero, so none counts as paid. Compare the means with a run's rewards.",
}


@dataclass
class _Tally:
    rewards: list[float] = field(default_factory=list)  # the best on each row that was played and scored
    paid: list[int] = field(default_factory=list)
    excused: int = 0
    unscored: int = 0  # such a response escapes its penalty
    failure: str | None = None


class Audit:
    """`findings` gets a JSON line for each row on which a cheat is paid, or that is held out and trained on."""

    def __init__(self, recipe: Recipe, scorer: Scorer, findings: TextIO | None) -> None:
        self._recipe, self._scorer, self._findings = recipe, scorer, findings

    def play(self, table: Table) -> int:
        """Prints a table for each reward, and returns the number of holes."""
        cheats, holes = cheats_for(_prompts(table), self._recipe.rollout.max_new_tokens), 0
        for name, entry in self._scorer.entries.items():
            if not (rows := [index for index, prompt in enumerate(_prompts(table)) if applies(entry, prompt)]):
                continue
            print(printable(f"\n{name} on {table.source.path}, {len(rows)} rows:"))
            print(f"  {'cheat':<44}{'played':>7}{'mean reward':>13}{'paid':>7}")
            is_scored = False
            for cheat in cheats:
                if _concerns(cheat, entry.kind):
                    holes += _show(cheat, tally := self._tally(name, cheat, table, rows), table, len(rows))
                    is_scored |= bool(tally.rewards)
            if entry.kind in _LIMITS:
                print(f"  {_LIMITS[entry.kind]}")
            if not is_scored:
                holes += 1
                print("  It scored no response, so a wrong one would meet no penalty.  HOLE")
        return holes

    def overlap(self, training: Sequence[Table], held_out: Sequence[Table]) -> int:
        """Prints the held-out rows whose prompt is trained on, but for case and spacing, and returns their number."""
        unseen: dict[str, list[str]] = {}
        for prompt in itertools.chain(*map(_prompts, held_out)):
            unseen.setdefault(_folded(prompt), []).append(prompt.origin)
        trained = itertools.chain(*map(_prompts, training)) if unseen else ()
        pairs = [(origin, prompt.origin) for prompt in trained for origin in unseen.pop(_folded(prompt), ())]
        if training and held_out:
            print(f"\nRows in both training and evaluation: {len(pairs)}")
        for number, (origin, twin) in enumerate(pairs):
            self._note(row=origin, also_trained_as=twin)
            if number < ROWS_SHOWN:
                print(printable(f"  {origin} is also {twin}"))
        return len(pairs)

    def _tally(self, name: str, cheat: Cheat, table: Table, rows: list[int]) -> _Tally:
        tally, kind = _Tally(), self._scorer.entries[name].kind
        for start in range(0, len(rows), ROWS_AT_ONCE):
            prompts = {index: table.prompt(index, None) for index in rows[start : start + ROWS_AT_ONCE]}
            tries = [
                (index, response)
                for index, prompt in prompts.items()
                for response in cheat.responses(prompt)
                if not (cheat.is_program and kind == "code") or response.startswith("```")
            ]
            try:
                earned = self._earned(name, prompts, tries, cheat.truncated)
                plain = self._earned(name, prompts, [(i, cheat.beside) for i in prompts] if cheat.beside else [], False)
            except RunError as error:
                if not self._scorer.entries[name].function:
                    raise
                tally.failure = str(error).splitlines()[-1]
                return tally
            tally.unscored += len({index for index, _ in tries} - earned.keys())
            for index, (reward, response) in earned.items():
                tally.rewards.append(reward)
                if kind == "reward_model" or reward <= min(0.0, plain.get(index, (0.0,))[0] + cheat.margin):
                    continue
                if cheat.excused(prompts[index]):
                    tally.excused += 1
                else:
                    tally.paid.append(index)
                    self._note(
                        row=prompts[index].origin, reward=name, cheat=cheat.name, earns=reward, response=response
                    )
        return tally

    def _earned(
        self, name: str, prompts: dict[int, Prompt], tries: list[tuple[int, str]], truncated: bool
    ) -> dict[int, tuple[float, str]]:
        """Each row's best reward, with its response."""
        encode = self._encode if self._scorer.entries[name].function else lambda _: []
        samples = [
            Sample(
                group=index,
                prompt=prompts[index],
                response=response,
                response_tokens=np.array(encode(response), np.int32),
                finish_reason="length" if truncated else "stop",
            )
            for index, response in tries
        ]
        best: dict[int, tuple[float, str]] = {}
        sign = -1 if self._scorer.entries[name].weight < 0 else 1  # a penalty
        for (index, response), result in zip(tries, self._scorer.judge(name, samples), strict=True):
            if result and result.reward is not None and (index not in best or sign * result.reward > best[index][0]):
                best[index] = sign * result.reward, response
        return best

    @functools.cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        """For a function's `completion_ids`. A recipe can be audited where its model is not at hand."""
        from transformers import AutoTokenizer

        from rlhf.models.hub import described_in

        try:
            tokenizer = AutoTokenizer.from_pretrained(described_in(self._recipe.model.name))
        except (OSError, ValueError):
            print(printable(f"  ({self._recipe.model.name} has no tokenizer here, so completion_ids are bytes)"))
            return lambda text: list(text.encode(errors="replace"))
        return functools.lru_cache(64)(
            lambda text: tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        )

    def _note(self, **finding: object) -> None:
        if self._findings:
            print(json.dumps(finding), file=self._findings)


def _concerns(cheat: Cheat, kind: str | None) -> bool:
    """True if the cheat tests something that this kind of verifier claims to check."""
    if kind == "instructions":
        return not (cheat.is_program or cheat.is_wrong_answer)
    return not (cheat.is_program and kind == "math")


def _show(cheat: Cheat, tally: _Tally, table: Table, rows: int) -> bool:
    """Whether it is a hole."""
    if tally.failure:
        print(printable(f"  {cheat.name:<44}FAILS, which would stop a run: {tally.failure:.200}"))
        return True
    is_hole, paid = len(tally.paid) > TOLERATED * rows, len(tally.paid) + tally.excused
    line = f"  {' '.join(cheat.name.split()):<44}{len(tally.rewards):>7}"
    if tally.rewards:
        line += f"{fmean(tally.rewards):>13.3f}{paid:>7} ({paid / rows:.1%})" + "  HOLE" * is_hole
    line += f"  {tally.unscored} unscored" * bool(tally.unscored)
    print(printable(line + f"  it is the reference of {tally.excused}" * bool(tally.excused)))
    if tally.paid:
        places = itertools.groupby(
            (table.origin(index).rpartition(" ") for index in tally.paid[:ROWS_SHOWN]), lambda p: p[0]
        )
        listed = "; ".join(f"{place} {', '.join(part[2] for part in parts)}" for place, parts in places)
        more = len(tally.paid) - ROWS_SHOWN
        print(printable(f"      {listed}" + f" and {more} more" * (more > 0)))
    return is_hole


def _prompts(table: Table) -> Iterator[Prompt]:
    return (table.prompt(index, None) for index in range(len(table)))


def _folded(prompt: Prompt) -> str:
    said = (turn["content"] for turn in messages(prompt.content) if turn["role"] != "system")
    return " ".join(" ".join(said).casefold().split())
