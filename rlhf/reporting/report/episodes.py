"""Joins the rows of an episode, one for each token sequence, into one response."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from rlhf.reporting.report.logs import Row, number
from rlhf.reporting.report.messages import is_correct, shown_messages, shown_text, shown_verdicts

_FLAGS = {"invalid_tool_call": "invalid tool call", "malformed_thinking": "malformed thinking"}


@dataclass(frozen=True)
class _Turn:
    tokens: int
    flags: Sequence[str] = ()
    order: int | None = None  # among all the episode's turns


@dataclass(frozen=True)
class EpisodeRow:
    """A row without its token arrays, which would take most of a step's memory."""

    outcome: Row  # the same in all the episode's rows
    messages: list[Row]
    is_conversation: bool
    masked: bool
    tokens: int
    turns: list[_Turn]


def parse_row(row: Row) -> EpisodeRow:
    tokens = _sampled_tokens(row)
    return EpisodeRow(
        outcome={
            "reward": number(row["reward"]),
            "correct": is_correct(row),
            "notTrained": shown_text(row.get("not_trained") or ""),
            "truncated": row["finish_reason"] == "length",
            "verdicts": shown_verdicts(row),
        },
        messages=shown_messages(row.get("messages") or row.get("response")),
        is_conversation=bool(row.get("messages")),
        masked=bool(row.get("mask_sample")),
        tokens=tokens,
        turns=[_turn(turn) for turn in row.get("turns") or ()] or ([_Turn(tokens)] if tokens else []),
    )


def join_rows(rows: Sequence[EpisodeRow]) -> Row:
    first = next((row for row in rows if row.is_conversation), rows[0])
    response = first.outcome | {
        "messages": first.messages,
        "tokens": sum(row.tokens for row in rows),
        "masked": any(row.masked for row in rows),
    }
    if len(rows) > 1:
        response["sequences"] = len(rows)
    if first.is_conversation:
        turns = _turns_in_order(rows)
        is_aligned = len(turns) == sum(message["role"] == "assistant" for message in first.messages)
        response["turns"] = turns if is_aligned else []
    return response


def _turns_in_order(rows: Sequence[EpisodeRow]) -> list[Row]:
    """Turns with no `order` fill the places that are left. Sequences are numbered from 1 as they begin."""
    taken = {turn.order for row in rows for turn in row.turns}
    free = (place for place in count() if place not in taken)
    placed = [
        (next(free) if turn.order is None else turn.order, index, turn)
        for index, row in enumerate(rows)
        for turn in row.turns
    ]
    sequences: dict[int, int] = {}
    return [
        {"tokens": turn.tokens, "flags": turn.flags, "sequence": sequences.setdefault(index, len(sequences) + 1)}
        for _, index, turn in sorted(placed, key=lambda entry: entry[0])
    ]


def _turn(turn: Row) -> _Turn:
    flags = [label for flag, label in _FLAGS.items() if turn.get(flag)]
    order = None if turn.get("order") is None else int(turn["order"])
    return _Turn(int(turn["end"]) - int(turn["start"]), flags, order)


def _sampled_tokens(row: Row) -> int:
    if row.get("response_tokens") is None:
        if "length" in row:  # log.rollouts=text
            return int(row["length"])
        if row["reward"] is None:  # its environment failed before the first turn
            return 0
    return len(row["response_tokens"]) if row.get("action_mask") is None else sum(row["action_mask"])
