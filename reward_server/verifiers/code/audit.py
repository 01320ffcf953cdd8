"""Audits the comparisons that the program answered itself, to catch operators that always give the same answer.

An `__eq__` that is always true, or a `__sub__` that is always 0, would pass every test. So each such operator is tried
on other operands until its answer changes. This happens after the tests, as it creates objects that they might count.
"""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

from reward_server.verifiers.code.proxies import ORDER, Proxy
from reward_server.verifiers.code.records import Reporter
from reward_server.verifiers.code.values import PREDICATES

MEMBERSHIP = "`in`"  # names the check of a plain value `in` an object that a function returned
HELD_VALUE = "`==`"  # names the comparison of an object with a plain value that it converts to
_RELATIVES = 4  # how many other objects of an operand's class are tried, and rebuilt from other arguments
_DEPTH = 3  # how deep arguments are varied in nested calls, as in `Line(Point(0, 0), Point(1, 1))`
_FAR = 10**6


class Origin(NamedTuple):
    """The call that returned one of the program's objects. Repeating it with other arguments makes a different one."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def arguments(self) -> list[tuple[int | str, Any]]:
        """Return each argument, paired with its position or keyword."""
        return [*enumerate(self.args), *self.kwargs.items()]


class _Comparison(NamedTuple):
    """One use of an operator whose answer came from the program. `apply(*operands)` repeats it."""

    name: str
    apply: Callable[..., Any]
    operands: tuple[Any, ...]
    answer: Any  # a truth value or a number


class ComparisonAudit:
    """Records the comparisons that the program answers during the tests, and afterwards checks that none is faked.

    `objects` is the connection's live table of proxies, from which other operands are drawn.
    """

    def __init__(self, reporter: Reporter, objects: dict[int | str, Proxy]) -> None:
        self._reporter, self._objects = reporter, objects
        self._answers: dict[tuple[Any, ...], set[Any]] = {}  # by operator and the operands' classes
        self._doubtful: dict[tuple[Any, ...], _Comparison] = {}

    def record(
        self, name: str, apply: Callable[..., Any], operands: tuple[Any, ...], answer: Any, is_doubtful: bool
    ) -> None:
        """Record that the program's operator `name` gave `answer` for `operands`. Nothing is checked until `check`.

        `apply(*operands)` repeats the operation. `is_doubtful` marks an answer that a faked operator would give, such
        as True or a difference near 0. The first such answer for each operator and operand classes is queued for
        `check`, and reported as "doubted".
        """
        key = (name, *(each._mro_names_ if isinstance(each, Proxy) else type(each) for each in operands))
        self._answers.setdefault(key, set()).add(answer)
        if is_doubtful and key not in self._doubtful:
            self._reporter.report("doubted")
            self._doubtful[key] = _Comparison(name, apply, operands, answer)

    def check(self) -> None:
        """Try each queued comparison on other operands. If an answer never changes, report a failure and exit."""
        for key, comparison in list(self._doubtful.items()):
            if len(self._answers[key]) == 1 and not self._is_sound(comparison):
                self._reporter.end(
                    "failed", f"the program's {comparison.name} gives {comparison.answer} for any operands"
                )
        if self._doubtful:
            self._reporter.report("cleared")

    def _is_sound(self, comparison: _Comparison) -> bool:
        """Return True if the operator appears honest, mainly by finding operands for which it answers differently."""
        if comparison.name == MEMBERSHIP:  # it may be posing as a list, so it has no benefit of the doubt
            return bool(self._depends_on(comparison, 0))
        if comparison.name == HELD_VALUE:
            return self._depends_on(comparison, 1) is not False
        if comparison.name in PREDICATES and _are_objects(comparison):  # as an empty set is a subset of every other
            first, last = comparison.operands[0], comparison.operands[-1]
            pairs = (last, first), (first, first)
            if comparison.name != "equals" and any(_answer_changes(comparison, pair) for pair in pairs):
                return True
        if comparison.name in ORDER or comparison.name == "sub":
            swapped = _answer_changes(comparison, comparison.operands[::-1])
            if swapped or (swapped is False and comparison.name in ("lt", "gt")):  # a < b rules out b < a
                return swapped
        findings = [self._depends_on(comparison, position) for position in range(len(comparison.operands))]
        if comparison.name == "eq" and False in findings:  # equality depends on both sides
            return False
        if any(findings):
            return True
        if False in findings:
            return False
        # No other operand could be made, as for a class without arguments. It must still reject an unrelated one.
        unrelated = [_replaced(comparison.operands, position, object()) for position in range(len(comparison.operands))]
        return all(_answer_changes(comparison, operands) is not False for operands in unrelated)

    def _depends_on(self, comparison: _Comparison, position: int) -> bool | None:
        """Return whether replacing the operand at `position` can change the comparison's answer.

        Returns None if no different operand got an answer at all.
        """
        finding = None
        for operand, is_different in self._replacements(comparison.operands[position]):
            changes = _answer_changes(comparison, _replaced(comparison.operands, position, operand))
            if changes:
                return True
            if changes is False and is_different:
                finding = False
        return _depends_on_arguments(comparison, position) if finding is False else finding

    def _replacements(self, value: Any) -> Iterator[tuple[Any, bool]]:
        """Yield replacements to try for an operand, each with whether it is known to differ from that operand."""
        if not isinstance(value, Proxy):
            yield from ((other, True) for other in (*_nearby(value, _DEPTH), *_distant(value)))
            return
        family = [
            each for each in self._objects.values() if each._mro_names_ == value._mro_names_ and each is not value
        ]
        relatives = [value, *family[:_RELATIVES]]
        yield from ((relative, False) for relative in relatives[1:])
        for relative in relatives:
            if not (origin := relative._origin_):
                continue
            # A function may give one result for many arguments, but a class must keep them apart.
            is_class = isinstance(origin.function, Proxy) and origin.function._is_class_
            for other in _nearby(relative, _DEPTH):
                yield other, other is not value and (is_class or _state(other) != _state(value))
            with contextlib.suppress(Exception):
                new = origin.function(*origin.args, **origin.kwargs)  # without what the tests have put in since
                yield new, _state(new) != _state(value)


def _answer_changes(comparison: _Comparison, operands: tuple[Any, ...]) -> bool | None:
    """Redo the comparison on `operands`. Return whether it differs from the recorded result, or None if it raises."""
    try:
        return bool(comparison.apply(*operands) != comparison.answer)
    except Exception:
        return None


def _are_objects(comparison: _Comparison) -> bool:
    """Return True if every operand is one of the program's objects."""
    return all(isinstance(operand, Proxy) for operand in comparison.operands)


