"""What the problem's wording says about the form of its answer."""

import re
from dataclasses import dataclass
from typing import Self

_ASKS_FOR_ROUNDING = re.compile(
    r"(?i)\bto the nearest|\bround(?:ed|ing)? (?:off|up|down|to|it|your|the (?:\w+ )?(?:answer|result))\b"
    r"|decimal (?:place|digit|point)|\d ?d\.?p\b|significant (?:fig|dig)|\bapproximate (?:value|the)|保留|精确到"
    r"|\bnearest (?:\d|cent|penny|ten|hundredth|thousandth)|(?:\d|one|two|three|four|five) decimals\b"
)
_ASKS_FOR_AN_AMOUNT = re.compile(r"(?i)\bhow (?:many|much|long|old|far|tall)\b(?! of\b)")
_MENTIONS_A_SHARE = re.compile(r"(?i)per ?cent|\brate\b|likel|probab|chance|fraction|\(\\?%\)|(?:in|many|a) \\?%")


@dataclass(frozen=True)
class Question:
    rounded: bool = False  # its reference is rounded
    exact: bool = False  # it asks for the exact value
    amount: bool = False  # it asks how many or how much, which no percentage answers

    @classmethod
    def of(cls, prompt: str, reference: str, answer: str) -> Self:
        """Searches the prompt only for what can matter to this reference and answer."""
        is_decimal = "." in reference
        return cls(
            rounded=is_decimal and (r"\approx" in reference or bool(_ASKS_FOR_ROUNDING.search(prompt))),
            exact=is_decimal and bool(re.search(r"(?i)\bexact (?:value|answer|decimal)", prompt)),
            amount="%" in answer and "%" not in reference and _asks_for_an_amount(prompt, reference),
        )


def _asks_for_an_amount(prompt: str, reference: str) -> bool:
    if re.search(r"\d [a-z]{3}", reference):  # 25 apples
        return True
    asked = list(_ASKS_FOR_AN_AMOUNT.finditer(prompt))
    if not asked:
        return False
    sentence_start = prompt.rfind(". ", 0, asked[-1].start()) + 1
    return not _MENTIONS_A_SHARE.search(prompt, sentence_start)
