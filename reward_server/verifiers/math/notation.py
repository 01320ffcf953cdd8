"""Rewrites the many ways to write mathematics in one LaTeX spelling, and separates values from their units."""

import re
import unicodedata
from collections.abc import Callable

# --- Units: separating a value from the unit written after it

SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
OTHER_SCRIPTS = "\u0400-\u1dff\u3040-\ud7af"  # Cyrillic to Hangul, with their vowel signs, which `\w` leaves out
_OTHER_SCALES = {"万|萬|만": 10**4, "亿|億|억": 10**8, "тыс": 10**3, "миллион|млн": 10**6, "миллиард|млрд": 10**9}
SCALES |= {word: scale for words, scale in _OTHER_SCALES.items() for word in words.split("|")}
# Each spelling of a unit, singular or plural, mapped to its first spelling here.
UNIT_NAMES = {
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
        "mph",
    )
    for word in spellings.split()
    for spelling in (word, f"{word}s")
}
_UNIT_LETTERS = {"m": "meter", "g": "gram", "s": "second", "h": "hour", "L": "liter"}
_SHORT_WORDS = ("am", "pm", "st", "nd", "rd", "th", "or", "to", "if", "is", "no", "pi")
# After a value these words change the claim, so they are never a unit.
_QUALIFIERS = {"or", "not", "no", "maybe", "perhaps", "least", "most", "plus", "minus", "squared", "cubed", "factorial"}
_UNIT_WORD = r"[^\W\d_]+\.?(?: ?\^\{-?\d\})?"
_UNIT_WORDS = re.compile(rf"{_UNIT_WORD}(?:(?: ?(?:/|\\cdot) ?|[ -]){_UNIT_WORD})*")
_PRONOUNCEABLE = re.compile(r"sq$|(?=.{3}).*[aeiou]")
_WORD_START = re.compile(r"(?<=[\d})|!°]) ?(?=[^\W\d_]{2})|(?<=\\pi) (?=[^\W\d_]{2})")
_OTHER_SCRIPT_UNIT = re.compile(rf"(.*(?:[\d}})|!°%]|\\pi)) ?([{OTHER_SCRIPTS}](?:[{OTHER_SCRIPTS} ./]|\^\{{\d\}})*)")
_OTHER_QUALIFIERS = re.compile(r"以[上下内]|이[상하]|\b(?:не|более|менее|больше|меньше)\b")


def _spell_out_units(text: str) -> str:
    r"""Replace the unit symbols in the `\text{}` after a value by words, so that they are not read as variables."""

    def name(match: re.Match[str]) -> str:
        return match[0] if match[0].lower() in (*UNIT_NAMES, *_SHORT_WORDS) else _UNIT_LETTERS.get(match[0], "units")

    text = re.sub(r"^\s*\(([a-z ]{3,})\)\s*$", r"\1", text)
    return re.sub(r"(?<![\w.(\\'])(?:[a-zA-Z]{1,2}|[b-df-hj-np-tv-xz]{3})(?![\w)]|\.\w| ?=)", name, text)


def split_unit(text: str) -> tuple[str, str]:
    """Split a text such as `5 km` into its value and its unit. A scale word such as "million" multiplies the value.

    The unit is `%`, a modulus such as `mod 7`, a name from UNIT_NAMES, or "" if there is none or it is unknown.
    """
    if residue := re.fullmatch(r"(.+) (mod \w+)", text):
        return residue[1], residue[2]
    if (other := _OTHER_SCRIPT_UNIT.fullmatch(text)) and not _OTHER_QUALIFIERS.search(other[2]):
        scale = next((scale for word, scale in SCALES.items() if other[2].startswith(word)), None)
        text = rf"{other[1].replace(',', '')}\cdot {scale}" if scale else other[1]
    unit = ""
    for start in _WORD_START.finditer(text):
        tail = text[start.end() :]
        words = re.findall(r"[^\W\d_]+", tail.lower())
        is_word = words[0] in UNIT_NAMES or (start[0] and _PRONOUNCEABLE.match(words[0]))
        if is_word and _UNIT_WORDS.fullmatch(tail) and not _has_qualifier(words):
            text = text[: start.start()]
            if words[0] in SCALES:
                text = rf"{text.replace(',', '')}\cdot {SCALES[words[0]]}"
            unit = next((UNIT_NAMES[word] for word in words if word in UNIT_NAMES), "")
            break
    if (match := re.fullmatch(r"([^°%]+?) ?(%|° ?[CF]?)", text)) and not re.search("sin|cos|tan|cot|sec|csc", text):
        return match[1], "%" if match[2] == "%" else "degree"
    return text, unit


