"""The tests' stand-in for one of the program's objects. It never takes the object's word on a comparison.

Against a plain value, the object is reduced to a plain value too, before it has seen the other one. Where only the
object can answer, as between two of the program's objects, the answer is noted in `Claims` and checked after the tests.
"""

import contextlib
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from numbers import Number
from typing import Any

from reward_server.verifiers.code.arrays import is_array
from reward_server.verifiers.code.claims import HELD_VALUE, MEMBERSHIP, Claims, Origin
from reward_server.verifiers.code.plain import PREDICATES, take_apart
from reward_server.verifiers.code.remote import (
    BINARY,
    CONVERSIONS,
    IN_PLACE,
    OPERATIONS,
    ORDER,
    UNARY,
    Remote,
    full_name,
    passed_on,
)
from reward_server.verifiers.code.suite import TESTS
from reward_server.verifiers.code.views import fingerprint, kind_of

_NEAR_ZERO = 1e-3


class Guarded(Remote):
    """One of the program's objects, as the tests see it."""

    _claims_: Claims
    _lineage_: tuple[str, ...] = ()  # the full names of its class and its bases
    _has_eq_ = False
    _hash_: int | None = None  # where its class has `__eq__`; None if it is unhashable
    _origin_: Origin | None = None
    _is_class_ = False
    # The tests made it from a class, so its operators are what they test. Any other object may be posing as a number.
    _is_made_ = False
    # It may be shown the plain value that it is to equal. On a class: its instances may.
    _may_see_expected_ = False
    _is_difference_ = False
    # It came of arithmetic with a value of the tests, which it may have copied. `_value_` is the true result.
    _is_exposed_ = False
    _value_: Any = NotImplemented
    _on_bool_: Callable[[bool], None] | None = None  # set if it is the answer to a comparison

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._ask_("call", self, *args, **kwargs)
        _mark(result, _origin_=Origin(self, args, kwargs))
        if self._is_class_:
            _mark(result, _is_made_=True, _may_see_expected_=self._may_see_expected_)
        return result

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name in PREDICATES and name not in ("all", "any") and callable(found):  # these two are told nothing
            return partial(_predicate, name, self)
        return found

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Guarded):
            return _claimed("eq", self, other) if self._has_eq_ or other._has_eq_ else NotImplemented
        if not self._has_eq_ or other is None or type(other).__module__ == TESTS:
            return NotImplemented  # which leaves the other's own method, and then identity
        if full_name(type(other)) == self._lineage_[0]:  # a library's object, such as an IP address
            with contextlib.suppress(Exception):
                if type(theirs := self._ask_("fingerprint", self)) is bytes and theirs == fingerprint(other):
                    return True
        is_approx = type(other).__module__.startswith("_pytest")
        kind = kind_of(getattr(other, "expected", other) if is_approx else other)
        is_plain = not is_approx and (kind != "any" or take_apart(other))
        value = view(self, kind, "__eq__")
        if not is_plain:  # such as an array
            return value if value is NotImplemented else value == other
        if kind == "sequence" and isinstance(value, list | tuple):
            value = list(value) if isinstance(other, list) else tuple(value)
        holds_it = value is not NotImplemented and _holds(value == other)
        if self._may_see_expected_:
            answer = _noted(self._claims_, HELD_VALUE if holds_it else "eq", partial(self._ask_, "eq"), (self, other))
            return NotImplemented if answer is False else answer
        # It may hold the value and still not equal it, as a point need not equal a pair.
        return bool(holds_it and self._ask_("eq", self, other)) or NotImplemented

    def __bool__(self) -> bool:
        holds = self._ask_("bool", self)
        if self._on_bool_:
            self._on_bool_(holds)
        return holds

    def __hash__(self) -> int:
        if not self._has_eq_:
            return id(self)
        if self._hash_ is None:
            raise TypeError(f"unhashable type: {self._lineage_[0]!r}")
        return self._hash_

    def __contains__(self, item: Any) -> bool:
        if self._is_class_ and isinstance(item, Guarded) and "enum.Enum" in item._lineage_:
            with contextlib.suppress(TypeError):  # `Color.RED in Color` is true of every member
                if any(item is member for member in self):  # type: ignore[attr-defined]
                    return True
        if self._is_made_ or self._is_class_ or isinstance(item, Guarded):
            return _claimed("contains", self, item)
        if isinstance(item, str) and {"builtins.str", "collections.UserString"} & set(self._lineage_):
            return item in view(self, "text", "__contains__")
        try:
            items = iter(self)
        except TypeError:  # such as an interval
            return _noted(self._claims_, MEMBERSHIP, partial(self._ask_, "contains"), (self, item))
        return item in items

    def __copy__(self) -> Any:
        return _operate("copy", self)

    def __deepcopy__(self, memo: Any) -> Any:
        return _operate("deepcopy", self)

    def __aexit__(self, kind: Any, error: Any, _: Any) -> Any:
        return self._ask_("aexit", self, kind, error)

    def __instancecheck__(self, instance: Any) -> bool:
        return self._ask_("isinstance", instance, self)

    def __subclasscheck__(self, subclass: Any) -> bool:
        return self._ask_("issubclass", subclass, self)


