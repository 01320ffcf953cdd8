"""The `code` verifier, which runs a response's program against a problem's tests in the sandbox."""

import base64
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import IO, Literal

from pydantic import Field, PrivateAttr

from reward_server.errors import InvalidReference, ServiceFault
from reward_server.protocol import Item, Result
from reward_server.sandbox.launcher import run_script
from reward_server.sandbox.limits import MAX_FOLDER_BYTES, Budget
from reward_server.sandbox.readable import packages_named_in
from reward_server.sandbox.runner import OVER_FILES, TIME_LIMITS, Process, Sandbox, startup_error, wait
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.code.compare import run_checker, same_output, try_checker
from reward_server.verifiers.code.harness import check_test_setup, run_tests
from reward_server.verifiers.code.problems import read_fields, read_problem, starter_code
from reward_server.verifiers.code.program import serve_calls
from reward_server.verifiers.code.records import PROGRAM_ENDED, Event, FunctionProblem, Reporter, ScriptProblem
from reward_server.verifiers.code.run_code import MAX_RUN_SECONDS, RunItem, RunOutcome, RunReply, RunRequest, RunResult
from reward_server.verifiers.code.source import code_in_prompt, program_in
from reward_server.verifiers.text import problem_text

# The time for all of one item's runs. Times CLOCK_FACTOR it must stay under 100 s, when the trainer's client gives up.
ALL_CASES_SECONDS = 60
_MIN_MEMORY_MB = 64
_SLOW_IMPORTS = {
    "pytest": ("reward_server.verifiers.code.pytest_plugin", "unittest.mock"),
    "numpy": ("numpy.random", "numpy.testing"),
    "pandas": ("pandas",),
    "matplotlib": ("matplotlib.pyplot",),
}
# The modules that a launcher imports for its jobs. None if they use no installed package, which makes a start cheaper.
Imports = tuple[str, ...] | None
_SELF_TEST_SECONDS = 10
_SELF_TEST = """
import os
for forbidden in (os.fork, lambda: os.listdir("/")):
    try:
        forbidden()
    except PermissionError:
        print("refused")
"""


@dataclass
class _TestResults:
    """How a program did on a problem's test cases."""

    cases: int
    passed: int = 0
    failure: str = ""  # a description of the first failure
    broke_limit: bool = False


