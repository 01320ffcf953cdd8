"""What a row itself offers as right."""

import contextlib
import re

from reward_server.errors import InvalidReference
from reward_server.verifiers.options import as_letters
from reward_server.verifiers.text import problem_text
from rlhf.types import Prompt

_FINAL = re.compile(r"(?:####|\\boxed|\\fbox)")


def right_response(verifier: str | None, prompt: Prompt) -> str | None:
    reference = _expected(prompt) if verifier == "math" else prompt.reference
    if verifier == "math" and isinstance(reference, str | int | float):
        return str(reference) if _FINAL.search(str(reference)) else f"\\boxed{{{reference}}}"
    if verifier == "reasoning_gym" and reference is not None:
        return f"<answer>{reference}</answer>"
    return fenced(program) if verifier == "code" and (program := own_program(prompt)) else None


def _expected(prompt: Prompt) -> object:
    """Returns the reference, or the letter of the option that it names."""
    with contextlib.suppress(InvalidReference):  # the verifier reports such a row
        return as_letters(prompt.metadata, prompt.reference, problem_text(prompt.content))
    return prompt.reference


def own_program(prompt: Prompt) -> str | None:
    columns = prompt.metadata
    texts = {key: value for key, value in columns.items() if isinstance(value, str)}
    if "canonical_solution" in texts:  # BigCodeBench and HumanEval
        return f"{texts.get('code_prompt') or texts.get('prompt', prompt.content)}{texts['canonical_solution']}"
    if "test_list" in columns:  # MBPP
        return texts.get("code")
    if texts.get("entry_point", "").startswith("Solution()."):  # LeetCodeDataset
        return texts.get("completion")
    return texts.get("solution") if "from solution import" in texts.get("test", "") else None  # KodCode


def short_answer(prompt: Prompt) -> str | None:
    """The reference or, if that is a worked solution, its result."""
    if not isinstance(reference := _expected(prompt), str | int | float):
        return None
    *working, last = _FINAL.split(str(reference))
    if working and last.startswith("{"):
        depth = 0
        for end, character in enumerate(last):
            if not (depth := depth + (character == "{") - (character == "}")):
                return last[1:end].strip()
    return last.strip() or None


def fenced(program: str) -> str:
    return f"```python\n{program}\n```"
