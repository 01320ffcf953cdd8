"""Parses and evaluates mathematical expressions, and decides whether two have the same value.

The LaTeX parser is latex2sympy2_extended. Rationals are compared exactly, and everything else to hundreds of digits at
fixed sample points, so that an approximation is not rewarded. Values too large to compute are refused.
"""

import random
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

_MAX_BITS = 2**18
_MAX_FACTORIAL = 20_000
_POINTS = 8
_INTEGER_NAMES = frozenset("jkmnN")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_SCRIPTED_FUNCTION = r"\\(?:log|ln|sin|cos|tan|cot|sec|csc|sum|prod)(?:[_^](?:\{[^{}]*\}|\w+))+"

_DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(rf"([-+]?) ?({_DECIMAL})(?:([eE][-+]?\d{{1,4}}))?", re.ASCII)
_FRACTION = re.compile(r"([-+]?) ?(?:(\d+) ?(?=\\)|(\d+) )?(?:\\frac\{(-?\d+)\}\{(\d+)\}|(\d+) ?/ ?(\d+))", re.ASCII)
_REPEATING = re.compile(r"(\d*)\.(\d*?)(?:\\(?:overline|bar|dot) ?\{?(\d+)\}?|\((\d+)\)|(\d{1,6}?)\5{2,} ?\.\.\.)")


class Unreadable(Exception):
    """Raised when a text is not an expression, or its value is undefined or too large to compute."""


def is_number(text: str) -> bool:
    """Return True if the text is a plain integer or decimal, perhaps with thousands separators or an exponent."""
    return bool(_NUMBER.fullmatch(text))


def parse_rational(text: str) -> Fraction | None:
    """Return the exact value of a plain number, fraction or mixed number, or None for any other text."""
    if match := _NUMBER.fullmatch(text):
        return Fraction(re.sub("[, ]", "", "".join(match.groups(""))))
    if match := _FRACTION.fullmatch(text):
        sign, whole, top, bottom = match[1], match[2] or match[3], match[4] or match[6], match[5] or match[7]
        if int(bottom) and not (whole and top.startswith("-")):
            return (int(whole or 0) + Fraction(int(top), int(bottom))) * (-1 if sign == "-" else 1)
    return None


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> sympy.Expr:
    """Parse LaTeX into a SymPy expression, unevaluated so that a huge value costs nothing.

    Raise Unreadable if it fails.
    """
    if (number := parse_rational(text)) is not None:
        return sympy.Rational(number)
    if re.search(r"\d +\d(?!\d* ?/)|[,=&]", re.sub(rf"{_SCRIPTED_FUNCTION}|\\m(?:ax|in)\(.*?\)", "", text)):
        raise Unreadable(text)
    try:
        parsed = latex2sympy(_rewrite_for_parser(text), normalization_config=None, conversion_config=_CONVERSION)
    except MemoryError:
        raise
    except Exception as error:  # the parser raises plain Exception
        raise Unreadable(text) from error
    if not isinstance(parsed, sympy.Expr) or parsed.is_Matrix:
        raise Unreadable(text)
    return parsed


def _rewrite_for_parser(text: str) -> str:
    """Rewrite LaTeX to avoid the parser's quirks: decimals become exact fractions, and special letters variables."""
    text = _REPEATING.sub(_repeating_decimal, text)
    text = re.sub(r"(?<![\d.^_])(\d+) ?\\frac\{(\d+)\}\{(\d+)\}", _mixed_number, text)
    text = re.sub(r"(?<![\d.^_])(\d+) (\d+)/(\d+)", _mixed_number, text)
    text = re.sub(r"(\d*)\.(\d+)", lambda match: rf"(\frac{{{match[1]}{match[2]}}}{{{10 ** len(match[2])}}})", text)
    text = re.sub(r"(\d+|\([^()]*\)) ?°", r"{\\frac{\1\\pi}{180}}", text)
    # d, I and T are variables, which the parser would take for a differential, the imaginary unit and a transpose.
    text = re.sub(r"\\[a-zA-Z]+|(?<!_)([dIT])(?!_)", lambda match: f"{{{match[1]}_0}}" if match[1] else match[0], text)
    text = re.sub(r"(?<![\d^_])(\d+) ?/ ?(\d+)(?= [a-zA-Z\\](?!dot))", r"\\frac{\1}{\2}", text)
    text = re.sub(r"([a-zA-Z])('+)", lambda match: f"{match[1]}_{{0{len(match[2])}}}", text)  # it ignores primes
    text = re.sub(r"(\d{1,3})!!", lambda match: f"({sympy.factorial2(int(match[1]))})", text)
    # The parser adds any two numbers that stand side by side, as if 2(3) were a mixed number.
    side_by_side = rf"{_SCRIPTED_FUNCTION}|([\d)}}](?= ?(?:[(\[]|\\frac|\\binom))|[\d)](?= ?\{{)|[)}}](?= ?\d))"
    text = re.sub(side_by_side, lambda match: rf"{match[1]}\cdot " if match[1] else match[0], text)
    return text.replace(r"\gamma", r"\Xi")


def _mixed_number(match: re.Match[str]) -> str:
    return rf"({match[1]}+\frac{{{match[2]}}}{{{match[3]}}})"


