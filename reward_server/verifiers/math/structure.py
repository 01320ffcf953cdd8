"""Parses an answer into its structure: a list, a tuple, a matrix, a relation or a single value."""

import itertools
import re
from dataclasses import dataclass

from reward_server.verifiers.math.notation import ROW_BREAK, split_unit
from reward_server.verifiers.math.values import is_number


@dataclass(frozen=True)
class Scalar:
    """A single value, such as a number, an expression or a word, and its unit."""

    text: str
    unit: str = ""


@dataclass(frozen=True)
class Parts:
    """An unordered collection of answers: a list, alternatives or a set."""

    items: tuple["Answer", ...]
    joiner: str = ","  # "," or "or"; "set" inside braces


@dataclass(frozen=True)
class Bracketed:
    """An ordered tuple or an interval, with its opening and closing bracket."""

    items: tuple["Answer", ...]
    brackets: str = "()"


@dataclass(frozen=True)
class Matrix:
    rows: tuple[tuple["Answer", ...], ...]


@dataclass(frozen=True)
class Equation:
    left: str
    right: str


@dataclass(frozen=True)
class Inequality:
    r"""A chain of inequalities, such as `1 < x \le 2`."""

    sides: tuple[str, ...]
    signs: tuple[str, ...]  # each of <, \le, \ne: a chain written with > is reversed


@dataclass(frozen=True)
class SetOperation:
    """A chain of unions, intersections or differences of sets."""

    operands: tuple["Answer", ...]
    operators: tuple[str, ...]


Answer = Scalar | Parts | Bracketed | Matrix | Equation | Inequality | SetOperation

_REALS = SetOperation((Bracketed((Scalar(r"-\infty"), Scalar(r"\infty"))),), ())
_NOTHING = re.compile(r"(?i)\\emptyset|\\\{ ?\\\}|no (real )?(solution|root)s?|(the )?empty set|none")
_EVERYTHING = re.compile(r"\\mathbb ?\{?R\}?|(?i:(the set of )?all real( number| value)?s?( x)?)")
_MATRIX = re.compile(
    r"(.*?)[(\[]? ?\\begin\{([pbB]?matrix|smallmatrix|array)\}(?:\{[lcr| ]+\})?(.*)\\end\{\2\}"
    r" ?[)\]]?(?:\^\{?(T|\\top)\}?)?"
)
_LINES = re.compile(r"\\begin\{(cases|aligned|align\*?)\}(.*)\\end\{\1\}")
_BRACKET = r"\\begin\{\w+\}|\\end\{\w+\}|[(\[{)\]}]"
_NAME = re.compile(r"(?:\\?[a-zA-Z]++ ?)+(?:\{\w+\})?(?:_\w+|_\{.*\})?(?:'|\^\{-1\})?(?: ?\([\w, ]+\))?")
_FLIPPED = {">": "<", r"\ge": r"\le"}
_MAX_SIGNS = 3


def is_name(text: str) -> bool:
    r"""Return True if the text is only letters or commands, with any subscript, prime or arguments, as in `a_1`.

    `f(x)`, `\angle ABC` and `area` are names. Text that starts with `\pi`, `\sqrt` or a common function is not.
    """
    return bool(_NAME.fullmatch(text)) and not re.match(r"\\(?:pi|sqrt|sin|cos|tan|ln|log)\b", text)


def parse_answer(text: str) -> Answer:
    """Parse a text that has been through `normalize` into an Answer."""
    text = text.strip(" ")
    if is_number(text):
        return Scalar(text)
    if _NOTHING.fullmatch(text):
        return Parts((), "set")
    if _EVERYTHING.fullmatch(text):
        return _REALS
    if lines := _LINES.fullmatch(text):
        return parse_answer(lines[2].replace("&", "").strip(f" {ROW_BREAK}").replace(ROW_BREAK, ","))
    return (
        _parse_list(text)
        or _parse_plus_minus(text)
        or _parse_relation(text)
        or _parse_set_operation(text)
        or _parse_bracketed(text)
        or _parse_scalar(text)
    )