class CodeVerifier(Verifier):
    """Scores a response by running its program against the problem's tests. It also serves `/run_code`."""

    timeout: float = Field(default=10.0, gt=0, le=3600)
    mode: Literal["all", "pass_rate"] = "all"
    float_tolerance: float = Field(default=1e-6, ge=0, lt=1)
    allow_same_process: bool = False
    _sandboxes: dict[Imports, Sandbox] = PrivateAttr(default_factory=dict)  # by their preloaded modules

    @property
    def item_seconds(self) -> float:
        """Return a generous time limit for the worker, as each item's `Budget` enforces the real one."""
        return 2 * max(ALL_CASES_SECONDS, 3 * self.timeout, MAX_RUN_SECONDS)

    def prepare(self) -> None:
        sys.set_int_max_str_digits(0)  # generated tests hold integers of any length
        try:
            self.probe()
        except ServiceFault as error:
            raise startup_error("code", error) from error
        finally:
            self._close_sandbox()  # each worker starts its own

    def probe(self) -> None:
        """Run a trial program, and raise ServiceFault unless it works and is confined."""
        trial = self._open_sandbox(None).run(partial(run_script, _SELF_TEST), _SELF_TEST_SECONDS, self.memory_mb)
        if trial.stdout != "refused\n" * 2:
            raise ServiceFault(f"a trial run failed: {trial.failure_reason}")

    def judge(self, item: Item) -> Result:
        if isinstance(item, RunItem):
            budget = Budget(max(ALL_CASES_SECONDS, item.request.run_timeout))
            reply = self._open_sandbox(()).with_retries(partial(self._run_code, item.request, budget), budget)
            return RunOutcome(reward=None, status="ok", reply=reply)
        prompt_code, starter = code_in_prompt(problem_text(item.prompt)), starter_code(item)
        problem = read_problem(read_fields(item), prompt_code, starter)
        budget = Budget(max(ALL_CASES_SECONDS, 3 * self.timeout))
        # The text that was cut off might have replaced the program, so none is used. The tests still reveal bad data.
        response = "" if item.truncated else item.response
        if isinstance(problem, ScriptProblem):
            results = self._test_script(program_in(response, [], ""), problem, budget)
        else:
            source = program_in(response, problem.program_spec.targets, prompt_code or starter)
            words = problem_text(item.prompt).lower()
            problem = replace(problem, asks_for_function="function" in words and "class" not in words)
            results = self._test_functions(source, problem, budget)
        if item.truncated:
            return Result.ok(0, "it was cut off")
        if not results.failure:
            return Result.ok(1, "passed every test")
        if self.mode == "pass_rate" and (passed := min(results.passed, results.cases - 1)) > 0:
            return Result.ok(passed / results.cases, f"passed {passed} of {results.cases}; {results.failure}")
        return Result.timeout(results.failure) if results.broke_limit else Result.ok(0, results.failure)

    def _run_code(self, request: RunRequest, budget: Budget) -> RunReply:
        """Run the program of a `/run_code` request once, and return its output and the files asked for."""
        asked = request.memory_limit_MB
        memory_mb = self.memory_mb
        if asked > 0:
            memory_mb = min(max(asked, _MIN_MEMORY_MB), memory_mb)
        sandbox = self._open_sandbox(())
        with sandbox.folder() as folder:
            try:
                for name, content in request.files.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(base64.b64decode(content or ""))
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                return RunReply(status="SandboxError", message="`files` names one path as both a file and a folder")
            job = partial(run_script, request.code)
            with sandbox.start(job, folder, request.run_timeout, memory_mb, request.stdin or "") as process:
                wait(process, seconds=request.run_timeout, budget=budget)
            found = {name: folder / name for name in request.fetch_files if (folder / name).is_file()}
            if sum(file.stat().st_size for file in found.values()) > MAX_FOLDER_BYTES:
                found, process.limit = {}, OVER_FILES
            files = {name: base64.b64encode(file.read_bytes()).decode() for name, file in found.items()}
        late = process.limit in TIME_LIMITS
        result = RunResult(
            status="TimeLimitExceeded" if late else "Finished",
            execution_time=process.seconds,
            return_code=None if late else process.exit_code,
            stdout=process.stdout,
            stderr=process.stderr,
        )
        failed = process.exit_code or process.limit
        return RunReply(status="Failed" if failed else "Success", message=process.limit, run_result=result, files=files)

    def _test_script(self, source: str, problem: ScriptProblem, budget: Budget) -> _TestResults:
        """Run a script on each case's standard input, and count the cases whose output is right.

        It stops at the first failure in the mode "all", and at the first timeout in any mode.
        """
        results, job = _TestResults(len(problem.cases)), partial(run_script, source)
        preloaded = _script_imports(source)
        if problem.checker:
            trial = partial(try_checker, problem.checker, problem.imports, *problem.cases[0])
            self._check_data(trial, budget, _script_imports(problem.checker))
        for number, (given, expected) in enumerate(problem.cases, 1):
            process = self._run(job, budget, preloaded, given)
            if process.exit_code or process.limit:
                fault = process.failure_reason
            else:
                is_right = self._accepts(problem.checker, given, expected, process.stdout, budget)
                fault = "" if is_right else "wrong output"
            if fault:
                results.failure, results.broke_limit = results.failure or f"case {number}: {fault}", bool(process.limit)
                if self.mode == "all" or process.limit in TIME_LIMITS:
                    break
            else:
                results.passed += 1
        return results

    def _accepts(self, checker: str, given: str, expected: str | None, output: str, budget: Budget) -> bool:
        """Return True if a script's output is right: by the problem's checker if it has one, else by comparison."""
        if not checker:
            return expected is None or same_output(output, expected, self.float_tolerance)
        reporter = Reporter(stops_at_failure=True)
        process = self._run(
            partial(run_checker, checker, given, expected, output, reporter), budget, _script_imports(checker)
        )
        return bool(reporter.read(process.stdout))

    def _check_data(self, job: Callable[[Reporter], None], budget: Budget, preloaded: Imports) -> None:
        """Run a job that checks the problem's own code, and raise InvalidReference if it reports a fault or fails.

        The job's time is not charged to the program.
        """
        reporter = Reporter(stops_at_failure=True)
        process = self._run(partial(job, reporter), Budget(deadline=budget.deadline), preloaded)
        if reports := reporter.read(process.stdout):
            raise InvalidReference(reports[0][1])
        if process.exit_code or process.limit:
            raise InvalidReference(f"without the program, the tests end with: {process.failure_reason}")

    def _run(self, job: Callable[[], None], budget: Budget, preloaded: Imports, stdin: str = "") -> Process:
        """Run one job in the sandbox under this verifier's limits, and return the ended process."""
        sandbox = self._open_sandbox(preloaded)
        return sandbox.run(job, self.timeout, self.memory_mb, stdin, subfolders=True, budget=budget)

    def _test_functions(self, source: str, problem: FunctionProblem, budget: Budget) -> _TestResults:
        """Run a problem's tests against the program's functions, and count those that pass.

        Tests that cannot run apart from the program raise InvalidReference, unless `allow_same_process` is set.
        """
        reason, preloaded = problem.inseparable, _function_imports(source, problem)
        if not reason:
            sandbox = self._open_sandbox(preloaded)
            attempt = partial(self._run_apart, sandbox, source, problem, budget)
            reports, program, harness = sandbox.with_retries(attempt, budget)
            details = dict(reversed(reports))  # the first of each kind
            if "invalid" in details:
                raise InvalidReference(details["invalid"])
            if not (reason := details.get("inseparable", "")):
                return _count_results(problem, reports, program, harness)
        if not self.allow_same_process:
            raise InvalidReference(
                "with the option allow_same_process, these tests would run in the program's process, where it could "
                f"fake their verdict. They cannot run apart, as they {reason}"
            )
        self._check_data(partial(check_test_setup, problem), budget, preloaded)
        reporter = Reporter(self.mode == "all")
        job = partial(run_tests, problem, reporter, self.float_tolerance, source)
        process = self._run(job, budget, preloaded)
        return _count_results(problem, reporter.read(process.stdout), process, process)

    def _run_apart(
        self, sandbox: Sandbox, source: str, problem: FunctionProblem, budget: Budget
    ) -> tuple[list[tuple[Event, str]], Process, Process]:
        """Run the program and its tests in two connected processes. Return (reports, program, test process)."""
        reporter = Reporter(self.mode == "all")
        serving = partial(serve_calls, problem.program_spec, source)
        testing = partial(run_tests, problem, reporter, self.float_tolerance)
        start = partial(sandbox.start, seconds=self.timeout, memory_mb=self.memory_mb, subfolders=True)
        with ExitStack() as pipes:
            (calls_in, calls_out), (replies_in, replies_out) = _pipe(pipes), _pipe(pipes)
            with (
                sandbox.folder() as folder,  # one for both, as tests may pass files
                start(serving, folder, channels=(calls_in, replies_out)) as program,
                start(testing, folder, channels=(replies_in, calls_out)) as harness,
            ):
                wait(harness, program, seconds=self.timeout, budget=budget)
        return reporter.read(harness.stdout), program, harness

    def _open_sandbox(self, preloaded: Imports) -> Sandbox:
        """Return the sandbox whose launcher has imported the modules `preloaded`, creating it on first use."""
        if preloaded not in self._sandboxes:
            self._sandboxes[preloaded] = Sandbox((run_tests.__module__, *(preloaded or ())), preloaded is not None)
        return self._sandboxes[preloaded]

    def _close_sandbox(self) -> None:
        while self._sandboxes:
            self._sandboxes.popitem()[1].close()


