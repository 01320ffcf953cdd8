"""The one list of what a source's rows hold and the run does not use."""

import logging
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from rlhf.chat.reasoning import REASONING_FIELDS
from rlhf.chat.rendering import TemplateFailure
from rlhf.chat.template import ChatFormat
from rlhf.data.formats import fold
from rlhf.data.masks import MASK_FIELDS
from rlhf.data.messages import is_empty
from rlhf.data.prefill import PREFILL_FIELDS
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable
from rlhf.types import Message

log = logging.getLogger(__name__)

_MOST_NAMES = 200  # of each kind, in case a file's keys are data
_NAMES_SHOWN = 30
_STRUCTURE = {"role", "content", "tool_calls", "tool_call_id", *PREFILL_FIELDS}
_CALLS = re.compile(r"(?i)(?<!re)calls?$|tool_?uses?$|^(functions?|tools?)$")
_METADATA = re.compile(
    r"(^|_)(id|identifier|name|model|source|lang|language|country|date|time|timestamp|created|at|reason|usage|metadata)$"
)


class _Field(NamedTuple):
    role: str
    name: str
    is_the_turn: bool  # the turn would be wrong without it


class _Sighting(NamedTuple):
    messages: list[Message]
    position: int  # of the message that has the field
    template_kwargs: dict[str, Any]
    row: int


class Unused:
    """Collects names while the rows are read. Whether a message's field is used is then tried on the chat template."""

    def __init__(self) -> None:
        self.row = 0  # the index of the row that is being read
        self.columns: dict[str, None] = {}  # in order of appearance
        self.finished_answers = 0  # that were taken off the end of prompts
        self._fields: dict[_Field, _Sighting] = {}
        self._template_kwargs: dict[str, None] = {}
        self._masks: dict[str, None] = {}

    def note_columns(self, row: dict[str, Any], used: Collection[str]) -> None:
        for name, value in row.items():
            if (
                name not in used
                and name not in self.columns
                and not is_empty(value)
                and len(self.columns) < _MOST_NAMES
            ):
                self.columns[name] = None

    def note_chat(self, messages: list[Message], template_kwargs: dict[str, Any]) -> None:
        if template_kwargs and len(self._template_kwargs) < _MOST_NAMES:
            self._template_kwargs |= dict.fromkeys(template_kwargs)
        for index, message in enumerate(messages):
            if len(message) == 2 or len(self._fields) >= _MOST_NAMES:
                continue
            names = [name for name in message if name not in _STRUCTURE and fold(name) not in MASK_FIELDS]
            if "tool_calls" in message:
                names.append("content")  # some templates leave out the text beside a call
            for name in names:
                if not is_empty(message[name]):
                    field = _Field(message["role"], name, holds_the_turn(message, name))
                    self._fields.setdefault(field, _Sighting(messages, index, template_kwargs, self.row))

    def note_masks(self, message: Message) -> None:
        """Note the mask fields of a message on which they have no effect."""
        self._masks |= {f"{name!r} ({message['role']})": None for name in message if fold(name) in MASK_FIELDS}

    def report(self, path: str, chat: ChatFormat | None, origin: Callable[[int], str], is_rl: bool) -> None:
        """Log the list, or raise InputError if a turn would lose what it says. `chat` is None with no model."""
        fields = dict(self._masks)
        for field, sighting in self._fields.items():
            if chat and _is_rendered(field.name, sighting, chat, is_rl):
                continue
            if chat and field.is_the_turn:
                raise InputError(
                    f"{origin(sighting.row)}: the assistant's message has its call or text in {field.name!r}, which "
                    "the chat template does not write. Put calls in 'tool_calls' and text in 'content', remove the "
                    "field, or name a template that reads it in data.chat_template."
                )
            what = "text beside a tool call" if field.name == "content" else repr(field.name)
            fields[f"{what} ({field.role})"] = None
        unread = [name for name in self._template_kwargs if chat and not chat.reads(name)]
        lists = {
            "columns passed on to rewards and environments only" if is_rl else "columns not used": map(
                repr, self.columns
            ),
            "message fields not used" if chat else "message fields left to the chat template": fields,
            "chat_template_kwargs that the template does not read": map(repr, unread),
        }
        parts = [f"{title}: {listed}" for title, names in lists.items() if (listed := _listed(list(names)))]
        if self.finished_answers:
            parts.append(
                f"finished answers taken off the end of prompts: {self.finished_answers} "
                '(give such a message "prefix": true to have the model continue it)'
            )
        if parts:
            log.warning("%s", printable(f"{path}: {'; '.join(parts)}."))


def holds_the_turn(message: Message, name: str) -> bool:
    """True if an assistant's field is named like calls, or is all that an otherwise empty message says."""
    if message["role"] != "assistant" or "tool_calls" in message or name in _STRUCTURE or name in REASONING_FIELDS:
        return False
    value = message[name]
    if fold(name) in MASK_FIELDS or not isinstance(value, str | list | dict) or not value or value in ("[]", "null"):
        return False
    if is_empty(message["content"]):
        return not _METADATA.search(fold(name))
    return bool(_CALLS.search(name)) and str(value) not in message["content"]


def _is_rendered(name: str, sighting: _Sighting, chat: ChatFormat, is_rl: bool) -> bool:
    """True if the text changes with the field. A turn is trained as the chat's last; a prompt is rendered whole."""
    chat, index = chat.for_row(None, sighting.template_kwargs), sighting.position
    is_a_turn = not is_rl and sighting.messages[index]["role"] == "assistant"
    messages = sighting.messages[: index + 1] if is_a_turn else sighting.messages
    if name in REASONING_FIELDS and is_a_turn:
        return chat.has_reasoning
    blanked = {key: value for key, value in messages[index].items() if key != name}
    others = [*messages[:index], {"content": ""} | blanked, *messages[index + 1 :]]
    try:
        return chat.render_chat(chat.messages(messages), False) != chat.render_chat(chat.messages(others), False)
    except TemplateFailure:  # the template needs the field, or fails on the row, which is reported as such
        return True


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(name[:80] for name in names[:_NAMES_SHOWN]) + more
