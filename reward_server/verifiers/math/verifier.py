"""Right or wrong, by the response's final answer."""

import math
import re
from typing import Any

from reward_server.errors import InvalidReference
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.math.choices import (
    labelled,
    labels_of,
    options_of,
    picked,
    without_listing,
    without_wording,
)
from reward_server.verifiers.math.compare import Comparison
from reward_server.verifiers.math.copying import is_copied
from reward_server.verifiers.math.extract import (
    FinalAnswer,
    answering_part,
    boxes_in,
    final_answer,
    last_boxes,
    stated_answer,
)
from reward_server.verifiers.math.notation import normalize
from reward_server.verifiers.math.question import Question
from reward_server.verifiers.math.restating import is_quantity, repeats_quantity
from reward_server.verifiers.math.spelling import spelling
from reward_server.verifiers.math.structure import Answer, Bracketed, Parts, Scalar, read
from reward_server.verifiers.math.units import SCALES
from reward_server.verifiers.math.values import is_number
from reward_server.verifiers.options import as_letters
from reward_server.verifiers.text import problem_text

MAX_ANSWER_CHARS = 2000

_SYMPY_REFUSALS = (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError)
_BROKEN = re.compile(r"^[\W_]*$|(?<!\\)\{ ?\}(?![_^])|(?:[-+/^=]|\\(?:frac|sqrt|cdot))$|^(?i:nan|null|n/a)$")
_ONLY_LETTERS = re.compile(r"(?:[^\W\d_]|[ ,()']|(?<=[a-z]{3})-)+")
# The parser builds its tables as it goes, which takes seconds in all; the workers inherit them.
_WARM_UP = (
    r"\frac{3\sqrt{2}+1}{4}-2\pi",
    r"x^{2}y-3x(x+1)^{3}+2i",
    r"\sin 2x\cos(x)+\log_2 8-\ln|x|",
    r"\sqrt[3]{2}\cdot 10^{-2}/5!+e^{a_1}",
)


class MathVerifier(Verifier):
    require_box: bool = False

    def prepare(self) -> None:
        for text in _WARM_UP:
            self.judge(Item(response=rf"\boxed{{{text}}}", reference=r"\sqrt{2}"))

    def judge(self, item: Item) -> Result:
        text, prompt, metadata = answering_part(item.response), problem_text(item.prompt), item.metadata or {}
        reference = _reference_text(as_letters(metadata, item.reference, prompt))
        result = _judge_text(text, reference, prompt, metadata)
        if item.truncated:
            if not (stated := stated_answer(item.response)):
                return _unanswered(result, "it was cut off")
            if result.reward:
                result = _judge_text(stated, reference, prompt, metadata)
        if not self.require_box:
            return result
        if not (boxes := boxes_in(text)):
            return _unanswered(result, "no boxed answer")
        # Later prose cannot mend a wrong box.
        return _judge_text(text[: boxes[-1].end], reference, prompt, metadata) if result.reward else result


def _unanswered(result: Result, reason: str) -> Result:
    """What would not be paid as a right answer does not vote as a wrong one either."""
    return Result.ok(0, reason if result.reward else result.detail, "")


def _judge_text(text: str, reference: str, prompt: str, metadata: dict[str, Any]) -> Result:
    if labels := labels_of(reference):
        options = dict([label]) if (label := labelled(reference)) else options_of(prompt, metadata)
        if len(labels) < len(options):
            text = without_listing(text, options)
        if (chosen := picked(without_wording(text, options), several=len(labels) > 1)) is not None:
            letters = ", ".join(sorted(chosen))
            return Result.ok(chosen == labels, f"chose {letters or 'nothing for certain'}", letters)
        # With no letter given, the option's own value picks it.
        if all(options.get(label) for label in labels):
            reference = ", ".join(normalize(options[label][:MAX_ANSWER_CHARS]) for label in sorted(labels))
    final = final_answer(text, prompt, in_words=bool(_ONLY_LETTERS.fullmatch(reference)))
    if not final.offered:
        return Result.ok(0, "no final answer", "")
    shown = ", ".join(final.offered)
    if len(shown) > MAX_ANSWER_CHARS:
        return Result.ok(0, f"the answer is over {MAX_ANSWER_CHARS} characters", "")
    extracted = spelling(final.offered)
    try:
        matches = _matches(reference, final, prompt)
        if _repeats_the_problem(matches, shown, prompt):
            return Result.ok(0, f"repeats the problem's formula: {shown}", extracted)
    except _SYMPY_REFUSALS:  # left unscored, such answers would escape their penalty
        return Result.ok(0, f"cannot evaluate {shown}", extracted)
    return Result.ok(bool(matches), f"extracted {shown}", extracted)


def _repeats_the_problem(matches: list[tuple[Answer, Answer]], answer: str, prompt: str) -> bool:
    respelled = [(expected, given) for expected, given in matches if expected != given]
    if respelled and is_quantity(answer := normalize(answer)):
        return repeats_quantity(answer, prompt)
    return any(is_copied(expected, given, prompt) for expected, given in respelled)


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
        return all(Comparison().same(*_read_both(normalize(last), normalize(other))) for other in others)
    except _SYMPY_REFUSALS:
        return False


def _matches(reference: str, final: FinalAnswer, prompt: str) -> list[tuple[Answer, Answer]]:
    """The reference beside each answer given, if all are right. Otherwise empty."""
    offered = [text if is_number(text) else normalize(text) for text in dict.fromkeys(final.offered)]
    if offered == [reference]:
        return [(Scalar(reference), Scalar(reference))]
    for scale in SCALES:  # a problem that counts in millions has a reference of 4 for `4 million`
        if scale in offered[0] and scale in prompt:
            offered[0] = re.sub(rf"({re.escape(reference)}) ?{scale}[^\W\d]*$", lambda match: match[1], offered[0])
    comparison = Comparison(Question.of(prompt, reference, ", ".join(offered)))
    pairs = [_read_both(reference, text) for text in offered]
    if all(comparison.same(*pair) for pair in pairs):
        return pairs
    expected = read(reference)
    if not isinstance(expected, Parts | Bracketed) and len(offered) == 1:
        return []
    parts = offered if len(offered) > 1 else [normalize(box) for box in final.boxes if len(box) <= MAX_ANSWER_CHARS]
    whole = final.joined(parts) if len(parts) > 1 else None
    return [(expected, read(whole))] if whole and comparison.same(expected, read(whole)) else []


def _read_both(reference: str, answer: str) -> tuple[Answer, Answer]:
    if (label := labelled(answer)) and not labels_of(reference):
        answer = label[1]
    expected, given = read(reference), read(answer)
    if isinstance(given, Parts) and is_number(reference) and "," in reference:
        expected = read(reference.replace(",", ", "))  # 100,200 may be two numbers
    elif isinstance(expected, Parts) and is_number(answer):
        given = read(answer.replace(",", ", "))
    return expected, given
