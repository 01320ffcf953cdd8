"""Tells whether the assistant's message at the end of a prompt is the start of an answer, or a finished one."""

import re
from typing import Any

from rlhf.chat.reasoning import END_THINKING, THINKING
from rlhf.types import Message

PREFILL_FIELDS = ("prefix", "partial")  # as Mistral's and DeepSeek's APIs, and Moonshot's, mark a prefill
_FINAL_ANSWER = re.compile(
    r"\\(boxed|fbox)(\s*\{[\s\S]*\}| \w)|^####\s*\S+\s*\Z|</answer>|\banswer(?: is\b:?|:)[\s*$(\[\\-]*+(?!boxed)\w",
    re.I | re.M,
)
_NUMBER_AT_END = re.compile(r"(?<![A-Za-z_\d])\d++[\s$*%)\]}\\]*+\Z")
_SENTENCE_END = re.compile(r"(?<!\.\.)[.!?。！？][\"'”)*$]*\Z")  # not "..."
_NUMBERED_STEP = re.compile(r"(?i)(\bstep \d\.?|\n\d\.|\A1\.)\**\Z")
_OPENING = re.compile(
    r"(?i)\b(let['’]?s|let me|let us|step.by.step|i will|i'll|i need to)\b|^(sure|okay|ok|certainly)\W*$"
)
_LONGEST_OPENING = 100


class Endings:
    """Sorts the assistant's messages that end a source's prompts into prefills and finished answers."""

    def __init__(self) -> None:
        # Two of each are enough to show that the rows differ.
        self._texts: set[str] = set()
        self._references: set[str] = set()
        self._finished = 0

    def observe(self, chat: list[Message], reference: Any) -> None:
        """Take note of a chat that ends with an assistant's message."""
        self._finished += is_finished_answer(chat[-1], reference)
        if len(self._texts) < 2:
            self._texts.add(chat[-1]["content"])
        if len(self._references) < 2:
            self._references.add(str(reference))

    @property
    def finished(self) -> int:
        return 0 if self._is_common_prefill() else self._finished

    def without_answer(self, chat: list[Message], reference: Any) -> list[Message]:
        """Drop a finished answer. Verifiers get a prefill before the response, so it would earn the reward."""
        if self._is_common_prefill():
            return chat
        while len(chat) > 1 and chat[-1]["role"] == "assistant" and is_finished_answer(chat[-1], reference):
            chat = chat[:-1]
        return chat

    def _is_common_prefill(self) -> bool:
        """True if all rows end with one text though their references differ, which works in any language."""
        return len(self._texts) == 1 and len(self._references) > 1 and not _FINAL_ANSWER.search(min(self._texts))


def is_finished_answer(message: Message, reference: Any) -> bool:
    """True if the message gives an answer or ends a sentence, and neither announces one nor is marked a prefill."""
    if any(message.get(field) for field in PREFILL_FIELDS):
        return False
    answer = message["content"].rpartition(END_THINKING)[2].strip()
    if THINKING in answer or not answer:
        return False
    has_closed_code = "```" in answer and answer.count("```") % 2 == 0
    references = reference if isinstance(reference, list) else [reference]
    if has_closed_code or _FINAL_ANSWER.search(answer) or any(_states(answer, one) for one in references):
        return True
    if _NUMBERED_STEP.search(answer):
        return False
    if _NUMBER_AT_END.search(answer.removesuffix(".")):  # which may be the reference in another form
        return True
    is_opening = len(answer) <= _LONGEST_OPENING and _OPENING.search(answer)
    return not is_opening and bool(_SENTENCE_END.search(answer))


def _states(answer: str, reference: Any) -> bool:
    """True if the last line, or the last with a number, holds the reference and does not lead on, as "Step 1:" does."""
    if not isinstance(reference, str | int | float) or answer.endswith((":", ",")):
        return False
    lines = answer.splitlines()
    with_number = next((line for line in reversed(lines) if any(map(str.isdigit, line))), "")
    wanted = str(reference).strip().rpartition("\n")[2]
    flags = re.IGNORECASE if len(wanted) > 1 else re.NOFLAG  # the option A is not the word "a"
    return bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", f"{with_number}\n{lines[-1]}", flags))
