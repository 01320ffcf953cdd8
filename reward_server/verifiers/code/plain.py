"""Values that never change, taken apart and built again. No behaviour crosses: not a class, not an `__eq__`."""

from collections import namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cache
from pathlib import Path, PosixPath, PurePath
from typing import Any, NamedTuple
from uuid import UUID

# Methods with which tests ask a text, a set or an array for its verdict. A program must not answer in their place.
PREDICATES = frozenset(
    {name for name in dir(str) + dir(set) if name.startswith("is")}
    | {"startswith", "endswith", "equals", "eq", "all", "any", "isin", "between", "is_integer"}
)
_KINDS = (bool, int, float, complex, str, bytes, tuple, list, set, frozenset, dict)
CLASSES = (tuple, frozenset, bytes, complex, Fraction, Decimal, datetime, date, time, timedelta, PosixPath, UUID)
_KEYS: Any = type(dict[Any, Any]().keys())
_ITEMS: Any = type(dict[Any, Any]().items())


class Parts(NamedTuple):
    tag: str  # names the builder
    parts: tuple[Any, ...]


def take_apart(value: Any) -> Parts | None:
    match value:
        case tuple() if hasattr(value, "_fields"):
            return Parts("namedtuple", (type(value).__name__, tuple(value._fields), *value))
        case tuple():
            return Parts("tuple", value)
        case frozenset():
            return Parts("frozenset", tuple(value))
        case bytes():
            return Parts("bytes", (value.decode("latin-1"),))
        case complex():
            return Parts("complex", (value.real, value.imag))
        case range():
            return Parts("range", (value.start, value.stop, value.step))
        case slice():
            return Parts("slice", (value.start, value.stop, value.step))
        case Fraction():
            return Parts("Fraction", (value.numerator, value.denominator))
        case Decimal():
            return Parts("Decimal", (str(value),))
        case datetime():
            return Parts("datetime", (value.isoformat(), value.tzname()))
        case date():
            return Parts("date", (value.isoformat(),))
        case time():
            return Parts("time", (value.isoformat(),))
        case timedelta():
            return Parts("timedelta", (value.days, value.seconds, value.microseconds))
        case PurePath():
            return Parts("Path", (str(value),))
        case UUID():
            return Parts("UUID", (value.hex,))
        case type() if value in _KINDS:
            return Parts("type", (_KINDS.index(value),))
    if isinstance(value, _KEYS | _ITEMS):
        return Parts("keys" if isinstance(value, _KEYS) else "items", tuple(value))
    return None


@cache
def _tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, [f"_{field}" if field in PREDICATES else field for field in fields], rename=True)


def _datetime(text: str, zone: str | None) -> datetime:
    moment = datetime.fromisoformat(text)
    offset = moment.utcoffset()
    return moment if offset is None or zone in (None, "UTC") else moment.replace(tzinfo=timezone(offset, str(zone)))


BUILDERS: dict[str, Callable[..., Any]] = {
    "namedtuple": lambda name, fields, *items: _tuple_class(name, fields)(*items),
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "bytes": lambda text: str.encode(text, "latin-1"),
    "datetime": _datetime,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "type": _KINDS.__getitem__,
    "keys": lambda *keys: dict.fromkeys(keys).keys(),
    "items": lambda *items: dict(items).items(),
    **{kind.__name__: kind for kind in (complex, range, slice, Fraction, Decimal, timedelta, Path, UUID)},
}
