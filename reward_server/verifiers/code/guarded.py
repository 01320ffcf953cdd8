"""The tests' proxy for the program's objects, which guards against objects that fake comparisons.

To compare an object with a plain value, the proxy has it converted to a plain value too, before it has seen the other
one. Where only the object can answer, as between two of the program's objects, the answer is recorded in
`ComparisonAudit` and checked after the tests.
"""

import contextlib
from abc import ABCMeta
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from numbers import Number
from types import UnionType
from typing import Any, Union, get_args, get_origin

from reward_server.verifiers.code.audit import HELD_VALUE, MEMBERSHIP, ComparisonAudit, Origin
from reward_server.verifiers.code.proxies import (
    BINARY,
    CONVERSIONS,
    IN_PLACE,
    OPERATIONS,
    ORDER,
    UNARY,
    Proxy,
    fingerprint,
    forwarding_method,
    full_name,
    kind_of,
)
from reward_server.verifiers.code.records import TESTS
from reward_server.verifiers.code.values import PREDICATES, decompose_immutable, is_array

_NEAR_ZERO = 1e-3


class GuardedProxy(Proxy):
    """The tests' proxy for an object in the program's process. It does not trust the object's comparisons."""

    _audit_: ComparisonAudit
    _mro_names_: tuple[str, ...] = ()  # the full names of its class and its bases
    _has_eq_ = False
    _hash_: int | None = None  # the object's hash if its class has `__eq__`; None if it is unhashable
    _origin_: Origin | None = None
    _is_class_ = False
    # The tests built it from a class, so its operators are under test. Any other object may be posing as a number.
    _is_constructed_ = False
    # The object may be shown the plain value that it should equal. On a class, this is about its instances.
    _may_see_expected_ = False
    _is_difference_ = False  # it results from a subtraction
    # It results from arithmetic with a value of the tests, which it may have copied. `_value_` is the true result.
    _saw_test_value_ = False
    _value_: Any = NotImplemented
    _on_bool_: Callable[[bool], None] | None = None  # set if it is the answer to a comparison

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._request_("call", self, *args, **kwargs)
        _mark(result, _origin_=Origin(self, args, kwargs))
        if self._is_class_:
            _mark(result, _is_constructed_=True, _may_see_expected_=self._may_see_expected_)
        return result

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name in PREDICATES and name not in ("all", "any") and callable(found):  # these get no expected value
            return partial(_predicate, name, self)
        return found

    def __eq__(self, other: object) -> Any:
        if isinstance(other, GuardedProxy):
            return _compare_in_program("eq", self, other) if self._has_eq_ or other._has_eq_ else NotImplemented
        if not self._has_eq_ or other is None or type(other).__module__ == TESTS:
            return NotImplemented  # Python then tries the other's `__eq__`, and then identity
        if full_name(type(other)) == self._mro_names_[0]:  # a library's object, such as an IP address
            with contextlib.suppress(Exception):
                if type(theirs := self._request_("fingerprint", self)) is bytes and theirs == fingerprint(other):
                    return True
        is_approx = type(other).__module__.startswith("_pytest")
        kind = kind_of(getattr(other, "expected", other) if is_approx else other)
        is_plain = not is_approx and (kind != "any" or decompose_immutable(other))
        value = to_plain(self, kind, "__eq__")
        if not is_plain:  # such as an array
            return value if value is NotImplemented else value == other
        if kind == "sequence" and isinstance(value, list | tuple):
            value = list(value) if isinstance(other, list) else tuple(value)
        converts_to_it = value is not NotImplemented and _is_true(value == other)
        if self._may_see_expected_:
            name = HELD_VALUE if converts_to_it else "eq"
            answer = _compare_audited(self._audit_, name, partial(self._request_, "eq"), (self, other))
            return NotImplemented if answer is False else answer
        # An object may convert to the value and still not equal it, as a point need not equal a pair.
        if converts_to_it and self._request_("eq", self, other):
            return True
        return NotImplemented

    def __bool__(self) -> bool:
        holds = self._request_("bool", self)
        if self._on_bool_:
            self._on_bool_(holds)
        return holds

    def __hash__(self) -> int:
        if not self._has_eq_:
            return id(self)
        if self._hash_ is None:
            raise TypeError(f"unhashable type: {self._mro_names_[0]!r}")
        return self._hash_

    def __contains__(self, item: Any) -> bool:
        if self._is_class_ and isinstance(item, GuardedProxy) and "enum.Enum" in item._mro_names_:
            with contextlib.suppress(TypeError):  # `Color.RED in Color` is true of every member
                if any(item is member for member in self):  # type: ignore[attr-defined]
                    return True
        if self._is_constructed_ or self._is_class_ or isinstance(item, GuardedProxy):
            return _compare_in_program("contains", self, item)
        if isinstance(item, str) and {"builtins.str", "collections.UserString"} & set(self._mro_names_):
            return item in to_plain(self, "text", "__contains__")
        try:
            items = iter(self)
        except TypeError:  # such as an interval
            return _compare_audited(self._audit_, MEMBERSHIP, partial(self._request_, "contains"), (self, item))
        return item in items

    def __copy__(self) -> Any:
        return _operate("copy", self)

    def __deepcopy__(self, memo: Any) -> Any:
        return _operate("deepcopy", self)

    def __aexit__(self, kind: Any, error: Any, _: Any) -> Any:
        return self._request_("aexit", self, kind, error)

    def __instancecheck__(self, instance: Any) -> bool:
        return self._request_("isinstance", instance, self)

    def __subclasscheck__(self, subclass: Any) -> bool:
        return self._request_("issubclass", subclass, self)


