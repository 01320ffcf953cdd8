"""Compares two single values: numbers, expressions, words, times of day."""

import math
import re
from fractions import Fraction

import sympy

from reward_server.verifiers.math.question import Question
from reward_server.verifiers.math.structure import Scalar
from reward_server.verifiers.math.units import split_letter_unit
from reward_server.verifiers.math.values import Unreadable, constant, equal, expression, is_number, rational

_WORDS = re.compile(r"(?=.*[^\W\d_]{3}|no$|No$)[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_HAS_WORD = re.compile(r"(?<![\\a-zA-Z])[A-Za-z][a-z]{2,} \d|(?<![\\a-zA-Z])[A-Za-z][a-z]{4,}")
_CLOCK = re.compile(r"(?i)0?(\d{1,2}) ?: ?([0-5]\d) ?(?:([ap])\.? ?m\.?)?")
_IN_BASE = re.compile(r"\(?([\dA-F.]+)\)?_(\d+)")
_ALPHABET = "abcdefghijklmnopqrstuvwxyz"


def _is_words(text: str) -> bool:
    """`east` is a word, which `seat` does not equal. `xyz` is a product."""
    return bool(_WORDS.fullmatch(text)) and "".join(sorted(text)) not in _ALPHABET


def same_scalar(reference: Scalar, answer: Scalar, question: Question) -> bool:
    if answer.unit == "%" and question.amount:
        return False
    units = {reference.unit, answer.unit} - {""}
    if len(units) > 1:
        return units == {"degree", "radian"} and _same_value(_plain(reference), _plain(answer))
    if _same_value(reference.text, answer.text) or _rounds_to(reference.text, answer.text, question):
        return True
    if answer.unit == "%" and not _may_be_a_share(reference.text):
        return False
    if reference.unit != answer.unit and units & {"%", "degree"}:
        return _same_value(_plain(reference), _plain(answer))
    if re.fullmatch(r"\d+e[-+]\d", reference.text):  # not scientific notation, then, but Euler's number
        return _same_value(reference.text.replace("e", r"\cdot e"), answer.text)
    if not answer.unit and (with_unit := split_letter_unit(answer.text)):
        return same_scalar(reference, Scalar(*with_unit), question)
    return False


def _may_be_a_share(reference: str) -> bool:
    """True for 0.25 and 1.5, which 25% and 150% may stand for. Nobody writes 25 as 2500%."""
    value = rational(reference)
    return value is None or abs(value) <= 1 or (value.denominator > 1 and abs(value) < 10)


def _plain(value: Scalar) -> str:
    """Without its unit: a percentage as a fraction, degrees as radians."""
    return {"%": rf"\frac{{{value.text}}}{{100}}", "degree": rf"\frac{{({value.text})\pi}}{{180}}"}.get(
        value.unit, value.text
    )


def _same_value(reference: str, answer: str) -> bool:
    expected, given = rational(reference), rational(answer)
    if expected is not None and given is not None:
        return expected == given
    if _squeeze(reference) == _squeeze(answer):
        return True
    if any(_is_words(text) or _HAS_WORD.search(text) for text in (reference, answer)):
        return _key_words(reference) == _key_words(answer)
    if (first := _CLOCK.fullmatch(reference)) and (second := _CLOCK.fullmatch(answer)):
        return _minutes(first) == _minutes(second) or (
            first.group(1, 2) == second.group(1, 2) and not (first[3] and second[3])
        )
    if any(bases := [_IN_BASE.fullmatch(reference), _IN_BASE.fullmatch(answer)]):
        digits = [base[1] if base else text for base, text in zip(bases, (reference, answer), strict=True)]
        return digits[0] == digits[1] and len({base[2] for base in bases if base}) == 1
    try:
        expected_terms, given_terms = _ratio_terms(reference), _ratio_terms(answer)
        return len(expected_terms) == len(given_terms) and all(map(equal, expected_terms, given_terms))
    except Unreadable:
        return False


def _squeeze(text: str) -> str:
    """Drops spaces, except between digits, where they part two numbers."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _key_words(text: str) -> list[str]:
    return [word for word in re.split(r"[ -]", text.casefold()) if word not in ("a", "an", "the")]


def _minutes(clock: re.Match[str]) -> int:
    hour = int(clock[1]) % 12 + 12 * (clock[3].lower() == "p") if clock[3] else int(clock[1])
    return 60 * hour + int(clock[2])


def _ratio_terms(text: str) -> list[sympy.Expr]:
    """`a:b:c` as a/c and b/c. Any other text is one term."""
    *terms, last = (term.strip() for term in re.split(":| to ", text))
    return [expression(rf"\frac{{{term}}}{{{last}}}") for term in terms] or [expression(last)]


def _rounds_to(reference: str, answer: str, question: Question) -> bool:
    """Whether the reference is a rounded decimal, and the answer a more exact value that rounds to it."""
    decimal = re.fullmatch(r"(-?\d*\.(\d+))( ?\.\.\.)?", reference)
    if not decimal:
        return False
    expected, places = Fraction(decimal[1]), len(decimal[2])
    if not (question.rounded or decimal[3]):
        # 0.333 and 3.14 look rounded; 0.15, 1.25 and 0.125 do not.
        digits = len(re.sub(r"\D", "", decimal[1]).strip("0"))
        if question.exact or digits < 2 or places < 2 or expected.denominator < 10**places // 2:
            return False
        if not _is_simple_constant(answer, places):
            return False
    try:
        given = constant(answer)
    except Unreadable:
        return False
    step = sympy.Rational(1, 10**places)
    if not given.is_real:
        return False
    if decimal[3] and 0 <= abs(given) - abs(sympy.Rational(expected)) < step and given * expected > 0:
        return True  # cut off, not rounded
    return bool(abs(given - sympy.Rational(expected)) < step / 2)


def _is_simple_constant(answer: str, places: int) -> bool:
    """True for 2/3, π or 1.41421, which would hardly match the reference to `places` decimals by chance.

    Any number of fractions such as 45/14, and of decimals such as 3.2149, lie as close to an exact 3.21.
    """
    largest_denominator = math.isqrt(10**places // 2)
    if not is_number(answer):
        try:
            value = constant(answer)
        except Unreadable:
            return False
        return bool(value.q <= largest_denominator) if value.is_Rational else "." not in answer
    given, digits = abs(rational(answer) or Fraction()), len(answer.partition(".")[2])
    if digits < places + 2:
        return False
    root = math.sqrt(round(given**2)) if given < 10 else 0  # larger roots lie too close together
    constants = (given.limit_denominator(largest_denominator), root, math.pi, math.e)
    return any(abs(given - Fraction(one)) < Fraction(1, 10 ** min(digits, 12)) for one in constants)
