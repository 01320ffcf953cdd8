"""Rows that a Python program hands over: a `datasets.Dataset`, or a list."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pydantic_core

from rlhf.data.formats import ARROW_BATCH_ROWS, Rows, arrow_rows
from rlhf.runtime.errors import InputError


def passed_rows(data: Any, name: str) -> Rows:
    """`name` is the argument's. The rows are copies, so the program's own stay as they are."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(data, datasets.Dataset):
        if data.format["type"] != "custom":  # which is a transform, and must run
            rows = arrow_rows(data.with_format("arrow").iter(ARROW_BATCH_ROWS))
            # Arrow holds the values of a `Json` feature as text.
            names = [column.name for column in data.data.schema if "arrow.json" in str(column.type)]
            decode = datasets.Features({name: data.features[name] for name in names}).decode_example
            return _with_decoded(rows, names, decode) if names else rows
    elif not isinstance(data, Sequence) or isinstance(data, bytes):
        raise InputError(f"{name} should be a datasets.Dataset or a list of rows, not {_advice(data)}")
    return ((number, plain_row(row, f"{name}, row {number}")) for number, row in enumerate(data, 1))


def _with_decoded(rows: Rows, names: list[str], decode: Callable[[dict[str, Any]], dict[str, Any]]) -> Rows:
    for number, row in rows:
        row.update(decode({name: row[name] for name in names}))
        yield number, row


def _advice(data: Any) -> str:
    kind = type(data).__name__
    if isinstance(data, Mapping):
        has_splits = data and all(hasattr(value, "features") for value in data.values())
        return f"a {kind}. " + (f"Choose one of {list(data)}." if has_splits else "For columns, Dataset.from_dict(...)")
    if hasattr(data, "columns"):
        return f"a {kind}. Pass Dataset.from_pandas(...) or Dataset.from_polars(...)."
    return f"a {kind}." + " A run needs all its rows at hand, so pass list(...)." * isinstance(data, Iterable)


def plain_row(row: Any, place: str) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if not hasattr(value, "tolist"):  # as NumPy's and PyTorch's numbers and arrays have
            raise ValueError(f"it holds a {type(value).__name__}, and a row may hold only what JSON can")
        return value.tolist()

    try:
        return pydantic_core.to_jsonable_python(row, bytes_mode="base64", fallback=convert)
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
