"""A held-out response as a row of `eval_samples.jsonl`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reward_server.secrets import redact
from rlhf.evaluation.figures import is_scored
from rlhf.types import Prompt, Sample

EVAL_SAMPLES, EVAL_SETTINGS = "eval_samples.jsonl", "eval_settings.jsonl"
MAX_REFERENCE_CHARS = 10_000  # a problem's tests can take megabytes, and every response would repeat them


def draft_in(output_dir: str | Path) -> Path:
    """Where the rows of the evaluation under way wait, on the disk, until it is whole."""
    return Path(output_dir).expanduser() / f".{EVAL_SAMPLES}.draft"


def encode_group(step: int, name: str, row: int, greedy: bool, prompt: Prompt, group: list[Sample]) -> Iterator[bytes]:
    """ASCII, so that lone surrogates are kept."""
    reference = prompt.reference if len(str(prompt.reference)) <= MAX_REFERENCE_CHARS else None
    for sample in group:
        fields: dict[str, Any] = {
            "step": step,
            "set": name,
            "row": row,
            "greedy": greedy,
            "prompt": prompt.content,
            "response": sample.response,
            "reward": sample.reward,
            "correct": is_scored(sample) and bool(sample.correct),
            "failure": sample.failure,
            "details": {name: redact(text) for name, text in sample.details.items()},
            "reference": reference,
            "rewards": sample.rewards,
            "length": sample.length,
            "truncated": sample.truncated,
        }
        if sample.messages:
            fields["messages"] = sample.messages
        yield json.dumps(fields, default=str).encode() + b"\n"


def lines_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from (line.removesuffix(b"\n") for line in file)
