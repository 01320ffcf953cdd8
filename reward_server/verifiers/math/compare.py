"""Decides whether a parsed answer is mathematically the same as the reference."""

import contextlib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Self

import sympy

from reward_server.verifiers.math.notation import split_letter_unit
from reward_server.verifiers.math.structure import (
    Answer,
    Bracketed,
    Equation,
    Inequality,
    Matrix,
    Parts,
    Scalar,
    SetOperation,
    coordinates,
    is_name,
    parse_answer,
)
from reward_server.verifiers.math.values import (
    Unreadable,
    constant_ratio,
    equal_expressions,
    equal_numbers,
    evaluate_constant,
    is_number,
    parse_expression,
    parse_rational,
    variables,
)

# --- What the problem's wording says about the form of its answer

_ASKS_FOR_ROUNDING = re.compile(
    r"(?i)\bto the nearest|\bround(?:ed|ing)? (?:off|up|down|to|it|your|the (?:\w+ )?(?:answer|result))\b"
    r"|decimal (?:place|digit|point)|\d ?d\.?p\b|significant (?:fig|dig)|\bapproximate (?:value|the)|保留|精确到"
    r"|\bnearest (?:\d|cent|penny|ten|hundredth|thousandth)|(?:\d|one|two|three|four|five) decimals\b"
)
_ASKS_FOR_AN_AMOUNT = re.compile(r"(?i)\bhow (?:many|much|long|old|far|tall)\b(?! of\b)")
_MENTIONS_A_SHARE = re.compile(r"(?i)per ?cent|\brate\b|likel|probab|chance|fraction|\(\\?%\)|(?:in|many|a) \\?%")


@dataclass(frozen=True)
class Question:
    """What a problem's wording requires of the form of its answer."""

    rounded: bool = False  # the reference is a rounded value
    exact: bool = False  # it asks for the exact value
    amount: bool = False  # it asks how many or how much, which no percentage answers

    @classmethod
    def of(cls, prompt: str, reference: str, answer: str) -> Self:
        """Read the requirements from the prompt, searching only for those that matter to this reference and answer."""
        is_decimal = "." in reference
        return cls(
            rounded=is_decimal and (r"\approx" in reference or bool(_ASKS_FOR_ROUNDING.search(prompt))),
            exact=is_decimal and bool(re.search(r"(?i)\bexact (?:value|answer|decimal)", prompt)),
            amount="%" in answer and "%" not in reference and _asks_for_an_amount(prompt, reference),
        )


def _asks_for_an_amount(prompt: str, reference: str) -> bool:
    """Return True if the problem asks how many or how much, and not for a percentage or probability."""
    if re.search(r"\d [a-z]{3}", reference):  # 25 apples
        return True
    asked = list(_ASKS_FOR_AN_AMOUNT.finditer(prompt))
    if not asked:
        return False
    sentence_start = prompt.rfind(". ", 0, asked[-1].start()) + 1
    return not _MENTIONS_A_SHARE.search(prompt, sentence_start)


# --- Single values: numbers, expressions, words and times of day

