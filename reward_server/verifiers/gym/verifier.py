"""The `reasoning_gym` verifier."""

import importlib.util
import json
import re
from functools import partial
from typing import Any

from pydantic import Field

from reward_server.errors import InvalidReference, ServiceFault, SetupError
from reward_server.protocol import Item, Result
from reward_server.sandbox.runner import Process, Sandbox, startup_error
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.gym.scoring import report_score
from reward_server.verifiers.text import after_thinking

_FULL_SCORE = 1 - 1e-9  # some scorers add up fractions
_START_SECONDS = 60  # a worker's first item waits for the package to be imported
# SymPy imports these on first use, which would be once for every item.
_PRELOADED = ("reasoning_gym", "sympy.physics.units", "sympy.tensor.tensor", "sympy.assumptions.wrapper")
_TRIAL = Item(response="4", reference="4", metadata={"metadata": {"source_dataset": "leg_counting"}})


class ReasoningGymVerifier(Verifier):
    """Scores the final answer with the scorer of the reasoning-gym generator that made the row, in the sandbox."""

    timeout: float = Field(default=5.0, gt=0, le=3600)
    partial_credit: bool = False  # off, since many scorers give some for any text, or for a list of guesses
    _sandbox: Sandbox | None = None

    @property
    def item_seconds(self) -> float:
        """Return a generous time limit for the worker, as the sandbox enforces `timeout` itself."""
        return 2 * self.timeout + _START_SECONDS

    def prepare(self) -> None:
        if not importlib.util.find_spec("reasoning_gym"):
            raise SetupError(
                "the reasoning_gym verifier needs the package reasoning-gym. "
                'In a clone, install the extra: pip install ".[reasoning-gym]"'
            )
        try:
            self.probe()
        except ServiceFault as error:
            raise startup_error("reasoning_gym", error) from error
        finally:
            self._close_sandbox()  # each worker starts its own

    def probe(self) -> None:
        """Score a known correct answer, and raise ServiceFault unless it gets the full reward."""
        if (trial := self.judge(_TRIAL)).reward != 1:
            raise ServiceFault(f"a trial run failed: {trial.detail}")

    def judge(self, item: Item) -> Result:
        metadata, options = _column(item, "metadata"), _column(item, "generator_options")
        if not isinstance(name := metadata.get("source_dataset"), str):
            raise InvalidReference("the row is not reasoning-gym's: it has no column `metadata` with `source_dataset`")
        if (answer := final_answer(item.response, item.truncated)) is None:
            return Result.ok(0, "no answer", "")
        # A row's empty answer, which is right for a few of `ab`'s, arrives as no reference.
        entry = {"answer": "" if item.reference is None else str(item.reference), "metadata": metadata}
        process = self._run(partial(report_score, name, options, entry, answer))
        if process.limit:
            return Result.timeout(process.limit)
        if process.exit_code:
            return Result.error(f"the scorer of {name} ended: {process.failure_reason}")
        verdict = json.loads(process.stdout)
        if "invalid" in verdict:
            raise InvalidReference(verdict["invalid"])
        if "unreadable" in verdict:
            return Result.ok(0, f"cannot read {answer!r:.100}: {verdict['unreadable']}", answer)
        score = verdict["score"]
        if score >= _FULL_SCORE:
            reward = 1.0
        elif self.partial_credit:
            reward = score
        else:
            reward = 0.0
        return Result.ok(reward, f"{name} gives {score:.3g} for {answer!r:.200}", answer)

    def _run(self, job: partial[None]) -> Process:
        modules = (report_score.__module__, *_PRELOADED)
        self._sandbox = self._sandbox or Sandbox(modules, package_data=("reasoning_gym",))
        return self._sandbox.run(job, self.timeout, self.memory_mb)

    def _close_sandbox(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox = None


def final_answer(response: str, truncated: bool = False) -> str | None:
    """Return the text in the last `<answer>` tags, else in the last box, else all the text after the thinking.

    Returns None if the answer is missing, or its tag or box is never closed. If the response was `truncated`, only a
    tagged or boxed answer counts.
    """
    text = after_thinking(response)
    if "<answer>" in text:
        inside, closed, _ = text.rpartition("<answer>")[2].partition("</answer>")
        return inside.strip() if closed else None
    if "\\boxed{" not in text:
        if truncated:
            return None
        return text.strip() or None
    rest, depth = text.rpartition("\\boxed{")[2], 1
    for brace in re.finditer(r"[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()].strip()
    return None


def _column(item: Item, name: str) -> dict[str, Any]:
    """Return a metadata column as a dict, decoding it if it is JSON text. Raise InvalidReference if it is no dict."""
    value = (item.metadata or {}).get(name) or {}
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidReference(f"the column `{name}` is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise InvalidReference(f"the column `{name}` must be an object, not {type(value).__name__}")
    return value
