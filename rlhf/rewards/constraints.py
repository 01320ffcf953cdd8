"""Names, before training, the constraints in the data that an `instructions` verifier does not know."""

import contextlib
import re
from collections.abc import Iterable
from itertools import chain

from reward_server.errors import InvalidReference
from reward_server.verifiers.instructions.reference import UNKNOWN, read_constraints
from rlhf.rewards.scorer import Scorer, applies
from rlhf.runtime.errors import InputError
from rlhf.runtime.event_loop import wait_for
from rlhf.runtime.text import printable
from rlhf.types import Prompt

_SHOWN = 10
_NAMING = re.compile(r"instruction_id\w*[\\'\": ]+\[[^\]]*|func_name[^,}]*")
_WORD = re.compile(r"[^\\'\",\[]+")


def require_known_constraints(scorer: Scorer, *sources: Iterable[Prompt]) -> None:
    """Reads no row unless such a verifier is in use, and asks it once about each distinct name."""
    found = {name: _Names() for name, entry in scorer.entries.items() if entry.kind == "instructions"}
    for prompt in chain(*sources) if found else ():
        for reward, names in found.items():
            if applies(scorer.entries[reward], prompt):
                names.add(prompt)
    for reward, names in found.items():
        asked = {
            name: scorer.ask(reward, Prompt(content="", tokens=[], reference={"instruction_id_list": [name]}), "")
            for name in names.origins
        }
        if unknown := [name for name, verdict in asked.items() if wait_for(verdict).detail.startswith(UNKNOWN)]:
            lines = [printable(f"  {name!r:.100}, first in {names.origins[name]}") for name in unknown[:_SHOWN]]
            lines += [f"  and {len(unknown) - _SHOWN} more"] * (len(unknown) > _SHOWN)
            advice = "Register them with its option `constraints`, or remove their rows."
            raise InputError("\n".join([f"The reward {reward!r} does not know these constraints:", *lines, advice]))


class _Names:
    def __init__(self) -> None:
        self.origins: dict[str, str] = {}  # each constraint's first row
        self._words: set[str] = set()

    def add(self, prompt: Prompt) -> None:
        """Parsing a Python literal is slow, so a row is read only if a new word stands where its names do."""
        stored = prompt.metadata if prompt.reference is None else prompt.reference
        words = _WORD.findall(",".join(_NAMING.findall(str(stored))))
        if not self._words.issuperset(words):
            with contextlib.suppress(InvalidReference):  # such a row is left unscored when it comes up
                for constraint in read_constraints(stored):
                    self.origins.setdefault(constraint.name, prompt.origin)
                self._words.update(words)
