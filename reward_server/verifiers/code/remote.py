"""Stand-ins for objects that stay in the other process, and the operations that they pass on."""

import copy
import math
import operator
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from reward_server.verifiers.code.copies import attributes
from reward_server.verifiers.code.views import fingerprint, plain_view


async def _anext(iterator: Any) -> Any:
    return await anext(iterator)


def _by_name(*functions: Any) -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for function in functions}


# Each key is a special method's name, without its underscores.
PROTOCOLS: dict[str, Callable[..., Any]] = {  # either side may ask for these
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, kind, error: manager.__exit__(kind, error, None),
    **_by_name(bool, str, repr, len, iter, next, reversed),
    **_by_name(operator.call, operator.getitem, operator.setitem, operator.delitem, operator.contains),
}
ORDER = _by_name(operator.lt, operator.le, operator.gt, operator.ge)
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
BINARY = {name: getattr(operator, f"__{name}__") for name in _BINARY} | _by_name(pow, divmod)
IN_PLACE = {f"i{name}": getattr(operator, f"__i{name}__") for name in _BINARY}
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


class Remote:
    """A stand-in that passes on whatever is done to it. Its own attributes have names unlikely to hide the object's."""

    def __init__(self, ask: Callable[..., Any], key: int | str) -> None:
        vars(self).update(_ask_=ask, _key_=key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in DESCRIPTIONS:  # libraries probe for these
            raise AttributeError(name)
        return self._ask_("getattr", self, name)

    def __exit__(self, kind: Any, error: Any, _: Any) -> Any:
        return self._ask_("exit", self, kind, error)


def passed_on(name: str) -> Callable[..., Any]:
    """Makes a method that asks the other process to perform the operation `name`."""
    return lambda self, /, *args, **kwargs: self._ask_(name, self, *args, **kwargs)


for _name in {*PROTOCOLS, "setattr", "delattr"} - {"exit"}:
    setattr(Remote, f"__{_name}__", passed_on(_name))


class Borrowed(Remote):
    """One of the tests' objects, as the program sees it."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__doc__":
            raise AttributeError(name)  # so that `__getattr__` fetches the object's docstring, not this class's
        return super().__getattribute__(name)


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
