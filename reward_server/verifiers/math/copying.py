"""Tells an answer from the problem's own formula handed back.

A formula is reduced to the bag of its symbols. Reordering leaves the bag as it is and padding only adds to it, so one
test, whether the answer's bag holds the formula's, covers every such disguise.
"""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

from reward_server.verifiers.math.compare import Comparison
from reward_server.verifiers.math.notation import normalize
from reward_server.verifiers.math.prose import formulas_in
from reward_server.verifiers.math.restating import formulas_in_words, restates
from reward_server.verifiers.math.structure import Answer, Equation, Scalar, read
from reward_server.verifiers.math.values import is_number, rational

_MAX_PROMPT_CHARS = 20_000
_DELIMITED = re.compile(r"(?s)(?<!\\)\$\$?(.+?)\$\$?|\\\[(.+?)\\\]|\\\((.+?)\\\)|\\begin\{[ae]\w+\*?\}(.+?)\\end")
_ASKS_FOR_A_FORM = re.compile(
    r"\b(?:as|to|in|into) (?:an? )?(?:\w+ )?(decimal|fraction|percent|mixed number|scientific|radian|degree)"
)
_SYMBOL = re.compile(r"\d*\.\d+|\d+|\\sqrt(?:\[\w+\])?|\\[a-zA-Z]+|[^\s\\]")
_UNCOUNTED = frozenset(("+", r"\cdot", "^", "."))

# A symbol is counted once with no place, and again under each combination of the places where it stands: "below" in a
# divisor, "base" in a power or a root. So padding that adds a place removes no entry.
Bag = Counter[tuple[str, frozenset[str]]]


def is_copied(reference: Answer, answer: Answer, prompt: str) -> bool:
    """Whether `answer` holds a formula of the prompt that equals the reference but is not the reference itself."""
    results = [each.right if isinstance(each, Equation) else each for each in (reference, answer)]
    if _bag(results[0]) == _bag(results[1]) and not isinstance(reference, Equation):
        return False
    # A number in the question can be its answer, unless the task is to write it another way.
    numbers_count = any(not _has_form(answer, form) for form in _ASKS_FOR_A_FORM.findall(prompt))
    if _is_evaluated(answer) and not numbers_count:
        return False
    prompt = prompt[-_MAX_PROMPT_CHARS:]
    match results:
        case [Scalar(value), Scalar(text)] if _is_evaluated(results[0]) and not _is_evaluated(results[1]):
            if restates(text, rational(value) or Fraction(), prompt):
                return True
    for formula in _formulas(prompt):
        is_whole = isinstance(formula, Equation) and isinstance(reference, Equation)
        expected, given = map(_bag, (reference, answer) if is_whole else results)
        asked = _bag(formula)
        holds_it = asked <= given and expected not in (asked, given) and (numbers_count or not _is_evaluated(formula))
        if holds_it and Comparison().same(reference, formula):
            return True
    return False


def _has_form(answer: Answer, form: str) -> bool:
    if not (isinstance(answer, Scalar) and _is_evaluated(answer)):
        return False
    return form == ("decimal" if is_number(answer.text) else "fraction")


def _is_evaluated(answer: Answer | str) -> bool:
    """A plain number, or a fraction in lowest terms."""
    if not isinstance(answer, Scalar) or rational(answer.text) is None:
        return False
    if is_number(answer.text):
        return True
    top, bottom = map(int, re.findall(r"\d+", answer.text)[-2:])
    return math.gcd(top, bottom) == 1 and bottom > 1


def _formulas(prompt: str) -> Iterator[Answer]:
    """Each formula of the prompt, in LaTeX, in plain text or in words, and each side of it."""
    delimited = ["".join(groups) for groups in _DELIMITED.findall(prompt)]
    plain = [span.text for span in formulas_in(re.sub(r"\\[()\[\]]", "\n", prompt))]
    for text in map(normalize, dict.fromkeys([*delimited, *plain, *formulas_in_words(prompt)])):
        yield from (read(side.strip(" &?.,")) for side in dict.fromkeys([text, *text.split("=")]))


def _bag(part: object) -> Bag:
    """Of a text, or of all the texts in an answer."""
    if isinstance(part, Scalar):
        part = part.text
    if isinstance(part, str):
        return sum(_operands(iter(_SYMBOL.findall(part))), Bag())
    if dataclasses.is_dataclass(part):
        part = tuple(value for name, value in vars(part).items() if name not in ("joiner", "brackets"))
    return sum(map(_bag, part), Bag()) if isinstance(part, tuple) else Bag()


def _operands(symbols: Iterator[str]) -> list[Bag]:
    """A bag for each symbol or bracketed group, up to the bracket that closes this one."""
    operands: list[Bag] = []
    places: list[list[str]] = []  # of the operands still to come
    for symbol in symbols:
        if symbol in ")]}":
            break
        if symbol == "^" and operands:
            operands[-1] = _placed(operands[-1], ["base"])
        elif symbol in ("/", ":"):
            places = [["below"]]
        elif symbol == r"\frac":
            places = [[], ["below"]]
        elif symbol.startswith(r"\sqrt"):
            places[:1] = [[*(places[0] if places else []), "base"]]
        elif symbol not in _UNCOUNTED:
            name = symbol if (number := rational(symbol)) is None else str(number)
            operand = sum(_operands(symbols), Bag()) if symbol in "([{" else Bag([(name, frozenset())])
            operands.append(_placed(operand, places.pop(0) if places else []))
    return operands


def _placed(bag: Bag, places: list[str]) -> Bag:
    for place in places:
        bag = bag | Bag({(name, where | {place}): count for (name, where), count in bag.items() if place not in where})
    return bag