def view(value: Any, kind: str, method: str) -> Any:
    """Returns the plain value that an object stands for, or NotImplemented. Its class must define the `method`."""
    if not isinstance(value, Guarded):
        return value
    if value._is_exposed_:
        return value._value_
    with contextlib.suppress(Exception):
        if not isinstance(found := value._ask_("plain_view", value, kind, method), Guarded):
            return found
    return NotImplemented


def _mark(result: Any, **marks: Any) -> None:
    if isinstance(result, Guarded):
        vars(result).update(marks)


def _guarded(operands: tuple[Any, ...]) -> list[Guarded]:
    return [operand for operand in operands if isinstance(operand, Guarded)]


def _claimed(name: str, *operands: Any) -> Any:
    """Has the program answer a comparison, and notes the answer."""
    first = _guarded(operands)[0]
    return _noted(first._claims_, name, partial(first._ask_, name), operands)


def _noted(claims: Claims, name: str, compare: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    def note(holds: bool) -> None:
        claims.note(name, lambda *others: _holds(compare(*others)), operands, holds, is_doubtful=holds)

    answer = compare(*operands)
    if isinstance(answer, Guarded):  # such as a query's `column < 3`, which claims nothing until it is taken as true
        _mark(answer, _on_bool_=note)
    else:
        note(_holds(answer))
    return answer


def _holds(answer: Any) -> bool:
    return bool(answer.all(axis=None) if is_array(answer) else answer)


def _predicate(name: str, subject: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method such as `equals` or `issubset`, whose answer is a comparison's."""
    if not (subject._is_made_ or subject._is_class_ or (args and len(_guarded(args)) == len(args))):
        kind = "text" if hasattr(str, name) else "set" if hasattr(set, name) else "any"
        return getattr(view(subject, kind, name), name)(*args, **kwargs)

    def call(owner: Any, *others: Any) -> Any:
        return subject._ask_("getattr", owner, name)(*others, **kwargs)

    return _noted(subject._claims_, name, call, (subject, *args)) if args else call(subject)


def _order(name: str, subject: Guarded, other: Any) -> Any:
    if isinstance(other, Guarded) or subject._is_made_:
        return _claimed(name, subject, other)
    return _on_views(name, (subject, other))


def _on_views(name: str, operands: tuple[Any, ...]) -> Any:
    """Performs an operation here, on the plain values that the operands stand for."""
    kinds = [kind_of(operand) for operand in operands if not isinstance(operand, Guarded)]
    method = name[1:] if name in IN_PLACE else name
    values = [
        view(operand, kinds[0] if kinds else "number", f"__r{method}__" if index else f"__{method}__")
        for index, operand in enumerate(operands)
    ]
    if any(value is NotImplemented for value in values):
        return NotImplemented
    return OPERATIONS[method](*values)


def _operate(name: str, *operands: Any) -> Any:
    objects = _guarded(operands)
    shows_a_value = len(objects) < len(operands) and name != "round"
    is_made = any(each._is_made_ or each._is_class_ for each in objects)
    if any(each._is_exposed_ for each in objects) or (shows_a_value and not is_made):
        return _operate_exposed(name, operands)
    apply = partial(objects[0]._ask_, name)
    result = apply(*operands)
    is_difference = name in ("sub", "isub") or any(each._is_difference_ for each in objects)
    is_distance = is_difference or name == "abs"  # from what a test expects
    if is_distance and isinstance(result, int | float | Fraction | Decimal):
        is_doubtful = name in ("sub", "abs", "round", "float") and -_NEAR_ZERO < result < _NEAR_ZERO
        objects[0]._claims_.note(name, apply, operands, result, is_doubtful)
    may_see_expected = any(each._may_see_expected_ for each in objects)
    _mark(result, _origin_=Origin(apply, operands, {}), _is_difference_=is_difference)
    if is_made:
        _mark(result, _is_made_=True, _may_see_expected_=may_see_expected)
    return result


def _operate_exposed(name: str, operands: tuple[Any, ...]) -> Any:
    """Performs arithmetic between a plain value and an object that may be posing as a number."""
    value = NotImplemented
    with contextlib.suppress(TypeError, ArithmeticError):
        value = _on_views(name, operands)
    is_scalar = all(isinstance(operand, Guarded | Number) for operand in operands)
    if is_scalar and name not in ("sub", "isub", *CONVERSIONS):
        # The tests may go on to use the result as an object, as in `(parse("1/2") * 2).numerator`.
        result = _guarded(operands)[0]._ask_(name, *operands)
        if isinstance(result, Guarded):
            _mark(result, _is_exposed_=True, _value_=value, _is_made_=False, _may_see_expected_=False)
            return result
    if value is NotImplemented:
        raise TypeError(f"the program's object stands for no plain value that has {name}")
    return value


def _method(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda *operands: function(name, *operands)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: _operate(name, other, self)


for _name in ("bytes", "format", "aiter", "anext", "aenter"):
    setattr(Guarded, f"__{_name}__", passed_on(_name))
for _name in ORDER:
    setattr(Guarded, f"__{_name}__", _method(_order, _name))
for _name in BINARY | IN_PLACE | UNARY | CONVERSIONS:
    setattr(Guarded, f"__{_name}__", _method(_operate, _name))
for _name in BINARY:
    setattr(Guarded, f"__r{_name}__", _reflected(_name))