_WORDS = re.compile(r"(?=.*[^\W\d_]{3}|no$|No$)[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_HAS_WORD = re.compile(r"(?<![\\a-zA-Z])[A-Za-z][a-z]{2,} \d|(?<![\\a-zA-Z])[A-Za-z][a-z]{4,}")
_CLOCK = re.compile(r"(?i)0?(\d{1,2}) ?: ?([0-5]\d) ?(?:([ap])\.? ?m\.?)?")
_IN_BASE = re.compile(r"\(?([\dA-F.]+)\)?_(\d+)")
_ALPHABET = "abcdefghijklmnopqrstuvwxyz"


def _is_words(text: str) -> bool:
    """Return True if the text is words, such as `east`, and not a product of variables, such as `xyz`."""
    return bool(_WORDS.fullmatch(text)) and "".join(sorted(text)) not in _ALPHABET


def _same_scalar(reference: Scalar, answer: Scalar, question: Question) -> bool:
    """Return True if a single value equals the reference, allowing for units, percentages and a rounded reference."""
    if answer.unit == "%" and question.amount:
        return False
    units = {reference.unit, answer.unit} - {""}
    if len(units) > 1:
        return units == {"degree", "radian"} and _same_value(_without_unit(reference), _without_unit(answer))
    if _same_value(reference.text, answer.text) or _rounds_to(reference.text, answer.text, question):
        return True
    if answer.unit == "%" and not _may_be_a_share(reference.text):
        return False
    if reference.unit != answer.unit and units & {"%", "degree"}:
        return _same_value(_without_unit(reference), _without_unit(answer))
    if re.fullmatch(r"\d+e[-+]\d", reference.text):  # not scientific notation, then, but Euler's number
        return _same_value(reference.text.replace("e", r"\cdot e"), answer.text)
    if not answer.unit and (with_unit := split_letter_unit(answer.text)):
        return _same_scalar(reference, Scalar(*with_unit), question)
    return False


def _may_be_a_share(reference: str) -> bool:
    """Return whether an answer such as 25% may be divided by 100 to match this reference.

    True if its size is at most 1, if it is a non-integer of size under 10, or if it is not a rational number.
    """
    value = parse_rational(reference)
    return value is None or abs(value) <= 1 or (value.denominator > 1 and abs(value) < 10)


def _without_unit(value: Scalar) -> str:
    """Return the value as LaTeX without its unit, with a percentage made a fraction and degrees made radians."""
    if value.unit == "%":
        return rf"\frac{{{value.text}}}{{100}}"
    if value.unit == "degree":
        return rf"\frac{{({value.text})\pi}}{{180}}"
    return value.text


def _same_value(reference: str, answer: str) -> bool:
    """Return True if two texts are the same number, words, time of day, numeral in a base, ratio or expression."""
    expected, given = parse_rational(reference), parse_rational(answer)
    if expected is not None and given is not None:
        return expected == given
    if _without_spaces(reference) == _without_spaces(answer):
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
        return len(expected_terms) == len(given_terms) and all(map(equal_expressions, expected_terms, given_terms))
    except Unreadable:
        return False


def _without_spaces(text: str) -> str:
    """Remove spaces, except between digits, where they separate two numbers."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _key_words(text: str) -> list[str]:
    """Return the words of the text in lower case, without articles."""
    return [word for word in re.split(r"[ -]", text.casefold()) if word not in ("a", "an", "the")]


def _minutes(clock: re.Match[str]) -> int:
    """Return a matched time of day as minutes after midnight."""
    hour = int(clock[1]) % 12 + 12 * (clock[3].lower() == "p") if clock[3] else int(clock[1])
    return 60 * hour + int(clock[2])


def _ratio_terms(text: str) -> list[sympy.Expr]:
    """Return the ratio `a:b:c` as the expressions [a/c, b/c]. Any other text gives one expression."""
    *terms, last = (term.strip() for term in re.split(":| to ", text))
    return [parse_expression(rf"\frac{{{term}}}{{{last}}}") for term in terms] or [parse_expression(last)]


def _rounds_to(reference: str, answer: str, question: Question) -> bool:
    """Return True if the reference is a rounded decimal, and the answer is a more exact value that rounds to it.

    The reference counts as rounded if `question` says so or it ends in "...". Failing that, it must look rounded, as
    0.333 does and 0.125 does not, and the answer must be a simple constant such as 1/3.
    """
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
        given = evaluate_constant(answer)
    except Unreadable:
        return False
    step = sympy.Rational(1, 10**places)
    if not given.is_real:
        return False
    if decimal[3] and 0 <= abs(given) - abs(sympy.Rational(expected)) < step and given * expected > 0:
        return True  # cut off, not rounded
    return bool(abs(given - sympy.Rational(expected)) < step / 2)


def _is_simple_constant(answer: str, places: int) -> bool:
    """Return True if the answer is a simple constant, such as 2/3, π or 1.41421.

    Such a value would hardly match the reference to `places` decimals by chance, whereas many fractions like 45/14 and
    decimals like 3.2149 lie that close to an exact 3.21.
    """
    largest_denominator = math.isqrt(10**places // 2)
    if not is_number(answer):
        try:
            value = evaluate_constant(answer)
        except Unreadable:
            return False
        return bool(value.q <= largest_denominator) if value.is_Rational else "." not in answer
    given, digits = abs(parse_rational(answer) or Fraction()), len(answer.partition(".")[2])
    if digits < places + 2:
        return False
    root = math.sqrt(round(given**2)) if given < 10 else 0  # larger roots lie too close together
    constants = (given.limit_denominator(largest_denominator), root, math.pi, math.e)
    return any(abs(given - Fraction(one)) < Fraction(1, 10 ** min(digits, 12)) for one in constants)


# --- Sets of real numbers, written as intervals, unions or inequalities

_OPERATIONS = {r"\cup": sympy.Union, r"\cap": sympy.Intersection, r"\setminus": sympy.Complement, "-": sympy.Complement}


def _is_region(answer: Answer) -> bool:
    """Return True if the answer has an inequality or a set operation.

    A bare `(1, 2)` does not count: it may be a point.
    """
    if isinstance(answer, Parts):
        return any(map(_is_region, answer.items))
    return isinstance(answer, Inequality | SetOperation)


def _same_region(reference: Answer, answer: Answer) -> bool:
    """Return True if two answers are the same set of real numbers.

    Raises Unreadable unless both are sets with constant ends, in at most one variable.
    """
    if len(_unknowns(reference) | _unknowns(answer)) > 1:
        raise Unreadable("more than one variable")
    first, second = _intervals(_to_set(reference)), _intervals(_to_set(answer))
    return len(first) == len(second) and all(
        a[2:] == b[2:] and equal_numbers(a[0], b[0]) and equal_numbers(a[1], b[1])
        for a, b in zip(first, second, strict=True)
    )


def _unknowns(answer: Answer) -> set[sympy.Symbol]:
    if isinstance(answer, Parts):
        return set().union(*map(_unknowns, answer.items))
    if isinstance(answer, Inequality):
        return set().union(*(variables(parse_expression(side)) for side in answer.sides))
    return set()


def _to_set(answer: Answer) -> sympy.Set:
    """Convert an answer to the SymPy set of real numbers that it describes. Raise Unreadable if it describes none."""
    match answer:
        case Bracketed((Scalar(low), Scalar(high)), brackets) if _real(low) <= _real(high):
            return sympy.Interval(_real(low), _real(high), brackets[0] == "(", brackets[1] == ")")
        case Inequality(sides, signs):
            return sympy.Intersection(*map(_solutions, sides, signs, sides[1:]))
        case SetOperation(operands, operators):
            region = _to_set(operands[0])
            for operator, operand in zip(operators, operands[1:], strict=True):
                region = _OPERATIONS[operator](region, _to_set(operand))
            return region
        case Parts(items, "set") if all(isinstance(item, Scalar) for item in items):
            return sympy.Union(*map(_to_set, items))
        case Parts(items, joiner):
            return _combine_sets(list(map(_to_set, items)), joiner)
        case Equation(left, right) if is_name(left):
            return _to_set(parse_answer(right))
        case Scalar(text):
            return sympy.FiniteSet(_real(text))
    raise Unreadable("not a set of real numbers")


def _real(text: str) -> sympy.Expr:
    """Return the value of a real constant, which may be infinite. Raise Unreadable for anything else."""
    value = evaluate_constant(text)
    if not value.is_extended_real:
        raise Unreadable("not a set of real numbers")
    return value


def _combine_sets(regions: list[sympy.Set], joiner: str) -> sympy.Set:
    """Return the intersection of listed sets if it is not empty (`x > 1, x < 5`), or else their union.

    Raises Unreadable for a hedge: sets that overlap and whose `joiner` is "or", a set that lies within all the others,
    or sets of which only some overlap.
    """
    common = sympy.Intersection(*regions)
    if not common.is_empty:
        if joiner == "or" or common in regions:
            raise Unreadable("the alternatives overlap")
        return common
    if not all((first & second).is_empty for first, second in itertools.combinations(regions, 2)):
        raise Unreadable("the alternatives overlap")
    return sympy.Union(*regions)


def _solutions(left: str, sign: str, right: str) -> sympy.Set:
    """Return the set of values that satisfy one inequality in a bare variable or its absolute value.

    Any other inequality raises Unreadable, as solving it would reward a response for repeating the problem.
    """
    unknown_first = bool(variables(parse_expression(left)))
    unknown, bound = (parse_expression(left), _real(right)) if unknown_first else (parse_expression(right), _real(left))
    is_absolute = isinstance(unknown, sympy.Abs) and unknown.args[0].is_Symbol
    if not (unknown.is_Symbol or is_absolute):
        raise Unreadable("not a set of real numbers")
    if sign == r"\ne":
        region = sympy.Interval(-sympy.oo, sympy.oo) - sympy.FiniteSet(bound)
    else:
        low, high = (-sympy.oo, bound) if unknown_first else (bound, sympy.oo)
        region = sympy.Interval(low, high, sign == "<", sign == "<")
    if not is_absolute:
        return region
    sizes = _intervals(region & sympy.Interval(0, sympy.oo))
    mirrored = [(-high, -low, high_open, low_open) for low, high, low_open, high_open in sizes]
    return sympy.Union(*(sympy.Interval(*piece) for piece in sizes + mirrored))


def _intervals(region: sympy.Set) -> list[tuple[sympy.Expr, sympy.Expr, bool, bool]]:
    """Return `(start, end, left open, right open)` for each interval or point of a set, from left to right."""
    pieces = []
    for part in region.args if isinstance(region, sympy.Union) else [region]:
        if isinstance(part, sympy.Interval):
            pieces.append((part.start, part.end, bool(part.left_open), bool(part.right_open)))
        elif isinstance(part, sympy.FiniteSet):
            pieces += [(point, point, False, False) for point in part]
        elif not part.is_empty:
            raise Unreadable("not a set of real numbers")
    return sorted(pieces, key=lambda piece: piece[0].evalf(30))


# --- Whole answers


@dataclass(frozen=True)
class Comparison:
    """Compares parsed answers with the reference, under what the question requires of their form."""

    question: Question = field(default_factory=Question)

    def same(self, reference: Answer, answer: Answer) -> bool:
        """Return True if `answer` is mathematically the same as `reference`."""
        if reference == answer:
            return True
        if _is_region(reference) or _is_region(answer):
            with contextlib.suppress(Unreadable):
                return _same_region(reference, answer)
        try:
            return self._same_shape(reference, answer)
        except Unreadable:
            return False

    def _same_shape(self, reference: Answer, answer: Answer) -> bool:
        """Compare two answers by the rule for their pair of structures, such as an equation and a value."""
        match reference, answer:
            case Scalar(), Scalar():
                return _same_scalar(reference, answer, self.question)
            case Equation(), Equation():
                return self._same_equation(reference, answer)
            case Equation(left, right), _ if is_name(left) or _names_a_quantity(left, right):
                return self.same(parse_answer(right), answer)
            case _, Equation(left, right) if _states_a_result(left, right):
                return self.same(reference, parse_answer(right))
            case Inequality(), Inequality():
                return _same_inequality(reference, answer)
            case (Bracketed() as ends, Inequality() as chain) | (Inequality() as chain, Bracketed() as ends):
                return self._same_bounds(ends, chain)
            case Parts(), Parts():
                return self._same_parts(reference, answer)
            case Parts((only,)), _:
                return self.same(only, answer)
            case _, Parts((only,)):
                return self.same(reference, only)
            case Bracketed(), Bracketed():
                ends_agree = reference.brackets == answer.brackets or len(reference.items) > 2
                return ends_agree and self._in_order(reference.items, answer.items)
            case Matrix(rows), Matrix(others) if not (_vector(reference) and _vector(answer)):
                return len(rows) == len(others) and all(map(self._in_order, rows, others))
            case Parts(), Bracketed() if not coordinates(reference):
                return False
        first, second = _vector(reference), _vector(answer)
        return bool(first) and self._in_order(first, second)

    def _in_order(self, expected: Sequence[Answer], given: Sequence[Answer]) -> bool:
        """Return True if two sequences of answers match item by item."""
        return len(expected) == len(given) and all(map(self.same, expected, given))

    def _same_bounds(self, interval: Bracketed, chain: Inequality) -> bool:
        """Return True if an interval such as `(a, b]` matches a chain such as `a < x ≤ b`, even with variable ends."""
        signs = tuple("<" if bracket in "()" else r"\le" for bracket in interval.brackets)
        ends = [parse_answer(side) for side in chain.sides[::2]]
        return signs == chain.signs and is_name(chain.sides[1]) and self._in_order(interval.items, ends)

    def _same_parts(self, reference: Parts, answer: Parts) -> bool:
        """Return True if two lists hold the same answers. Order matters only for unnamed coordinates."""
        if len(reference.items) != len(answer.items):
            return False
        if coordinates(reference) and answer.joiner == "or" and reference.joiner != "or":
            return False
        if coordinates(reference) and not coordinates(answer):
            return self._in_order(reference.items, answer.items)
        unmatched = list(answer.items)
        for expected in reference.items:
            if (found := next((given for given in unmatched if self.same(expected, given)), None)) is None:
                return False
            unmatched.remove(found)
        return True

    def _same_equation(self, reference: Equation, answer: Equation) -> bool:
        """Return True if two equations give one name the same value, or are multiples of each other."""
        solved = is_name(reference.left)
        is_named = solved or _names_a_quantity(reference.left, reference.right)
        if (
            is_named
            and _same_name(reference.left, answer.left)
            and self.same(parse_answer(reference.right), parse_answer(answer.right))
        ):
            return True
        expected, given = _difference(reference.left, reference.right), _difference(answer.left, answer.right)
        if solved and len(variables(expected)) == 1 and not is_name(answer.right):
            return False  # `2x = 10` is the problem, not the answer `x = 5`
        if constant_ratio(expected, given) is not None:
            return True
        return constant_ratio(expected.as_numer_denom()[0], given.as_numer_denom()[0]) is not None  # y = 1/x, xy = 1


def _states_a_result(left: str, right: str) -> bool:
    """Return True if the equation `left = right` presents `right` as the answer.

    It does if `left` is a name, words, unreadable or constant (`x = 5`, `2 + 3 = 5`), or has several variables and
    `right` is not 0 (`m + n = 5`). So `x^2 = 5` and `x + y = 0` do not.
    """
    if is_name(left) or re.search(
        r"[a-zA-Z]{3}|\b(?:ft|cm|km|kg|ml|lb|oz)\b", re.sub(r"\\(?:frac|cdot|sqrt)", "", left)
    ):
        return True
    try:
        unknowns = variables(parse_expression(left))
    except Unreadable:
        return True
    return not unknowns or (len(unknowns) > 1 and right != "0")


def _names_a_quantity(left: str, right: str) -> bool:
    """Return True if `left = right` gives the value of a quantity: `right` has no variable, as in `|PQ| = 5`.

    A `left` with x, y, z, r or rho is a curve instead, and a sum or difference equal to 0 is a condition.
    """
    letters, unknowns = (set(re.findall("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", side))) for side in (left, right))
    is_curve = letters & set("xyzr") or r"\rho" in left
    return not (unknowns or is_curve or (right == "0" and re.search("[-+]", left)))


def _same_name(first: str, second: str) -> bool:
    """Return True if two left-hand sides are equal but for spaces and the notation of a length, ratio or function.

    So `|AB|` matches `AB`, `a:b` matches `a/b`, and `y` matches any name that ends in `(x)`.
    """
    names = {re.sub(r"\|([A-Z]{2})\||\\overline\{([A-Z]{2})\}| ", r"\1\2", name) for name in (first, second)}
    names = {re.sub(r"\\frac\{(\w+)\}\{(\w+)\}", r"\1:\2", name).replace("/", ":") for name in names}
    return len(names) == 1 or ("y" in names and any(name.endswith("(x)") for name in names))


def _difference(left: str, right: str) -> sympy.Expr:
    return parse_expression(f"({left})-({right})")


def _same_inequality(reference: Inequality, answer: Inequality) -> bool:
    if reference.signs != answer.signs:
        return False
    expected, given = (map(_difference, each.sides, each.sides[1:]) for each in (reference, answer))
    ratios = map(constant_ratio, expected, given)
    return all(ratio is not None and (ratio.is_positive or reference.signs == (r"\ne",)) for ratio in ratios)


def _vector(answer: Answer) -> tuple[Answer, ...]:
    """Return the entries of an answer that can stand for a point or a vector, and () for any other."""
    match answer:
        case Bracketed(items, brackets) if brackets == "()" or len(items) > 2:
            return items
        case Matrix(rows) if len(rows) == 1 or all(len(row) == 1 for row in rows):
            return tuple(cell for row in rows for cell in row)
        case Parts(items, ","):
            return coordinates(answer) or items
    return ()