def split_letter_unit(text: str) -> tuple[str, str] | None:
    """Split a text such as `5 m` into its value and the unit's name, or return None. `5m` is a product."""
    match = re.fullmatch(r"(.*[\d}]) ([mgshL])(?:\^\{[23]\}|/[sh](?:\^\{2\})?)?", text)
    return (match[1], _UNIT_LETTERS[match[2]]) if match else None


def _has_qualifier(words: list[str]) -> bool:
    """Return True if the words after a value change its meaning, as "or more" does, and so are not a unit."""
    return any(word in _QUALIFIERS for word in (words[:-1] if words[1:] and words[-1] == "squared" else words))


# --- Normalization

ROW_BREAK = "\x1e"  # stands for the `\\` between the rows of a matrix
FUNCTIONS = "sqrt|cbrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp|abs"
TEXT_COMMANDS = "text(?:bf|it|rm|normal|sf|tt|up)?|mbox|mathrm|operatorname"

_CHARACTERS = str.maketrans(
    dict.fromkeys("−–—‐", "-")
    | dict.fromkeys("×·⋅∙", r"\cdot ")
    | dict.fromkeys("€£¥₹\u200b", "")
    | dict.fromkeys("~\n\t\r\xa0\u2009\u202f" + ROW_BREAK, " ")
    | dict(zip("，；（）：＝⁄", ",;():=/", strict=True))
    | {"÷": "/", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "∓": r"\mp "}
    | {"∞": r"\infty ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "∅": r"\emptyset ", "ℝ": r"\mathbb{R}"}
    | {"π": r"\pi ", "θ": r"\theta ", "α": r"\alpha ", "β": r"\beta ", "λ": r"\lambda ", "√": r"\sqrt "}
    | {"∛": r"\sqrt[3]", "⟨": "(", "⟩": ")", "…": "...", "º": "°", "¢": " cents", "Ω": " ohms"}
)
_SEPARATORS = str.maketrans("\u066b\u066c\u060c、", ".,,,")  # Arabic and Chinese
_OR = re.compile(r"或者?|または|又は|또는|혹은|หรือ|(?<![^\s{])(?:или|либо|або|أو|یا|या|বা|অথবা|hoặc)(?![^\s}])")
_AND = re.compile(r"(?<=[\d\s{}$])(?:[和与及と]|и|و|और|এবং|그리고|và)(?=[\d\s{}$\\a-z-])")
_LATIN_JOINERS = dict.fromkeys(("ou", "oder", "o", "oppure"), " or ") | dict.fromkeys(("et", "und", "y"), " and ")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ", "0123456789-+n")
_SYNONYMS = {
    synonym: spelling
    for spelling, synonyms in {
        "": "left right big Big bigg Bigg bigl bigr Bigl Bigr biggl biggr displaystyle textstyle bf rm euro pounds",
        " ": "quad qquad middle small large Large",
        r"\frac": "dfrac tfrac cfrac nicefrac",
        r"\binom": "dbinom tbinom",
        r"\cdot ": "times ast",
        "/": "div",
        "=": "equiv",
        r"\log": "lg",
        r"\le ": "leq leqslant",
        r"\ge ": "geq geqslant",
        r"\ne ": "neq",
        "<": "lt",
        ">": "gt",
        "(": "langle",
        ")": "rangle",
        r"\{": "lbrace",
        r"\}": "rbrace",
        "|": "lvert rvert vert mid",
        r"\emptyset": "varnothing",
        r"\setminus": "backslash",
        "...": "ldots dots cdots",
        "°": "degree",
        " or ": "lor vee",
        " and ": "land wedge",
    }.items()
    for synonym in synonyms.split()
}
_ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_SMALL = {word: value for value, word in enumerate(f"{_ONES} seventeen eighteen nineteen".split())}
_TENS = dict(
    zip(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], range(20, 99, 10), strict=True)
)
NUMBER_WORD = rf"(?:(?:{'|'.join(_TENS)})(?:[- ](?:{'|'.join(list(_SMALL)[1:10])}))?|{'|'.join(_SMALL)})\b"

