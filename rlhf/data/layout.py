"""What the layouts of RL and of the offline methods share. A layout knows which columns of a row mean what."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
import jinja2.sandbox

from reward_server.verifiers import options
from rlhf.chat.reasoning import REASONING_FIELDS
from rlhf.chat.rendering import TemplateFailure
from rlhf.chat.template import ChatFormat
from rlhf.config.data import SourceConfig, SourcesConfig
from rlhf.data.messages import MASK_FIELDS, PREFILL_FIELDS
from rlhf.data.rows import BadRow, Row, is_empty, normalize_name
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable
from rlhf.types import Message

log = logging.getLogger(__name__)

Content = str | list[Message]  # plain text, or a chat
OPTION_COLUMNS = (*options.COLUMNS, options.KIND_COLUMN)  # of a multiple-choice row


class Layout(ABC):
    """Checks the raw rows of one source by the recipe's column settings, which the source's own keys override."""

    def __init__(self, source: SourceConfig, config: SourcesConfig) -> None:
        template_text = source.prompt_template or (None if source.prompt_key else config.prompt_template)
        self.template = PromptTemplate(template_text) if template_text else None
        self._prompt_key = source.prompt_key or config.prompt_key
        self._prompt_columns = self.template.columns if self.template else [self._prompt_key]
        self._answer_keys = answer_keys(source.answer_key or config.answer_key)
        self._answer_kind = options.AnswerKind()
        # The header of a CSV file is the first line that holds one of these.
        self.header_columns = set(map(normalize_name, self._prompt_columns))
        self.unused = UnusedFields()
        # Columns that need no check in later rows. Skipping those keeps a large file fast to read.
        self._settled_columns: set[str] = set()

    @abstractmethod
    def check(self, raw: Any) -> tuple[Any, list[str]] | None:
        """Check a raw row, and return the form in which to store it and the texts that identify it.

        The texts serve to find the same row in another source. Returns None for a blank row, and raises BadRow for a
        malformed one.
        """


def answer_keys(setting: str) -> list[str]:
    """Split an `answer_key` setting such as "answer|solution" into its column names."""
    return [key.strip() for key in setting.split("|")]


def with_options(content: Content, row: Row, reference: Any) -> Content:
    """Return the prompt with a multiple-choice row's options appended to its text or its last user's message.

    It is unchanged if it already lists them, or if `reference`, the row's answer, names none of them.
    """
    if isinstance(content, str):
        return content + options.unlisted_options(row, reference, content)
    questions = [index for index, message in enumerate(content) if message["role"] == "user"]
    if not questions or not (listed := options.unlisted_options(row, reference, content[questions[-1]]["content"])):
        return content
    last = questions[-1]
    return [*content[:last], content[last] | {"content": content[last]["content"] + listed}, *content[last + 1 :]]


class PromptTemplate:
    """A compiled `prompt_template`: sandboxed Jinja that builds a prompt's text from a row's columns."""

    def __init__(self, text: str) -> None:
        # Jinja's usual `{#` would take LaTeX such as `{#1}` for a comment.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            undefined=jinja2.StrictUndefined,
            finalize=_refuse_chat,
            comment_start_string="{##",
            comment_end_string="##}",
        )
        try:
            self.columns = sorted(jinja2.meta.find_undeclared_variables(environment.parse(text)))
            self._template = environment.from_string(text)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"prompt_template is not Jinja: {error}") from None
        if not self.columns:
            raise InputError("prompt_template reads no column. Write each in double braces: {{ question }}")
        self.text = text

    def render(self, row: Row) -> str:
        """Return the row's prompt. Raises BadRow if all the columns that it reads are empty, or the template fails."""
        cells = {key: "" if row[key] is None else row[key] for key in self.columns if key in row}
        if cells and all(map(is_empty, cells.values())):
            raise BadRow(f"{next(iter(cells))!r} is empty")
        try:
            return self._template.render(cells)
        except Exception as error:  # a template can fail in every way that Python can
            raise BadRow(f"prompt_template failed: {error!s:.300}. The columns are {list(row)}.") from None


def _refuse_chat(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        raise TypeError("it builds text, and this column holds a chat")
    return value


# The warning about data that the model never sees

_MAX_NAMES = 200  # of each kind, in case a file's keys are themselves data
_NAMES_SHOWN = 30
_STANDARD_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *PREFILL_FIELDS}
_CALL_LIKE_NAME = re.compile(r"(?i)(?<!re)calls?$|tool_?uses?$|^(functions?|tools?)$")
_METADATA_NAME = re.compile(
    r"(^|_)(id|identifier|name|model|source|lang|language|country|date|time|timestamp|created|at|reason|usage|metadata)$"
)


class _MessageField(NamedTuple):
    role: str
    name: str
    is_essential: bool  # the turn would be wrong without it


class _Occurrence(NamedTuple):
    """The first chat in which a message field was seen."""

    messages: list[Message]
    message_index: int
    template_kwargs: dict[str, Any]
    row_index: int


