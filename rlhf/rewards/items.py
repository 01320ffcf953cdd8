"""The JSON items that verifiers are sent. A row's tests can take megabytes, so its samples share one encoding."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from rlhf.types import Prompt

_BODY = b'{"items":[%b]}'


class _EncodedRow:
    """A prompt's `reference` and `metadata` as a JSON object."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt  # keeps the ids by which `ItemEncoder` finds this row from being reused
        self.json = json.dumps({"reference": prompt.reference, "metadata": prompt.metadata}).encode()


@dataclass(frozen=True)
class QueuedItem:
    """One response to score. Its JSON is put together only when it is sent."""

    own_json: bytes
    row: _EncodedRow

    @property
    def size(self) -> int:
        """The length of `to_json()`, in bytes."""
        return len(self.own_json) + len(self.row.json)

    def to_json(self) -> bytes:
        return b"%b, %b" % (self.own_json[:-1], self.row.json[1:])


class RequestBody:
    """The body of one request for `items`, as a stream that can be sent several times.

    It is not bytes, because httpx's requests are in reference cycles, and would keep those until a garbage collection.
    """

    def __init__(self, items: list[QueuedItem]) -> None:
        self.items = items
        self.size = len(_BODY % b"") + sum(item.size + 1 for item in items) - 1  # with a comma between the items

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield _BODY % b",".join(item.to_json() for item in self.items)


class ItemEncoder:
    """Makes items, and keeps each row's encoding for as long as an item of that row is unanswered."""

    def __init__(self) -> None:
        self._rows: WeakValueDictionary[tuple[int, int], _EncodedRow] = WeakValueDictionary()

    def encode(self, prompt: Prompt, fields: dict[str, Any]) -> QueuedItem:
        """Return an item with the prompt's reference and metadata, and with at least one of its own `fields`."""
        key = id(prompt.reference), id(prompt.metadata)  # these stay when an environment changes the prompt's text
        if (row := self._rows.get(key)) is None:
            row = self._rows[key] = _EncodedRow(prompt)
        return QueuedItem(json.dumps(fields).encode(), row)
