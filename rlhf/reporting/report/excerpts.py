"""The training groups and held-out responses that the report shows.

Their logs may hold many gigabytes, so a sample is taken to fit a budget of characters, and only its steps are read.
"""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, combinations, count, pairwise, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.evaluation.figures import MODES
from rlhf.runs.logs import JsonObject, read_row_at, read_rows, read_step
from rlhf.runtime.text import printable

MAX_TEXT_CHARACTERS = 20_000
TRAINING_STEPS_SHOWN = 20  # if not everything fits
MAX_EVALUATIONS_SHOWN = 21
MAX_BYTES_READ = 100_000_000  # of held-out responses; the first, last and best evaluation are read whatever their size
MIN_PROMPTS_SHOWN = 100  # a further evaluation is shown only if this many prompts still fit
MAX_RESPONSES_SHOWN = 8  # of one held-out prompt, step and mode

_TURN_FLAGS = {"invalid_tool_call": "invalid tool call", "malformed_thinking": "malformed thinking"}


def _coarse_to_fine(steps: Sequence[int]) -> list[int]:
    """Order `steps` as the last, the first, and the rest by repeated halving, so that any prefix spans the run."""
    earlier = sorted(range(len(steps) - 1), key=lambda index: f"{index:032b}"[::-1])  # by their bits in reverse
    return [steps[-1], *(steps[index] for index in earlier)]


def _characters(shown: JsonObject) -> int:
    return len(json.dumps(shown, ensure_ascii=False))


# Training groups, from rollouts.jsonl


@dataclass(frozen=True)
class _Turn:
    """The token count, flags and place in its episode of one logged assistant turn."""

    tokens: int
    flags: Sequence[str] = ()
    order: int | None = None  # among all the episode's turns


@dataclass(frozen=True)
class _LoggedSequence:
    """One row of `rollouts.jsonl` without its token arrays, which would take most of a step's memory."""

    group_key: str
    episode_key: object
    group: JsonObject  # the id and prompt, which are the same in all the group's rows
    outcome: JsonObject  # the reward and its reasons, which are the same in all the episode's rows
    messages: list[JsonObject]
    is_conversation: bool
    process_rewards: JsonObject
    masked: bool
    tokens: int
    turns: list[_Turn]


class _StepSample(NamedTuple):
    """The first groups of one step, the characters that each takes, and how many groups the step has in all."""

    groups: list[JsonObject]
    sizes: list[int]
    total: int

    def cut_to(self, characters: float) -> "_StepSample":
        """Return the sample up to the group with which it reaches `characters`."""
        count = bisect_left(list(accumulate(self.sizes)), characters) + 1
        return _StepSample(self.groups[:count], self.sizes[:count], self.total)


class GroupSampler:
    """Samples about `characters` of rollout groups from the log at `path`. It keeps them for when the log has grown."""

    def __init__(self, path: Path, characters: int) -> None:
        self._path, self._characters = path, characters
        self._by_step: dict[int, _StepSample] = {}

    def sample(self, steps: Sequence[int]) -> list[JsonObject]:
        """Return `{"step", "total", "groups"}`, with the first few groups, for steps spread over `steps`, in order."""
        if not steps or not self._path.exists():
            return []
        per_step = self._characters / min(len(steps), TRAINING_STEPS_SHOWN)  # it only falls as the run goes on
        left, chosen = self._characters, {}
        for step in _coarse_to_fine(steps):
            chosen[step] = (self._by_step.get(step) or self._read(step)).cut_to(per_step)
            left -= sum(chosen[step].sizes)
            if left <= 0:
                break
        self._by_step = chosen
        return [
            {"step": step, "total": one.total, "groups": one.groups}
            for step, one in sorted(chosen.items())
            if one.groups
        ]

    def _read(self, step: int) -> _StepSample:
        groups = _read_groups(self._path, step)
        return _StepSample(groups, list(map(_characters, groups)), len(groups))


def _read_groups(path: Path, step: int) -> list[JsonObject]:
    """Return all the groups that were logged at `step`, each with its prompt and one response for each episode."""
    groups: dict[str, JsonObject] = {}
    episodes: dict[str, dict[object, list[_LoggedSequence]]] = {}
    for _, _, sequence in read_step(path, step, _parse_sequence):
        groups.setdefault(sequence.group_key, sequence.group)
        episodes.setdefault(sequence.group_key, {}).setdefault(sequence.episode_key, []).append(sequence)
    return [group | {"responses": list(map(_shown_episode, episodes[key].values()))} for key, group in groups.items()]