class UnusedFields:
    """Collects the columns, message fields and template arguments of a source that may never reach the model.

    `report` then tests the message fields against the chat template, and logs one warning that lists the unused ones.
    """

    def __init__(self) -> None:
        self.row_index = 0  # of the row that is being read
        self.columns: dict[str, None] = {}  # in order of appearance
        self.removed_answers = 0  # finished answers that were taken off the end of prompts
        self._fields: dict[_MessageField, _Occurrence] = {}
        self._template_kwargs: dict[str, None] = {}
        self._masks: dict[str, None] = {}

    def note_columns(self, row: Row, used: Collection[str]) -> None:
        """Remember the row's non-empty columns that are not among `used`."""
        for name, value in row.items():
            if name not in used and name not in self.columns and not is_empty(value) and len(self.columns) < _MAX_NAMES:
                self.columns[name] = None

    def note_chat(self, messages: list[Message], template_kwargs: dict[str, Any]) -> None:
        """Remember a chat's template arguments, and the fields of its messages that a template may ignore."""
        if template_kwargs and len(self._template_kwargs) < _MAX_NAMES:
            self._template_kwargs |= dict.fromkeys(template_kwargs)
        for index, message in enumerate(messages):
            if len(message) == 2 or len(self._fields) >= _MAX_NAMES:
                continue
            names = [name for name in message if name not in _STANDARD_FIELDS and not _is_mask(name)]
            if "tool_calls" in message:
                names.append("content")  # some templates leave out the text beside a call
            for name in names:
                if not is_empty(message[name]):
                    field = _MessageField(message["role"], name, is_essential_field(message, name))
                    self._fields.setdefault(field, _Occurrence(messages, index, template_kwargs, self.row_index))

    def note_masks(self, message: Message) -> None:
        """Record all of this message's loss-mask fields, for `report` to list as unused."""
        self._masks |= {f"{name!r} ({message['role']})": None for name in message if _is_mask(name)}

    def report(self, path: str, chat: ChatFormat | None, origin: Callable[[int], str], is_rl: bool) -> None:
        """Log one warning that lists what is unused, or raise InputError if an assistant's turn would lose its content.

        `chat` is None if no model is loaded. `origin` gives the file and line of a row index.
        """
        fields = dict(self._masks)
        for field, occurrence in self._fields.items():
            if chat and _is_rendered(field.name, occurrence, chat, is_rl):
                continue
            if chat and field.is_essential:
                raise InputError(
                    f"{origin(occurrence.row_index)}: the assistant's message has its call or text in {field.name!r}, "
                    "which the chat template does not write. Put calls in 'tool_calls' and text in 'content', remove "
                    "the field, or name a template that reads it in data.chat_template."
                )
            what = "text beside a tool call" if field.name == "content" else repr(field.name)
            fields[f"{what} ({field.role})"] = None
        unread_kwargs = [name for name in self._template_kwargs if chat and not chat.reads(name)]
        columns_title = "columns passed on to rewards and environments only" if is_rl else "columns not used"
        fields_title = "message fields not used" if chat else "message fields left to the chat template"
        lists = {
            columns_title: list(map(repr, self.columns)),
            fields_title: list(fields),
            "chat_template_kwargs that the template does not read": list(map(repr, unread_kwargs)),
        }
        parts = [f"{title}: {_join_names(names)}" for title, names in lists.items() if names]
        if self.removed_answers:
            parts.append(
                f"finished answers taken off the end of prompts: {self.removed_answers} "
                '(give such a message "prefix": true to have the model continue it)'
            )
        if parts:
            log.warning("%s", printable(f"{path}: {'; '.join(parts)}."))


def is_essential_field(message: Message, name: str) -> bool:
    """Return True if a non-standard field of an assistant's message seems to hold its tool calls or its only text."""
    if message["role"] != "assistant" or "tool_calls" in message:
        return False
    if name in _STANDARD_FIELDS or name in REASONING_FIELDS or _is_mask(name):
        return False
    value = message[name]
    if not isinstance(value, str | list | dict) or not value or value in ("[]", "null"):
        return False
    if is_empty(message["content"]):
        return not _METADATA_NAME.search(normalize_name(name))
    return bool(_CALL_LIKE_NAME.search(name)) and str(value) not in message["content"]


def _is_mask(name: str) -> bool:
    return normalize_name(name) in MASK_FIELDS


def _is_rendered(name: str, occurrence: _Occurrence, chat: ChatFormat, is_rl: bool) -> bool:
    """Return True if removing the message field `name` changes the text that the chat template renders."""
    chat, index = chat.for_row(None, occurrence.template_kwargs), occurrence.message_index
    # A trained turn is rendered as the last of its chat, and an RL prompt is rendered whole.
    is_trained_turn = not is_rl and occurrence.messages[index]["role"] == "assistant"
    messages = occurrence.messages[: index + 1] if is_trained_turn else occurrence.messages
    if name in REASONING_FIELDS and is_trained_turn:
        return chat.has_reasoning
    stripped = {key: value for key, value in messages[index].items() if key != name}
    others = [*messages[:index], {"content": ""} | stripped, *messages[index + 1 :]]
    try:
        return chat.render_chat(chat.messages(messages), False) != chat.render_chat(chat.messages(others), False)
    except TemplateFailure:  # the template needs the field, or fails on the row, which is reported as such
        return True


def _join_names(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(name[:80] for name in names[:_NAMES_SHOWN]) + more
