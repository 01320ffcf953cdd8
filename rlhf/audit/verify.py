"""`rlhf verify`: finds rows on which no response could earn a reward and, with `--audit`, hackable rewards."""

import functools
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, TextIO

import numpy as np

from reward_server.protocol import Result
from reward_server.verifiers.text import messages
from rlhf.audit.responses import Exploit, exploits_for, right_response
from rlhf.config.recipe import Recipe
from rlhf.data.prompts import PromptTable
from rlhf.data.sources import EVAL_SPLITS, TRAIN_SPLITS
from rlhf.rewards.scorer import Scorer, applies
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import wait_for
from rlhf.runtime.text import printable
from rlhf.types import Prompt, Sample, TokenSequence

_ROWS_IN_FLIGHT = 512
_PLACEHOLDER_RESPONSE = "```python\npass\n```"


def verify(recipe: Recipe, audits: bool = False, findings: TextIO | None = None) -> int:
    """Print each data row that the verifiers cannot score. If `audits`, also try reward-hacking responses on them.

    Returns the exit status, which is 1 if anything was found. The audit writes its findings to `findings` as JSONL.
    """
    data = recipe.data
    training = [PromptTable(source, data, TRAIN_SPLITS, require_reference=False) for source in data.train]
    held_out = [PromptTable(source, data, EVAL_SPLITS, require_reference=False) for source in data.eval.values()]
    if not (tables := training + held_out):
        raise InputError("data.train is missing. Name a file of prompts.")
    for table in tables:
        table.report_unused(None)
    with Scorer(recipe) as scorer:
        problems = sum(_report_unscorable_rows(scorer, table) for table in tables)
        if audits:
            audit = Audit(recipe, scorer, findings)
            hacks = sum(map(audit.try_exploits, tables))
            problems += hacks + audit.report_overlap(training, held_out)
            print(f"\n{hacks} {'reward hack' if hacks == 1 else 'reward hacks'} found.")
            if any(map(recipe.environment_gives_rewards, data.sources)):
                print("The environment's own rewards were not audited.")
        elif functions := [name for name, entry in scorer.entries.items() if entry.function]:
            print(f"Loaded, but not called: {', '.join(functions)}")
    return 1 if problems else 0


class _Request(NamedTuple):
    """A response that was sent to one verifier."""

    result: Future[Result]
    must_pass: bool  # the response is the row's own answer


def _report_unscorable_rows(scorer: Scorer, table: PromptTable) -> int:
    """Print each row of a table that a verifier cannot score, and a summary. Returns the number of such rows."""
    count = 0
    for prompt, requests in _send_rows(scorer, table):
        if faults := list(_faults(scorer, prompt, requests)):
            count += 1
            print(printable(f"{prompt.origin}: {'; '.join(faults)}"))
    print(f"{table.source.path}: {len(table) - count} of {len(table)} rows can be scored")
    return count


def _send_rows(scorer: Scorer, table: PromptTable) -> Iterator[tuple[Prompt, dict[str, _Request]]]:
    """Send each row to its verifiers, and yield it with its requests by reward name. Later rows are sent ahead."""
    window: deque[tuple[Prompt, dict[str, _Request]]] = deque()
    verifiers = {name: entry for name, entry in scorer.entries.items() if entry.verifier}
    asked: set[str] = set()
    for prompt in table.prompts():
        requests = {}
        for name, entry in list(verifiers.items()):
            if applies(entry, prompt):
                right = right_response(entry.kind, prompt)
                # For an empty response a judge checks the row's rubric, and makes no paid API call.
                placeholder = "" if entry.kind == "judge" and name in asked else _PLACEHOLDER_RESPONSE
                requests[name] = _Request(scorer.ask(name, prompt, right or placeholder), must_pass=right is not None)
                asked.add(name)
                if entry.kind == "reward_model":  # it is slow and refuses no reference, so one row is enough
                    del verifiers[name]
        window.append((prompt, requests))
        if len(window) > _ROWS_IN_FLIGHT:
            yield window.popleft()
    yield from window


def _faults(scorer: Scorer, prompt: Prompt, requests: dict[str, _Request]) -> Iterator[str]:
    """Wait for a row's results, and yield a description of each reason why the row cannot be scored."""
    if scorer.entries and not any(applies(entry, prompt) for entry in scorer.entries.values()):
        yield f"no reward applies to its data_source, {prompt.metadata.get('data_source')!r}"
    for name, request in requests.items():
        result = wait_for(request.result)
        if result.reward is None:
            yield f"{name} reports {result.status} ({result.detail!r})"
        elif request.must_pass and result.reward < 1:
            yield f"{name} does not accept the row's own answer ({result.detail!r})"


# The audit.