_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_ROUND_GROUP = r"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"
_TOKEN = r"(\\[a-zA-Z]+|[0-9a-zA-Z])"


def number_from_words(words: str) -> str:
    """Convert an English number below 100, such as "twenty-one", to digits."""
    return str(sum((_SMALL | _TENS)[word] for word in re.split("[- ]", words.lower())))


def translate_digits_and_joiners(text: str) -> str:
    """Replace other scripts' digits and separators by ASCII ones, and their "or" and "and" by the English words."""
    if text.isascii():
        return text
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text.translate(_SEPARATORS))
    return _AND.sub(" and ", _OR.sub(" or ", text))


def _unwrap_text(match: re.Match[str]) -> str:
    r"""Return the content of a matched `\text{...}`, with unit symbols spelled out if it follows a value."""
    content = match[1]
    if content.strip() in ("e", "i") or re.fullmatch(r"[\d.,]+", content):
        return content
    if content.strip() in _LATIN_JOINERS and content.endswith(" "):
        return _LATIN_JOINERS[content.strip()]
    follows_value = re.search(r"[\d}/]\s*$|\\pi\s*$", match.string[: match.start()])
    return f" {_spell_out_units(content) if follows_value else content} "


def _vulgar_fraction(match: re.Match[str]) -> str:
    """Return a matched character such as ½ as a LaTeX fraction."""
    return r"\frac{%s}{%s}" % tuple(unicodedata.normalize("NFKC", match[0]).split("⁄"))  # noqa: UP031


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Delimiters, spacing and fonts.
    (r"\\\\(?:\[\d+\w*\])?", ROW_BREAK),
    (r"\\(?:left|right)\.|\\[()\[\]$]|\$", ""),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|\\ ) *(?=\d{3}(?!\d))", ""),
    (r"\{,\}(?=\d)", "."),
    (r"\\!|\\hspace\{[^{}]*\}|\\(?:text)?color\{\w+\}", ""),
    (r"(?<=\d) *\\q?quad *(?=-?\d)", ", "),
    (r"(?<=\d)(?:\\[,; ]| )+\\Omega\b|\\mu ?(?=\\text|\\mathrm)", ""),
    (r"\\[,;: ]", " "),
    (r"\\([a-zA-Z]+)", lambda match: _SYNONYMS.get(match[1], match[0])),
    (rf"\\(?:boxed|fbox|mathbf|mathit|mathsf|boldsymbol|bm|underline)\s*{_GROUP}", r"\1"),
    (rf"\\(?:{TEXT_COMMANDS})\s*{_GROUP}", _unwrap_text),
    (r"(?<=[\w)])\s?\*\*\s?(?=[\w(-])", "^"),
    (r"\*\*|`", ""),
    (r"\^\s*(?:\\circ|\{\s*(?:\\circ|°)\s*\}|°)", "°"),
    (r"\\%|\s*\bper ?cent\b", "%"),
    (r"(?<=\d)\s*\^\{?\s*(?:st|nd|rd|th)\s*\}?|(?<=\d) ?(?:st|nd|rd|th)\b", ""),
    (rf"(?i)^\s*(?:(?:the )?(?:final )?answer(?: is|:)|[{OTHER_SCRIPTS}]{{2,}} ?:|答案[是为]|usd|rs\b\.?)\s*", ""),
    # Remarks after the value.
    (r"\( *\\approx[^()]*\)\s*$|,? *(?:for|where|,) *[kmn] *\\in *\\mathbb ?\{?Z\}?\s*$", ""),
    (r"\\pmod *\{?(\w+)\}?|\( *\\?mod +(\w+) *\)|\\b?mod +(\w+)$", r" mod \1\2\3"),
    (r" *\(? *(?:in )?base (\d+) *\)?\s*$", r"_\1"),
    (rf"_ *\{{ *({NUMBER_WORD}) *\}}", lambda match: f"_{number_from_words(match[1])}"),
    # Plain text.
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}"),
    (r"[₀-₉]+", lambda match: f"_{{{unicodedata.normalize('NFKC', match[0])}}}"),
    (r"[¼-¾⅐-⅞]", _vulgar_fraction),
    (rf"(?i)^\s*({NUMBER_WORD})(?= *(?:[a-z]+s)?\.?\s*$)", lambda match: number_from_words(match[1])),
    (r"(?i)^\s*(?:negative|minus)\s+", "-"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"!=(?=\s*[-\d])(?<=[a-z ]!=)", r"\\ne "),
    (r"\+/-", r"\\pm "),
    (r"(?<=[)\]])\s*U\s*(?=[(\[])", r"\\cup "),
    (r"(?<![\\a-zA-Z])(?:[iI]nfinity|inf|oo)\b", r"\\infty "),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS}|pi)(?![a-zA-Z])", r"\\\1"),
    (r"\*|(?<=\d)(?: [xX] |x)(?=\.?\d)|(?<=\d) (?:times|multiplied by) ", r"\\cdot "),
    (r"(?<=\d) plus ", "+"),
    (r"(?<=\d) minus ", "-"),
    (r"(?<=\d) divided by ", "/"),
    (r"(?<![\\a-zA-Z])\\?log(\d+)\(", r"\\log_{\1}("),
    (r"\bC\((\d+), *(\d+)\)", r"\\binom{\1}{\2}"),
    (r"\\dot *\{?(\d)\}?(\d*)\\dot *\{?(\d)\}?", r"\\overline{\1\2\3}"),
    (r"(\d+)° *(\d+)'", r"(\1+\2/60)°"),
    (r"\\cbrt", r"\\sqrt[3]"),
    (rf"\\abs\s*{_ROUND_GROUP}", r"|\1|"),
    (rf"(\\sqrt(?:\[\w+\])?|\^)\s*{_ROUND_GROUP}", r"\1{\2}"),
    # Arguments without braces.
    (r"(\\sqrt(?:\[\w+\])?)\s*(\d+(?:\.\d+)?|\\pi|[a-zA-Z])", r"\1{\2}"),
    (r"\^\s*(-?\d+(?:\.\d+)?|-[a-zA-Z])", r"^{\1}"),
    (rf"(\^|\\frac)\s*(\\frac{_GROUP}{_GROUP}|\\sqrt{_GROUP})", r"\1{\2}"),
    (rf"(\\frac|\\binom)\s*{_TOKEN}", r"\1{\2}"),
    (rf"(\\frac|\\binom)\s*{_GROUP}\s*{_TOKEN}", r"\1{\2}{\3}"),
    (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
    (r"_\s*\{\s*(\w+)\s*\}", r"_\1"),
    (r" +", " "),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]
_MAX_NESTING = 4


def normalize(text: str) -> str:
    """Rewrite an answer in one canonical LaTeX spelling, without delimiters, fonts or trailing punctuation."""
    text = translate_digits_and_joiners(text).translate(_CHARACTERS)
    for pattern, replacement in _COMPILED:
        for _ in range(_MAX_NESTING):  # a rule that unwraps a group meets the groups inside it on the next round
            text, before = pattern.sub(replacement, text), text
            if text == before:
                break
    return re.sub(r"(?<!\.)[.,;]$", "", text.strip(" ")).strip(" ")
