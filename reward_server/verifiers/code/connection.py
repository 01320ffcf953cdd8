"""The connection between the test process and the program's process. Both sides run this code.

A message is a line of JSON. Immutable values are copied. Lists, dictionaries and other mutable data are copied and then
tracked, so that both copies stay equal. Any other object stays in its process, and the other side gets a proxy.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import chain, count
from json import dumps, loads
from typing import Any, NoReturn

from reward_server.sandbox.launcher import CHANNEL_IN, CHANNEL_OUT
from reward_server.verifiers.code.proxies import Proxy
from reward_server.verifiers.code.values import (
    BUILDERS,
    PREDICATES,
    VALUE_TYPES,
    Parts,
    attributes,
    decompose,
    decompose_array,
    is_array,
    overwrite_array,
)

_ATOMS = {type(None), bool, int, float, str}
_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, deque, bytearray, Counter, OrderedDict, defaultdict, dict)
}
COPIED = frozenset({*_ATOMS, *_CONTAINERS.values(), *VALUE_TYPES})  # a subclass is sent as its base
# The kinds of tracked object, besides the names in _CONTAINERS.
RECORD = "record"  # an instance of one of the problem's own classes, such as ListNode, sent as its attributes
ARRAY = "array"  # a NumPy array, or a pandas Series or DataFrame
SEALED = "sealed"  # an object that is sent once, whole, and whose later changes are not sent


class Codec(ABC):
    """Encodes values as lines of JSON for another process, and keeps both sides' copies of mutable objects in step.

    A tracked object has one number on both sides, so cycles and identity survive, and a change on one side is made on
    the other when the object is next sent. A message is a value, and an entry for each tracked object reachable from
    it. `first_number` is 0 on one side and 1 on the other. `builders` adds to `values.BUILDERS`.
    """

    def __init__(self, first_number: int, builders: dict[str, Callable[..., Any]]) -> None:
        self._builders = BUILDERS | builders
        self._free_numbers = count(first_number, 2)  # the other side has the other parity
        self._objects: dict[int, tuple[Any, str]] = {}  # each tracked object and its kind, by number
        self._numbers: dict[int, int] = {}  # by id
        self._synced_hashes: dict[int, int] = {}  # the hash of the contents that the other side has
        self._sealed: dict[int, Parts] = {}
        self._reached: deque[int] = deque()  # the objects that the message being packed refers to
        self._arriving: dict[int, list[Any]] = {}  # the entries of new objects in the message being unpacked

    @abstractmethod
    def _substitute(self, value: Any) -> Any:
        """Return what to send in place of a value that needs special handling, or else the value itself."""

    @abstractmethod
    def _reference(self, value: Any) -> Parts:
        """Return what to send for a value that cannot be copied, such as a function."""

    @abstractmethod
    def _is_record(self, kind: type) -> bool:
        """Return True if instances of this class are copied attribute by attribute."""

    @abstractmethod
    def _describe_class(self, kind: type) -> tuple[Any, ...]:
        """Return the arguments with which the other side's `_find_class` finds or recreates a record's class."""

    @abstractmethod
    def _find_class(self, name: str, *description: Any) -> type:
        """Return this side's class for records that the other side described with `_describe_class`."""

    def pack(self, value: Any, also: Iterable[int] = ()) -> bytes:
        """Encode a value as one message. `also` gives the numbers of further tracked objects to send the changes of."""
        self._reached = deque(also)
        root, entries, seen = dumps(self._encode(value)), [], set()
        while self._reached:  # not by recursion, as a linked list may be long
            if (number := self._reached.popleft()) not in seen:
                seen.add(number)
                entries.append(self._entry(number))
        return f"[{root},[{','.join(entries)}]]\n".encode()

    def unpack(self, line: bytes) -> tuple[Any, list[int]]:
        """Decode a message and apply its changes.

        Return its value, and the numbers of the tracked objects it reaches.
        """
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
            self._synced_hashes[number] = hash(self._contents(number))
        return self._decode(root), [number for number, *_ in entries if number in self._objects]

    def _seal(self, value: Any, parts: Parts) -> Parts:
        """Track `value` as an object that is sent once, as `parts`, and return the reference to send for it.

        If the other side sends it back, this side gets the original object.
        """
        number = self._track(value, SEALED, next(self._free_numbers))
        self._sealed[number] = parts
        self._reached.append(number)
        return Parts("@", (number,))

    def _track(self, value: Any, kind: str, number: int) -> int:
        """Start tracking an object under `number`, and return that number."""
        self._objects[number], self._numbers[id(value)] = (value, kind), number
        return number

    def _encode(self, value: Any) -> Any:
        """Convert a value to JSON data: an atom, `["@", number]` for a tracked object, or `[tag, *parts]`."""
        if type(value) in _ATOMS:
            return value
        if type(value) is Parts:
            return [value.tag, *self._encode_all(value.parts)]
        if id(value) not in self._numbers:
            if (special := self._substitute(value)) is not value:
                return self._encode(special)
            if not (kind := self._kind(value)):
                parts = decompose(value)
                if not parts and isinstance(value, int | float | str):
                    return value  # JSON writes a subclass as its base
                return self._encode(parts or self._reference(value))
            self._track(value, kind, next(self._free_numbers))
        self._reached.append(self._numbers[id(value)])
        return ["@", self._numbers[id(value)]]

    def _encode_all(self, values: Iterable[Any]) -> list[Any]:
        return [value if type(value) in _ATOMS else self._encode(value) for value in values]

    def _kind(self, value: Any) -> str | None:
        """Return the kind under which a mutable value is tracked, or None if it is not to be tracked."""
        if isinstance(value, tuple | int | float | str | BaseException):
            return None
        for name, container in _CONTAINERS.items():
            if isinstance(value, container):
                return name
        if is_array(value):
            return ARRAY
        return RECORD if self._is_record(type(value)) else None

    def _contents(self, number: int) -> str:
        """Return a tracked object's present contents as a JSON list. Keys and values alternate in a mapping's."""
        value, kind = self._objects[number]
        if kind == SEALED:
            value = [self._sealed.get(number)]
        elif kind == ARRAY:
            value = [decompose_array(value)]
        elif kind == RECORD:
            value = chain.from_iterable(attributes(value).items())
        elif isinstance(value, dict):
            value = chain.from_iterable(value.items())
        return dumps(self._encode_all(value))

    def _entry(self, number: int) -> str:
        """Return a tracked object's entry in a message, as JSON text.

        That is `[number]` if the other side's copy is up to date, and otherwise `[number, kind, constructor arguments,
        contents]`.
        """
        (value, kind), contents = self._objects[number], self._contents(number)
        synced_hash = self._synced_hashes.get(number)
        self._synced_hashes[number] = hash(contents)
        if synced_hash == hash(contents):
            return f"[{number}]"
        arguments: tuple[Any, ...] = ()
        if synced_hash is None and kind == RECORD:
            arguments = self._describe_class(type(value))
        elif synced_hash is None and kind in ("deque", "defaultdict"):
            arguments = ((), value.maxlen) if kind == "deque" else (value.default_factory,)
        return f'[{number},"{kind}",{dumps(self._encode_all(arguments))},{contents}]'

    def _decode(self, encoded: Any) -> Any:
        """Convert JSON data that `_encode` produced back to a value."""
        if type(encoded) in _ATOMS:
            return encoded
        tag, *parts = encoded
        return self._object(*parts) if tag == "@" else self._builders[tag](*self._decode_all(parts))

    def _decode_all(self, encoded: list[Any]) -> list[Any]:
        return [item if type(item) in _ATOMS else self._decode(item) for item in encoded]

    def _object(self, number: int) -> Any:
        """Return the tracked object with this number, creating it if it is new in the message being unpacked."""
        if number not in self._objects:
            kind, arguments, contents = self._arriving.pop(number)
            if kind in (ARRAY, SEALED):
                [value] = self._decode_all(contents)
                if kind == ARRAY and not is_array(value):
                    raise TypeError("not an array")
            elif kind == RECORD:
                value = object.__new__(self._find_class(*self._decode_all(arguments)))
            else:
                value = _CONTAINERS[kind](*self._decode_all(arguments))
            self._track(value, kind, number)
        return self._objects[number][0]


