"""SymPy's values, taken apart and built again, for tests that compare them with their own.

SymPy runs any text that is given in place of an expression. So text crosses only as a name, and a class is only ever
given expressions.
"""

import re
import sys
from fractions import Fraction
from importlib import import_module
from typing import Any

from reward_server.verifiers.code.plain import Parts

_NAME = re.compile(r"[\w\\{}^]+")


def as_number(value: Any) -> Any:
    """Returns Python's own equal of a SymPy number or truth value; else the value."""
    sympy = sys.modules["sympy"]
    if isinstance(value, sympy.Rational):
        return int(value) if value.q == 1 else Fraction(value.p, value.q)
    if isinstance(value, sympy.Number):
        return float(value)
    return bool(value) if value is sympy.true or value is sympy.false else value


def take_apart(value: Any) -> Parts | None:
    """Returns None for a value that would not arrive as it is."""
    try:
        tree = _tree(value)
        return Parts("sympy", (tree,)) if build(tree) == value else None
    except Exception:
        return None


def _tree(value: Any) -> tuple[Any, ...]:
    sympy, kind = sys.modules["sympy"], type(value)
    if isinstance(value, sympy.MatrixBase):
        return "matrix", isinstance(value, sympy.Basic), value.rows, value.cols, *map(_tree, value)
    if isinstance(value, sympy.Rational):
        return "rational", value.p, value.q
    if isinstance(value, sympy.Float):
        return "float", *map(int, value._mpf_), value._prec
    if kind is sympy.Symbol:
        return "symbol", value.name, tuple(value.assumptions0.items())
    if isinstance(value, sympy.core.function.AppliedUndef):
        return "function", kind.__name__, *map(_tree, value.args)
    return "node", kind.__module__, kind.__name__, *map(_tree, value.args)


def build(tree: tuple[Any, ...]) -> Any:
    sympy = import_module("sympy")
    match tree:
        case "matrix", is_immutable, int(rows), int(columns), *entries:
            return (sympy.ImmutableMatrix if is_immutable else sympy.Matrix)(rows, columns, [*map(build, entries)])
        case "rational", int(numerator), int(denominator):
            return sympy.Rational(numerator, denominator)
        case "float", int(sign), int(mantissa), int(exponent), int(bits), int(precision):
            return sympy.Float((sign, mantissa, exponent, bits), precision=precision)
        case "symbol", str(name), assumptions if _NAME.fullmatch(name):
            return sympy.Symbol(name, **{fact: bool(holds) for fact, holds in assumptions})
        case "function", str(name), *arguments if _NAME.fullmatch(name):
            return sympy.Function(name)(*map(build, arguments))
        case "node", str(module), str(name), *arguments if module.startswith("sympy."):
            kind, operands = vars(sys.modules[module])[name], tuple(map(build, arguments))
            if issubclass(kind, sympy.Basic):
                node = kind(*operands)
                return node if type(node) is kind and node.args == operands else kind(*operands, evaluate=False)
    raise TypeError("not an expression")
