"""Decomposes values into plain parts that can be sent between the two processes, and rebuilds them.

Covers Python's immutable values, exceptions, and the values of NumPy, pandas and SymPy. Only data is sent, never a
class or a method such as `__eq__`, so the test process can safely rebuild whatever the program sends. None of the three
libraries is imported until one of its values is sent.
"""

import contextlib
import re
import sys
from base64 import b64decode, b64encode
from collections import namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cache
from importlib import import_module
from io import BytesIO
from pathlib import Path, PosixPath, PurePath
from typing import Any, NamedTuple
from uuid import UUID

# Methods whose result tests assert directly, as in `assert f().startswith("a")`. A program must not supply its own.
PREDICATES = frozenset(
    {name for name in dir(str) + dir(set) if name.startswith("is")}
    | {"startswith", "endswith", "equals", "eq", "all", "any", "isin", "between", "is_integer"}
)
_SENDABLE_TYPES = (bool, int, float, complex, str, bytes, tuple, list, set, frozenset, dict)
VALUE_TYPES = (tuple, frozenset, bytes, complex, Fraction, Decimal, datetime, date, time, timedelta, PosixPath, UUID)
_KEYS: Any = type(dict[Any, Any]().keys())
_ITEMS: Any = type(dict[Any, Any]().items())


_TEST_RUNNER_MODULES = ("_pytest", "pytest", "unittest", "bdb")  # their exceptions can skip a test or stop a run
_SYMPY_NAME = re.compile(r"[\w\\{}^]+")


class Parts(NamedTuple):
    """A decomposed value: `BUILDERS[tag](*parts)` rebuilds it."""

    tag: str
    parts: tuple[Any, ...]


def decompose(value: Any) -> Parts | None:
    """Decompose an array, an immutable value or an exception. Return None for any other value."""
    return decompose_array(value) or decompose_immutable(value) or _decompose_exception(value)


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's instance attributes by name, from its `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return (own or {}) | (slots or {})


# Immutable values


def decompose_immutable(value: Any) -> Parts | None:
    """Decompose an immutable standard-library value, such as a tuple or a date. Return None for any other value."""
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
        case type() if value in _SENDABLE_TYPES:
            return Parts("type", (_SENDABLE_TYPES.index(value),))
    if isinstance(value, _KEYS | _ITEMS):
        return Parts("keys" if isinstance(value, _KEYS) else "items", tuple(value))
    return None


@cache
def _tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """Return a namedtuple class with these fields. Any that would hide a method in PREDICATES is renamed."""
    return namedtuple(name, [f"_{field}" if field in PREDICATES else field for field in fields], rename=True)


def _datetime(text: str, zone: str | None) -> datetime:
    """Rebuild a datetime from its ISO text. `zone` only labels the text's fixed UTC offset, and is not looked up."""
    moment = datetime.fromisoformat(text)
    offset = moment.utcoffset()
    return moment if offset is None or zone in (None, "UTC") else moment.replace(tzinfo=timezone(offset, str(zone)))


_IMMUTABLE_BUILDERS: dict[str, Callable[..., Any]] = {
    "namedtuple": lambda name, fields, *items: _tuple_class(name, fields)(*items),
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "bytes": lambda text: str.encode(text, "latin-1"),
    "datetime": _datetime,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "type": _SENDABLE_TYPES.__getitem__,
    "keys": lambda *keys: dict.fromkeys(keys).keys(),
    "items": lambda *items: dict(items).items(),
    **{kind.__name__: kind for kind in (complex, range, slice, Fraction, Decimal, timedelta, Path, UUID)},
}


# Exceptions


def _decompose_exception(value: Any) -> Parts | None:
    """Decompose an exception or an exception class. Return None for any other value."""
    if isinstance(value, BaseException):
        return Parts("error", (type(value), value.args, str(value), tuple(vars(value).items())))
    if isinstance(value, type) and issubclass(value, BaseException):
        # One base only, or a single exception could be every kind that a test expects.
        base = next((base for base in value.__bases__ if issubclass(base, BaseException)), None)
        return Parts("error class", (value.__module__, value.__name__, base))
    return None


@cache
def _exception_class(module: str, name: str, base: Any) -> type[BaseException]:
    """Return the exception class `module.name` if it is loaded here, else an empty class of that name under `base`.

    A class that could skip a test or stop the run, such as `unittest.SkipTest`, is always replaced by an empty one.
    """
    found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_usable = isinstance(found, type) and (issubclass(found, Exception) or found is SystemExit)
    if is_usable and not found.__module__.startswith(_TEST_RUNNER_MODULES):
        return found
    is_usable = isinstance(base, type) and issubclass(base, Exception)
    return type(name, (base if is_usable else Exception,), {"__module__": module})