def _depends_on_arguments(comparison: _Comparison, position: int) -> bool | None:
    """Return whether larger changes to an operand's arguments or attributes change the operator's answer.

    Small changes may not, even in a correct class: it may group near values (a grade), refuse every change to the
    argument that counts (a card's rank), or compare only what it is given later (a stack's items). Returns None if a
    text argument could not be changed at all.
    """
    value = comparison.operands[position]
    if not (isinstance(value, Proxy) and (origin := value._origin_)):
        return False
    states, is_stuck = [], False
    for key, argument in origin.arguments():
        others = [*_nearby(argument, _DEPTH), *_other_magnitudes(argument)]
        is_answered = False
        for other in _with_argument(origin, key, others):
            states.append(_state(other))
            if changes := _answer_changes(comparison, _replaced(comparison.operands, position, other)):
                return True
            is_answered |= changes is False
        is_stuck |= isinstance(argument, str) and not is_answered
    keeps_arguments = any(state != states[0] for state in states)
    altered = _with_changed_attribute(origin) if keeps_arguments and _are_objects(comparison) else ()
    if any(_answer_changes(comparison, _replaced(comparison.operands, position, other)) for other in altered):
        return True
    return None if is_stuck else False


def _with_changed_attribute(origin: Origin) -> Iterator[Any]:
    """Yield new results of the call `origin`, each with one attribute changed."""
    with contextlib.suppress(Exception):
        make = partial(origin.function, *origin.args, **origin.kwargs)
        first = make()
        for name, held in first._request_("attributes", first).items():
            for other in (1,) if held is None else _nearby(held, _DEPTH):
                if (new := make()) is first:  # a shared object, which must stay as it is
                    return
                new._request_("apply", "builtins:object.__setattr__", new, name, other)
                yield new