def _function_imports(source: str, problem: FunctionProblem) -> Imports:
    """Return the modules to preload for a program and its tests, or None if they use no installed package."""
    if preloaded := _slow_imports(problem.libraries):
        return preloaded
    sources = (source, problem.program_spec.prelude, problem.setup, problem.tests, problem.checker)
    return () if packages_named_in(*sources) else None


def _script_imports(source: str) -> Imports:
    """Return the slow modules to preload for a script, which may be (), or None if it uses no installed package."""
    packages = packages_named_in(source)
    return _slow_imports(packages) if packages else None


def _slow_imports(used: set[str]) -> tuple[str, ...]:
    """Return the modules to preload for the `used` libraries that are slow to import.

    Each library in _SLOW_IMPORTS brings those listed before it, so that few different launchers are needed.
    """
    needed = [index for index, library in enumerate(_SLOW_IMPORTS, 1) if library in used]
    libraries = list(_SLOW_IMPORTS)[: max(needed, default=0)]
    modules = tuple(module for library in libraries if find_spec(library) for module in _SLOW_IMPORTS[library])
    return (*modules, "sympy") if "sympy" in used and find_spec("sympy") else modules


def _pipe(stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    """Return the reading and the writing end of a new pipe, to be closed with `stack`."""
    reading, writing = os.pipe()
    return stack.enter_context(os.fdopen(reading, "rb", 0)), stack.enter_context(os.fdopen(writing, "wb", 0))


def _count_results(
    problem: FunctionProblem, reports: list[tuple[Event, str]], program: Process, harness: Process
) -> _TestResults:
    """Count the passed cases in the test process's reports, and find the first failure."""
    counts, details = Counter(event for event, _ in reports), dict(reversed(reports))
    results = _TestResults(
        problem.cases + counts["collected"] - counts["excused"], counts["passed"], details.get("failed", "")
    )
    if "doubted" in details and "cleared" not in details:  # later tests may have passed by a faked comparison
        events = [event for event, _ in reports]
        results.passed = events[: events.index("doubted")].count("passed")
    if results.failure == PROGRAM_ENDED or not (results.failure or "finished" in details):
        culprit = program if results.failure else harness
        results.failure, results.broke_limit = culprit.failure_reason, bool(culprit.limit)
    return results
