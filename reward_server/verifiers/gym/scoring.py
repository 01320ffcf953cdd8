"""The sandbox job that calls a reasoning-gym scorer, with guards against the reward hacks that those scorers allow.

Only the sandbox's launcher imports the reasoning-gym package, so that the service's other processes stay small.
"""

import ast
import json
import os
import re
import sys
from typing import Any

from reward_server.sandbox.launcher import OUT_OF_MEMORY

# These scorers `eval` the answer in the process that prints the score, so an answer could print its own.
_EVALUATE_LISTS = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
_ARITHMETIC = r"[0-9\s+\-*/()]*+"
# The functions allowed in a formula. `integrate` and `expand` are left out, as SymPy would then solve the task.
_FUNCTION = r"a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs|abs|pi"
_FORMULA = rf"(?:[0-9\s+\-*/^()]|\.[0-9]|(?:{_FUNCTION}|[A-Za-z])\b)*+"
_MUST_MATCH = {
    "countdown": _ARITHMETIC,
    "puzzle24": _ARITHMETIC,
    "intermediate_integration": _FORMULA,
    "polynomial_multiplication": _FORMULA,
    "simple_integration": _FORMULA,
}


def report_score(name: str, options: dict[str, Any], entry: dict[str, Any], answer: str) -> None:
    """Score `answer` with the generator `name`, and print the verdict as one line of JSON.

    Its one key is `score`, `unreadable` (the answer cannot be parsed) or `invalid` (the row is at fault).
    """
    out, sys.stdout = sys.stdout, sys.stderr  # some scorers print
    try:
        verdict = _verdict(name, options, entry, answer)
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    print(json.dumps(verdict), file=out, flush=True)


def _verdict(name: str, options: dict[str, Any], entry: dict[str, Any], answer: str) -> dict[str, Any]:
    from reasoning_gym.factory import DATASETS

    if name not in DATASETS:
        return {"invalid": f"reasoning-gym has no generator {name!r}"}
    kind, config_kind = DATASETS[name]
    try:
        generator = _lazy_generator(kind, config_kind(**options))
    except TypeError as error:
        return {"invalid": f"{name} does not take these options: {error}"}
    if name in _EVALUATE_LISTS:
        vars(sys.modules[kind.__module__])["eval"] = ast.literal_eval
    if name in _MUST_MATCH and not re.fullmatch(_MUST_MATCH[name], answer):
        return {"unreadable": "it is no plain formula"}
    try:
        return {"score": float(_score(name, generator, entry, answer))}
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) or isinstance(error.__context__, OSError):
            raise  # the scorer cannot read its own data, which is no fault of the answer
        return {"unreadable": f"{type(error).__name__}: {error}"}


def _score(name: str, generator: Any, entry: dict[str, Any], answer: str) -> float:
    """Return the generator's score for an answer, with fixes for the scorers that are wrong or exploitable."""
    metadata = entry["metadata"]
    if name == "game_of_life_halting":  # its scorer rewards any text
        return answer.casefold() == str(entry["answer"]).casefold()
    if name == "puzzle24" and sorted(map(int, re.findall(r"\d+", answer))) != sorted(metadata["numbers"]):
        return 0.0  # its scorer takes any four numbers
    if name == "spell_backward" and re.match(f"{re.escape(entry['answer'])}.", answer, re.IGNORECASE | re.DOTALL):
        return 0.8  # its scorer's rule for text after the word, which a rounding error skips at some lengths
    if name in ("arc_agi", "rearc"):  # they compare with tuples, which JSON made lists
        metadata["output"] = tuple(map(tuple, metadata["output"]))
        generator.board_format_opts = generator.config.board_format_opts  # spares loading every ARC task
    return generator.score_answer(answer, entry)


def _lazy_generator(kind: type, config: Any) -> Any:
    """Return a generator whose `__init__` runs only if its scorer needs that, since several load a large corpus."""

    class LazyGenerator(kind):
        def __init__(self) -> None:
            self.config = config

        def __getattr__(self, name: str) -> Any:
            del LazyGenerator.__getattr__
            kind.__init__(self, config)  # type: ignore[misc]
            return getattr(self, name)

    return LazyGenerator()
