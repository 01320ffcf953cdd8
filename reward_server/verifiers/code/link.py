"""One end of the line between the tests and the program. Either may ask, and be asked while it waits."""

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, NoReturn

from reward_server.sandbox.launcher import CHANNEL_IN, CHANNEL_OUT
from reward_server.verifiers.code.copies import Copies
from reward_server.verifiers.code.plain import Parts
from reward_server.verifiers.code.remote import Remote


class Link(Copies):
    stand_in: type[Remote]

    def __init__(self, first_number: int, builders: dict[str, Callable[..., Any]]) -> None:
        self._lent: dict[int | str, Any] = {}
        self._lent_keys: dict[int, int] = {}  # by id
        self._borrowed: dict[int | str, Remote] = {}
        own: dict[str, Callable[..., Any]] = {"lent": self._borrow, "yours": self._own, "member": self._member}
        super().__init__(first_number, own | builders)
        # They close only as the process ends, so by the time that the other side notices, its exit code is settled.
        self._inbox = os.fdopen(CHANNEL_IN, "rb", closefd=False)
        self._outbox = os.fdopen(CHANNEL_OUT, "wb", closefd=False)
        self._turn = threading.RLock()

    @abstractmethod
    def _perform(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any], note: Any) -> Any: ...

    @abstractmethod
    def _broken(self, error: BaseException) -> NoReturn:
        """Ends the process. An exception would not do: a test that expects one would pass."""

    def _note(self) -> Any:
        """What goes along with each message."""

    def _take_note(self, note: Any) -> None:
        """Receives what came along with a reply."""

    def _watched(self) -> Iterable[int]:
        """The numbers of the objects whose changes cross with every question, even one that does not mention them."""
        return ()

    def _watch(self, operation: str, args: tuple[Any, ...], result: Any, reached: list[int]) -> None:
        """Receives the numbers of the objects that a question and its answer reached."""

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            self._send(self.pack(("ask", (operation, args, tuple(kwargs.items())), self._note()), self._watched()))
            verb, content, note, reached = self.answer_questions()
        self._take_note(note)
        if verb == "returned":
            self._watch(operation, args, content, reached)
            return content
        if not self._may_raise(content, operation):
            raise RuntimeError(f"the call raised {type(content).__name__}")
        raise content

    def _may_raise(self, error: Any, operation: str) -> bool:
        # StopIteration would end a test's loop early and in silence.
        return isinstance(error, Exception) and (operation == "next" or not isinstance(error, StopIteration))

    def answer_questions(self) -> tuple[str, Any, Any, list[int]]:
        """Until a reply comes."""
        while True:
            try:
                (verb, content, note), reached = self.unpack(self._inbox.readline())
                if verb != "ask":
                    return verb, content, note, reached
                operation, args, kwargs = content
                try:
                    outcome = "returned", self._perform(operation, args, dict(kwargs), note)
                except MemoryError:
                    raise
                except (Exception, SystemExit) as error:
                    outcome = "raised", error
                self._send(self.pack((*outcome, self._note()), reached))
            except BaseException as error:
                self._broken(error)

    def _send(self, line: bytes) -> None:
        try:
            self._outbox.write(line)
            self._outbox.flush()
        except OSError as error:
            self._broken(error)

    def _special(self, value: Any) -> Any:
        if isinstance(value, Remote):
            return Parts("yours", (value._key_,))
        if isinstance(value, Enum) and self._is_record(type(value)):
            return Parts("member", (type(value).__name__, value.name))
        return value

    def _other(self, value: Any) -> Parts:
        return Parts("lent", (self._lend(value),))

    def _lend(self, value: Any) -> int:
        key = self._lent_keys.setdefault(id(value), len(self._lent_keys))
        self._lent[key] = value
        return key

    def _borrow(self, key: int | str, *description: Any) -> Remote:
        if key not in self._borrowed:
            self._borrowed[key] = self.stand_in(self.ask, key)
        return self._borrowed[key]

    def _own(self, key: int | str) -> Any:
        return self._lent[key]

    def _member(self, kind: str, name: str) -> Any:
        enumeration: Any = self._find_class(kind)
        return enumeration.__members__[name]