def to_plain(value: Any, kind: str, method: str) -> Any:
    """Convert a proxy's object to a built-in value of `kind`, such as "float" or "text", or return NotImplemented.

    `kind` is a key of `proxies.KINDS` or "any". `method` is the one that the tests are using, such as "__eq__", which
    the object's class must define. A value that is no proxy is returned unchanged.
    """
    if not isinstance(value, GuardedProxy):
        return value
    if value._saw_test_value_:
        return value._value_
    with contextlib.suppress(Exception):
        if not isinstance(found := value._request_("plain_view", value, kind, method), GuardedProxy):
            return found
    return NotImplemented


def _mark(result: Any, **marks: Any) -> None:
    """Set attributes on `result` if it is a proxy."""
    if isinstance(result, GuardedProxy):
        vars(result).update(marks)


def _proxies_among(operands: tuple[Any, ...]) -> list[GuardedProxy]:
    """Return the operands that are proxies."""
    return [operand for operand in operands if isinstance(operand, GuardedProxy)]


def _compare_in_program(name: str, *operands: Any) -> Any:
    """Have the program perform the comparison `name`, record its answer for the audit, and return it."""
    first = _proxies_among(operands)[0]
    return _compare_audited(first._audit_, name, partial(first._request_, name), operands)


def _compare_audited(audit: ComparisonAudit, name: str, compare: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """Return `compare(*operands)`, and record the answer for the audit under the operator's `name`."""

    def record(holds: bool) -> None:
        audit.record(name, lambda *others: _is_true(compare(*others)), operands, holds, is_doubtful=holds)

    answer = compare(*operands)
    if isinstance(answer, GuardedProxy):  # such as a query's `column < 3`, which counts only once it is used as a bool
        _mark(answer, _on_bool_=record)
    else:
        record(_is_true(answer))
    return answer


def _is_true(answer: Any) -> bool:
    """Return a comparison's answer as a bool. An array is true if all its elements are."""
    return bool(answer.all(axis=None) if is_array(answer) else answer)


def _predicate(name: str, subject: GuardedProxy, /, *args: Any, **kwargs: Any) -> Any:
    """Return the result of the method `name`, such as `equals` or `issubset`, without trusting the proxy's object.

    If the tests built the object or every argument is a proxy, the program answers, and an answer about arguments is
    recorded for the audit. Otherwise the object is converted to a plain value, whose method is called here.
    """
    if not (subject._is_constructed_ or subject._is_class_ or (args and len(_proxies_among(args)) == len(args))):
        kind = "any"
        if hasattr(str, name):
            kind = "text"
        elif hasattr(set, name):
            kind = "set"
        return getattr(to_plain(subject, kind, name), name)(*args, **kwargs)

    def call(owner: Any, *others: Any) -> Any:
        return subject._request_("getattr", owner, name)(*others, **kwargs)

    return _compare_audited(subject._audit_, name, call, (subject, *args)) if args else call(subject)


def _order(name: str, subject: GuardedProxy, other: Any) -> Any:
    """Evaluate `<`, `<=`, `>` or `>=` on a proxy, either in the program with an audit, or here on plain values."""
    if isinstance(other, GuardedProxy) or subject._is_constructed_:
        return _compare_in_program(name, subject, other)
    return _apply_to_plain(name, (subject, other))


def _apply_to_plain(name: str, operands: tuple[Any, ...]) -> Any:
    """Convert the operands to plain values and apply the operator here. Return NotImplemented if one has no value."""
    kinds = [kind_of(operand) for operand in operands if not isinstance(operand, GuardedProxy)]
    method = name[1:] if name in IN_PLACE else name
    values = [
        to_plain(operand, kinds[0] if kinds else "number", f"__r{method}__" if index else f"__{method}__")
        for index, operand in enumerate(operands)
    ]
    if any(value is NotImplemented for value in values):
        return NotImplemented
    return OPERATIONS[method](*values)


def _operate(name: str, *operands: Any) -> Any:
    """Apply an arithmetic operator, a conversion or a copy to operands of which at least one is a proxy.

    A difference near zero is recorded for the audit, as `abs(x - expected) < 1e-9` is a comparison too.
    """
    objects = _proxies_among(operands)
    shows_a_value = len(objects) < len(operands) and name != "round"
    is_constructed = any(each._is_constructed_ or each._is_class_ for each in objects)
    if any(each._saw_test_value_ for each in objects) or (shows_a_value and not is_constructed):
        return _operate_with_test_value(name, operands)
    apply = partial(objects[0]._request_, name)
    result = apply(*operands)
    is_difference = name in ("sub", "isub") or any(each._is_difference_ for each in objects)
    is_distance = is_difference or name == "abs"  # the result may be a distance from the expected value
    if is_distance and isinstance(result, int | float | Fraction | Decimal):
        is_doubtful = name in ("sub", "abs", "round", "float") and -_NEAR_ZERO < result < _NEAR_ZERO
        objects[0]._audit_.record(name, apply, operands, result, is_doubtful)
    may_see_expected = any(each._may_see_expected_ for each in objects)
    _mark(result, _origin_=Origin(apply, operands, {}), _is_difference_=is_difference)
    if is_constructed:
        _mark(result, _is_constructed_=True, _may_see_expected_=may_see_expected)
    return result


def _operate_with_test_value(name: str, operands: tuple[Any, ...]) -> Any:
    """Apply the operator `name` to a value of the tests and a program's object that may be posing as a number.

    The result is computed here on plain values, as the object could otherwise copy the expected value that it is shown.
    If the program's own result is an object, return its proxy, which compares as the value computed here. Raises
    TypeError if there is neither.
    """
    value = NotImplemented
    with contextlib.suppress(TypeError, ArithmeticError):
        value = _apply_to_plain(name, operands)
    is_scalar = all(isinstance(operand, GuardedProxy | Number) for operand in operands)
    if is_scalar and name not in ("sub", "isub", *CONVERSIONS):
        # The tests may go on to use the result as an object, as in `(parse("1/2") * 2).numerator`.
        result = _proxies_among(operands)[0]._request_(name, *operands)
        if isinstance(result, GuardedProxy):
            _mark(result, _saw_test_value_=True, _value_=value, _is_constructed_=False, _may_see_expected_=False)
            return result
    if value is NotImplemented:
        raise TypeError(f"the program's object stands for no plain value that has {name}")
    return value


def _method(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return a special method that calls `function(name, self, *others)`."""
    return lambda *operands: function(name, *operands)


def _reflected(name: str) -> Callable[..., Any]:
    """Return the reflected special method for the binary operator `name`, such as `__radd__` for "add"."""
    return lambda self, other: _operate(name, other, self)


# Python looks special methods up on the class, so `__getattr__` cannot forward them.
for _name in ("bytes", "format", "aiter", "anext", "aenter"):
    setattr(GuardedProxy, f"__{_name}__", forwarding_method(_name))
for _name in ORDER:
    setattr(GuardedProxy, f"__{_name}__", _method(_order, _name))
for _name in BINARY | IN_PLACE | UNARY | CONVERSIONS:
    setattr(GuardedProxy, f"__{_name}__", _method(_operate, _name))
for _name in BINARY:
    setattr(GuardedProxy, f"__r{_name}__", _reflected(_name))


# Introspection

# Special methods that need the proxy's checks even when called by name, as in `x.__eq__(y)`.
_GUARDED_METHODS = {f"__{name}__" for name in (*OPERATIONS, "ne")} & set(vars(GuardedProxy)) | {"__ne__"}


def inspected(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an introspection function, such as `type`, so that it describes a proxy's real object and not the proxy.

    `name` is the function's full name, by which the program's process finds and runs it.
    `analysis.redirect_introspection` puts calls to this wrapper into the tests.
    """

    def call(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(subject, GuardedProxy):
            return function(subject, *args, **kwargs)
        if function is type or (function is getattr and args[0] == "__class__"):
            return _class_of(subject)
        if function is issubclass:
            return _is_subclass(subject, args[0])
        if function is getattr and (args[0] in _GUARDED_METHODS or not args[0].startswith("__")):
            return getattr(subject, *args)
        return subject._request_("apply", name, subject, *args, **kwargs)

    return call


def is_instance(value: Any, kinds: Any) -> bool:
    """Act as `isinstance` in the tests, judging a proxy by the class of its real object.

    Libraries keep the real `isinstance`, so that a proxy never passes for one of their own objects.
    """
    if not isinstance(value, GuardedProxy):
        return isinstance(value, kinds)
    if not value._mro_names_:
        value._request_("fetch", value)  # so far it is only a name
    return any(
        _is_named(kind, value._mro_names_) or _program_confirms(kind, "isinstance", value)
        for kind in _flatten_classes(kinds)
    )


def _is_subclass(subclass: GuardedProxy, kinds: Any) -> bool:
    """Act as `issubclass` for a proxy of one of the program's classes."""
    mro_names = subclass._request_("mro_names", subclass)
    return any(
        _is_named(kind, mro_names) or _program_confirms(kind, "issubclass", subclass)
        for kind in _flatten_classes(kinds)
    )


def _flatten_classes(kinds: Any) -> list[Any]:
    """Flatten the second argument of `isinstance`, which may be a tuple or a union, to a list of classes."""
    if isinstance(kinds, GuardedProxy):
        return [kinds]
    if isinstance(kinds, tuple) or get_origin(kinds) in (Union, UnionType):
        members = kinds if isinstance(kinds, tuple) else get_args(kinds)
        return [kind for member in members for kind in _flatten_classes(member)]
    return [get_origin(kinds) or kinds]


def _is_named(kind: Any, mro_names: tuple[str, ...]) -> bool:
    """Return True if the class `kind` is among `mro_names`.

    A class from the problem's own code exists in both processes, in modules of different names, and matches too.
    """
    if not isinstance(kind, type):
        return False
    return full_name(kind) in mro_names or (kind.__module__ == TESTS and f"program.{kind.__qualname__}" in mro_names)


def _program_confirms(kind: Any, check: str, subject: GuardedProxy) -> bool:
    """Return the program's answer to `isinstance` or `issubclass`, if `kind` is its own class or an abstract one."""
    if isinstance(kind, GuardedProxy) or (isinstance(kind, ABCMeta) and kind.__module__ != TESTS):
        return subject._request_(check, subject, kind) is True
    return False


def _class_of(subject: GuardedProxy) -> Any:
    """Return the class of a proxy's real object: the class itself if a library loaded here has it, else a proxy."""
    theirs, classes = subject._request_("apply", "builtins.type", subject), [object]
    if isinstance(theirs, GuardedProxy) and subject._mro_names_ and not subject._mro_names_[0].startswith("program."):
        while classes:
            if full_name(kind := classes.pop()) == subject._mro_names_[0]:
                return kind
            classes += type.__subclasses__(kind)
    return theirs
