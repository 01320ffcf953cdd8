"""One spelling for an answer, so that equal answers can be counted together. It never looks at the reference."""

import re
from collections.abc import Iterable

from reward_server.verifiers.math.notation import normalize
from reward_server.verifiers.math.structure import Answer, Bracketed, Equation, Parts, Scalar, is_name, read
from reward_server.verifiers.math.values import Unreadable, constant, is_number, rational

# Short, and with no power or function: its value is cheap, so working it out cannot cost a right answer its time.
_PLAIN_CONSTANT = re.compile(r"(?=.{1,60}$)(?:[-+/\d. (){}]|\\(?:frac|sqrt|pi|cdot))+")
_MAX_ROOTS = 3
_MAX_CHARS = 120  # beyond which it is a list of guesses, and each would cost a parse


def spelling(offered: Iterable[str]) -> str:
    texts = dict.fromkeys(offered)
    if sum(map(len, texts)) > _MAX_CHARS:
        return ",".join(texts).replace(" ", "")
    return ", ".join(dict.fromkeys(map(_of_text, texts)))


def _of_text(text: str) -> str:
    try:
        return _of_answer(read(text if is_number(text) else normalize(text)))
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError, Unreadable):
        return text


def _of_answer(answer: Answer) -> str:
    match answer:
        case Scalar(text):
            return _of_value(text)
        case Equation(left, right):
            return _of_answer(read(right)) if is_name(left) else f"{left}={right}".replace(" ", "")
        case Parts(items):
            return ", ".join(sorted(map(_of_part, items))) or "{}"
        case Bracketed(items, brackets):
            return brackets[0] + ", ".join(map(_of_answer, items)) + brackets[1:]
    return repr(answer).replace(" ", "")


def _of_part(item: Answer) -> str:
    """`x = 1, y = 2` is not `x = 2, y = 1`."""
    return f"{item.left}={_of_answer(read(item.right))}" if isinstance(item, Equation) else _of_answer(item)


def _of_value(text: str) -> str:
    if (number := rational(text)) is not None:
        return str(number)
    if _PLAIN_CONSTANT.fullmatch(text) and text.count(r"\sqrt") <= _MAX_ROOTS:
        value = constant(text)
        return str(value if value.is_Rational else value.evalf(15))
    return text.casefold() if re.fullmatch(r"[^\W\d_]{3,}", text) else text.replace(" ", "")
