"""The two kinds of problem: functions to call, or a script to feed."""

from dataclasses import dataclass, field

from reward_server.verifiers.code.program import Brief

SOLUTION = "solution"  # the module from which tests import the program
TESTS = "tests"  # their own module
# What the examiner gives to the tests.
CASE, SAME_JSON, CLOSE, CHECKER, INSPECT = "__case__", "__same_json__", "__close__", "__checker__", "__inspect__"


@dataclass(frozen=True)
class FunctionProblem:
    brief: Brief
    setup: str
    tests: str
    cases: int  # each stands in a `with` block that reports it; a test file's are counted as it runs
    unimported: list[str]  # the targets that the tests use without importing them
    is_test_file: bool = False  # for pytest or unittest
    helpers: str = ""  # the problem's own code, if the tests use any of it
    needs: str = ""  # every import of the tests, wherever it stands
    libraries: set[str] = field(default_factory=set)
    fetched: set[str] = field(default_factory=set)  # targets that are values or exceptions, not things to call
    patched: list[str] = field(default_factory=list)
    inseparable: str = ""  # what the tests do that needs the program in their own process
    asks_for_function: bool = False  # the prompt speaks of a function, and of no class
    checker: str = ""


@dataclass(frozen=True)
class ScriptProblem:
    cases: list[tuple[str, str | None]]  # input, and expected output (None: any)
    checker: str = ""
    needs: str = ""  # the checker's imports
