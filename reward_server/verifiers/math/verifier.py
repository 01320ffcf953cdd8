"""Right or wrong, by the response's final answer."""

import math
import re
from typing import Any

from reward_server.errors import InvalidReference
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.math.compare import Comparison
from reward_server.verifiers.math.extract import FinalAnswer, final_answer, last_boxes
from reward_server.verifiers.math.notation import normalize
from reward_server.verifiers.math.prose import is_arithmetic
from reward_server.verifiers.math.structure import Bracketed, Parts, read
from reward_server.verifiers.math.units import SCALES
from reward_server.verifiers.math.values import is_number
from reward_server.verifiers.text import prompt_text

MAX_ANSWER_CHARS = 2000

_SYMPY_REFUSALS = (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError)
_BROKEN = re.compile(r"^[\W_]*$|(?<!\\)\{ ?\}(?![_^])|(?:[-+/^=]|\\(?:frac|sqrt|cdot))$|^(?i:nan|null|n/a)$")
_ASKS_FOR_ROUNDING = re.compile(r"nearest|\bround(?:ed)?\b|decimal places?|significant (?:fig|dig)")
_ONLY_LETTERS = re.compile(r"(?:[^\W\d_]|[ ,()']|(?<=[a-z]{3})-)+")
_LETTER = re.compile(r"\(([A-Ja-e])\)|([A-J])")
_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-Ja-j])(?:[.:)](?= |$)|$)) ?(.*)")
_RIVAL_CHOICE = re.compile(r"\([A-J]\)|\b[A-J][.:)]|^(?:,|and\b|or\b)|\bor [A-J]\b")
# The parser builds its tables as it goes, which takes seconds in all; the workers inherit them.
_WARM_UP = (
    r"\frac{3\sqrt{2}+1}{4}-2\pi",
    r"x^{2}y-3x(x+1)^{3}+2i",
    r"\sin 2x\cos(x)+\log_2 8-\ln|x|",
    r"\sqrt[3]{2}\cdot 10^{-2}/5!+e^{a_1}",
)


class MathVerifier(Verifier):
    def prepare(self) -> None:
        for text in _WARM_UP:
            self.judge(Item(response=rf"\boxed{{{text}}}", reference=r"\sqrt{2}"))

    def judge(self, item: Item) -> Result:
        reference = _reference_text(item.reference)
        final = final_answer(item.response, in_words=bool(_ONLY_LETTERS.fullmatch(reference)))
        if not final.offered:
            return Result.ok(0, "no final answer")
        shown = ", ".join(final.offered)
        if len(shown) > MAX_ANSWER_CHARS:
            return Result.ok(0, f"the answer is over {MAX_ANSWER_CHARS} characters")
        try:
            return Result.ok(_is_right(reference, final, prompt_text(item.prompt)), f"extracted {shown}")
        except _SYMPY_REFUSALS:  # left unscored, such answers would escape their penalty
            return Result.ok(0, f"cannot evaluate {shown}")


def _reference_text(reference: Any) -> str:
    if isinstance(reference, list) and not any(isinstance(part, list) for part in reference):
        reference = ", ".join(map(_reference_text, reference))
    if not isinstance(reference, str | int | float) or (isinstance(reference, float) and not math.isfinite(reference)):
        raise InvalidReference("the reference must be text or a number")
    text = str(reference)
    if "####" in text:
        text = text.rpartition("####")[2].strip().partition("\n")[0]
    elif (final := last_boxes(text)).offered:
        text = final.offered[-1] if _is_one_value(final.offered) else final.joined(final.offered) or final.offered[-1]
    if len(text) > MAX_ANSWER_CHARS:
        raise InvalidReference(f"the reference answer is over {MAX_ANSWER_CHARS} characters")
    if is_number(text):
        return text
    cleaned = normalize(text)
    if cleaned.count("{") != cleaned.count("}") or (_BROKEN.search(cleaned) and cleaned != r"\{\}"):
        raise InvalidReference(f"the reference is empty or unreadable: {text!r}")
    return cleaned


def _is_one_value(boxes: list[str]) -> bool:
    """Such as 1/2 and 0.5. Boxes too long to compare are not."""
    *others, last = dict.fromkeys(boxes)
    if others and sum(map(len, boxes)) > MAX_ANSWER_CHARS:
        return False
    try:
        return all(_same(Comparison(), normalize(last), normalize(other)) for other in others)
    except _SYMPY_REFUSALS:
        return False


def _is_right(reference: str, final: FinalAnswer, prompt: str) -> bool:
    offered = [text if is_number(text) else normalize(text) for text in dict.fromkeys(final.offered)]
    if offered == [reference]:
        return True
    if any(_restates(text, prompt) for text in offered):
        return False
    for scale in SCALES:  # a problem that counts in millions has a reference of 4 for `4 million`
        if offered[0].endswith(f"{reference} {scale}") and scale in prompt:
            offered[0] = offered[0].removesuffix(f" {scale}")
    rounded = "." in reference and (r"\approx" in reference or bool(_ASKS_FOR_ROUNDING.search(prompt)))
    comparison = Comparison(rounded)
    # Alternatives count only if each of them is right.
    if all(_same(comparison, reference, text) for text in offered):
        return True
    expected = read(reference)
    if not isinstance(expected, Parts | Bracketed) and len(offered) == 1:
        return False
    parts = offered if len(offered) > 1 else [normalize(box) for box in final.boxes if len(box) <= MAX_ANSWER_CHARS]
    whole = final.joined(parts)
    return len(parts) > 1 and whole is not None and comparison.same(expected, read(whole))


def _restates(answer: str, prompt: str) -> bool:
    """Boxing the question's own `3 + 4` does not answer it."""
    if not is_arithmetic(answer):
        return False
    asked = "".join(normalize(line) for line in prompt[-MAX_ANSWER_CHARS:].splitlines()).replace(" ", "")
    return answer.replace(" ", "") in asked


def _same(comparison: Comparison, reference: str, answer: str) -> bool:
    choice = _CHOICE.fullmatch(answer)
    if choice and _RIVAL_CHOICE.search(choice[3]):
        return False
    if (label := _CHOICE.fullmatch(reference)) and (_LETTER.fullmatch(reference) or _is_labelled(label)):
        if choice:
            return (choice[1] or choice[2]).upper() == (label[1] or label[2]).upper()
        reference = label[3] or reference
    elif choice and _is_labelled(choice):
        answer = choice[3]
    expected, given = read(reference), read(answer)
    if isinstance(given, Parts) and is_number(reference) and "," in reference:
        expected = read(reference.replace(",", ", "))  # 100,200 may be two numbers
    elif isinstance(expected, Parts) and is_number(answer):
        given = read(answer.replace(",", ", "))
    return comparison.same(expected, given)


def _is_labelled(choice: re.Match[str]) -> bool:
    """`(C) 12` is a value with its label; `(a)(b + 1)` is a product."""
    return bool(choice[3]) and (choice[1] or choice[2]).isupper()
