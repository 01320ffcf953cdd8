"""Runs the response's program against a problem's tests, in the sandbox."""

import base64
import json
import os
import time
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import Field

from reward_server.errors import InvalidReference, SetupError
from reward_server.protocol import Item, Result
from reward_server.sandbox.runner import MAX_FOLDER_BYTES, OVER_TIME, Process, Sandbox, wait
from reward_server.sandbox.script import run_script
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.code.examiner import PROGRAM_ENDED, examine
from reward_server.verifiers.code.problems import FunctionProblem, ScriptProblem, read_problem
from reward_server.verifiers.code.program import serve_calls
from reward_server.verifiers.code.run_code import MAX_RUN_SECONDS, RunItem, RunOutcome, RunReply, RunRequest, RunResult
from reward_server.verifiers.code.source import code_in_prompt, program_in
from reward_server.verifiers.text import prompt_text, reference_fields

# For all the cases of an item. After 50 s the trainer's client tries another way, and after 100 s it stops the run.
ALL_CASES_SECONDS = 45
_MIN_MEMORY_MB = 64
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
    _sandbox: Sandbox | None = None

    @property
    def item_seconds(self) -> float:
        """Only a backstop: scored items and /run_code each keep to a limit of their own."""
        return 2 * max(2 * self.timeout, MAX_RUN_SECONDS)

    def prepare(self) -> None:
        try:
            trial = self._run_code(RunRequest(code=_SELF_TEST, language="python")).run_result
            if not trial or trial.stdout != "refused\n" * 2:
                raise SetupError(trial.stderr.strip().rpartition("\n")[2] if trial else "a trial run failed")
        except (SetupError, OSError) as error:
            needs = "Linux 6.2 or later with Landlock enabled, and libseccomp"
            raise SetupError(f"the code verifier has no working sandbox ({error}). It needs {needs}.") from error
        finally:
            self._close_sandbox()  # each worker starts its own

    def judge(self, item: Item) -> Result:
        try:
            return self._judge(item)
        except ConnectionError:  # the launcher was killed from outside, which no program can do
            self._close_sandbox()
            return self._judge(item)

    def _judge(self, item: Item) -> Result:
        if isinstance(item, RunItem):
            return RunOutcome(reward=None, status="ok", reply=self._run_code(item.request))
        prompt_code = code_in_prompt(prompt_text(item.prompt))
        problem = read_problem(reference_fields(item), prompt_code)
        if isinstance(problem, ScriptProblem):
            tally = self._feed(program_in(item.response, [], ""), problem)
        else:
            tally = self._call(program_in(item.response, problem.targets, prompt_code), problem, prompt_code)
        if not tally.failure:
            return Result.ok(1, "passed every test")
        if self.mode == "pass_rate" and (passed := min(tally.passed, tally.cases - 1)) > 0:
            return Result.ok(passed / tally.cases, f"passed {passed} of {tally.cases}; {tally.failure}")
        return Result.timeout(tally.failure) if tally.broke_limit else Result.ok(0, tally.failure)

    def _run_code(self, request: RunRequest) -> RunReply:
        asked = request.memory_limit_MB
        memory_mb = min(max(asked, _MIN_MEMORY_MB), self.memory_mb) if asked > 0 else self.memory_mb
        sandbox = self._open_sandbox()
        with sandbox.folder() as folder:
            try:
                for name, content in request.files.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(base64.b64decode(content or ""))
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                return RunReply(status="SandboxError", message="`files` names one path as both a file and a folder")
            job = partial(run_script, request.code)
            with sandbox.start(job, folder, request.run_timeout, memory_mb, request.stdin or "") as process:
                wait(process, seconds=request.run_timeout)
            found = {name: folder / name for name in request.fetch_files if (folder / name).is_file()}
            if sum(file.stat().st_size for file in found.values()) > MAX_FOLDER_BYTES:
                found, process.limit = {}, "over the limit on files"
            files = {name: base64.b64encode(file.read_bytes()).decode() for name, file in found.items()}
        late = process.limit == OVER_TIME
        result = RunResult(
            status="TimeLimitExceeded" if late else "Finished",
            execution_time=process.seconds,
            return_code=None if late else process.exit_code,
            stdout=process.stdout,
            stderr=process.stderr,
        )
        failed = process.exit_code or process.limit
        return RunReply(status="Failed" if failed else "Success", message=process.limit, run_result=result, files=files)

    def _feed(self, source: str, problem: ScriptProblem) -> _Tally:
        sandbox, tally, job = self._open_sandbox(), _Tally(len(problem.cases)), partial(run_script, source)
        deadline = time.monotonic() + max(ALL_CASES_SECONDS, 2 * self.timeout)  # by the clock, as the client counts
        for number, (given, expected) in enumerate(problem.cases, 1):
            with sandbox.folder() as folder, sandbox.start(job, folder, self.timeout, self.memory_mb, given) as process:
                wait(process, seconds=self.timeout, deadline=deadline)
            if fault := _fault(process, expected):
                tally.failure, tally.broke_limit = tally.failure or f"case {number}: {fault}", bool(process.limit)
                if self.mode == "all" or process.limit == OVER_TIME:
                    break
            else:
                tally.passed += 1
        return tally

    def _call(self, source: str, problem: FunctionProblem, prompt_code: str) -> _Tally:
        serving = partial(serve_calls, problem.imports + prompt_code, source, problem.targets)
        examining = partial(examine, problem.helpers, problem.setup, problem.tests, problem.targets, self.mode == "all")
        (calls_in, calls_out), (replies_in, replies_out) = os.pipe(), os.pipe()
        sandbox, limits = self._open_sandbox(), (self.timeout, self.memory_mb)
        with (
            sandbox.folder() as theirs,
            sandbox.folder() as ours,
            sandbox.start(serving, theirs, *limits, channels=(calls_in, replies_out)) as program,
            sandbox.start(examining, ours, *limits, channels=(replies_in, calls_out)) as examiner,
        ):
            wait(examiner, program, seconds=self.timeout)
        reports = [json.loads(line) for line in examiner.stdout.split("\n")[:-1]]
        details = dict(reversed(reports))  # the first of each kind
        if "invalid" in details:
            raise InvalidReference(details["invalid"])
        tally = _Tally(problem.cases, sum(event == "passed" for event, _ in reports), details.get("failed", ""))
        if tally.failure == PROGRAM_ENDED or not (tally.failure or "finished" in details):
            culprit = program if tally.failure else examiner
            tally.failure, tally.broke_limit = culprit.complaint, bool(culprit.limit)
        return tally

    def _open_sandbox(self) -> Sandbox:
        self._sandbox = self._sandbox or Sandbox((serve_calls.__module__, examine.__module__))
        return self._sandbox

    def _close_sandbox(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox = None


def _fault(process: Process, expected: str | None) -> str:
    if process.exit_code or process.limit:
        return process.complaint
    return "" if expected is None or _trimmed(process.stdout) == _trimmed(expected) else "wrong output"


def _trimmed(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]
