"""Whether an answer says the same as the reference, shape by shape."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import sympy

from reward_server.verifiers.math.question import Question
from reward_server.verifiers.math.regions import is_region, same_region
from reward_server.verifiers.math.scalars import same_scalar
from reward_server.verifiers.math.structure import (
    Answer,
    Bracketed,
    Equation,
    Inequality,
    Matrix,
    Parts,
    Scalar,
    coordinates,
    is_name,
    read,
)
from reward_server.verifiers.math.values import Unreadable, constant_ratio, expression, variables


@dataclass(frozen=True)
class Comparison:
    question: Question = field(default_factory=Question)

    def same(self, reference: Answer, answer: Answer) -> bool:
        if reference == answer:
            return True
        if is_region(reference) or is_region(answer):
            with contextlib.suppress(Unreadable):
                return same_region(reference, answer)
        try:
            return self._same_shape(reference, answer)
        except Unreadable:
            return False

    def _same_shape(self, reference: Answer, answer: Answer) -> bool:
        match reference, answer:
            case Scalar(), Scalar():
                return same_scalar(reference, answer, self.question)
            case Equation(), Equation():
                return self._same_equation(reference, answer)
            case Equation(left, right), _ if is_name(left) or _names_a_quantity(left, right):
                return self.same(read(right), answer)
            case _, Equation(left, right) if _states_a_result(left, right):
                return self.same(reference, read(right))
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
        return len(expected) == len(given) and all(map(self.same, expected, given))

    def _same_bounds(self, interval: Bracketed, chain: Inequality) -> bool:
        """`(a, b]` and `a < x ≤ b`, where the ends are not constants."""
        signs = tuple("<" if bracket in "()" else r"\le" for bracket in interval.brackets)
        ends = [read(side) for side in chain.sides[::2]]
        return signs == chain.signs and is_name(chain.sides[1]) and self._in_order(interval.items, ends)

    def _same_parts(self, reference: Parts, answer: Parts) -> bool:
        if len(reference.items) != len(answer.items):
            return False
        if coordinates(reference) and answer.joiner == "or" != reference.joiner:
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
        solved = is_name(reference.left)
        is_named = solved or _names_a_quantity(reference.left, reference.right)
        if (
            is_named
            and _same_name(reference.left, answer.left)
            and self.same(read(reference.right), read(answer.right))
        ):
            return True
        expected, given = _difference(reference.left, reference.right), _difference(answer.left, answer.right)
        if solved and len(variables(expected)) == 1 and not is_name(answer.right):
            return False  # `2x = 10` is the problem, not the answer `x = 5`
        if constant_ratio(expected, given) is not None:
            return True
        return constant_ratio(expected.as_numer_denom()[0], given.as_numer_denom()[0]) is not None  # y = 1/x, xy = 1


def _states_a_result(left: str, right: str) -> bool:
    """`x = 5`, `m + n = 5` and `2 + 3 = 5` give 5 as the answer; `x^2 = 5` and `x + y = 0` do not."""
    if is_name(left) or re.search(
        r"[a-zA-Z]{3}|\b(?:ft|cm|km|kg|ml|lb|oz)\b", re.sub(r"\\(?:frac|cdot|sqrt)", "", left)
    ):
        return True
    try:
        unknowns = variables(expression(left))
    except Unreadable:
        return True
    return not unknowns or (len(unknowns) > 1 and right != "0")


def _names_a_quantity(left: str, right: str) -> bool:
    """`|PQ| = 5` and `m + n = 5` do. An equation in coordinates is a curve, and `2a + b = 0` a condition."""
    letters, unknowns = (set(re.findall("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", side))) for side in (left, right))
    is_curve = letters & set("xyzr") or r"\rho" in left
    return not (unknowns or is_curve or (right == "0" and re.search("[-+]", left)))


def _same_name(first: str, second: str) -> bool:
    """A length may have bars round it or over it, and a ratio may be a fraction."""
    names = {re.sub(r"\|([A-Z]{2})\||\\overline\{([A-Z]{2})\}| ", r"\1\2", name) for name in (first, second)}
    names = {re.sub(r"\\frac\{(\w+)\}\{(\w+)\}", r"\1:\2", name).replace("/", ":") for name in names}
    return len(names) == 1 or ("y" in names and any(name.endswith("(x)") for name in names))


def _difference(left: str, right: str) -> sympy.Expr:
    return expression(f"({left})-({right})")


def _same_inequality(reference: Inequality, answer: Inequality) -> bool:
    if reference.signs != answer.signs:
        return False
    expected, given = (map(_difference, each.sides, each.sides[1:]) for each in (reference, answer))
    ratios = map(constant_ratio, expected, given)
    return all(ratio is not None and (ratio.is_positive or reference.signs == (r"\ne",)) for ratio in ratios)


def _vector(answer: Answer) -> tuple[Answer, ...]:
    """The entries of anything that can stand for a point or a vector. Empty for the rest."""
    match answer:
        case Bracketed(items, brackets) if brackets == "()" or len(items) > 2:
            return items
        case Matrix(rows) if len(rows) == 1 or all(len(row) == 1 for row in rows):
            return tuple(cell for row in rows for cell in row)
        case Parts(items, ","):
            return coordinates(answer) or items
    return ()