def coordinates(parts: Parts) -> tuple[Answer, ...]:
    """Return the right-hand sides of assignments such as `x = 1, y = 2`, sorted by the variables' names.

    Returns () unless each part assigns a different variable. Subscripts are ignored, so `x_1` and `x_2` are the same.
    """
    equations = [item for item in parts.items if isinstance(item, Equation) and is_name(item.left)]
    named = {equation.left.partition("_")[0]: equation.right for equation in equations}
    return tuple(parse_answer(named[name]) for name in sorted(named)) if len(named) == len(parts.items) else ()


def _split_outside_brackets(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Split the text at the pattern `separator`, outside all brackets. Return the pieces and the separators."""
    pieces, found, depth, start = [], [], 0, 0
    for match in re.finditer(f"(?P<bracket>{_BRACKET})|{separator}", text):
        if match["bracket"]:
            depth += 1 if match[0] in "([{" or match[0].startswith(r"\begin") else -1
        elif depth == 0:
            pieces.append(text[start : match.start()].strip(" "))
            found.append(match[0].strip(" ,"))
            start = match.end()
    return [*pieces, text[start:].strip(" ")], found


def _flatten(pieces: list[str], joiner: str) -> Parts:
    """Parse each piece and collect them in one Parts, merging nested lists but not nested sets."""
    items: list[Answer] = []
    for item in map(parse_answer, pieces):
        if isinstance(item, Parts) and (point := coordinates(item)):
            item = Bracketed(point)
        items += item.items if isinstance(item, Parts) and item.joiner != "set" else [item]
    return Parts(tuple(items), joiner)


def _parse_list(text: str) -> Answer | None:
    """Parse answers separated by "or", "and", commas or semicolons. Return None if there is only one."""
    # Outside brackets, 1,200 is one number, unless it stands in a list written without spaces, such as 1,200,3.
    text = re.sub(r"(?<![\d,.(\[{])[1-9]\d{0,2}(,\d{3})+(?![\d)\]]|,\d|\\\})", lambda m: m[0].replace(",", ""), text)
    for joiner, separator in (("or", r",? ?\bor\b"), (",", r",? ?\band\b|[,;]")):
        first, *rest = _split_outside_brackets(text.removeprefix("either "), separator)[0]
        if rest and (excluded := re.match(r"[a-z] ?\\ne ", first)):  # x ≠ 0, 1
            rest = [
                piece if r"\ne" in piece or re.search("[<>]|\\\\[lg]e", piece) else excluded[0] + piece
                for piece in rest
            ]
        if rest:
            return _flatten([first, *rest], joiner)
    return None


def _parse_plus_minus(text: str) -> Answer | None:
    r"""Expand `\pm` and `\mp` into alternatives. Return None if there are none, or too many."""
    first, *pieces = re.split(r"\\(?:pm|mp)(?![a-z])", text)
    if not pieces or len(pieces) > _MAX_SIGNS or r"\{" in text:
        return None
    signs = re.findall(r"\\(pm|mp)(?![a-z])", text)
    if "mp" in signs:  # then the signs move together
        choices = [tuple("+" if sign == positive else "-" for sign in signs) for positive in ("pm", "mp")]
    else:
        choices = list(itertools.product("+-", repeat=len(signs)))
    return _flatten([first + "".join(map(str.__add__, choice, pieces)) for choice in choices], "or")


def _parse_relation(text: str) -> Answer | None:
    r"""Parse an equation or an inequality. Return None if the text has no relation sign outside brackets.

    An approximation gives only its value, the exact one if it has both, and `x \in S` gives only S.
    """
    sides, signs = _split_outside_brackets(text, r"[=<>]|\\(?:le|ge|ne|in|approx)(?![a-z])")
    if not signs:
        return None
    if r"\approx" in signs:  # the exact side, if there is one
        at = signs.index(r"\approx")
        left, right = sides[at : at + 2]
        is_approximation = is_number(left) and "." in left and not is_number(right)
        return parse_answer(right if not left or is_name(left) or is_approximation else left)
    if signs == [r"\in"] or (signs == ["="] and not sides[0]):
        return parse_answer(sides[1])
    if set(signs) == {"="}:
        names, values = parse_answer(sides[0]), parse_answer(sides[-1])
        if isinstance(names, Bracketed) and isinstance(values, Bracketed) and len(names.items) == len(values.items):
            pairs = zip(
                _split_outside_brackets(sides[0][1:-1], ",")[0],
                _split_outside_brackets(sides[-1][1:-1], ",")[0],
                strict=True,
            )
            return Parts(tuple(Equation(name, value) for name, value in pairs))
        return Equation(sides[0], sides[-1])
    if set(signs) <= set(_FLIPPED):
        return Inequality(tuple(reversed(sides)), tuple(_FLIPPED[sign] for sign in reversed(signs)))
    if set(signs) <= {"<", r"\le"} or signs == [r"\ne"]:
        return Inequality(tuple(sides), tuple(signs))
    return Scalar(text)


def _parse_set_operation(text: str) -> Answer | None:
    operands, operators = _split_outside_brackets(text, r"\\(?:cup|cap|setminus)(?![a-z])|-(?= ?\\\{)")
    return SetOperation(tuple(map(parse_answer, operands)), tuple(operators)) if operators else None


def _parse_bracketed(text: str) -> Answer | None:
    """Parse a matrix, set, tuple or interval. Return None unless the whole text is in brackets."""
    text = re.sub(r"^[A-BD-Z] ?(?=\(.*,)|(?<=[)\]])\^\{?T\}?$", "", text) if r"\begin" not in text else text  # P(1, 2)
    if (matrix := _MATRIX.fullmatch(text)) and r"\begin" not in matrix[3]:
        factor = {"": "", "-": r"(-1)\cdot "}.get(matrix[1].strip(), rf"({matrix[1]})\cdot ")
        cells = [row.split("&") for row in matrix[3].split(ROW_BREAK) if row.strip()]
        rows = tuple(tuple(parse_answer(f"{factor}({cell})" if factor else cell) for cell in row) for row in cells)
        return Matrix(tuple(zip(*rows, strict=False)) if matrix[4] else rows)
    if not (match := re.fullmatch(r"(\\?\{|[(\[])(.*?)(\\?\}|[)\]])", text)) or not _is_balanced(match[2]):
        return None
    if builder := re.fullmatch(r" ?[a-z] ?(?:\\in ?\\mathbb\{R\})? ?[|:](.+)", match[2]):
        return parse_answer(builder[1])
    pieces = _split_outside_brackets(match[2], "[,;]")[0]
    if match[1] == r"\{" or (match[1] == "{" and len(pieces) > 1):
        return _flatten(pieces, "set")
    if len(pieces) == 1:
        return parse_answer(pieces[0])
    items = tuple(map(parse_answer, pieces))
    if match[1] == "[" and all(isinstance(item, Bracketed) and item.brackets == "[]" for item in items):
        return Matrix(tuple(item.items for item in items if isinstance(item, Bracketed)))
    return Bracketed(items, match[1] + match[3])


def _is_balanced(text: str) -> bool:
    depths = list(itertools.accumulate(1 if mark in "([{" else -1 for mark in re.findall(r"[(\[{)\]}]", text)))
    return not depths or (min(depths) >= 0 and depths[-1] == 0)


def _parse_scalar(text: str) -> Scalar:
    value, unit = split_unit(re.sub(r"^(?:about|approximately|exactly) ", "", text))
    return Scalar(re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", value), unit)
