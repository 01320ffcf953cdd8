"""1.0 when the response follows every one of its IFEval constraints."""

from typing import Any

from pydantic import ValidationError

from reward_server.errors import InvalidReference
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.instructions.constraints import CHECKS
from reward_server.verifiers.instructions.language import detectors
from reward_server.verifiers.text import after_thinking, reference_fields


class InstructionsVerifier(Verifier):
    def prepare(self) -> None:
        detectors()

    def judge(self, item: Item) -> Result:
        fields = reference_fields(item)
        names = fields.get("instruction_id_list")
        if not names or not isinstance(names, list):
            raise InvalidReference("`instruction_id_list` must be a list that names a constraint")
        arguments = fields.get("kwargs", [{}] * len(names))
        if not isinstance(arguments, list) or len(arguments) != len(names):
            raise InvalidReference("`kwargs` must be a list with one entry for each constraint")
        text = after_thinking(item.response)
        broken = [name for name, given in zip(names, arguments, strict=True) if not _follows(text, str(name), given)]
        if not text.strip():
            return Result.ok(0, "the response is empty")
        return Result.ok(not broken, f"not followed: {', '.join(broken)}" if broken else "followed every constraint")


def _follows(text: str, name: str, arguments: Any) -> bool:
    if name not in CHECKS:
        raise InvalidReference(f"unknown constraint {name!r}")
    if not isinstance(arguments, dict | None):
        raise InvalidReference(f"{name}: its `kwargs` must be an object")
    try:
        # Parquet pads every row's kwargs with nulls for the keys of all the others.
        return CHECKS[name](text, **{key: value for key, value in (arguments or {}).items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidReference(f"{name}: {fault['loc'][0]}: {fault['msg']}") from error