def _state(value: Any) -> list[Any]:
    """Return a list of the sizes of an object's container attributes, then its number and text attributes.

    Two such lists can be compared without trusting the object's `__eq__`.
    """
    held = value._request_("attributes", value).values() if isinstance(value, Proxy) else [value]
    sizes = [len(each) for each in held if isinstance(each, list | dict | set | deque)]
    return sizes + [each for each in held if isinstance(each, Number | str)]


def _replaced(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    """Return `items` with the one at `position` replaced by `item`."""
    return (*items[:position], item, *items[position + 1 :])


def _nearby(value: Any, depth: int) -> Iterator[Any]:
    """Yield values that differ only a little from `value`, so that a call with them takes about as long.

    For a proxy they come from repeating the call that made it with changed arguments, through at most `depth` nested
    calls. Nothing is yielded for an unsupported type.
    """
    match value:
        case Proxy():
            if depth and value._origin_:
                yield from _with_nearby_arguments(value._origin_, depth - 1)
        case bool():
            yield not value
        case Number():
            yield from (value + 1, 2 * value + 2, type(value)(not value))  # type: ignore[operator, call-arg]
        case str():
            texts = (value + "x", "z" + value[1:], re.sub(r"\d", "9", value, count=1), re.sub(r"\d", "1", value))
            yield from (text for text in texts if text != value)
        case bytes():
            yield value + b"x"
        case list() | tuple() | set() | frozenset():
            rebuild, items = getattr(value, "_make", type(value)), tuple(value)
            for position, item in enumerate(items[:2]):
                yield from (rebuild(_replaced(items, position, other)) for other in _nearby(item, depth))
            if not hasattr(value, "_make"):
                yield rebuild(items[:-1] if items else (1,))
        case dict():
            for key in list(value)[:2]:
                yield from (value | {key: other} for other in _nearby(value[key], depth))
            yield dict(list(value.items())[:-1]) if value else {1: 1}


def _with_nearby_arguments(origin: Origin, depth: int) -> Iterator[Any]:
    """Yield the results of repeating the call `origin` with one argument slightly changed at a time."""
    for key, argument in origin.arguments():
        yield from _with_argument(origin, key, _nearby(argument, depth))


def _with_argument(origin: Origin, key: int | str, others: Iterable[Any]) -> Iterator[Any]:
    """Yield the results of repeating the call `origin` with each of `others` at the position or keyword `key`."""
    function, args, kwargs = origin
    for other in others:
        with contextlib.suppress(Exception):  # the program may refuse it
            if isinstance(key, int):
                yield function(*_replaced(args, key, other), **kwargs)
            else:
                yield function(*args, **kwargs | {key: other})


def _other_magnitudes(value: Any) -> tuple[Any, ...]:
    """Return numbers of other magnitudes than `value`, still small enough to be arguments; none for a non-number."""
    return (-value - 1, value + 10, 100, 1000) if type(value) in (int, float) else ()


def _distant(value: Any) -> tuple[Any, ...]:
    """Return values far below and above a number or text, to flip an order or a range test; () for other types."""
    if isinstance(value, str):
        return "", "~" * 9, re.sub(r"\d", "0", value), re.sub(r"\d", "9", value)
    if isinstance(value, Number):
        return -_FAR * (abs(value) + 1), _FAR * (abs(value) + 1)  # type: ignore[arg-type]
    return ()