def _exception(kind: Any, args: tuple[Any, ...], text: str, state: tuple[tuple[str, Any], ...]) -> BaseException:
    """Rebuild an exception of class `kind` whose `str` is `text`, without calling a custom constructor."""
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        raise TypeError("not an exception")
    with contextlib.suppress(Exception):
        if kind.__module__ == "builtins" and str(error := kind(*args)) == text:
            return error
    candidate: Any
    for candidate in (kind, type(kind.__name__, (kind,), {"__str__": lambda _: str(text)})):
        error = candidate.__new__(candidate)
        error.args = args
        vars(error).update(pair for pair in state if not (pair[0] in PREDICATES or hasattr(kind, pair[0])))
        with contextlib.suppress(Exception):
            if str(error) == text:
                break
    return error


_EXCEPTION_BUILDERS: dict[str, Callable[..., Any]] = {"error": _exception, "error class": _exception_class}


# SymPy


def sympy_to_python(value: Any) -> Any:
    """Convert a SymPy number or truth value to Python's own. Return any other value unchanged."""
    sympy = sys.modules["sympy"]
    if isinstance(value, sympy.Rational):
        return int(value) if value.q == 1 else Fraction(value.p, value.q)
    if isinstance(value, sympy.Number):
        return float(value)
    return bool(value) if value is sympy.true or value is sympy.false else value


def decompose_sympy(value: Any) -> Parts | None:
    """Decompose a SymPy expression or matrix. Return None if it would not be equal once rebuilt."""
    try:
        tree = _sympy_tree(value)
        return Parts("sympy", (tree,)) if build_sympy(tree) == value else None
    except Exception:
        return None


def _sympy_tree(value: Any) -> tuple[Any, ...]:
    """Convert a SymPy expression to nested tuples, which `build_sympy` reads."""
    sympy, kind = sys.modules["sympy"], type(value)
    if isinstance(value, sympy.MatrixBase):
        return "matrix", isinstance(value, sympy.Basic), value.rows, value.cols, *map(_sympy_tree, value)
    if isinstance(value, sympy.Rational):
        return "rational", value.p, value.q
    if isinstance(value, sympy.Float):
        return "float", *map(int, value._mpf_), value._prec
    if kind is sympy.Symbol:
        return "symbol", value.name, tuple(value.assumptions0.items())
    if isinstance(value, sympy.core.function.AppliedUndef):
        return "function", kind.__name__, *map(_sympy_tree, value.args)
    return "node", kind.__module__, kind.__name__, *map(_sympy_tree, value.args)


def build_sympy(tree: tuple[Any, ...]) -> Any:
    """Rebuild a SymPy expression from nested tuples. Raise TypeError if they describe none.

    SymPy evaluates any text that it is given in place of an expression. So text is accepted only as the name of a
    symbol or function, and a class is only ever called with expressions.
    """
    sympy = import_module("sympy")
    match tree:
        case "matrix", is_immutable, int(rows), int(columns), *entries:
            return (sympy.ImmutableMatrix if is_immutable else sympy.Matrix)(
                rows, columns, [*map(build_sympy, entries)]
            )
        case "rational", int(numerator), int(denominator):
            return sympy.Rational(numerator, denominator)
        case "float", int(sign), int(mantissa), int(exponent), int(bits), int(precision):
            return sympy.Float((sign, mantissa, exponent, bits), precision=precision)
        case "symbol", str(name), assumptions if _SYMPY_NAME.fullmatch(name):
            return sympy.Symbol(name, **{fact: bool(holds) for fact, holds in assumptions})
        case "function", str(name), *arguments if _SYMPY_NAME.fullmatch(name):
            return sympy.Function(name)(*map(build_sympy, arguments))
        case "node", str(module), str(name), *arguments if module.startswith("sympy."):
            kind, operands = vars(sys.modules[module])[name], tuple(map(build_sympy, arguments))
            if issubclass(kind, sympy.Basic):
                node = kind(*operands)
                return node if type(node) is kind and node.args == operands else kind(*operands, evaluate=False)
    raise TypeError("not an expression")


# NumPy and pandas


