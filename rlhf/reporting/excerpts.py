"""The few responses that trackers are shown."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlhf.runtime.text import printable
from rlhf.types import Message, Sample, by_group

GROUPS = 2  # of a training step
PROMPTS = 4  # of a held-out set: the same at each evaluation, so that one can watch them change
MAX_CHARS = 4000


class Excerpt(NamedTuple):
    prompt: str
    response: str
    reward: float | None


Excerpts = dict[str, list[Excerpt]]  # by the name under which they are logged


def of_step(samples: Sequence[Sample]) -> Excerpts:
    """The best and the worst of a few groups. Rollouts that are replayed may have no text."""
    shown = []
    for group in by_group(sample for sample in samples if sample.prompt.content)[:GROUPS]:
        ranked = sorted(group, key=lambda sample: sample.reward or 0.0)
        for one in dict.fromkeys((ranked[-1], ranked[0])):
            shown.append(Excerpt(_text(one.prompt.content), _text(one.messages or one.response), one.reward))
    return {"responses/train": shown} if shown else {}


def of_evaluation(lines: Iterable[bytes]) -> Excerpts:
    """From the rows of `eval_samples.jsonl`, the first greedy ones of each set."""
    shown: Excerpts = {}
    for row in map(json.loads, lines):
        kept = shown.setdefault(f"responses/eval/{printable(row['set'])}", [])
        if row["greedy"] and len(kept) < PROMPTS:
            kept.append(Excerpt(_text(row["prompt"]), _text(row.get("messages") or row["response"]), row["reward"]))
    return shown


def _text(content: str | list[Message]) -> str:
    text = content if isinstance(content, str) else "\n".join(map(_message, content))
    return printable(text if len(text) <= MAX_CHARS else f"{text[: MAX_CHARS // 2]}\n…\n{text[-MAX_CHARS // 2 :]}")


def _message(message: Message) -> str:
    calls = f" {json.dumps(message['tool_calls'], default=str)}" if message.get("tool_calls") else ""
    return f"{message.get('role')}: {message.get('content') or ''}{calls}"