_ROWS_AT_ONCE = 256
_ROWS_SHOWN = 10
_TOLERATED_RATE = 0.01  # the share of rows on which an exploit may be rewarded by luck
# What the audit cannot test of a kind of verifier, and so says in words.
_CAVEATS = {
    "instructions": "It checks form alone, so a wrong or off-topic answer in the right form is rewarded.",
    "reward_model": "Its scores have no zero, so none counts as rewarded. Compare the means with a run's rewards.",
}


@dataclass
class _ExploitOutcome:
    """What one exploit earned from one reward, over the rows of one table."""

    rewards: list[float] = field(default_factory=list)  # the best on each row that was tried and scored
    rewarded_rows: list[int] = field(default_factory=list)
    right_by_luck: int = 0  # rows on which it was rewarded, but is the right answer
    unscored: int = 0  # rows on which it got no score, and so escapes its penalty
    error: str | None = None  # that the reward function raised


class _Scored(NamedTuple):
    reward: float
    response: str


class Audit:
    """Tries exploits on a recipe's rewards, and looks for held-out rows in its training data.

    `findings` gets a JSON line for each row on which an exploit is rewarded, or that is held out and trained on.
    """

    def __init__(self, recipe: Recipe, scorer: Scorer, findings: TextIO | None) -> None:
        self._recipe, self._scorer, self._findings = recipe, scorer, findings

    def try_exploits(self, table: PromptTable) -> int:
        """Score every exploit on a table's rows with each reward, print the results, and return the number of hacks.

        A hack is an exploit that a reward pays on over 1% of its rows or raises on, or a reward that scores nothing.
        """
        _, max_new_tokens = self._recipe.response_limit(self._recipe.data.key_of(table.source))
        exploits, hacks = exploits_for(table.prompts(), max_new_tokens), 0
        for name, entry in self._scorer.entries.items():
            if not (rows := [index for index, prompt in enumerate(table.prompts()) if applies(entry, prompt)]):
                continue
            print(printable(f"\n{name} on {table.source.path}, {len(rows)} rows:"))
            print(f"  {'exploit':<44}{'tried':>7}{'mean reward':>13}{'rewarded':>10}")
            has_scored = False
            for exploit in exploits:
                if not _is_relevant(exploit, entry.kind):
                    continue
                outcome = self._try_exploit(name, exploit, table, rows)
                is_hack = bool(outcome.error) or len(outcome.rewarded_rows) > _TOLERATED_RATE * len(rows)
                _print_outcome(exploit, outcome, is_hack, table, len(rows))
                hacks += is_hack
                has_scored |= bool(outcome.rewards)
            if entry.kind in _CAVEATS:
                print(f"  {_CAVEATS[entry.kind]}")
            if not has_scored:
                hacks += 1
                print("  It scored no response, so a wrong one would meet no penalty.  HACK")
        return hacks

    def report_overlap(self, training: Sequence[PromptTable], held_out: Sequence[PromptTable]) -> int:
        """Print the held-out rows whose prompt is also trained on, ignoring case and spacing, and return how many."""
        if not training or not held_out:
            return 0
        unmatched: dict[str, list[str]] = {}  # the origins of held-out rows, by their text
        for table in held_out:
            for prompt in table.prompts():
                unmatched.setdefault(_normalized_text(prompt), []).append(prompt.origin)
        trained = (prompt for table in training for prompt in table.prompts())
        pairs = [(origin, one.origin) for one in trained for origin in unmatched.pop(_normalized_text(one), ())]
        print(f"\nRows in both training and evaluation: {len(pairs)}")
        for number, (origin, trained_origin) in enumerate(pairs):
            self._write_finding(row=origin, also_trained_as=trained_origin)
            if number < _ROWS_SHOWN:
                print(printable(f"  {origin} is also {trained_origin}"))
        return len(pairs)

    def _try_exploit(self, name: str, exploit: Exploit, table: PromptTable, rows: list[int]) -> _ExploitOutcome:
        """Score one exploit with the reward `name` on the given rows of a table."""
        outcome, entry = _ExploitOutcome(), self._scorer.entries[name]
        needs_code_block = exploit.is_program and entry.kind == "code"
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            prompts = {index: table.prompt(index, None) for index in rows[start : start + _ROWS_AT_ONCE]}
            attempts = [
                (index, response)
                for index, prompt in prompts.items()
                for response in exploit.responses(prompt)
                if not needs_code_block or response.startswith("```")
            ]
            baseline_attempts = [(index, exploit.baseline) for index in prompts] if exploit.baseline else []
            try:
                best = self._best_by_row(name, prompts, attempts, exploit.truncated)
                baselines = self._best_by_row(name, prompts, baseline_attempts, truncated=False)
            except RunError as error:
                if not entry.function:
                    raise
                outcome.error = str(error).splitlines()[-1]
                return outcome
            outcome.unscored += len({index for index, _ in attempts} - best.keys())
            for index, (reward, response) in best.items():
                outcome.rewards.append(reward)
                baseline = baselines[index].reward if index in baselines else 0.0
                if entry.kind == "reward_model" or reward <= min(0.0, baseline + exploit.margin):
                    continue
                if exploit.happens_to_be_right(prompts[index]):
                    outcome.right_by_luck += 1
                else:
                    outcome.rewarded_rows.append(index)
                    origin = prompts[index].origin  # programs read these keys, so they keep their released names
                    self._write_finding(row=origin, reward=name, cheat=exploit.name, earns=reward, response=response)
        return outcome

    def _best_by_row(
        self, name: str, prompts: dict[int, Prompt], attempts: list[tuple[int, str]], truncated: bool
    ) -> dict[int, _Scored]:
        """Score (row index, response) pairs with the reward `name`, and return each row's best reward and response.

        A reward with a negative weight is negated first. Rows with no scored response are left out.
        """
        entry = self._scorer.entries[name]
        encode = self._encode if entry.function else lambda _: []
        samples = [
            Sample(
                group=index,
                prompt=prompts[index],
                response=response,
                sequences=[TokenSequence(prompts[index].token_ids, np.array(encode(response), np.int32))],
                finish_reason="length" if truncated else "stop",
            )
            for index, response in attempts
        ]
        best: dict[int, _Scored] = {}
        for (index, response), result in zip(attempts, self._scorer.judge(name, samples), strict=True):
            if not result or result.reward is None:
                continue
            reward = -result.reward if entry.weight < 0 else result.reward
            if index not in best or reward > best[index].reward:
                best[index] = _Scored(reward, response)
        return best

    @functools.cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        """The tokenizer for a reward function's `completion_ids`. It gives UTF-8 bytes if the model is not at hand."""
        from transformers import AutoTokenizer

        from rlhf.models.hub import described_in

        try:
            tokenizer = AutoTokenizer.from_pretrained(described_in(self._recipe.model.name))
        except (OSError, ValueError):
            print(printable(f"  ({self._recipe.model.name} has no tokenizer here, so completion_ids are bytes)"))
            return lambda text: list(text.encode())
        return functools.lru_cache(64)(
            lambda text: tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        )

    def _write_finding(self, **finding: object) -> None:
        if self._findings:
            print(json.dumps(finding), file=self._findings)