def _repeating_decimal(match: re.Match[str]) -> str:
    period = match[3] or match[4] or match[5]
    value = (int(f"0{match[1]}{match[2]}") + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(match[2])
    return rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"


def evaluate_constant(text: str) -> sympy.Expr:
    """Return the exact value of an expression. Raise Unreadable if it has variables or cannot be evaluated."""
    if variables(parsed := parse_expression(text)):
        raise Unreadable(text)
    return _evaluate(parsed, {})


def variables(parsed: sympy.Expr) -> set[sympy.Symbol]:
    """Return the expression's variables. `i` is not one: it is the imaginary unit."""
    return {symbol for symbol in parsed.free_symbols if symbol.name != "i"}


def equal_expressions(first: sympy.Expr, second: sympy.Expr) -> bool:
    """Return True if two expressions are equal at each of a few fixed pseudo-random values of their variables.

    Raises Unreadable if they are undefined or too large at nearly all of those.
    """
    if all(side.is_Pow and side.base.is_Integer and side.base > 1 for side in (first, second)):
        # Compare their logarithms, as the powers themselves may be too large.
        first, second = first.exp * sympy.log(first.base), second.exp * sympy.log(second.base)
    return first == second or all(equal_numbers(*pair) for pair in _values_at_samples(first, second))


def constant_ratio(first: sympy.Expr, second: sympy.Expr) -> sympy.Expr | None:
    """Return the non-zero constant c for which `first = c * second`, or None if there is none."""
    ratios = [a / b for a, b in _values_at_samples(first, second) if not equal_numbers(b, sympy.S.Zero)]
    if len(ratios) > 1 and not equal_numbers(ratios[0], sympy.S.Zero):
        return ratios[0] if all(equal_numbers(ratios[0], ratio) for ratio in ratios[1:]) else None
    return None


def equal_numbers(first: sympy.Expr, second: sympy.Expr) -> bool:
    """Return True if two constants are equal: exactly if rational, and otherwise to high precision."""
    if first == second:
        return True
    difference = first - second
    if difference.is_Rational or difference.has(sympy.oo, -sympy.oo, sympy.nan, sympy.zoo):
        return difference == 0
    # A real difference is the same at both precisions; rounding noise shrinks.
    coarse, fine = difference.evalf(20, maxn=200), difference.evalf(60, maxn=400)
    if not all(part.is_Number for value in (coarse, fine) for part in value.as_real_imag()):
        return False
    return bool(fine == 0 or (abs(fine) < 1e-40 and abs(coarse - fine) > abs(fine) / 1000))


def _values_at_samples(first: sympy.Expr, second: sympy.Expr) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """Yield both expressions' values at each sample point where both are real, or failing that, defined."""
    symbols = variables(first) | variables(second)
    for real_only in (True, False) if symbols else (False,):
        found = 0
        for index in range(_POINTS if symbols else 1):
            point = {symbol: _sample_value(symbol.name, index) for symbol in symbols}
            try:
                pair = _evaluate(first, point, real_only), _evaluate(second, point, real_only)
            except Unreadable:
                continue
            found += 1
            yield pair
        if found >= (2 if symbols else 1):
            return
    raise Unreadable("undefined, or too large")


@lru_cache(maxsize=1024)
def _sample_value(name: str, index: int) -> sympy.Rational:
    """Return a variable's fixed pseudo-random value at sample point `index`.

    Values are small and large, and some are negative, which tells |x| from x. Names such as `n` get odd and even
    integers.
    """
    draw = random.Random(f"{name} {index}")
    if name in _INTEGER_NAMES:
        return sympy.Integer(2 * draw.randint(3, 20) + (index if index < 2 else draw.randint(0, 1)))
    if index < 4:
        sign = 1
    elif index < 6:
        sign = -1
    else:
        sign = draw.choice((-1, 1))
    return sympy.Rational(sign * draw.randint(101, 997), (1009, 3, 211)[index % 3])


def _evaluate(node: sympy.Basic, point: dict[sympy.Symbol, sympy.Rational], real_only: bool = False) -> sympy.Expr:
    """Evaluate an expression at `point`, from the leaves up. Raise Unreadable if a step is too large or undefined."""
    if node.is_Symbol:
        return sympy.I if node.name == "i" else point.get(node, node)
    if node.is_Float:
        return sympy.Rational(str(node))
    if isinstance(node, sympy.Sum | sympy.Product | sympy.Limit):
        return node.doit().subs(point)
    args = [_evaluate(arg, point, real_only) for arg in node.args]
    if _too_large(node, args):
        raise Unreadable("too large")
    if node.is_Pow and args[1].is_Rational and args[1].q % 2 and args[0].is_negative:
        # An odd root of a negative number is the real one, where SymPy would take a complex one.
        return sympy.S.NegativeOne ** args[1].p * (-args[0]) ** args[1]
    if real_only and _leaves_the_reals(node, args):
        raise Unreadable("not real")
    value = node.func(*args) if args else node
    if value in (sympy.nan, sympy.zoo):
        raise Unreadable("undefined")
    return value


def _too_large(node: sympy.Basic, args: list[sympy.Expr]) -> bool:
    if isinstance(node, sympy.factorial | sympy.binomial | sympy.gamma | sympy.exp):
        return args[0].is_number and args[0].is_finite and abs(args[0].evalf()) > _MAX_FACTORIAL
    if not node.is_Pow or args[0] in (-1, 0, 1, sympy.I) or not args[1].is_number or not args[1].is_finite:
        return False
    bits = max((max(abs(part.p), part.q).bit_length() for part in args[0].atoms(sympy.Rational)), default=2)
    return bool(abs(args[1].evalf()) * bits > _MAX_BITS)


def _leaves_the_reals(node: sympy.Basic, args: list[sympy.Expr]) -> bool:
    """Return True if the node takes a root or a logarithm of a variable expression that is negative here."""
    is_root = node.is_Pow and not args[1].is_integer
    return bool((is_root or isinstance(node, sympy.log)) and node.args[0].free_symbols and args[0].is_negative)
