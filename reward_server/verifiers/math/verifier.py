"""The `math` verifier, which extracts a response's final answer and compares it with the reference."""

import math
import re
from collections.abc import Iterable
from typing import Any

from reward_server.errors import InvalidReference
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.math.choices import (
    chosen_letters,
    labels_of,
    options_of,
    split_label,
    without_listing,
    without_wording,
)
from reward_server.verifiers.math.compare import Comparison, Question
from reward_server.verifiers.math.copying import is_copied, is_quantity, repeats_quantity
from reward_server.verifiers.math.extract import (
    FinalAnswer,
    answer_before_cutoff,
    answering_part,
    boxes_in,
    final_answer,
    last_boxes,
)
from reward_server.verifiers.math.notation import SCALES, normalize
from reward_server.verifiers.math.structure import Answer, Bracketed, Equation, Parts, Scalar, is_name, parse_answer
from reward_server.verifiers.math.values import Unreadable, evaluate_constant, is_number, parse_rational
from reward_server.verifiers.options import as_letters
from reward_server.verifiers.text import problem_text

MAX_ANSWER_CHARS = 2000

_SYMPY_ERRORS = (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError)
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
    """Rewards 1 if the response's final answer is mathematically equal to the reference, and 0 otherwise."""

    require_box: bool = False

    def prepare(self) -> None:
        for text in _WARM_UP:
            self.judge(Item(response=rf"\boxed{{{text}}}", reference=r"\sqrt{2}"))

    def judge(self, item: Item) -> Result:
        text, prompt, metadata = answering_part(item.response), problem_text(item.prompt), item.metadata or {}
        reference = _reference_text(as_letters(metadata, item.reference, prompt))
        result = _judge_text(text, reference, prompt, metadata)
        if item.truncated:
            if not (stated := answer_before_cutoff(item.response)):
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
    """Return a reward of 0 with no extracted answer, so that the response has no say in a majority vote.

    Its detail is `reason` if `result` had earned a reward, and otherwise that of `result`.
    """
    return Result.ok(0, reason if result.reward else result.detail, "")


def _judge_text(text: str, reference: str, prompt: str, metadata: dict[str, Any]) -> Result:
    """Score the answering part of a response against a normalized reference, as multiple choice if that is a letter."""
    if labels := labels_of(reference):
        options = dict([label]) if (label := split_label(reference)) else options_of(prompt, metadata)
        if len(labels) < len(options):
            text = without_listing(text, options)
        if (chosen := chosen_letters(without_wording(text, options), several=len(labels) > 1)) is not None:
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
    extracted = canonical_answer(final.offered)
    try:
        matches = _matches(reference, final, prompt)
        if _repeats_the_problem(matches, shown, prompt):
            return Result.ok(0, f"repeats the problem's formula: {shown}", extracted)
    except _SYMPY_ERRORS:  # left unscored, such answers would escape their penalty
        return Result.ok(0, f"cannot evaluate {shown}", extracted)
    return Result.ok(bool(matches), f"extracted {shown}", extracted)


def _repeats_the_problem(matches: list[tuple[Answer, Answer]], answer: str, prompt: str) -> bool:
    """Return True if a correct answer only copies or restates the problem, without working it out."""
    respelled = [(expected, given) for expected, given in matches if expected != given]
    if respelled and is_quantity(answer := normalize(answer)):
        return repeats_quantity(answer, prompt)
    return any(is_copied(expected, given, prompt) for expected, given in respelled)


def _reference_text(reference: Any) -> str:
    """Return the normalized answer in a reference, which may be a number, a list or a whole solution.

    Raises InvalidReference if it is empty, too long or malformed.
    """
    if isinstance(reference, list) and not any(isinstance(part, list) for part in reference):
        reference = ", ".join(map(_reference_text, reference))
    if not isinstance(reference, str | int | float) or (isinstance(reference, float) and not math.isfinite(reference)):
        raise InvalidReference("the reference must be text or a number")
    text = str(reference)
    if "####" in text:
        text = text.rpartition("####")[2].strip().partition("\n")[0]
    elif (final := last_boxes(text)).offered:
        text = final.offered[-1]
        if not _is_one_value(final.offered):
            text = final.joined(final.offered) or text
    if len(text) > MAX_ANSWER_CHARS:
        raise InvalidReference(f"the reference answer is over {MAX_ANSWER_CHARS} characters")
    if is_number(text):
        return text
    cleaned = normalize(text)
    if cleaned.count("{") != cleaned.count("}") or (_BROKEN.search(cleaned) and cleaned != r"\{\}"):
        raise InvalidReference(f"the reference is empty or unreadable: {text!r}")
    return cleaned


