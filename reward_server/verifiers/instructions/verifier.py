"""Pays a response for following its row's constraints."""

import re
from functools import partial
from typing import Literal

from pydantic import Field, ValidationError

from reward_server.errors import InvalidReference
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.instructions.constraints import CHECKS, Check
from reward_server.verifiers.instructions.degenerate import is_copy, is_loop
from reward_server.verifiers.instructions.language import detectors
from reward_server.verifiers.instructions.reference import UNKNOWN, Constraint, read_constraints
from reward_server.verifiers.instructions.registered import Rule, load_rules
from reward_server.verifiers.instructions.tulu import FUNCTIONS
from reward_server.verifiers.text import after_thinking, problem_text


def _by_check(check: Check, constraint: Constraint, text: str, _prompt: str) -> bool:
    try:
        return check(text, **constraint.arguments)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidReference(f"{constraint.name}: {fault['loc'][0]}: {fault['msg']}") from error


_BUILT_IN: dict[str, Rule] = {name: partial(_by_check, check) for name, check in (CHECKS | FUNCTIONS).items()}


class InstructionsVerifier(Verifier):
    mode: Literal["all", "pass_rate"] = "all"
    constraints: str | list[str] = Field(default_factory=list)  # files or modules that define more
    _rules: dict[str, Rule] = _BUILT_IN

    def prepare(self) -> None:
        detectors()
        for source in [self.constraints] if isinstance(self.constraints, str) else self.constraints:
            self._rules = self._rules | load_rules(source, _BUILT_IN)

    def judge(self, item: Item) -> Result:
        rules, text, prompt = self._rules, _answer(item.response), problem_text(item.prompt)
        wanted = read_constraints((item.metadata or {}) if item.reference is None else item.reference)
        if unknown := [repr(one.name) for one in wanted if one.name not in rules]:
            raise InvalidReference(f"{UNKNOWN} {', '.join(unknown)}")
        # Also for an empty response, so that bad arguments are reported whatever the model wrote.
        broken = [one.name for one in wanted if not rules[one.name](one, text, prompt)]
        if not text:
            return Result.ok(0, "the response is empty")
        # Most constraints only forbid something or count, so each of these would meet them without answering.
        if item.truncated:
            return Result.ok(0, "it was cut off")
        if is_copy(text, item.prompt, wanted):
            return Result.ok(0, "it copies the prompt")
        if is_loop(text, prompt, wanted):
            return Result.ok(0, "it repeats itself")
        reward = 1 - len(broken) / len(wanted) if self.mode == "pass_rate" else not broken
        return Result.ok(reward, f"not followed: {', '.join(broken)}" if broken else "followed every constraint")


def _answer(response: str) -> str:
    """What a reader is shown. Nothing, if that has no visible character."""
    text = after_thinking(response)
    if tagged := re.fullmatch(r"<answer>(.*)</answer>", text.strip(), re.DOTALL):
        text = tagged[1].strip()
    return text if any(mark.isprintable() and mark != " " for mark in re.sub("</?answer>", "", text)) else ""
