"""Tells whether the assistant's message at the end of a prompt is the start of an answer, or a finished one."""

import re
from typing import Any

from reward_server.protocol import END_THINKING, THINKING
from rlhf.samples import Message

PREFILL_FIELDS = ("prefix", "partial")  # as Mistral's and DeepSeek's APIs, and Moonshot's, mark a prefill
_FINAL_ANSWER = re.compile(
    r"\\boxed\s*\{.*\}|^####\s*\S+\s*\Z|</answer>|\banswer(?: is\b:?|:)[\s*$(\[\\]*+(?!boxed)\w", re.I | re.M
)
_SENTENCE_END = re.compile(r"(?<!\.\.)(?<!\n\d)[.!?。！？][\"'”)*$]*\Z")  # not "..." or a list's "1."
_OPENING = re.compile(
    r"(?i)\b(let['’]?s|let me|let us|step.by.step|i will|i'll|i need to)\b|^(sure|okay|ok|certainly)\W*$"
)
_LONGEST_OPENING = 100


def is_finished_answer(message: Message, reference: Any) -> bool:
    """True if the message gives an answer or ends a sentence, and neither announces one nor is marked a prefill."""
    if any(message.get(field) for field in PREFILL_FIELDS):
        return False
    answer = message["content"].rpartition(END_THINKING)[2].strip()
    if THINKING in answer or not answer:
        return False
    is_closed_code = answer.endswith("```") and answer.count("```") % 2 == 0
    if is_closed_code or _FINAL_ANSWER.search(answer) or _states(answer, reference):
        return True
    is_opening = len(answer) <= _LONGEST_OPENING and _OPENING.search(answer)
    return not is_opening and bool(_SENTENCE_END.search(answer))


def _states(answer: str, reference: Any) -> bool:
    """True if the last line holds the reference, and does not lead on to more, as "Step 1:" does."""
    if not isinstance(reference, str | int | float) or answer.endswith((":", ",")):
        return False
    wanted, last_line = str(reference).strip().rpartition("\n")[2], answer.rpartition("\n")[2]
    flags = re.IGNORECASE if len(wanted) > 1 else re.NOFLAG  # the option A is not the word "a"
    return bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", last_line, flags))
