"""Right or wrong, by the response's final answer."""

import logging

from math_verify import parse, verify

from reward_server.errors import InvalidReference
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Verifier


class MathVerifier(Verifier):
    def prepare(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        self.judge(Item(response=r"\boxed{\frac12}", reference="0.5"))

    def judge(self, item: Item) -> Result:
        text = "" if item.reference is None else str(item.reference).rpartition("####")[2]
        if not (reference := parse(f"${text}$", parsing_timeout=None)):
            raise InvalidReference("the reference is empty or unreadable")
        answer = parse(item.response.rpartition("</think>")[2], parsing_timeout=None)
        return Result.ok(verify(reference, answer, timeout_seconds=None), f"extracted {answer[-1:]}")
