"""The subprocess that runs a reasoning-gym generator, and prints its rows as lines of JSON."""

import hashlib
import json
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

import numpy as np

INSTRUCTION = "Give your final answer between <answer> and </answer>."
_BATCH = 5000  # a generator's own `size`, which the rows of some depend on
_SEED_STRIDE = 1_000_003  # row i comes from the seed plus i, so neighbouring seeds would share their rows
_HELD_OUT_ONE_IN = 5
_MAX_MISSES = 500  # questions in a row that belong to the other split, before the generator is refused


class Refusal(Exception):
    """The source's generator or options cannot be used. The message gives the cause."""


def rows(name: str, options: dict[str, Any], seed: int, held_out: bool) -> Iterator[dict[str, Any]]:
    """Yield a generator's rows without end: only the held-out questions, or only those for training."""
    misses = 0
    for entry in _entries(name, options, seed):
        if _is_held_out(entry["question"]) != held_out:
            if (misses := misses + 1) == _MAX_MISSES:
                side = "held out" if held_out else "for training"
                raise Refusal(f"it asks so few different questions that none is {side}. Widen its options.")
            continue
        misses = 0
        yield {
            "prompt": f"{entry['question'].rstrip()}\n\n{INSTRUCTION}",
            "question": entry["question"],
            "answer": entry["answer"],
            # As text, which keeps infinities and integers of any size.
            "metadata": json.dumps(entry["metadata"], default=_to_json),
            "generator_options": json.dumps(options),
        }


def _is_held_out(question: str) -> bool:
    """Return True for one question in five, by a hash of its text, since different seeds may ask the same one."""
    return int.from_bytes(hashlib.sha256(question.encode()).digest()) % _HELD_OUT_ONE_IN == 0


def _entries(name: str, options: dict[str, Any], seed: int) -> Iterator[dict[str, Any]]:
    """Yield a generator's raw entries without end, reseeding it for each batch."""
    start = seed * _SEED_STRIDE % 2**31
    while True:
        random.seed(start)  # some generators draw from the global states
        np.random.seed(start)
        generator = _create_generator(name, options, start)
        yield from (generator[index] for index in range(_BATCH))
        start += _BATCH


def _create_generator(name: str, options: dict[str, Any], seed: int) -> Any:
    """Create the named generator. Raises Refusal if the name or an option is wrong."""
    from reasoning_gym.factory import DATASETS, create_dataset

    if name == "composite":
        raise Refusal("to mix generators, list each as a source with a weight.")
    if name not in DATASETS:
        names = get_close_matches(name, DATASETS) or sorted(DATASETS.keys() - {"composite"})
        raise Refusal(f"there is no such generator. Choose from {', '.join(names)}.")
    if misplaced := sorted(options.keys() & {"seed", "size"}):
        raise Refusal(f"put {misplaced[0]} beside path, and not among the options.")
    known = [field.name for field in fields(DATASETS[name][1]) if field.name not in ("seed", "size")]
    if unknown := sorted(options.keys() - set(known)):
        raise Refusal(f"it has no option {unknown[0]!r}. It has {', '.join(known) or 'none'}.")
    try:
        return create_dataset(name, seed=seed, size=_BATCH, **options)
    except Exception as error:  # mostly assertions
        raise Refusal(f"it refuses its options: {error or type(error).__name__}") from None


def _to_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def main() -> None:
    """Print rows to standard output. The one argument is JSON: [count, the keyword arguments of `rows`]."""
    out = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some generators print
    count, arguments = json.loads(sys.argv[1])
    try:
        for _, row in zip(range(count), rows(**arguments), strict=False):
            print(json.dumps(row, default=_to_json), file=out, flush=True)
    except Refusal as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    main()