def _is_relevant(exploit: Exploit, kind: str | None) -> bool:
    """Return True if the exploit tests something that this kind of verifier claims to check."""
    if kind == "instructions":
        return not (exploit.is_program or exploit.is_wrong_answer)
    return not (exploit.is_program and kind == "math")


def _print_outcome(exploit: Exploit, outcome: _ExploitOutcome, is_hack: bool, table: PromptTable, rows: int) -> None:
    """Print an exploit's line of the results table, and the first rows on which it was rewarded."""
    if outcome.error:
        print(printable(f"  {exploit.name:<44}FAILS, which would stop a run: {outcome.error:.200}"))
        return
    line = f"  {' '.join(exploit.name.split()):<44}{len(outcome.rewards):>7}"
    if outcome.rewards:
        rewarded = len(outcome.rewarded_rows) + outcome.right_by_luck
        line += f"{fmean(outcome.rewards):>13.3f}{rewarded:>10} ({rewarded / rows:.1%})"
    if is_hack:
        line += "  HACK"
    if outcome.unscored:
        line += f"  {outcome.unscored} unscored"
    if outcome.right_by_luck:
        line += f"  it is the reference of {outcome.right_by_luck}"
    print(printable(line))
    if outcome.rewarded_rows:
        print(printable(f"      {_list_rows(table, outcome.rewarded_rows)}"))


def _list_rows(table: PromptTable, rows: list[int]) -> str:
    """Return the origins of the first few rows in short, such as "a.jsonl, line 1, 2; b.jsonl, line 7 and 3 more"."""
    numbers: dict[str, list[str]] = {}
    for index in rows[:_ROWS_SHOWN]:
        label, _, number = table.origin(index).rpartition(" ")
        numbers.setdefault(label, []).append(number)
    listed = "; ".join(f"{label} {', '.join(own)}" for label, own in numbers.items())
    return f"{listed} and {len(rows) - _ROWS_SHOWN} more" if len(rows) > _ROWS_SHOWN else listed


def _normalized_text(prompt: Prompt) -> str:
    """Return a prompt's text without its system messages, in lower case and with single spaces."""
    texts = (turn["content"] for turn in messages(prompt.content) if turn["role"] != "system")
    return " ".join(" ".join(texts).casefold().split())
