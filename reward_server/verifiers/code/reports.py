"""How the tests' process tells the verifier what happened: a JSON list a line, of an event and a detail."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from json import dumps, loads
from os import _exit, urandom, write
from typing import Literal, NoReturn

Event = Literal["collected", "excused", "passed", "failed", "finished", "invalid", "inseparable", "doubted", "cleared"]
PROGRAM_ENDED = "the program ended before its tests did"


@dataclass
class Reporter:
    stops_at_failure: bool
    program_ran: bool = False
    # It starts each line, as the tests may print what the program gave them.
    token: str = field(default_factory=lambda: urandom(16).hex())

    def report(self, event: Event, detail: str = "") -> None:
        write(1, f"\n{self.token}{dumps([event, detail[:300]])}\n".encode())

    def end(self, event: Event, detail: str = "") -> NoReturn:
        self.report(event, detail)
        _exit(0)

    def fail(self, detail: str) -> None:
        if not self.program_ran:  # so nothing that the response does can lead here
            self.end("invalid", f"before any call to the program, {detail}")
        (self.end if self.stops_at_failure else self.report)("failed", detail)

    @contextlib.contextmanager
    def case(self, label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(f"failed: {label}" if isinstance(error, AssertionError) else f"{describe(error)} in {label}")
        else:
            self.report("passed")

    def read(self, output: str) -> list[tuple[Event, str]]:
        """In the verifier. A last line without its end was cut off."""
        lines = [line.removeprefix(self.token) for line in output.split("\n")[:-1] if line.startswith(self.token)]
        with contextlib.suppress(ValueError):
            return [(event, detail) for event, detail in map(loads, lines)]
        return []


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