def _parse_sequence(row: JsonObject) -> _LoggedSequence:
    tokens = _sampled_tokens(row)
    turns = [_parse_turn(turn) for turn in row.get("turns") or ()]
    if tokens and not turns:
        turns = [_Turn(tokens)]
    return _LoggedSequence(
        group_key=repr(row["group"]),
        episode_key=object() if row.get("episode") is None else repr(row["episode"]),  # with no id, it stands alone
        group={"id": shown_text(row["group"]), **_shown_prompt(row), **_shown_source(row)},
        outcome={
            "reward": shown_number(row["reward"]),
            "correct": _is_correct(row),
            "notTrained": shown_text(row.get("not_trained") or ""),
            "truncated": row["finish_reason"] == "length",
            "verdicts": _shown_verdicts(row),
        },
        messages=shown_messages(row.get("messages") or row.get("response")),
        is_conversation=bool(row.get("messages")),
        process_rewards=_shown_process_rewards(row),
        masked=bool(row.get("mask_sample")),
        tokens=tokens,
        turns=turns,
    )


def _shown_source(row: JsonObject) -> JsonObject:
    return {} if row.get("data_source") is None else {"source": shown_text(row["data_source"])}


def _shown_process_rewards(row: JsonObject) -> JsonObject:
    """Return where a response earned its rewards, or nothing if it has only a final one.

    `turnRewards` has an entry for each assistant message. `marks` has an [end, reward] for each place in the text.
    """
    placed, text = row.get("step_rewards") or [], row.get("response") or ""
    if not row.get("messages"):
        return {"marks": _shown_marks(text, placed)} if placed and text else {}
    turns = row.get("turn_rewards") or []
    shown: JsonObject = {"turnRewards": list(map(shown_number, turns))} if turns else {}
    is_within_a_turn = any(text[end : end + 1] not in ("", "\n") for end, _ in placed)
    if is_within_a_turn or len(placed) > sum(reward is not None for reward in turns):
        # The offsets count in the text as it was sampled, from which the messages' calls and reasoning were parsed.
        shown |= {"sampledText": shown_text(text), "marks": _shown_marks(text, placed)}
    return shown


def _shown_marks(text: str, placed: Sequence[tuple[int, float]]) -> list[tuple[int, float | None]]:
    """Move rewards from offsets in `text` to offsets in `shown_text(text)`. Those of a middle that is cut add up."""
    short, half = _shortened(text), MAX_TEXT_CHARACTERS // 2
    totals: dict[int, float] = {}
    for end, reward in placed:
        if short != text and end > half:
            end = len(short) - min(half, len(text) - end)
        totals[end] = totals.get(end, 0.0) + reward
    lengths = (len(printable(short[start:end])) for start, end in pairwise([0, *totals]))
    return list(zip(accumulate(lengths), map(shown_number, totals.values()), strict=True))


def _parse_turn(turn: JsonObject) -> _Turn:
    flags = [label for flag, label in _TURN_FLAGS.items() if turn.get(flag)]
    order = None if turn.get("order") is None else int(turn["order"])
    return _Turn(int(turn["end"]) - int(turn["start"]), flags, order)


def _sampled_tokens(row: JsonObject) -> int:
    """Return how many tokens of a logged sequence the model generated, not counting those of tools or users."""
    if row.get("response_tokens") is None:
        if "length" in row:  # log.rollouts=text
            return int(row["length"])
        if row["reward"] is None:  # its environment failed before the first turn
            return 0
    return len(row["response_tokens"]) if row.get("action_mask") is None else sum(row["action_mask"])


def _shown_episode(sequences: Sequence[_LoggedSequence]) -> JsonObject:
    """Join the logged sequences of one episode into the single response that the page shows."""
    first = next((sequence for sequence in sequences if sequence.is_conversation), sequences[0])
    response = first.outcome | {
        **first.process_rewards,
        "messages": first.messages,
        "tokens": sum(sequence.tokens for sequence in sequences),
        "masked": any(sequence.masked for sequence in sequences),
    }
    if len(sequences) > 1:
        response["sequences"] = len(sequences)
    if first.is_conversation:
        turns = _turns_in_order(sequences)
        is_aligned = len(turns) == sum(message["role"] == "assistant" for message in first.messages)
        response["turns"] = turns if is_aligned else []
    return response


