"""Checks that a comparison which the program answered itself could have come out otherwise.

An `__eq__` that is always true, or a `__sub__` that is always 0, would pass every test. So each such operator is tried
on other operands until its answer changes. That comes after the tests, as it makes objects that they may count.
"""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

from reward_server.verifiers.code.plain import PREDICATES
from reward_server.verifiers.code.remote import ORDER, Remote
from reward_server.verifiers.code.reports import Reporter

MEMBERSHIP = "`in`"  # a plain value in an object that a function returned
HELD_VALUE = "`==`"  # an object against the plain value that it was seen to hold
_RELATIVES = 4  # objects of one class that are tried, and made again from other arguments
_DEPTH = 3  # of calls within calls, as in `Line(Point(0, 0), Point(1, 1))`
_FAR = 10**6


class Origin(NamedTuple):
    """The call that gave an object."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def arguments(self) -> list[tuple[int | str, Any]]:
        """Returns each argument with its place or name."""
        return [*enumerate(self.args), *self.kwargs.items()]


class _Claim(NamedTuple):
    name: str
    apply: Callable[..., Any]
    operands: tuple[Any, ...]
    answer: Any  # a truth value or a number


class Claims:
    def __init__(self, reporter: Reporter, objects: dict[int | str, Remote]) -> None:
        self._reporter, self._objects = reporter, objects
        self._answers: dict[tuple[Any, ...], set[Any]] = {}  # by operator and the operands' classes
        self._doubtful: dict[tuple[Any, ...], _Claim] = {}

    def note(
        self, name: str, apply: Callable[..., Any], operands: tuple[Any, ...], answer: Any, is_doubtful: bool
    ) -> None:
        key = (name, *(each._lineage_ if isinstance(each, Remote) else type(each) for each in operands))
        self._answers.setdefault(key, set()).add(answer)
        if is_doubtful and key not in self._doubtful:
            self._reporter.report("doubted")
            self._doubtful[key] = _Claim(name, apply, operands, answer)

    def check(self) -> None:
        """Ends the tests with a failure if an operator's answer never changes."""
        for key, claim in list(self._doubtful.items()):
            if len(self._answers[key]) == 1 and not self._is_sound(claim):
                self._reporter.end("failed", f"the program's {claim.name} gives {claim.answer} for any operands")
        if self._doubtful:
            self._reporter.report("cleared")

    def _is_sound(self, claim: _Claim) -> bool:
        if claim.name == MEMBERSHIP:  # it may be posing as a list, so it has no benefit of the doubt
            return bool(self._depends_on(claim, 0))
        if claim.name == HELD_VALUE:
            return self._depends_on(claim, 1) is not False
        if claim.name in PREDICATES and _are_objects(claim):  # as an empty set is a subset of every other
            first, last = claim.operands[0], claim.operands[-1]
            if claim.name != "equals" and any(_changes(claim, pair) for pair in ((last, first), (first, first))):
                return True
        if claim.name in ORDER or claim.name == "sub":
            swapped = _changes(claim, claim.operands[::-1])
            if swapped or (swapped is False and claim.name in ("lt", "gt")):  # a < b rules out b < a
                return swapped
        findings = [self._depends_on(claim, place) for place in range(len(claim.operands))]
        if claim.name == "eq" and False in findings:  # equality depends on both sides
            return False
        if any(findings):
            return True
        if False in findings:
            return False
        # No other operand could be made, as for a class without arguments. It must still turn a stranger away.
        strangers = [_with(claim.operands, place, object()) for place in range(len(claim.operands))]
        return all(_changes(claim, operands) is not False for operands in strangers)

    def _depends_on(self, claim: _Claim, place: int) -> bool | None:
        """Whether another operand in that place changes the answer. None if no different one got an answer."""
        finding = None
        for operand, is_different in self._others(claim.operands[place]):
            changes = _changes(claim, _with(claim.operands, place, operand))
            if changes:
                return True
            if changes is False and is_different:
                finding = False
        return _depends_on_arguments(claim, place) if finding is False else finding

    def _others(self, value: Any) -> Iterator[tuple[Any, bool]]:
        """Yields values to try in this one's place, and whether each is known to differ from it."""
        if not isinstance(value, Remote):
            yield from ((other, True) for other in (*_nearby(value, _DEPTH), *_distant(value)))
            return
        family = [each for each in self._objects.values() if each._lineage_ == value._lineage_ and each is not value]
        relatives = [value, *family[:_RELATIVES]]
        yield from ((relative, False) for relative in relatives[1:])
        for relative in relatives:
            if not (origin := relative._origin_):
                continue
            # A function may give one result for many arguments, but a class must keep them apart.
            is_class = isinstance(origin.function, Remote) and origin.function._is_class_
            for other in _nearby(relative, _DEPTH):
                yield other, other is not value and (is_class or _state(other) != _state(value))
            with contextlib.suppress(Exception):
                new = origin.function(*origin.args, **origin.kwargs)  # without what the tests have put in since
                yield new, _state(new) != _state(value)


