"""Detects answers that equal the reference only because they repeat the problem, which must not be rewarded."""

import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

from reward_server.verifiers.math.compare import Comparison
from reward_server.verifiers.math.extract import formulas_in, strip_markup
from reward_server.verifiers.math.notation import (
    NUMBER_WORD,
    SCALES,
    normalize,
    number_from_words,
    translate_digits_and_joiners,
)
from reward_server.verifiers.math.structure import Answer, Equation, Scalar, parse_answer
from reward_server.verifiers.math.values import is_number, parse_rational

# --- Answers that copy one of the problem's formulas. A formula is reduced to the bag (multiset) of its symbols.
# Reordering leaves the bag as it is and padding only adds to it, so one subset test covers both disguises.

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
    """Return True if `answer` merely repeats a formula of the prompt that equals the reference, without solving it."""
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
            if _restates(text, parse_rational(value) or Fraction(), prompt):
                return True
    for formula in _prompt_formulas(prompt):
        is_whole = isinstance(formula, Equation) and isinstance(reference, Equation)
        expected, given = map(_bag, (reference, answer) if is_whole else results)
        asked = _bag(formula)
        holds_it = asked <= given and expected not in (asked, given) and (numbers_count or not _is_evaluated(formula))
        if holds_it and Comparison().same(reference, formula):
            return True
    return False


def _has_form(answer: Answer, form: str) -> bool:
    """Return True if the answer is a fully evaluated number in the requested `form`, "decimal" or "fraction".

    Any other form, such as "percent", gives False.
    """
    if not (isinstance(answer, Scalar) and _is_evaluated(answer)):
        return False
    return form == ("decimal" if is_number(answer.text) else "fraction")


def _is_evaluated(answer: Answer | str) -> bool:
    """Return True if the answer is a plain number or a fraction in lowest terms."""
    if not isinstance(answer, Scalar) or parse_rational(answer.text) is None:
        return False
    if is_number(answer.text):
        return True
    top, bottom = map(int, re.findall(r"\d+", answer.text)[-2:])
    return math.gcd(top, bottom) == 1 and bottom > 1


def _prompt_formulas(prompt: str) -> Iterator[Answer]:
    """Yield each formula of the prompt, whether in LaTeX, plain text or words, and each side of its equations."""
    delimited = ["".join(groups) for groups in _DELIMITED.findall(prompt)]
    plain = [span.text for span in formulas_in(re.sub(r"\\[()\[\]]", "\n", prompt))]
    for text in map(normalize, dict.fromkeys([*delimited, *plain, *_formulas_in_words(prompt)])):
        yield from (parse_answer(side.strip(" &?.,")) for side in dict.fromkeys([text, *text.split("=")]))


def _bag(part: object) -> Bag:
    """Return the multiset of the symbols in a text, or in all the texts of a parsed answer, ignoring their order.

    A key is (symbol, places). A symbol in a divisor ("below") or in the base of a power or root ("base") is counted
    under those places too.
    """
    if isinstance(part, Scalar):
        part = part.text
    if isinstance(part, str):
        return sum(_operands(iter(_SYMBOL.findall(part))), Bag())
    if dataclasses.is_dataclass(part):
        part = tuple(value for name, value in vars(part).items() if name not in ("joiner", "brackets"))
    return sum(map(_bag, part), Bag()) if isinstance(part, tuple) else Bag()


def _operands(symbols: Iterator[str]) -> list[Bag]:
    """Consume symbols up to the closing bracket, and return a bag for each symbol or bracketed group among them."""
    operands: list[Bag] = []
    places: list[list[str]] = []  # of the operands still to come
    for symbol in symbols:
        if symbol in ")]}":
            break
        if symbol == "^" and operands:
            operands[-1] = _with_places(operands[-1], ["base"])
        elif symbol in ("/", ":"):
            places = [["below"]]
        elif symbol == r"\frac":
            places = [[], ["below"]]
        elif symbol.startswith(r"\sqrt"):
            places[:1] = [[*(places[0] if places else []), "base"]]
        elif symbol not in _UNCOUNTED:
            name = symbol if (number := parse_rational(symbol)) is None else str(number)
            operand = sum(_operands(symbols), Bag()) if symbol in "([{" else Bag([(name, frozenset())])
            operands.append(_with_places(operand, places.pop(0) if places else []))
    return operands