def _turns_in_order(sequences: Sequence[_LoggedSequence]) -> list[JsonObject]:
    """Return an episode's turns in the order they were taken, each with the number of its sequence.

    Turns with no `order` fill the positions that are left. Sequences are numbered from 1 as they begin.
    """
    taken = {turn.order for sequence in sequences for turn in sequence.turns}
    free = (position for position in count() if position not in taken)
    placed = [
        (next(free) if turn.order is None else turn.order, index, turn)
        for index, sequence in enumerate(sequences)
        for turn in sequence.turns
    ]
    numbers: dict[int, int] = {}
    return [
        {"tokens": turn.tokens, "flags": turn.flags, "sequence": numbers.setdefault(index, len(numbers) + 1)}
        for _, index, turn in sorted(placed, key=lambda entry: entry[0])
    ]


# Held-out responses, from eval_samples.jsonl


class _ScoredResponse(NamedTuple):
    """A held-out response's score by the run's metric, and the byte offset of its row in the log."""

    score: float | None
    offset: int


@dataclass(eq=False)
class _HeldOutPrompt:
    """The scores of the responses to one held-out prompt. Their text stays in the log."""

    row: int
    responses: dict[tuple[str, int], list[_ScoredResponse]] = field(default_factory=dict)  # by mode and step
    scores: dict[tuple[str, int], float] = field(default_factory=dict)  # the mean of the scored ones

    def change(self, mode: str, before: int, after: int) -> float:
        """Return the change in the prompt's mean score between two steps, or 0 if either step has no score."""
        old, new = self.scores.get((mode, before)), self.scores.get((mode, after))
        return 0 if old is None or new is None else new - old


_HeldOutSets = dict[str, dict[object, _HeldOutPrompt]]


def sample_held_out(
    path: Path, steps: Sequence[int], best: int | None, metric: str, characters: int
) -> JsonObject | None:
    """Return about `characters` of the held-out responses in the log at `path`, or None if it holds none.

    The scores of several evaluations are read first, so that the totals count every prompt. Then text is read for as
    many prompts as fit.
    """
    first = next(read_rows(path, dict), None)
    steps = [step for step in steps if first and step >= first.step]  # older releases logged no responses
    sets = _read_scores(path, steps, best, metric, characters) if steps else {}
    if not sets:
        return None
    shown: dict[str, JsonObject] = {}
    for name in sorted(sets, key=lambda name: len(sets[name])):  # larger sets get what smaller ones leave unused
        share = characters // (len(sets) - len(shown))
        shown[name], size = _shown_set(path, list(sets[name].values()), metric, share)
        characters -= size
    return {"evaluated": len(steps), "sets": [{"name": name, **shown[name]} for name in sets]}


def _read_scores(path: Path, steps: Sequence[int], best: int | None, metric: str, characters: int) -> _HeldOutSets:
    """Read every response's score at the first, last and best of `steps`, and at as many others as the limits allow."""
    required = {steps[0], steps[-1], best}
    required_first = sorted(_coarse_to_fine(steps), key=lambda step: step not in required)
    sets: _HeldOutSets = {}
    bytes_read = 0
    for done, step in enumerate(required_first[:MAX_EVALUATIONS_SHOWN]):
        if step not in required:
            expected_bytes, prompts = bytes_read * (done + 1) / done, sum(map(len, sets.values()))
            enough_prompts_fit = expected_bytes * min(prompts, MIN_PROMPTS_SHOWN) <= characters * prompts
            if expected_bytes > MAX_BYTES_READ or not enough_prompts_fit:
                break
        for _, span, (name, row, text, mode, score) in read_step(path, step, partial(_parse_score, metric)):
            prompts_of_set = sets.setdefault(name, {})
            if (row, text) not in prompts_of_set:  # a row whose text changed is another prompt
                prompts_of_set[row, text] = _HeldOutPrompt(row)
            prompts_of_set[row, text].responses.setdefault((mode, step), []).append(_ScoredResponse(score, span.start))
            bytes_read += len(span)
    for prompt in (prompt for prompts in sets.values() for prompt in prompts.values()):
        for key, responses in prompt.responses.items():
            if scores := [score for score, _ in responses if score is not None]:
                prompt.scores[key] = _rounded_mean(scores)
    return sets


def _parse_score(metric: str, row: JsonObject) -> tuple[str, int, int, str, float | None]:
    """Return a held-out response's set, row number, hash of its prompt, mode, and score by `metric`."""
    score = row["reward"]
    if metric.startswith("reward/"):
        score = (row.get("rewards") or {}).get(metric.removeprefix("reward/"))
    score = shown_number(score)
    if metric == "accuracy" and (score is not None or row.get("failure") == "response"):
        score = float(_is_correct(row))
    name, index, text = shown_text(row["set"]), int(row["row"]), hash(repr(row["prompt"]))
    return name, index, text, "greedy" if row["greedy"] else "sampled", score