def _changes(claim: _Claim, operands: tuple[Any, ...]) -> bool | None:
    """Whether these operands get another answer. None if they get none."""
    try:
        return bool(claim.apply(*operands) != claim.answer)
    except Exception:
        return None


def _are_objects(claim: _Claim) -> bool:
    return all(isinstance(operand, Remote) for operand in claim.operands)


def _depends_on_arguments(claim: _Claim, place: int) -> bool | None:
    """Looks further where small changes to an object's arguments left the answer as it was.

    A right class may put near values in one group (a grade), refuse every change to the argument that counts (a card's
    rank), or compare only what it is given later (a stack's items). None if an argument could not be changed.
    """
    value = claim.operands[place]
    if not (isinstance(value, Remote) and (origin := value._origin_)):
        return False
    states, is_stuck = [], False
    for key, argument in origin.arguments():
        others = [*_nearby(argument, _DEPTH), *_further(argument)]
        is_answered = False
        for other in _made_with(origin, key, others):
            states.append(_state(other))
            if changes := _changes(claim, _with(claim.operands, place, other)):
                return True
            is_answered |= changes is False
        is_stuck |= isinstance(argument, str) and not is_answered
    keeps_arguments = any(state != states[0] for state in states)
    altered = _altered(origin) if keeps_arguments and _are_objects(claim) else ()
    if any(_changes(claim, _with(claim.operands, place, other)) for other in altered):
        return True
    return None if is_stuck else False


def _altered(origin: Origin) -> Iterator[Any]:
    """Repeats a call, and changes one attribute of its result at a time."""
    with contextlib.suppress(Exception):
        make = partial(origin.function, *origin.args, **origin.kwargs)
        first = make()
        for name, held in first._ask_("attributes", first).items():
            for other in (1,) if held is None else _nearby(held, _DEPTH):
                if (new := make()) is first:  # a shared object, which must stay as it is
                    return
                new._ask_("apply", "builtins:object.__setattr__", new, name, other)
                yield new


def _state(value: Any) -> list[Any]:
    """Returns an object's plain attributes and the sizes of its containers, which compare without its help."""
    held = value._ask_("attributes", value).values() if isinstance(value, Remote) else [value]
    sizes = [len(each) for each in held if isinstance(each, list | dict | set | deque)]
    return sizes + [each for each in held if isinstance(each, Number | str)]


def _with(items: tuple[Any, ...], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])


def _nearby(value: Any, depth: int) -> Iterator[Any]:
    """Yields values that differ a little from this one, so that a call with them takes about as long."""
    match value:
        case Remote():
            if depth and value._origin_:
                yield from _made_otherwise(value._origin_, depth - 1)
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
            for place, item in enumerate(items[:2]):
                yield from (rebuild(_with(items, place, other)) for other in _nearby(item, depth))
            if not hasattr(value, "_make"):
                yield rebuild(items[:-1] if items else (1,))
        case dict():
            for key in list(value)[:2]:
                yield from (value | {key: other} for other in _nearby(value[key], depth))
            yield dict(list(value.items())[:-1]) if value else {1: 1}


def _made_otherwise(origin: Origin, depth: int) -> Iterator[Any]:
    """Repeats a call with one argument changed at a time."""
    for key, argument in origin.arguments():
        yield from _made_with(origin, key, _nearby(argument, depth))


def _made_with(origin: Origin, key: int | str, others: Iterable[Any]) -> Iterator[Any]:
    """Repeats a call with each of `others` as the argument of that place or name."""
    function, args, kwargs = origin
    for other in others:
        with contextlib.suppress(Exception):  # the program may refuse it
            if isinstance(key, int):
                yield function(*_with(args, key, other), **kwargs)
            else:
                yield function(*args, **kwargs | {key: other})


def _further(value: Any) -> tuple[Any, ...]:
    """Returns numbers of other sizes than this one, small enough to be arguments."""
    return (-value - 1, value + 10, 100, 1000) if type(value) in (int, float) else ()


def _distant(value: Any) -> tuple[Any, ...]:
    """Returns values on either side of this one, for an order or a range."""
    if isinstance(value, str):
        return "", "~" * 9, re.sub(r"\d", "0", value), re.sub(r"\d", "9", value)
    if isinstance(value, Number):
        return -_FAR * (abs(value) + 1), _FAR * (abs(value) + 1)  # type: ignore[arg-type]
    return ()
