"""Copies of a data row's values for reward functions, which may change their arguments."""

import copy
from typing import Any, NamedTuple

from rlhf.types import Sample

MAX_PRIVATE_ENTRIES = 256  # in a value's lists and dicts. Strings are never copied, so their length does not count.


class _LargeValue(NamedTuple):
    original: Any
    copies: list[Any]  # the first sample's, and then the one that the others share
    places: dict[int, int]  # the order in which samples asked for it, by their ids


class RowCopies:
    """Deep-copies the values of rows for one call of a function.

    Each sample gets its own copy, unless `shares_large` is set and the value has many entries, as a problem's tests do.
    Then the prompt's samples share a copy, and the caller must ask `were_changed` after the call. The first sample
    still has its own, which shows a change that the others would undo among themselves, such as reversing a list.
    """

    def __init__(self, shares_large: bool) -> None:
        self._shares_large = shares_large
        self._large: dict[int, _LargeValue] = {}  # by the id of the original

    def of(self, value: Any, sample: Sample) -> Any:
        """Return a deep copy of `value` for `sample`."""
        if id(value) not in self._large:
            if not self._shares_large or _count_entries(value) <= MAX_PRIVATE_ENTRIES:
                return copy.deepcopy(value)
            self._large[id(value)] = _LargeValue(value, [], {})
        _, copies, places = self._large[id(value)]
        index = min(places.setdefault(id(sample), len(places)), 1)
        if index == len(copies):
            copies.append(copy.deepcopy(value))
        return copies[index]

    def were_changed(self) -> bool:
        """Return whether the function has changed a value that some samples share."""
        try:
            return any(len(places) > 2 and copies != [value, value] for value, copies, places in self._large.values())
        except (ValueError, RuntimeError):  # it now holds an array or a tensor, which compares element by element
            return True


def _count_entries(value: Any) -> int:
    """Count the entries of a list or dict, and of all those inside it."""
    if isinstance(value, dict):
        value = list(value.values())
    return len(value) + sum(map(_count_entries, value)) if isinstance(value, list) else 0