def _rounded_mean(scores: Sequence[float]) -> float:
    """Return the mean, rounded as the page's scripts will see it, so that both count the same prompts as changed."""
    return shown_number(fmean(scores)) or 0.0


def _shown_set(path: Path, prompts: list[_HeldOutPrompt], metric: str, characters: int) -> tuple[JsonObject, int]:
    """Return a held-out set's totals and as many of its prompts as fit in `characters`, and the characters used."""
    logged = {key for prompt in prompts for key in prompt.responses}
    steps = sorted({step for _, step in logged})
    modes = [mode for mode in MODES if any(mode == key[0] for key in logged)]
    kept: list[JsonObject] = []
    size = 0
    for prompt in _most_informative_first(prompts, modes, steps):
        if kept and size >= characters:
            break
        kept.append(_shown_answers(path, prompt))
        size += _characters(kept[-1])
    shown = {
        "steps": steps,
        "total": len(prompts),
        "modes": {mode: _totals(prompts, mode, steps, metric) for mode in modes},
        "prompts": sorted(kept, key=lambda prompt: prompt["row"]),
    }
    return shown, size


def _most_informative_first(
    prompts: list[_HeldOutPrompt], modes: Sequence[str], steps: Sequence[int]
) -> Iterator[_HeldOutPrompt]:
    """Yield every prompt once, taking in turn three that got worse over the run, one low score and one large gain."""
    changes = {prompt: [prompt.change(mode, steps[0], steps[-1]) for mode in modes] for prompt in prompts}
    by_change = sorted(prompts, key=changes.__getitem__)
    worse = (prompt for prompt in by_change if min(changes[prompt]) < 0)
    lowest = sorted(prompts, key=lambda prompt: [prompt.scores.get((mode, steps[-1]), -math.inf) for mode in modes])
    interleaved = chain.from_iterable(zip_longest(worse, worse, worse, lowest, reversed(by_change)))
    return (prompt for prompt in dict.fromkeys(interleaved) if prompt)


def _totals(prompts: list[_HeldOutPrompt], mode: str, steps: Sequence[int], metric: str) -> JsonObject:
    """Count the low-scoring and unscored prompts at each step, and those that got worse or better between each two.

    The keys are "STEP" and "BEFORE-AFTER". A score is low if it is under the step's `bar`, which is 1 for accuracy and
    the mean for a reward.
    """
    totals: JsonObject = {}
    for step in steps:
        scores = [prompt.scores[mode, step] for prompt in prompts if (mode, step) in prompt.scores]
        bar = 1 if metric == "accuracy" or not scores else _rounded_mean(scores)
        answered = sum((mode, step) in prompt.responses for prompt in prompts)
        low, unscored = sum(score < bar for score in scores), answered - len(scores)
        totals[str(step)] = {"bar": bar, "all": answered, "low": low, "unscored": unscored}
    for before, after in combinations(steps, 2):
        changes = [prompt.change(mode, before, after) for prompt in prompts]
        worse, better = sum(change < 0 for change in changes), sum(change > 0 for change in changes)
        totals[f"{before}-{after}"] = {"worse": worse, "better": better}
    return totals


def _shown_answers(path: Path, prompt: _HeldOutPrompt) -> JsonObject:
    """Read a held-out prompt's text from the log, with its lowest and highest responses at each mode and step."""
    shown: JsonObject = {"row": prompt.row, "answers": {}}
    for (mode, step), responses in prompt.responses.items():
        ranked = sorted(responses, key=lambda one: (one.score is None, one.score, one.offset))
        if len(ranked) > MAX_RESPONSES_SHOWN:
            half = MAX_RESPONSES_SHOWN // 2
            ranked = ranked[:half] + ranked[-half:]
        shown["answers"][f"{mode} {step}"] = {
            "score": prompt.scores.get((mode, step)),
            "count": len(responses),
            "responses": [read_row_at(path, one.offset, _shown_held_out_response) for one in ranked],
        }
        if "prompt" not in shown:
            shown |= read_row_at(path, ranked[0].offset, _shown_prompt)
    return shown