def _is_one_value(boxes: list[str]) -> bool:
    """Return True if all the boxes hold the same value, such as 1/2 and 0.5, and are short enough to compare."""
    *others, last = dict.fromkeys(boxes)
    if others and sum(map(len, boxes)) > MAX_ANSWER_CHARS:
        return False
    try:
        return all(Comparison().same(*_parse_both(normalize(last), normalize(other))) for other in others)
    except _SYMPY_ERRORS:
        return False


def _matches(reference: str, final: FinalAnswer, prompt: str) -> list[tuple[Answer, Answer]]:
    """Return the parsed (reference, answer) pair for each answer offered if all are correct, and otherwise [].

    Answers that are correct only together, as the parts of a list or tuple, give one pair.
    """
    offered = [text if is_number(text) else normalize(text) for text in dict.fromkeys(final.offered)]
    if offered == [reference]:
        return [(Scalar(reference), Scalar(reference))]
    for scale in SCALES:  # a problem that counts in millions has a reference of 4 for `4 million`
        if scale in offered[0] and scale in prompt:
            offered[0] = re.sub(rf"({re.escape(reference)}) ?{scale}[^\W\d]*$", lambda match: match[1], offered[0])
    comparison = Comparison(Question.of(prompt, reference, ", ".join(offered)))
    pairs = [_parse_both(reference, text) for text in offered]
    if all(comparison.same(*pair) for pair in pairs):
        return pairs
    expected = parse_answer(reference)
    if not isinstance(expected, Parts | Bracketed) and len(offered) == 1:
        return []
    parts = offered if len(offered) > 1 else [normalize(box) for box in final.boxes if len(box) <= MAX_ANSWER_CHARS]
    whole = final.joined(parts) if len(parts) > 1 else None
    return [(expected, parse_answer(whole))] if whole and comparison.same(expected, parse_answer(whole)) else []


def _parse_both(reference: str, answer: str) -> tuple[Answer, Answer]:
    """Parse a reference and an answer, reading `100,200` as two numbers if the other one is a list."""
    if (label := split_label(answer)) and not labels_of(reference):
        answer = label[1]
    expected, given = parse_answer(reference), parse_answer(answer)
    if isinstance(given, Parts) and is_number(reference) and "," in reference:
        expected = parse_answer(reference.replace(",", ", "))  # 100,200 may be two numbers
    elif isinstance(expected, Parts) and is_number(answer):
        given = parse_answer(answer.replace(",", ", "))
    return expected, given


# --- The canonical spelling of an answer, for majority votes

# A short constant with no power or function is cheap to evaluate, so doing that cannot make a right answer time out.
_PLAIN_CONSTANT = re.compile(r"(?=.{1,60}$)(?:[-+/\d. (){}]|\\(?:frac|sqrt|pi|cdot))+")
_MAX_ROOTS = 3
_MAX_SPELLED_CHARS = 120  # anything longer is a list of guesses, and each would have to be parsed


def canonical_answer(offered: Iterable[str]) -> str:
    """Return one canonical text for the offered answers, so that equal answers can be counted together in a vote.

    The reference is never looked at.
    """
    texts = dict.fromkeys(offered)
    if sum(map(len, texts)) > _MAX_SPELLED_CHARS:
        return ",".join(texts).replace(" ", "")
    return ", ".join(dict.fromkeys(map(_spell_text, texts)))


def _spell_text(text: str) -> str:
    try:
        return _spell_answer(parse_answer(text if is_number(text) else normalize(text)))
    except (*_SYMPY_ERRORS, Unreadable):
        return text


def _spell_answer(answer: Answer) -> str:
    match answer:
        case Scalar(text):
            return _spell_value(text)
        case Equation(left, right):
            return _spell_answer(parse_answer(right)) if is_name(left) else f"{left}={right}".replace(" ", "")
        case Parts(items):
            return ", ".join(sorted(map(_spell_part, items))) or "{}"
        case Bracketed(items, brackets):
            return brackets[0] + ", ".join(map(_spell_answer, items)) + brackets[1:]
    return repr(answer).replace(" ", "")


def _spell_part(item: Answer) -> str:
    """Return the canonical text of one item of a list, keeping its name: `x = 1, y = 2` is not `x = 2, y = 1`."""
    return (
        f"{item.left}={_spell_answer(parse_answer(item.right))}" if isinstance(item, Equation) else _spell_answer(item)
    )


def _spell_value(text: str) -> str:
    if (number := parse_rational(text)) is not None:
        return str(number)
    if _PLAIN_CONSTANT.fullmatch(text) and text.count(r"\sqrt") <= _MAX_ROOTS:
        value = evaluate_constant(text)
        return str(value if value.is_Rational else value.evalf(15))
    return text.casefold() if re.fullmatch(r"[^\W\d_]{3,}", text) else text.replace(" ", "")
