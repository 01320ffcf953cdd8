"""Proxies for objects that stay in the other process, and the operations that can be requested through them.

Both processes run this code. One of the operations converts a program's object to a plain value, which lets the tests
compare it without trusting its `__eq__`.
"""

import copy
import math
import operator
import pickle
from collections.abc import Callable, Mapping, Set
from fractions import Fraction
from io import BytesIO
from numbers import Number
from pkgutil import resolve_name
from typing import Any

from reward_server.verifiers.code.values import attributes, decompose_immutable

KINDS: dict[str, Any] = {
    "float": float,
    "number": Number,
    "text": str,
    "bytes": bytes | bytearray,
    "mapping": Mapping,
    "set": Set,
    "sequence": list | tuple,
}
_AS_BASE: dict[type, Callable[[Any], Any]] = {int: int.__int__, float: float.__float__, str: str.__str__}
_CONVERTERS: dict[str, type] = {"float": float, "text": str, "bytes": bytes, "mapping": dict, "set": set}


def kind_of(expected: Any) -> str:
    """Return the key in KINDS that describes a value, such as "number" or "text", or else "any"."""
    return next((name for name, kind in KINDS.items() if isinstance(expected, kind)), "any")


def fingerprint(value: Any) -> bytes:
    """Return a pickle of the value, to compare two objects of a library's class across processes.

    It is never loaded.
    """
    pickler = pickle.Pickler(file := BytesIO())
    pickler.fast = True  # no memo, which would tell equal strings from identical ones
    pickler.dump(value)
    return file.getvalue()


def plain_view(value: Any, kind: str, method: str) -> Any:
    """Convert one of the program's objects to a plain value of the given `kind`, a key of KINDS or "any".

    Falls back on the object's first attribute of that kind. Raises TypeError if there is none, or if the object's class
    does not define the special `method` that the tests are using.

    This runs in the program's process, which learns only the kind of value that the tests expect. The program could
    have returned the result in the first place, so the tests may safely compare it with anything.
    """
    if getattr(type(value), method, None) is getattr(object, method, None):
        raise TypeError(f"{type(value).__name__} has no {method}")
    for base, convert in _AS_BASE.items():
        if isinstance(value, base):
            return convert(value)
    if parts := decompose_immutable(value):
        return parts
    try:
        return _converted(value, kind)
    except TypeError:
        if kind == "any":
            raise
    state = [*attributes(value).values()]
    held = [item for item in state if isinstance(item, KINDS["number" if kind == "float" else kind])]
    if held:
        return held[0]
    if state and kind == "sequence":
        return state
    raise TypeError(f"{type(value).__name__} stands for no {kind}")


def _converted(value: Any, kind: str) -> Any:
    """Convert an object to a plain value of this `kind` with `float`, `str`, `list` or the like, or raise TypeError."""
    if kind == "any":
        if hasattr(value, "keys"):
            kind = "mapping"
        elif hasattr(value, "__len__"):
            kind = "sequence"
        else:
            kind = "number"
    if kind == "text" and type(value).__str__ is object.__str__:
        raise TypeError("it has no text of its own")
    if kind == "number":
        return _number(value)
    return _CONVERTERS.get(kind, list)(value)


def _number(value: Any) -> Any:
    """Convert an object to an int, Fraction, float or complex: the most exact that it supports."""
    if hasattr(value, "__index__"):
        return operator.index(value)
    if hasattr(value, "numerator") and hasattr(value, "denominator"):
        return Fraction(value.numerator, value.denominator)
    if not (hasattr(value, "__float__") or hasattr(value, "__complex__")):
        return int(value)
    number = complex(value)
    if number.imag:
        return number
    return int(value) if number.real.is_integer() and hasattr(value, "__int__") else number.real


async def _anext(iterator: Any) -> Any:
    return await anext(iterator)


def _by_name(*functions: Any) -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for function in functions}


# The operations that can be requested, by name. Most are a special method's name without its underscores.
PROTOCOLS: dict[str, Callable[..., Any]] = {  # the program may request these of the tests too
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, kind, error: manager.__exit__(kind, error, None),
    **_by_name(bool, str, repr, len, iter, next, reversed),
    **_by_name(operator.call, operator.getitem, operator.setitem, operator.delitem, operator.contains),
}
ORDER = _by_name(operator.lt, operator.le, operator.gt, operator.ge)
_INFIX = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
BINARY = {name: getattr(operator, f"__{name}__") for name in _INFIX} | _by_name(pow, divmod)
IN_PLACE = {f"i{name}": getattr(operator, f"__i{name}__") for name in _INFIX}
UNARY = _by_name(operator.neg, operator.pos, operator.invert, abs, round, math.trunc, math.floor, math.ceil)
CONVERSIONS = _by_name(int, float, complex, operator.index)
OPERATIONS: dict[str, Callable[..., Any]] = {
    **(PROTOCOLS | ORDER | BINARY | IN_PLACE | UNARY | CONVERSIONS),
    **_by_name(getattr, setattr, delattr, isinstance, issubclass, bytes, format, aiter, operator.eq),
    **_by_name(copy.copy, copy.deepcopy, attributes, fingerprint, plain_view),
    "anext": _anext,
    "aenter": lambda manager: manager.__aenter__(),
    "aexit": lambda manager, kind, error: manager.__aexit__(kind, error, None),
    "apply": lambda name, /, *args, **kwargs: resolve_name(name)(*args, **kwargs),
}
DESCRIPTIONS = ("__name__", "__qualname__", "__doc__")  # what `functools.wraps` copies from a function


class Proxy:
    """A local object that forwards attribute access, calls and container operations to one in the other process.

    Its own attributes are named like `_key_`, so that they are unlikely to hide those of the real object.
    """

    def __init__(self, request: Callable[..., Any], key: int | str) -> None:
        vars(self).update(_request_=request, _key_=key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in DESCRIPTIONS:  # libraries probe for these
            raise AttributeError(name)
        return self._request_("getattr", self, name)

    def __exit__(self, kind: Any, error: Any, _: Any) -> Any:
        return self._request_("exit", self, kind, error)


def forwarding_method(name: str) -> Callable[..., Any]:
    """Return a proxy method that has the other process perform the operation `name` on the real object."""
    return lambda self, /, *args, **kwargs: self._request_(name, self, *args, **kwargs)


for _name in {*PROTOCOLS, "setattr", "delattr"} - {"exit"}:
    setattr(Proxy, f"__{_name}__", forwarding_method(_name))


class TestsProxy(Proxy):
    """The program's proxy for an object in the test process, such as a callback or a mock."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__doc__":
            raise AttributeError(name)  # so that `__getattr__` fetches the object's docstring, not this class's
        return super().__getattribute__(name)


def full_name(kind: type) -> str:
    """Return a class's name with its module, as in `collections.OrderedDict`."""
    return f"{kind.__module__}.{kind.__qualname__}"
