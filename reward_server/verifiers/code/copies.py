"""Messages as lines of JSON, between two processes that each keep a copy of the objects that can change.

Such an object has one number on both sides, so cycles and identity survive, and a change made on one side is made on
the other when the object is next mentioned. A message is a value, and an entry for each object within its reach.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain, count
from json import dumps, loads
from typing import Any

from reward_server.verifiers.code import arrays, exceptions, plain
from reward_server.verifiers.code.plain import PREDICATES, Parts

_ATOMS = {type(None), bool, int, float, str}
_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, deque, bytearray, Counter, OrderedDict, defaultdict, dict)
}
COPIED = frozenset({*_ATOMS, *_CONTAINERS.values(), *plain.CLASSES})  # a subclass crosses as its base
RECORD, ARRAY, SEALED = "record", "array", "sealed"  # a class's instance; NumPy's or pandas'; one sent once, whole


class Copies(ABC):
    def __init__(self, first_number: int, builders: dict[str, Callable[..., Any]]) -> None:
        self._builders = plain.BUILDERS | arrays.BUILDERS | exceptions.BUILDERS | builders
        self._free_numbers = count(first_number, 2)  # the other side has the other parity
        self._objects: dict[int, tuple[Any, str]] = {}
        self._numbers: dict[int, int] = {}  # by id
        self._agreed: dict[int, int] = {}  # the hash of the contents that the other side has
        self._sealed: dict[int, Parts] = {}
        self._reached: deque[int] = deque()
        self._arriving: dict[int, list[Any]] = {}

    @abstractmethod
    def _special(self, value: Any) -> Any:
        """What to send in place of a value that this side does not copy in the usual way; else the value."""

    @abstractmethod
    def _other(self, value: Any) -> Parts:
        """For a value that cannot be copied."""

    @abstractmethod
    def _is_record(self, kind: type) -> bool:
        """Whether the instances of a class cross as their attributes."""

    @abstractmethod
    def _describe_class(self, kind: type) -> tuple[Any, ...]: ...

    @abstractmethod
    def _find_class(self, name: str, *description: Any) -> type: ...

    def pack(self, value: Any, also: Iterable[int] = ()) -> bytes:
        """`also`: the numbers of further objects whose changes are to be sent."""
        self._reached = deque(also)
        root, entries, seen = dumps(self._encode(value)), [], set()
        while self._reached:  # not by recursion, as a linked list may be long
            if (number := self._reached.popleft()) not in seen:
                seen.add(number)
                entries.append(self._entry(number))
        return f"[{root},[{','.join(entries)}]]\n".encode()

    def unpack(self, line: bytes) -> tuple[Any, list[int]]:
        """The value, and the numbers of the objects within its reach."""
        root, entries = loads(line)
        changed = [entry for entry in entries if len(entry) > 1]
        self._arriving = {number: rest for number, *rest in changed if number not in self._objects}
        fresh = set(self._arriving)
        for number, *_ in changed:
            self._object(number)
        # Records first, as sets and dictionaries may hash them by their attributes.
        for number, _, _, contents in sorted(changed, key=lambda entry: entry[1] != RECORD):
            target, kind = self._objects[number]
            if kind != SEALED and not (kind == ARRAY and number in fresh):
                _fill(target, kind, self._decode_all(contents))
        for number, *_ in changed:
            self._agreed[number] = hash(self._contents(number))
        return self._decode(root), [number for number, *_ in entries if number in self._objects]

    def _seal(self, value: Any, parts: Parts) -> Parts:
        """Sends `parts` once. Should the object come back, it is known by its number."""
        number = self._keep(value, SEALED, next(self._free_numbers))
        self._sealed[number] = parts
        self._reached.append(number)
        return Parts("@", (number,))

    def _keep(self, value: Any, kind: str, number: int) -> int:
        self._objects[number], self._numbers[id(value)] = (value, kind), number
        return number

    def _encode(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if type(value) is Parts:
            return [value.tag, *self._encode_all(value.parts)]
        if id(value) not in self._numbers:
            if (special := self._special(value)) is not value:
                return self._encode(special)
            if not (kind := self._kind(value)):
                parts = arrays.take_apart(value) or plain.take_apart(value) or exceptions.take_apart(value)
                if not parts and isinstance(value, int | float | str):
                    return value  # JSON writes a subclass as its base
                return self._encode(parts or self._other(value))
            self._keep(value, kind, next(self._free_numbers))
        self._reached.append(self._numbers[id(value)])
        return ["@", self._numbers[id(value)]]

    def _encode_all(self, values: Iterable[Any]) -> list[Any]:
        return [value if type(value) in _ATOMS else self._encode(value) for value in values]

    def _kind(self, value: Any) -> str | None:
        if isinstance(value, tuple | int | float | str | BaseException):
            return None
        container = next((name for name, kind in _CONTAINERS.items() if isinstance(value, kind)), None)
        return container or (ARRAY if arrays.is_array(value) else RECORD if self._is_record(type(value)) else None)

    def _contents(self, number: int) -> str:
        value, kind = self._objects[number]
        if kind in (SEALED, ARRAY):
            value = [self._sealed.get(number) if kind == SEALED else arrays.take_apart(value)]
        elif kind == RECORD or isinstance(value, dict):
            value = chain.from_iterable((attributes(value) if kind == RECORD else value).items())
        return dumps(self._encode_all(value))

    def _entry(self, number: int) -> str:
        (value, kind), contents = self._objects[number], self._contents(number)
        agreed, self._agreed[number] = self._agreed.get(number), hash(contents)
        if agreed == hash(contents):
            return f"[{number}]"
        arguments: tuple[Any, ...] = ()
        if agreed is None and kind == RECORD:
            arguments = self._describe_class(type(value))
        elif agreed is None and kind in ("deque", "defaultdict"):
            arguments = ((), value.maxlen) if kind == "deque" else (value.default_factory,)
        return f'[{number},"{kind}",{dumps(self._encode_all(arguments))},{contents}]'

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in _ATOMS:
            return encoded
        tag, *parts = encoded
        return self._object(*parts) if tag == "@" else self._builders[tag](*self._decode_all(parts))

    def _decode_all(self, encoded: list[Any]) -> list[Any]:
        return [item if type(item) in _ATOMS else self._decode(item) for item in encoded]

    def _object(self, number: int) -> Any:
        if number not in self._objects:
            kind, arguments, contents = self._arriving.pop(number)
            if kind in (ARRAY, SEALED):
                [value] = self._decode_all(contents)
                if kind == ARRAY and not arrays.is_array(value):
                    raise TypeError("not an array")
            elif kind == RECORD:
                value = object.__new__(self._find_class(*self._decode_all(arguments)))
            else:
                value = _CONTAINERS[kind](*self._decode_all(arguments))
            self._keep(value, kind, number)
        return self._objects[number][0]


def attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return (own or {}) | (slots or {})


def _fill(target: Any, kind: str, contents: list[Any]) -> None:
    if kind == ARRAY:
        arrays.overwrite(target, *contents)
    elif kind == RECORD:
        for name in attributes(target):
            object.__delattr__(target, name)
        for name, value in zip(contents[::2], contents[1::2], strict=True):
            if not (name.startswith("__") or name in PREDICATES or callable(getattr(type(target), name, None))):
                object.__setattr__(target, name, value)
    else:
        target.clear()
        if isinstance(target, dict):
            for key, value in zip(contents[::2], contents[1::2], strict=True):
                target[key] = value
        else:
            (target.update if isinstance(target, set) else target.extend)(contents)