def is_array(value: Any) -> bool:
    """Return True for a NumPy array or a pandas Series or DataFrame, which a function may change in place."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.ndarray):
        return True
    return bool(pandas and isinstance(value, pandas.core.generic.NDFrame))


def overwrite_array(array: Any, new: Any) -> None:
    """Replace the contents of an array, Series or DataFrame in place with those of `new`."""
    if hasattr(array, "iloc"):
        array.__init__(new)
    else:
        if array.shape != new.shape:
            array.resize(new.shape, refcheck=False)
        array[...] = new


def decompose_array(value: Any) -> Parts | None:
    """Decompose a NumPy or pandas value. Return None for any other value."""
    if numpy := sys.modules.get("numpy"):
        if isinstance(value, numpy.generic):
            return Parts("numpy scalar", (_decompose_ndarray(numpy.asarray(value)),))
        if isinstance(value, numpy.ndarray):
            return _decompose_ndarray(numpy.asarray(value))
        if isinstance(value, numpy.dtype):
            return Parts("dtype", (value.str,))
    return _decompose_pandas(sys.modules["pandas"], value) if "pandas" in sys.modules else None


def _decompose_ndarray(array: Any) -> Parts:
    if array.dtype.hasobject:
        return Parts("objects", (array.shape, *array.ravel().tolist()))
    sys.modules["numpy"].lib.format.write_array(file := BytesIO(), array, allow_pickle=False)
    return Parts("ndarray", (b64encode(file.getvalue()).decode(),))


def _decompose_pandas(pd: Any, value: Any) -> Parts | None:
    match value:
        case pd.core.frame.DataFrame():
            return Parts("DataFrame", (value.index, value.columns, *(_column(column) for _, column in value.items())))
        case pd.core.series.Series():
            return Parts("Series", (_column(value), value.index, value.name))
        case pd.RangeIndex():
            return Parts("RangeIndex", (range(value.start, value.stop, value.step), value.name))
        case pd.MultiIndex():
            return Parts(
                "MultiIndex", (tuple(value.levels), tuple(map(_decompose_ndarray, value.codes)), tuple(value.names))
            )
        case pd.Index():
            return Parts("Index", (_column(value), value.name, getattr(value, "freqstr", None)))
        case pd.Categorical():
            return Parts("Categorical", (_decompose_ndarray(value.codes), value.categories, bool(value.ordered)))
        case pd.api.extensions.ExtensionArray():
            return Parts("ExtensionArray", (str(value.dtype), *value))
        case pd.Timestamp():
            return Parts("Timestamp", (value.isoformat(), value.tz and str(value.tz), value.unit))
        case pd.Timedelta():
            return Parts("Timedelta", (value.to_timedelta64(),))
        case pd.Period():
            return Parts("Period", (value.ordinal, value.freqstr))
        case pd.Interval():
            return Parts("Interval", (value.left, value.right, value.closed))
    return Parts("missing", (value is pd.NaT,)) if value is pd.NA or value is pd.NaT else None


def _column(holder: Any) -> Any:
    """Return the values of a pandas Series or Index, in a form that can be sent with its dtype."""
    return _decompose_ndarray(holder.to_numpy()) if isinstance(holder.dtype, _numpy().dtype) else holder.array


def _numpy() -> Any:
    return import_module("numpy")


def _pandas() -> Any:
    return import_module("pandas")


def _object_array(shape: tuple[int, ...], *items: Any) -> Any:
    """Rebuild a NumPy array of dtype `object` from its shape and items."""
    return _numpy().fromiter(items, object, len(items)).reshape(shape)


def _series(values: Any, index: Any = None, name: Any = None) -> Any:
    return _pandas().core.series.Series(values, index, values.dtype, name)


def _frame(index: Any, names: Any, *columns: Any) -> Any:
    """Rebuild a DataFrame from its index, its column names and each column's values."""
    frame = _pandas().core.frame.DataFrame(dict(enumerate(map(_series, columns))), range(len(index)))
    frame.index, frame.columns = index, names
    return frame


def _index(values: Any, name: Any, frequency: str | None) -> Any:
    index = _pandas().Index(values, values.dtype, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency and index.dtype.kind in "mM" else index


def _timestamp(text: str, zone: str | None, unit: str) -> Any:
    moment = _pandas().Timestamp(text).as_unit(unit)
    return moment.tz_convert(zone) if zone and "(" not in zone else moment


_ARRAY_BUILDERS: dict[str, Callable[..., Any]] = {
    "ndarray": lambda text: _numpy().lib.format.read_array(BytesIO(b64decode(text)), allow_pickle=False),
    "objects": _object_array,
    "numpy scalar": lambda array: array[()],
    "dtype": lambda text: _numpy().dtype(text),
    "DataFrame": _frame,
    "Series": _series,
    "Index": _index,
    "RangeIndex": lambda span, name: _pandas().RangeIndex.from_range(span, name),
    "MultiIndex": lambda levels, codes, names: _pandas().MultiIndex(levels, codes, names=names),
    "Categorical": lambda codes, categories, ordered: _pandas().Categorical.from_codes(codes, categories, ordered),
    "ExtensionArray": lambda dtype, *items: _pandas().array(list(items), dtype),
    "Timestamp": _timestamp,
    "Timedelta": lambda span: _pandas().Timedelta(span),
    "Period": lambda ordinal, frequency: _pandas().Period(ordinal=ordinal, freq=frequency),
    "Interval": lambda *parts: _pandas().Interval(*parts),
    "missing": lambda is_time: _pandas().NaT if is_time else _pandas().NA,
}

# SymPy's builder is not among these, as only the test process rebuilds expressions.
BUILDERS = _IMMUTABLE_BUILDERS | _EXCEPTION_BUILDERS | _ARRAY_BUILDERS
