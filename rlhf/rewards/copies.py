"""Copies of a data row's values for reward functions, which may change their arguments."""

import copy
from typing import Any

MAX_PRIVATE_ENTRIES = 256  # in a value's lists and dicts. Strings are never copied, so their length does not count.


class RowCopies:
    """Deep-copies the values of rows for one call of a function.

    Each sample gets its own copy, unless `shares_large` is set and the value has many entries, as a problem's tests do.
    Then the prompt's samples share a copy, and the caller must ask `were_changed` after the call. The first sample
    still has its own, which shows a change that the others would undo among themselves, such as reversing a list.
    """

    def __init__(self, shares_large: bool) -> None:
        self._shares_large = shares_large
        # Each large original, by its id, with the first sample's copy and then the other samples'.
        self._large: dict[int, tuple[Any, list[Any]]] = {}

    def of(self, value: Any) -> Any:
        """Return a deep copy of `value` for one sample."""
        if id(value) not in self._large:
            if not self._shares_large or _count_entries(value) <= MAX_PRIVATE_ENTRIES:
                return copy.deepcopy(value)
            self._large[id(value)] = value, []
        _, copies = self._large[id(value)]
        if len(copies) < 2:
            copies.append(copy.deepcopy(value))
        return copies[-1]

    def were_changed(self) -> bool:
        """Return whether the function has changed a value that some samples share."""
        try:
            return any(len(copies) > 1 and copies != [value, value] for value, copies in self._large.values())
        except (ValueError, RuntimeError):  # it now holds an array or a tensor, which compares element by element
            return True


def _count_entries(value: Any) -> int:
    """Count the entries of a list or dict, and of all those inside it."""
    if isinstance(value, dict):
        value = list(value.values())
    return len(value) + sum(map(_count_entries, value)) if isinstance(value, list) else 0