def _fill(target: Any, kind: str, contents: list[Any]) -> None:
    """Replace the contents of a tracked object in place. A record's methods cannot be overridden this way."""
    if kind == ARRAY:
        overwrite_array(target, *contents)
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
        elif isinstance(target, set):
            target.update(contents)
        else:
            target.extend(contents)


class Connection(Codec):
    """One end of the pipes between the test process and the program's process, for remote calls in both directions.

    A side that waits for a reply serves the other's requests meanwhile, so the program can call a test's callback.
    """

    proxy_class: type[Proxy]  # for the other process's objects

    def __init__(self, first_number: int, builders: dict[str, Callable[..., Any]]) -> None:
        self._exported: dict[int | str, Any] = {}  # this side's objects that the other has proxies for, by key
        self._exported_keys: dict[int, int] = {}  # by id
        self._proxies: dict[int | str, Proxy] = {}
        own: dict[str, Callable[..., Any]] = {
            "proxy": self._proxy_for,
            "yours": self._exported_object,
            "member": self._member,
        }
        super().__init__(first_number, own | builders)
        # The pipes close only as the process ends, so its exit code is settled by the time the other side notices.
        self._inbox = os.fdopen(CHANNEL_IN, "rb", closefd=False)
        self._outbox = os.fdopen(CHANNEL_OUT, "wb", closefd=False)
        self._lock = threading.RLock()

    @abstractmethod
    def _perform(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any], side_effects: Any) -> Any:
        """Perform an operation that the other process has requested, and return its result.

        First apply `side_effects`, which came with the request: the program's printed text, or the tests' patches.
        """

    @abstractmethod
    def _abort(self, error: BaseException) -> NoReturn:
        """End this process because the connection failed. Raising would let a test that expects an exception pass."""

    def _side_effects(self) -> Any:
        """Return what the other process must mirror: the program's printed text, or the tests' patches and seeds.

        It is sent along with the next message. This default returns None.
        """

    def _apply_side_effects(self, side_effects: Any) -> None:
        """Mirror here what the other process's `_side_effects` sent with a reply. This default does nothing."""

    def _watched(self) -> Iterable[int]:
        """Return the numbers of the tracked objects whose changes are sent with every request."""
        return ()

    def _watch(self, operation: str, args: tuple[Any, ...], result: Any, reached: list[int]) -> None:
        """Choose which mutable objects `_watched` returns from now on. This default does nothing.

        It is called after the request `operation(*args)` has returned `result`. `reached` are the numbers of the
        tracked objects in the reply.
        """

    def request(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        """Have the other process perform `operation`, and return its result or raise its exception."""
        with self._lock:
            message = "request", (operation, args, tuple(kwargs.items())), self._side_effects()
            self._send(self.pack(message, self._watched()))
            verb, content, side_effects, reached = self.serve_until_reply()
        self._apply_side_effects(side_effects)
        if verb == "returned":
            self._watch(operation, args, content, reached)
            return content
        if not self._may_raise(content, operation):
            raise RuntimeError(f"the call raised {type(content).__name__}")
        raise content

    def _may_raise(self, error: Any, operation: str) -> bool:
        """Return True if an exception that the other process raised during `operation` may be raised here as it is."""
        # StopIteration would end a test's loop early and in silence.
        return isinstance(error, Exception) and (operation == "next" or not isinstance(error, StopIteration))

    def serve_until_reply(self) -> tuple[str, Any, Any, list[int]]:
        """Serve the other process's requests until a reply arrives.

        Returns the reply: "returned" or "raised", the result or exception, the side effects, and the numbers of the
        tracked objects that it reaches.
        """
        while True:
            try:
                (verb, content, side_effects), reached = self.unpack(self._inbox.readline())
                if verb != "request":
                    return verb, content, side_effects, reached
                operation, args, kwargs = content
                try:
                    outcome = "returned", self._perform(operation, args, dict(kwargs), side_effects)
                except MemoryError:
                    raise
                except (Exception, SystemExit) as error:
                    outcome = "raised", error
                self._send(self.pack((*outcome, self._side_effects()), reached))
            except BaseException as error:
                self._abort(error)

    def _send(self, line: bytes) -> None:
        try:
            self._outbox.write(line)
            self._outbox.flush()
        except OSError as error:
            self._abort(error)

    def _substitute(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            return Parts("yours", (value._key_,))
        if isinstance(value, Enum) and self._is_record(type(value)):
            return Parts("member", (type(value).__name__, value.name))
        return value

    def _reference(self, value: Any) -> Parts:
        return Parts("proxy", (self._export(value),))

    def _export(self, value: Any) -> int:
        """Register one of this side's objects for use through a proxy, and return its key."""
        key = self._exported_keys.setdefault(id(value), len(self._exported_keys))
        self._exported[key] = value
        return key

    def _proxy_for(self, key: int | str, *description: Any) -> Proxy:
        """Return the proxy for the other process's object with this key, creating it on first use."""
        if key not in self._proxies:
            self._proxies[key] = self.proxy_class(self.request, key)
        return self._proxies[key]

    def _exported_object(self, key: int | str) -> Any:
        """Return this side's object for a key that the other process has sent back."""
        return self._exported[key]

    def _member(self, kind: str, name: str) -> Any:
        """Return the member `name` of the problem's own enum class `kind`."""
        enumeration: Any = self._find_class(kind)
        return enumeration.__members__[name]
