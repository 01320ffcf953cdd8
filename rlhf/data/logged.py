"""A run's `rollouts.jsonl` as data: each group's best response, or its best and worst as a pair."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rlhf.data.formats import Rows
from rlhf.data.layout import Row
from rlhf.runtime.errors import InputError

_MARKS = {"step", "group", "reward", "finish_reason"}
_CONTEXT = ("prompt", "system", "chat_template_kwargs")


def from_log(rows: Rows, place: str, pairs: bool, min_reward: float | None) -> Rows:
    found = False
    for group in _groups(rows, place):
        # A response that was cut short would teach the model to stop in mid-sentence.
        if not (whole := [(number, row) for number, row in group if row["finish_reason"] == "stop"]):
            continue
        (number, best), (_, worst) = max(whole, key=_reward), min(group, key=_reward)
        stands_out = best["reward"] > worst["reward"] or (not pairs and best["reward"] > 0)
        if stands_out and (min_reward is None or best["reward"] >= min_reward):
            found = True
            context = {key: best[key] for key in _CONTEXT}
            yield number, context | {"chosen": _said(best)} | ({"rejected": _said(worst)} if pairs else {})
    if not found:
        raise InputError(
            f"{place.rpartition(',')[0]}: no group has a whole response that earned more than another"
            f"{'' if pairs else ' or than 0'}{'' if min_reward is None else ', and at least data.min_reward'}."
        )


def _groups(rows: Rows, place: str) -> Iterator[list[tuple[int, Row]]]:
    """Of the scored rows. The log is in order of step, and only one step's text is held."""
    step, groups, episodes = None, dict[str, list[tuple[int, Row]]](), Counter[str]()
    for number, row in rows:
        if not is_logged(row) or not isinstance(row["reward"], int | float | None):
            raise InputError(f"{place} {number}: a rollout needs a step, a group, a finish_reason and a reward")
        if not row.get("prompt") or not isinstance(row.get("response"), str):
            raise InputError(f"{place} {number}: the rollout has no text in 'prompt' and 'response'")
        if row["step"] != step:
            yield from groups.values()
            step, groups, episodes = row["step"], {}, Counter()
        episode = repr(number if row.get("episode") is None else (row["group"], row["episode"]))
        episodes[episode] += 1  # its first row has the whole conversation
        is_scored = row["reward"] is not None and math.isfinite(row["reward"]) and not row.get("mask_sample")
        if is_scored and row["response"].strip() and episodes[episode] == 1:
            kept = {key: row.get(key) for key in (*_CONTEXT, "response", "messages", "reward", "finish_reason")}
            groups.setdefault(repr(row["group"]), []).append((number, kept))
    yield from groups.values()


def _said(row: Row) -> Any:
    return row["messages"] or row["response"]


def _reward(item: tuple[int, Row]) -> float:
    return item[1]["reward"]


def is_logged(row: Any) -> bool:
    return isinstance(row, dict) and row.keys() >= _MARKS
