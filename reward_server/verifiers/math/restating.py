"""Detects an answer that only puts the problem's words into symbols, such as `13 + 8` for "the sum of 13 and 8"."""

import itertools
import re
from collections.abc import Iterator
from fractions import Fraction

from reward_server.verifiers.math.notation import NUMBER_WORD, in_english, number_from_words
from reward_server.verifiers.math.prose import formulas_in, undress
from reward_server.verifiers.math.units import SCALES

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
# Counts are often left in these forms, and finding one is the work. They restate only a problem that names them.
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


def restates(answer: str, reference: Fraction, prompt: str) -> bool:
    """True if `answer`, which equals the reference but is not evaluated, is built from the problem's own numbers."""
    prompt = _plain_words(prompt)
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
    adds_no_number = bool(used & given) and used <= given | _implied(prompt, given) | {0, 1}
    pads_them = bool(given) and given <= used and (is_named or len(given) > 1 or bool(_implied(prompt, given)))
    return adds_no_number or pads_them


def is_quantity(answer: str) -> bool:
    """True for a number with a scale word, such as `2.5 million`, which is read as a product but is no formula."""
    return bool(_QUANTITY.fullmatch(answer))


def repeats_quantity(answer: str, prompt: str) -> bool:
    """True for `5 dozen` to "How many are 5 dozen?": the problem has no other number, so converting it is the task."""
    prompt = _plain_words(prompt)
    given = _numbers(prompt)
    return given == _numbers(answer) and not _implied(prompt, given)


def _plain_words(prompt: str) -> str:
    return _SPELLED.sub(_in_digits, undress(in_english(prompt)).lower())


def _numbers(text: str) -> set[Fraction]:
    return {Fraction(number.replace(",", "")) for number in _NUMBER.findall(text) if len(number) < 100}


def _implied(prompt: str, given: set[Fraction]) -> set[Fraction]:
    """Collects the numbers that words such as "half", "cubed" and "percent" bring into a formula."""
    numbers = {Fraction(value) for word, value in _IMPLIED.items() if re.search(rf"\b(?:{word})", prompt)}
    numbers |= {1 / number for number in numbers}
    if _PERCENT.search(prompt):
        numbers |= {Fraction(100), Fraction(1, 100), *(number / 100 for number in given)}
    return numbers


def _in_digits(spelled: re.Match[str]) -> str:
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


def formulas_in_words(prompt: str) -> Iterator[str]:
    """Yields the formulas that phrases such as "the product of x + 1 and x + 2" spell out."""
    prompt = undress(prompt)
    spans = formulas_in(prompt)
    for span in spans:
        yield from (form % span.text for words, form in _UNARY.items() if prompt.endswith(f"{words} ", 0, span.start))
        yield from (form % span.text for word, form in _POSTFIX.items() if prompt.startswith(f" {word}", span.end))
    for left, right in itertools.pairwise(spans):
        if right.start - left.end <= _MAX_GAP_CHARS:
            phrase = prompt[max(left.start - 30, 0) : right.start].lower()
            operands = (right.text, left.text) if phrase.endswith(" from ") else (left.text, right.text)
            yield from (form % operands for words, form in _BINARY.items() if re.search(words, phrase))
