"""Parts a value from the unit written after it."""

import re

SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
KNOWN = {
    spelling: spellings.split()[0]
    for spellings in (
        "millimeter millimetre mm",
        "centimeter centimetre cm",
        "meter metre",
        "kilometer kilometre km",
        "inch inches in",
        "foot feet ft",
        "yard yd",
        "mile mi",
        "milligram mg",
        "gram",
        "kilogram kg",
        "pound lb",
        "ounce oz",
        "milliliter millilitre ml",
        "liter litre",
        "gallon gal",
        "second",
        "minute min",
        "hour hr",
        "day",
        "week",
        "month",
        "year yr",
        "dollar usd",
        "cent",
        "degree deg",
        "radian rad",
    )
    for word in spellings.split()
    for spelling in (word, f"{word}s")
}
_LETTERS = {"m": "meter", "g": "gram", "s": "second", "h": "hour", "L": "liter"}
# After a value these words change the claim, so they are never a unit.
_QUALIFIERS = {"or", "not", "no", "maybe", "perhaps", "least", "most", "plus", "minus", "squared", "cubed", "factorial"}
_WORD = r"[^\W\d_]+\.?(?: ?\^\{-?\d\})?"
_TAIL = re.compile(rf"{_WORD}(?:(?: ?(?:/|\\cdot) ?|[ -]){_WORD})*")
_WORD_START = re.compile(r"(?<=[\d})|!°]) ?(?=[^\W\d_]{2}|[\u4e00-\u9fff])|(?<=\\pi) (?=[^\W\d_]{2})")


def spell_out_letters(text: str) -> str:
    """Inside `\\text{}` and after a value, a lone letter is a unit, not a variable."""
    return re.sub(r"(?<![\w.(\\'])[a-zA-Z](?![\w.)]| ?=)", lambda match: _LETTERS.get(match[0], "units"), text)


def split_unit(text: str) -> tuple[str, str]:
    """The value, and its unit: `%`, a name from KNOWN, or "" for none or one that is not understood."""
    unit = ""
    for start in _WORD_START.finditer(text):
        tail = text[start.end() :]
        words = re.findall(r"[^\W\d_]+", tail.lower())
        is_word = words[0] in KNOWN or words[0] >= "\u4e00" or (start[0] and (len(words[0]) > 2 or words[0] == "sq"))
        if is_word and _TAIL.fullmatch(tail) and not _qualifies(words):
            text = text[: start.start()]
            if words[0] in SCALES:
                text = rf"{text.replace(',', '')}\cdot {SCALES[words[0]]}"
            unit = next((KNOWN[word] for word in words if word in KNOWN), "")
            break
    if (match := re.fullmatch(r"([^°%]+?) ?(%|° ?[CF]?)", text)) and not re.search("sin|cos|tan|cot|sec|csc", text):
        return match[1], "%" if match[2] == "%" else "degree"
    return text, unit


def split_letter_unit(text: str) -> tuple[str, str] | None:
    """`5 m` may be five metres, where `5m` is a product."""
    match = re.fullmatch(r"(.*[\d}]) ([mgshL])(?:\^\{[23]\}|/[sh](?:\^\{2\})?)?", text)
    return (match[1], _LETTERS[match[2]]) if match else None


def _qualifies(words: list[str]) -> bool:
    return any(word in _QUALIFIERS for word in (words[:-1] if words[1:] and words[-1] == "squared" else words))
