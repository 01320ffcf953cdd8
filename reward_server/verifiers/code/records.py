"""The records that pass between the worker and the test process: problems one way, and reports of results back."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from json import dumps, loads
from os import _exit, urandom, write
from typing import Literal, NoReturn

from reward_server.verifiers.code.program import ProgramSpec

SOLUTION = "solution"  # the module from which tests import the program
TESTS = "tests"  # the tests' own module
# The names under which the harness gives its functions to the rewritten tests.
CASE, SAME_JSON, CLOSE, CHECKER, INSPECT = "__case__", "__same_json__", "__close__", "__checker__", "__inspect__"
BEFORE = "__before__"


@dataclass(frozen=True)
class FunctionProblem:
    """A problem whose tests call the program's functions or classes. Only `program_spec` may reach the program."""

    program_spec: ProgramSpec
    setup: str  # source that runs before the tests
    tests: str  # their source, rewritten by `analysis`
    cases: int  # the number of asserting statements; 0 for a test file, whose tests are counted as it runs
    unimported: list[str]  # the targets that the tests use without importing them
    is_test_file: bool = False  # for pytest or unittest
    helpers: str = ""  # the problem's own code, if the tests use any of it
    imports: str = ""  # the source of all the tests' imports, run first so that a missing library is bad data
    libraries: set[str] = field(default_factory=set)  # the top-level modules that the tests use
    fetched: set[str] = field(default_factory=set)  # targets that are values or exceptions, not things to call
    patched: list[str] = field(default_factory=list)  # the dotted names in libraries that the tests replace
    inseparable: str = ""  # what the tests do that needs the program in their own process
    asks_for_function: bool = False  # the prompt speaks of a function, and of no class
    checker: str = ""  # the source of the problem's own `check(input, expected, output)`, if any


@dataclass(frozen=True)
class ScriptProblem:
    """A problem whose program is run once for each case, reading standard input and printing its answer."""

    cases: list[tuple[str, str | None]]  # input, and expected output (None: any)
    checker: str = ""  # the source of the problem's own `check(input, expected, output)`, if any
    imports: str = ""  # the checker's imports


Event = Literal[
    "collected",  # pytest found a test
    "excused",  # a test was skipped by its author, and does not count
    "passed",
    "failed",
    "finished",  # the tests ran to their end
    "invalid",  # the data is at fault
    "inseparable",  # the tests cannot run apart from the program
    "doubted",  # the program answered a comparison itself, which is yet to be audited
    "cleared",  # the audit found no faked comparison
]
PROGRAM_ENDED = "the program ended before its tests did"


@dataclass
class Reporter:
    """Carries test results from a sandboxed process to the worker, as JSON lines on standard output.

    The worker creates it and passes it in the job. The job calls `report`, and the worker calls `read` on the output.
    """

    stops_at_failure: bool
    program_ran: bool = False
    # A secret that starts each report, as the tests may also print text that the program chose.
    token: str = field(default_factory=lambda: urandom(16).hex())

    def report(self, event: Event, detail: str = "") -> None:
        """Write one event to standard output."""
        write(1, f"\n{self.token}{dumps([event, detail[:300]])}\n".encode())

    def end(self, event: Event, detail: str = "") -> NoReturn:
        """Write one last event, and exit the process at once."""
        self.report(event, detail)
        _exit(0)

    def fail(self, detail: str) -> None:
        """Report a failed test, and exit if `stops_at_failure`. Before the program has run, report bad data instead.

        That report is the event "invalid", after which the process always exits.
        """
        if not self.program_ran:  # so nothing that the response does can lead here
            self.end("invalid", f"before any call to the program, {detail}")
        (self.end if self.stops_at_failure else self.report)("failed", detail)

    @contextlib.contextmanager
    def case(self, label: str) -> Iterator[None]:
        """Report the block as a test case: passed, or failed through `fail` if it raises. The error is swallowed."""
        try:
            yield
        except Exception as error:
            self.fail(f"failed: {label}" if isinstance(error, AssertionError) else f"{describe(error)} in {label}")
        else:
            self.report("passed")

    def read(self, output: str) -> list[tuple[Event, str]]:
        """Return the (event, detail) pairs in a process's standard output, without a last line that was cut off."""
        lines = [line.removeprefix(self.token) for line in output.split("\n")[:-1] if line.startswith(self.token)]
        with contextlib.suppress(ValueError):
            return [(event, detail) for event, detail in map(loads, lines)]
        return []


def describe(error: BaseException) -> str:
    """Return an exception's class name and message."""
    return f"{type(error).__name__}: {error}"