def _shown_held_out_response(row: JsonObject) -> JsonObject:
    return {
        "reward": shown_number(row["reward"]),
        "correct": _is_correct(row),
        "isEpisode": bool(row.get("messages")),
        "tokens": shown_number(row.get("length")),
        "truncated": bool(row.get("truncated")),
        "verdicts": _shown_verdicts(row),
        "messages": shown_messages(row.get("messages") or row["response"]),
    }


# Numbers, text and messages of either log


def shown_number(value: Any) -> float | None:
    """Round `value` to six significant digits, which keeps the page small. Return None if it is not a finite number."""
    return float(f"{value:.6g}") if isinstance(value, int | float) and math.isfinite(value) else None


def shown_text(value: Any) -> str:
    """Return a string, or any other value as JSON, with control characters escaped and a very long middle cut out."""
    return printable(_shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))


def _shortened(text: str) -> str:
    if (excess := len(text) - MAX_TEXT_CHARACTERS) <= 0:
        return text
    half = MAX_TEXT_CHARACTERS // 2
    return f"{text[:half]}\n[… {excess:,} characters left out of the report …]\n{text[-half:]}"


def _shown_prompt(row: JsonObject) -> JsonObject:
    reference = row.get("reference")
    return {
        "prompt": shown_messages(row.get("prompt")),
        "reference": None if reference is None else shown_text(reference),
    }


def _is_correct(row: JsonObject) -> bool:
    """Return whether a logged response is right. Older releases did not log that, so there a positive reward counts."""
    return bool(row.get("correct", (shown_number(row["reward"]) or 0) > 0))


def _shown_verdicts(row: JsonObject) -> list[list[Any]]:
    """Return the name, score and reason of each reward that a logged response got."""
    rewards, details = row.get("rewards") or {}, row.get("details") or {}
    return [
        [shown_text(name), shown_number(rewards.get(name)), shown_text(details.get(name, ""))]
        for name in rewards | details
    ]


def shown_messages(content: str | list[JsonObject] | None) -> list[JsonObject]:
    """Convert a logged text or chat into the page's messages, with each tool reply tied to its call.

    Plain text becomes one message with no role. Calls are numbered from 1, and a reply's `answers` is such a number.
    """
    if not isinstance(content, list):
        return [{"role": "", "text": shown_text(content)}] if content else []
    messages = []
    unanswered: dict[int, JsonObject] = {}
    calls_so_far = 0
    for message in content:
        fields = {key: value for key, value in message.items() if value is not None}
        shown: JsonObject = {"role": shown_text(fields.pop("role", ""))}
        if reasoning := fields.pop("reasoning_content", None):
            shown["reasoning"] = shown_text(reasoning)
        if _are_tool_calls(fields.get("tool_calls")):
            calls = dict(enumerate(fields.pop("tool_calls"), calls_so_far + 1))
            calls_so_far += len(calls)
            unanswered = calls | unanswered  # the latest turn first, as ids may begin again in every turn
            shown["calls"] = [_shown_call(number, call["function"]) for number, call in calls.items()]
        if shown["role"] == "tool":
            name, call_id = fields.pop("name", None), fields.pop("tool_call_id", None)
            if number := _answered_call(unanswered, call_id, name):
                shown["answers"] = number
                name = unanswered.pop(number)["function"]["name"]
            if label := name or call_id:
                shown["name"] = shown_text(label)
        # A message with fields that the page has no place for is shown as JSON, so that none is lost.
        shown["text"] = shown_text(fields.get("content", "") if set(fields) <= {"content"} else fields)
        messages.append(shown)
    return messages


def _are_tool_calls(calls: Any) -> bool:
    return isinstance(calls, list) and all(
        isinstance(call, dict) and isinstance(call.get("function"), dict) and "name" in call["function"]
        for call in calls
    )


def _answered_call(calls: dict[int, JsonObject], call_id: Any, name: Any) -> int | None:
    """Return the number of the call that a tool reply answers: matched by id, or without ids by name, or the first."""
    for number, call in calls.items():
        if call_id is not None and call.get("id") is not None:
            if call["id"] == call_id:
                return number
        elif name in (None, call["function"]["name"]):
            return number
    return None


def _shown_call(number: int, function: JsonObject) -> JsonObject:
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{name}={_shown_argument(value)}" for name, value in arguments.items())
    return {
        "number": number,
        "name": shown_text(function["name"]),
        "arguments": "" if arguments is None else shown_text(arguments),
    }


def _shown_argument(value: Any) -> str:
    """Return a tool call's argument as text. A string is quoted but not escaped, so that code reads as written."""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    quote = '"""' if "\n" in value or '"' in value else '"'
    return f"{quote}{value}{quote}"
