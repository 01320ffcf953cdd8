"""The fields by which a message, or a whole row, says that it is not to be trained."""

import functools
import re
from typing import Any

from rlhf.data.formats import fold
from rlhf.data.messages import BadRow, is_empty
from rlhf.types import Message

_TRAINED_IF_TRUE = {
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "compute_loss", "calculate_loss"),
    *("has_loss", "train", "training", "trainable", "train_mask", "train_on", "train_on_turn", "learn"),
}
_MASKED_IF_TRUE = {"masked", "is_masked", "ignore", "ignore_loss", "mask_loss", "no_loss", "skip_loss", "no_train"}
_UNCLEAR = {"mask"}  # 1 means "train" in some toolkits, and "leave out" in others
_BY_SPAN = {"train_detail", "training_detail"}
MASK_FIELDS = _TRAINED_IF_TRUE | _MASKED_IF_TRUE | _UNCLEAR | _BY_SPAN
LABELS = {"label", "kto_tag"}
SPLIT_FLAGS = {"train", "training"}  # as a column, these may say which split a row is of
_OF_ROWS = (MASK_FIELDS | LABELS) - _BY_SPAN - {"masked", "is_masked"}  # a masked row has had names taken out
_DENIAL = re.compile(r"(?i)\W*(no|not|false|incorrect|negative|0)\b")
_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_WAY_OUT = "Write 'weight': 0 on a message that is not to be trained, and 1 or nothing on the others."


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and (len(message) == 2 or not is_masked(message))


def is_masked(message: Message) -> bool:
    """True if a field says not to train the message. Raises BadRow if its meaning is unclear."""
    fields = {key: value for key, value in message.items() if fold(key) in MASK_FIELDS and not is_empty(value)}
    verdicts = {_masks(key, value) for key, value in fields.items()}
    if len(verdicts) > 1:
        raise BadRow(f"a message's fields {fields} contradict each other. {_WAY_OUT}")
    return True in verdicts


def _masks(key: str, value: Any) -> bool:
    name, flag = fold(key), as_flag(value)
    if name in _UNCLEAR:
        raise BadRow(f"a message's {key!r} means 'train' in some data sets and 'leave out' in others. {_WAY_OUT}")
    if flag is None or name in _BY_SPAN:
        raise BadRow(f"a message has {key!r}: {value!r:.40}, and is trained either whole or not at all. {_WAY_OUT}")
    return flag if name in _MASKED_IF_TRUE else not flag


def as_flag(value: Any) -> bool | None:
    """Read a boolean, 0 or 1, also as text. Anything else gives None."""
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except (TypeError, ValueError, OverflowError):
        return None


@functools.lru_cache(256)
def mask_columns(columns: tuple[str, ...]) -> list[str]:
    """Return the columns that are named like a mask or a label."""
    return [column for column in columns if fold(column) in _OF_ROWS]


def refuse_masked_row(column: str, value: Any, messages: int) -> None:
    """Raise BadRow if the column marks the row, or some of its `messages` or tokens, as not to be trained."""
    name, items = fold(column), value
    if isinstance(value, str) and value.startswith("["):
        items = value.strip("[] ").replace(",", " ").split()
    if isinstance(items, list):
        flags = set(map(as_flag, items))
        if False in flags and None not in flags and (name not in _UNCLEAR or len(items) == messages):
            raise BadRow(f"the column {column!r} masks by position, which is not supported. {_WAY_OUT}")
    elif name not in _UNCLEAR and as_flag(value) is (name in _MASKED_IF_TRUE):
        raise _excluded(column, value)


def refuse_rejected_answer(column: str, value: Any, answer: str) -> None:
    """Raise BadRow if a label rejects the answer, as in KTO. A label of 0, or one that the answer gives, is a class."""
    if fold(column) == "label":
        is_rejected = str(value).strip().lower() == "false" and not _DENIAL.match(answer)
    else:
        is_rejected = as_flag(value) is False
    if is_rejected:
        raise _excluded(column, value)


def _excluded(column: str, value: Any) -> BadRow:
    return BadRow(
        f"{column!r} is {value!r}, which marks the row as one not to learn from. Remove such rows or, if the column "
        "means something else, rename it."
    )
