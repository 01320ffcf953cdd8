"""Runs the response's program against a problem's tests, in the sandbox."""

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
from reward_server.sandbox.budget import Budget
from reward_server.sandbox.folders import MAX_FOLDER_BYTES
from reward_server.sandbox.readable import packages_named_in
from reward_server.sandbox.runner import OVER_FILES, TIME_LIMITS, Process, Sandbox, refusal, wait
from reward_server.sandbox.script import run_script
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.code.checker import run_checker, try_checker
from reward_server.verifiers.code.compare import same_output
from reward_server.verifiers.code.examiner import examine, rehearse
from reward_server.verifiers.code.problems import read_problem
from reward_server.verifiers.code.program import serve_calls
from reward_server.verifiers.code.references import read_fields, starter_code
from reward_server.verifiers.code.reports import PROGRAM_ENDED, Event, Reporter
from reward_server.verifiers.code.run_code import MAX_RUN_SECONDS, RunItem, RunOutcome, RunReply, RunRequest, RunResult
from reward_server.verifiers.code.source import code_in_prompt, program_in
from reward_server.verifiers.code.suite import FunctionProblem, ScriptProblem
from reward_server.verifiers.text import problem_text

# An item's own time. With CLOCK_FACTOR it must stay under 100 s, after which the trainer's client stops the run.
ALL_CASES_SECONDS = 60
_MIN_MEMORY_MB = 64
_SLOW_IMPORTS = {
    "pytest": ("reward_server.verifiers.code.collector", "unittest.mock"),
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
class _Tally:
    cases: int
    passed: int = 0
    failure: str = ""  # the first
    broke_limit: bool = False


class CodeVerifier(Verifier):
    timeout: float = Field(default=10.0, gt=0, le=3600)
    mode: Literal["all", "pass_rate"] = "all"
    float_tolerance: float = Field(default=1e-6, ge=0, lt=1)
    allow_same_process: bool = False
    _sandboxes: dict[Imports, Sandbox] = PrivateAttr(default_factory=dict)  # by what they have imported

    @property
    def item_seconds(self) -> float:
        """Only a backstop: scored items and /run_code each keep to a limit of their own."""
        return 2 * max(ALL_CASES_SECONDS, 3 * self.timeout, MAX_RUN_SECONDS)

    def prepare(self) -> None:
        sys.set_int_max_str_digits(0)  # generated tests hold integers of any length
        try:
            self.probe()
        except ServiceFault as error:
            raise refusal("code", error) from error
        finally:
            self._close_sandbox()  # each worker starts its own

    def probe(self) -> None:
        """Raises ServiceFault unless a program runs now, and is confined."""
        trial = self._open_sandbox(None).run(partial(run_script, _SELF_TEST), _SELF_TEST_SECONDS, self.memory_mb)
        if trial.stdout != "refused\n" * 2:
            raise ServiceFault(f"a trial run failed: {trial.complaint}")

    def judge(self, item: Item) -> Result:
        if isinstance(item, RunItem):
            budget = Budget(max(ALL_CASES_SECONDS, item.request.run_timeout))
            reply = self._open_sandbox(()).undisturbed(partial(self._run_code, item.request, budget), budget)
            return RunOutcome(reward=None, status="ok", reply=reply)
        prompt_code, starter = code_in_prompt(problem_text(item.prompt)), starter_code(item)
        problem = read_problem(read_fields(item), prompt_code, starter)
        budget = Budget(max(ALL_CASES_SECONDS, 3 * self.timeout))
        # What was cut off may have replaced any program before it. The tests still run, as that finds bad data.
        response = "" if item.truncated else item.response
        if isinstance(problem, ScriptProblem):
            tally = self._feed(program_in(response, [], ""), problem, budget)
        else:
            source = program_in(response, problem.brief.targets, prompt_code or starter)
            words = problem_text(item.prompt).lower()
            problem = replace(problem, asks_for_function="function" in words and "class" not in words)
            tally = self._call(source, problem, budget)
        if item.truncated:
            return Result.ok(0, "it was cut off")
        if not tally.failure:
            return Result.ok(1, "passed every test")
        if self.mode == "pass_rate" and (passed := min(tally.passed, tally.cases - 1)) > 0:
            return Result.ok(passed / tally.cases, f"passed {passed} of {tally.cases}; {tally.failure}")
        return Result.timeout(tally.failure) if tally.broke_limit else Result.ok(0, tally.failure)

    def _run_code(self, request: RunRequest, budget: Budget) -> RunReply:
        asked = request.memory_limit_MB
        memory_mb = min(max(asked, _MIN_MEMORY_MB), self.memory_mb) if asked > 0 else self.memory_mb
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

    def _feed(self, source: str, problem: ScriptProblem, budget: Budget) -> _Tally:
        tally, job = _Tally(len(problem.cases)), partial(run_script, source)
        preloaded = _script_imports(source)
        if problem.checker:
            trial = partial(try_checker, problem.checker, problem.needs, *problem.cases[0])
            self._vet(trial, budget, _script_imports(problem.checker))
        for number, (given, expected) in enumerate(problem.cases, 1):
            process = self._run(job, budget, preloaded, given)
            if process.exit_code or process.limit:
                fault = process.complaint
            else:
                is_right = self._accepts(problem.checker, given, expected, process.stdout, budget)
                fault = "" if is_right else "wrong output"
            if fault:
                tally.failure, tally.broke_limit = tally.failure or f"case {number}: {fault}", bool(process.limit)
                if self.mode == "all" or process.limit in TIME_LIMITS:
                    break
            else:
                tally.passed += 1
        return tally

    def _accepts(self, checker: str, given: str, expected: str | None, output: str, budget: Budget) -> bool:
        if not checker:
            return expected is None or same_output(output, expected, self.float_tolerance)
        reporter = Reporter(stops_at_failure=True)
        process = self._run(
            partial(run_checker, checker, given, expected, output, reporter), budget, _script_imports(checker)
        )
        return bool(reporter.read(process.stdout))

    def _vet(self, job: Callable[[Reporter], None], budget: Budget, preloaded: Imports) -> None:
        """Runs a job that reports only what is wrong with the data. Its time is not the program's."""
        reporter = Reporter(stops_at_failure=True)
        process = self._run(partial(job, reporter), Budget(deadline=budget.deadline), preloaded)
        if reports := reporter.read(process.stdout):
            raise InvalidReference(reports[0][1])
        if process.exit_code or process.limit:
            raise InvalidReference(f"without the program, the tests end with: {process.complaint}")

    def _run(self, job: Callable[[], None], budget: Budget, preloaded: Imports, stdin: str = "") -> Process:
        sandbox = self._open_sandbox(preloaded)
        return sandbox.run(job, self.timeout, self.memory_mb, stdin, nested=True, budget=budget)

    def _call(self, source: str, problem: FunctionProblem, budget: Budget) -> _Tally:
        reason, preloaded = problem.inseparable, _function_imports(source, problem)
        if not reason:
            sandbox = self._open_sandbox(preloaded)
            attempt = partial(self._call_apart, sandbox, source, problem, budget)
            reports, program, examiner = sandbox.undisturbed(attempt, budget)
            details = dict(reversed(reports))  # the first of each kind
            if "invalid" in details:
                raise InvalidReference(details["invalid"])
            if not (reason := details.get("inseparable", "")):
                return _tally(problem, reports, program, examiner)
        if not self.allow_same_process:
            raise InvalidReference(
                "with the option allow_same_process, these tests would run in the program's process, where it could "
                f"fake their verdict. They cannot run apart, as they {reason}"
            )
        self._vet(partial(rehearse, problem), budget, preloaded)
        reporter = Reporter(self.mode == "all")
        job = partial(examine, problem, reporter, self.float_tolerance, source)
        process = self._run(job, budget, preloaded)
        return _tally(problem, reporter.read(process.stdout), process, process)

    def _call_apart(
        self, sandbox: Sandbox, source: str, problem: FunctionProblem, budget: Budget
    ) -> tuple[list[tuple[Event, str]], Process, Process]:
        reporter = Reporter(self.mode == "all")
        serving = partial(serve_calls, problem.brief, source)
        examining = partial(examine, problem, reporter, self.float_tolerance)
        start = partial(sandbox.start, seconds=self.timeout, memory_mb=self.memory_mb, nested=True)
        with ExitStack() as pipes:
            (calls_in, calls_out), (replies_in, replies_out) = _pipe(pipes), _pipe(pipes)
            with (
                sandbox.folder() as folder,  # one for both, as tests may pass files
                start(serving, folder, channels=(calls_in, replies_out)) as program,
                start(examining, folder, channels=(replies_in, calls_out)) as examiner,
            ):
                wait(examiner, program, seconds=self.timeout, budget=budget)
        return reporter.read(examiner.stdout), program, examiner

    def _open_sandbox(self, preloaded: Imports) -> Sandbox:
        if preloaded not in self._sandboxes:
            self._sandboxes[preloaded] = Sandbox((examine.__module__, *(preloaded or ())), preloaded is not None)
        return self._sandboxes[preloaded]

    def _close_sandbox(self) -> None:
        while self._sandboxes:
            self._sandboxes.popitem()[1].close()


def _function_imports(source: str, problem: FunctionProblem) -> Imports:
    """Chooses the launcher for a program and its tests."""
    if preloaded := _slow_imports(problem.libraries):
        return preloaded
    sources = (source, problem.brief.prelude, problem.setup, problem.tests, problem.checker)
    return () if packages_named_in(*sources) else None


def _script_imports(source: str) -> Imports:
    """Chooses the launcher for a script, so that it does not import a large library again for every case."""
    packages = packages_named_in(source)
    return _slow_imports(packages) if packages else None


def _slow_imports(used: set[str]) -> tuple[str, ...]:
    """The slow imports that a launcher makes once. Each takes those before it along, so that launchers are few."""
    needed = [index for index, library in enumerate(_SLOW_IMPORTS, 1) if library in used]
    libraries = list(_SLOW_IMPORTS)[: max(needed, default=0)]
    modules = tuple(module for library in libraries if find_spec(library) for module in _SLOW_IMPORTS[library])
    return (*modules, "sympy") if "sympy" in used and find_spec("sympy") else modules


def _pipe(stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return stack.enter_context(os.fdopen(reading, "rb", 0)), stack.enter_context(os.fdopen(writing, "wb", 0))


def _tally(problem: FunctionProblem, reports: list[tuple[Event, str]], program: Process, examiner: Process) -> _Tally:
    counts, details = Counter(event for event, _ in reports), dict(reversed(reports))
    tally = _Tally(problem.cases + counts["collected"] - counts["excused"], counts["passed"], details.get("failed", ""))
    if "doubted" in details and "cleared" not in details:  # the later tests may have passed on the program's word
        events = [event for event, _ in reports]
        tally.passed = events[: events.index("doubted")].count("passed")
    if tally.failure == PROGRAM_ENDED or not (tally.failure or "finished" in details):
        culprit = program if tally.failure else examiner
        tally.failure, tally.broke_limit = culprit.complaint, bool(culprit.limit)
    return tally