def _with_places(bag: Bag, places: list[str]) -> Bag:
    """Return the bag with each symbol also counted under each of `places`, such as "below" for a divisor."""
    for place in places:
        bag = bag | Bag({(name, where | {place}): count for (name, where), count in bag.items() if place not in where})
    return bag


# --- Answers that only put the problem's words into symbols, such as `13 + 8` for "the sum of 13 and 8"

_NUMBER = re.compile(r"\d*\.\d+|\d{1,3}(?:,\d{3})+(?![\d.])|\d+")
_SCALE_WORD = r"(?:dozen|hundred|thousand|million|billion|trillion)\b"
_QUANTITY = re.compile(rf"[\d.,]+ ?(?:{'|'.join(SCALES)})[^\d\\]*")
_SPELLED = re.compile(rf"\b(?:{NUMBER_WORD}|{_SCALE_WORD})(?:(?:(?<=d) and)?[ -](?:{NUMBER_WORD}|{_SCALE_WORD}))*")
_ORDINALS = "second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
# Words that stand for a number which the problem does not write.
_IMPLIED = {word: value for value, word in enumerate(_ORDINALS.split(), 2)} | {
    r"square|twice|doubl|hal[fv]|average|mean\b": 2,
    "cube|thrice|tripl": 3,
    "quarter|quadrupl": 4,
}
_PERCENT = re.compile(r"%|per ?cent")

_OPERATION = re.compile(r"[\d})!%] ?[-+(]|[\^!|%]|\\(?!frac)[a-z]")
_DIVISION = re.compile(r"/|\\frac")
_ASKS_TO_DIVIDE = re.compile(r"divide|quotient|reduce|simplif|(?:lowest|simplest) (?:terms|form)|\d over \d")
_CHOOSE = r"\d \\?choose \d|binom|\bc ?\(\d|\d ?c ?\d"
# Counting problems are often answered with a power, factorial or binomial, and finding it is the real work. So such
# an answer is a restatement only if the problem names that operation. Maps each form to the words that name it.
_COUNTING_FORMS = {
    r"\^(?!\{?1\b)": (
        r"\braised?\b.{0,30}(?:power|exponent|to the)|\d to the (?:power|\d|\w+(?:th|ird|ond)\b)"
        r"|exponent (?:of |is )?\d|(?:\dst|nd|rd|th) power|\d (?:squared|cubed)|(?:square|cube)s? (?:of|\d)|root of \d"
    ),
    r"(?<!\b[01])!": rf"factorial|{_CHOOSE}",
    r"\\binom": rf"{_CHOOSE}|combinations? of",
}
_ASKS_FOR_AN_EXPRESSION = re.compile(
    r"(?:write|give|find|as|set up) (?:an?|the) (?:\w+ )?expression|as an? (?:\w+ )?(?:power|product|sum|difference)"
    r"|in terms of|factori[sz]|prime factors|scientific notation|(?:exponent\w*|index|expanded|factored) (?:form|not)"
    r"|(?:not|n't|without|no need to) (?:\w+ )?(?:simplif|evaluat|comput[ei]|calculat[ei])"
    r"|leave (?:your|the|it)\b.{0,40}(?:\bas\b|\bform\b|notation|unsimplified|unevaluated|factorial|binomial|power)"
)
_UNARY = {
    "square root of": r"\sqrt{%s}",
    "cube root of": r"\sqrt[3]{%s}",
    "square of": "(%s)^{2}",
    "cube of": "(%s)^{3}",
}
_POSTFIX = {"squared": "(%s)^{2}", "cubed": "(%s)^{3}"}
_BINARY = {
    r"\b(?:sum|add|plus)": "%s+%s",
    r"\b(?:difference|subtract|minus)": "(%s)-(%s)",
    r"\b(?:product|multipl|times)": "(%s)(%s)",
    r"\b(?:quotient|divide)": r"\frac{%s}{%s}",
}
_MAX_GAP_CHARS = 15


def _restates(answer: str, reference: Fraction, prompt: str) -> bool:
    """Return True if `answer`, a correct but unevaluated formula, is built from the problem's own numbers."""
    prompt = _simplify_prompt(prompt)
    if _ASKS_FOR_AN_EXPRESSION.search(prompt):
        return False
    cues = [cue for form, cue in _COUNTING_FORMS.items() if re.search(form, answer)]
    is_named = any(re.search(cue, prompt) for cue in cues)
    if cues and not is_named:
        return False
    # 4/10 may stand for 2/5, but 96/6 is no way to write 16.
    is_division = _DIVISION.search(answer) and (reference.denominator == 1 or _ASKS_TO_DIVIDE.search(prompt))
    if not (is_division or _OPERATION.search(answer) or len(_DIVISION.findall(answer)) > 1):
        return False
    used, given = _numbers(answer), _numbers(prompt)
    if is_named and re.search(_CHOOSE, prompt):  # 10 choose 3 is also written with a 7
        return bool(used & given)
    adds_no_number = bool(used & given) and used <= given | _implied_numbers(prompt, given) | {0, 1}
    pads_them = bool(given) and given <= used and (is_named or len(given) > 1 or bool(_implied_numbers(prompt, given)))
    return adds_no_number or pads_them


def is_quantity(answer: str) -> bool:
    """Return True if the answer is a number with a scale word, such as `2.5 million`."""
    return bool(_QUANTITY.fullmatch(answer))


def repeats_quantity(answer: str, prompt: str) -> bool:
    """Return True if the answer repeats the problem's only quantity: `5 dozen` for "How many are 5 dozen?"."""
    prompt = _simplify_prompt(prompt)
    given = _numbers(prompt)
    return given == _numbers(answer) and not _implied_numbers(prompt, given)


def _simplify_prompt(prompt: str) -> str:
    """Return the prompt in lower case, without markup, and with spelled-out numbers as digits."""
    return _SPELLED.sub(_in_digits, strip_markup(translate_digits_and_joiners(prompt)).lower())


def _numbers(text: str) -> set[Fraction]:
    return {Fraction(number.replace(",", "")) for number in _NUMBER.findall(text) if len(number) < 100}


def _implied_numbers(prompt: str, given: set[Fraction]) -> set[Fraction]:
    """Return the numbers that words of the prompt, such as "half", "cubed" and "percent", would put in a formula."""
    numbers = {Fraction(value) for word, value in _IMPLIED.items() if re.search(rf"\b(?:{word})", prompt)}
    numbers |= {1 / number for number in numbers}
    if _PERCENT.search(prompt):
        numbers |= {Fraction(100), Fraction(1, 100), *(number / 100 for number in given)}
    return numbers


def _in_digits(spelled: re.Match[str]) -> str:
    """Return a matched spelled-out number as digits. A scale word after digits, as in `5 million`, is kept."""
    total = group = 0
    for word in re.findall(rf"{NUMBER_WORD}|{_SCALE_WORD}", spelled[0]):
        if word not in SCALES:
            group += int(number_from_words(word))
        elif SCALES[word] < 1000:
            group = (group or 1) * SCALES[word]
        else:
            total, group = total + (group or 1) * SCALES[word], 0
    is_a_scale_of_digits = spelled[0] in SCALES and re.search(r"\d $", spelled.string[: spelled.start()][-2:])
    return spelled[0] if is_a_scale_of_digits else str(total + group)


def _formulas_in_words(prompt: str) -> Iterator[str]:
    """Yield the formulas that the prompt spells out in phrases such as "the product of x + 1 and x + 2"."""
    prompt = strip_markup(prompt)
    spans = formulas_in(prompt)
    for span in spans:
        yield from (form % span.text for words, form in _UNARY.items() if prompt.endswith(f"{words} ", 0, span.start))
        yield from (form % span.text for word, form in _POSTFIX.items() if prompt.startswith(f" {word}", span.end))
    for left, right in itertools.pairwise(spans):
        if right.start - left.end <= _MAX_GAP_CHARS:
            phrase = prompt[max(left.start - 30, 0) : right.start].lower()
            operands = (right.text, left.text) if phrase.endswith(" from ") else (left.text, right.text)
            yield from (form % operands for words, form in _BINARY.items() if re.search(words, phrase))
