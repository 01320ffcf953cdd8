"""The layouts of SFT's and preference data sets. A row of any of them becomes a prompt and its completions."""

import math
import os
import re
from typing import Any, NotRequired, TypedDict

import jinja2

from reward_server.errors import InvalidReference
from reward_server.verifiers import options
from rlhf.chat.template import plain_with_system
from rlhf.config.data import OfflineDataConfig, SourceConfig
from rlhf.config.offline import OfflineAlgorithmConfig
from rlhf.data.conversations import (
    drop_foreign_nulls,
    is_transcript,
    read_conversation,
    read_template_kwargs,
    read_tools,
    read_transcript,
    start_of_last_answer,
    without_nulls,
)
from rlhf.data.formats import PaddedRow, SpelledNumber, fold
from rlhf.data.layout import (
    KWARGS,
    OPTION_COLUMNS,
    Renamer,
    answer_keys,
    compile_template,
    render_template,
    said_in,
    system_of,
    with_options,
)
from rlhf.data.masks import (
    LABELS,
    SPLIT_FLAGS,
    is_masked,
    is_trained,
    mask_columns,
    refuse_masked_row,
    refuse_rejected_answer,
)
from rlhf.data.media import suspects
from rlhf.data.messages import BadRow, decoded, is_chat, is_empty, refuse_media
from rlhf.data.unused import Unused, holds_the_turn
from rlhf.types import Message

Content = str | list[Message]
_COMPLETIONS = answer_keys(OfflineDataConfig.model_fields["answer_key"].default)
_CHATS = ("messages", "conversations", "conversation")
_LEADING = (*_CHATS, "instruction", "text", "chosen")  # one of these, or the prompt, marks a table's header
_COLUMNS = (*_LEADING, "rejected", "margin", "question", "input", "context", "output", "history", "system", "tools")


class Document(TypedDict):
    """All chats, or all plain text. A pair's chosen completion comes first."""

    prompt: Any
    completions: list[Any]
    tools: NotRequired[list[dict[str, Any]]]
    margin: NotRequired[float]
    chat_template_kwargs: NotRequired[dict[str, Any]]


class Row(dict[str, Any]):
    """A row that remembers which of its columns were used."""

    __slots__ = ("used",)
    used: set[str]


class DocumentLayout:
    def __init__(
        self, source: SourceConfig, config: OfflineDataConfig, algorithm: OfflineAlgorithmConfig, has_template: bool
    ) -> None:
        """With a chat template, a text prompt is a user's message, as it is in RL."""
        text = source.prompt_template or (None if source.prompt_key else config.prompt_template)
        self._prompt_key = source.prompt_key or config.prompt_key
        self._template: jinja2.Template | None
        self._template, self._inputs = compile_template(text) if text else (None, [self._prompt_key])
        self._completion_keys = answer_keys(source.answer_key or config.answer_key)
        # Columns that the recipe names are never passed over for another layout's.
        self._is_named = bool(text) or self._prompt_key != "prompt" or self._completion_keys != _COMPLETIONS
        self._algorithm, self._pairs, self._has_template = algorithm, algorithm.spec.reads_pairs, has_template
        self.header_columns = {fold(name) for name in (*_LEADING, *self._inputs)}
        self._renamed = Renamer([*_COLUMNS, KWARGS, *OPTION_COLUMNS, *self._inputs, *self._completion_keys])
        self._answer_kind = options.AnswerKind()
        self.unused = Unused()
        self.is_held_out = False
        self._settled: set[str] = set()  # unused columns that are noted, and can get no row refused

    def checked(self, raw: Any) -> Document | None:
        """Return a row's document, or None if the row is blank."""
        if isinstance(raw, PaddedRow):
            raw = raw | {name: without_nulls(raw[name]) for name in raw.padded}
        row = Row(self._renamed(raw))
        row.used = set()
        if all(map(is_empty, row.values())):
            return None
        document = self._pair(row) if self._pairs else self._single(row)
        if isinstance(document["prompt"], list):
            self._finish_chat(document, row)
        elif document["prompt"]:
            document["prompt"] = plain_with_system(document["prompt"], _system(row, []))
        if not self._settled.issuperset(row.keys() - row.used):
            self._check_unused(row, document)
        return document

    def identity(self, document: Document) -> list[str]:
        """Return all that a document says, without its system messages."""
        prompt, completions = document["prompt"], document["completions"]
        return [prompt, *completions] if isinstance(prompt, str) else said_in(sum(completions, prompt))

    def _check_unused(self, row: Row, document: Document) -> None:
        """Note the columns that are left over, or refuse the row if it would be wrong without one."""
        prompt, answer = document["prompt"], document["completions"][0]
        if prompt != "":  # a plain text, such as a transcript, asks nothing about its recording
            refuse_media(row, row.used)
        names = tuple(row)
        for column in mask_columns(names):
            if column in row.used or (self.is_held_out and fold(column) in SPLIT_FLAGS):
                continue
            if fold(column) not in LABELS:
                refuse_masked_row(column, row[column], len(prompt) + len(answer) if isinstance(answer, list) else 0)
            elif prompt != "" and not self._pairs:
                refuse_rejected_answer(
                    column, row[column], answer if isinstance(answer, str) else answer[-1]["content"]
                )
        self.unused.note_columns(row, row.used)
        self._settled |= (row.keys() & self.unused.columns).difference(suspects(names), mask_columns(names))

    def _single(self, row: Row) -> Document:
        for key in self._completion_keys:
            if key in row and not is_empty(row[key]):
                return self._answered(self._prompt(row), row, key)
        if self._is_named:
            keys = [*self._completion_keys, *["output"] * (self._completion_keys == _COMPLETIONS)]
            return self._joined(self._prompt(row), [self._content(row, next((k for k in keys if k in row), keys[0]))])
        for key in _CHATS:
            if not is_empty(row.get(key)):
                row.used.add(key)
                return {"prompt": [], "completions": [self._conversation(row[key], key)]}
        if not is_empty(row.get("output")) or not is_empty(row.get("instruction")):
            return self._joined(self._prompt(row), [self._content(row, "output")])
        if not is_empty(row.get("chosen")):
            pair = self._pair(row, "rejected" if "rejected" in row else "chosen")
            row.used.discard("rejected")
            return {"prompt": pair["prompt"], "completions": pair["completions"][:1]}
        if not is_empty(row.get("text")) and is_empty(row.get(self._prompt_key)):
            return {"prompt": "", "completions": [_text(row, "text")]}
        if empty := [key for key in (*self._completion_keys, *_CHATS, "text") if key in row]:
            raise BadRow(f"{empty[0]!r} is empty, so there is nothing to train")
        raise BadRow(
            f"the columns {list(row)} fit no layout. Give messages, prompt and completion, text, conversations, or "
            "instruction and output; or name yours with data.prompt_key and data.answer_key."
        )

    def _answered(self, prompt: Content, row: Row, key: str) -> Document:
        """A multiple-choice row shows its options, as in RL, and an index among them becomes that option's letter."""
        answer = self._content(row, key)
        has_options = not row.keys().isdisjoint(options.COLUMNS) and row.used.isdisjoint(options.COLUMNS)
        if has_options and (shown := with_options(prompt, row, row[key])) != prompt:
            self._answer_kind.observe(row, row[key])
            try:
                option = options.named_option(row | self._answer_kind.column(row), row[key])
            except InvalidReference as error:
                raise BadRow(str(error)) from None
            if option:
                row.used.update(name for name in OPTION_COLUMNS if name in row)
                prompt, answer = shown, answer if answer == option.text else option.letter
        return self._joined(prompt, [answer])

    def _pair(self, row: Row, other: str = "rejected") -> Document:
        sides = [self._content(row, "chosen"), self._content(row, other)]
        prompt = self._prompt(row, required=False)
        if all(map(is_transcript, sides)):
            document = self._implied(list(map(read_transcript, sides)) if self._has_template else sides)  # type: ignore[arg-type]
        elif prompt is None and self._prompt_key in row and isinstance(sides[0], str):
            raise BadRow(f"{self._prompt_key!r} is empty")
        elif prompt is None or all(_repeats(side, prompt) for side in sides):
            document = self._implied(sides)
        else:
            document = self._joined(prompt, sides)
        is_passed_over = isinstance(prompt, str) and isinstance(document["prompt"], list) and not is_transcript(prompt)
        if is_passed_over and prompt.strip() not in (message["content"].strip() for message in document["prompt"]):
            row.used.difference_update(self._inputs)  # the chats bring another prompt
        if not is_empty(margin := row.get("margin")):
            document["margin"] = _number(margin)
            if self._algorithm.spec.scores:
                row.used.add("margin")
        return document

    def _prompt(self, row: Row, required: bool = True) -> Any:
        if self._template:
            row.used.update(name for name in self._inputs if name in row)
            return render_template(self._template, self._inputs, row)
        if not is_empty(row.get(self._prompt_key)):
            return self._content(row, self._prompt_key)
        if not is_empty(row.get("instruction")):
            return self._alpaca(row)
        for key in (key for key in _CHATS if not is_empty(row.get(key))):
            if (chat := self._conversation(row[key], key))[-1]["role"] != "assistant":
                row.used.add(key)
                return chat
        if self._pairs and self._prompt_key not in row and not self._is_named:
            for key in (key for key in ("question", "input") if key in row):
                return self._content(row, key)
        if required or self._prompt_key != "prompt":
            self._content(row, "instruction" if "instruction" in row else self._prompt_key)  # says what is wrong
        return None

    def _content(self, row: Row, key: str) -> Content:
        if is_empty(value := row.get(key)):
            absent = f"there is no column {key!r}. The columns are {list(row)}."
            raise BadRow(f"{key!r} is empty" if key in row else absent)
        row.used.add(key)
        if isinstance(value, dict) or is_chat(value):
            return self._conversation(value, key)
        return value if type(value) is str else _text(row, key)

    @staticmethod
    def _conversation(value: Any, column: str) -> list[Message]:
        """Read a column's chat. `FormerLayout` keeps less of it."""
        return read_conversation(value, column)

    def _alpaca(self, row: Row) -> Content:
        prompt = "\n\n".join(
            _text(row, key) for key in ("instruction", "input", "context") if not is_empty(row.get(key))
        )
        if is_empty(row.get("history")) or not (history := decoded(row["history"], "'history' should be a list")):
            return prompt if self._has_template else f"{prompt}\n\n"
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise BadRow("'history' should be a list of [instruction, output]")
        row.used.add("history")
        earlier = [
            _said(role, text) for turn in history for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        return self._conversation([*earlier, _said("user", prompt)], "history")

    def _joined(self, prompt: Content, completions: list[Any]) -> Document:
        if not self._has_template and all(isinstance(part, str) for part in (prompt, *completions)):
            return {"prompt": prompt, "completions": completions}
        if isinstance(prompt, str) and is_transcript(prompt) and prompt.rstrip().endswith("Assistant:"):
            prompt = read_transcript(prompt)[:-1]
            completions = [part.strip() if isinstance(part, str) else part for part in completions]
        chat = [_said("user", prompt)] if isinstance(prompt, str) else prompt
        said = [[_said("assistant", part)] if isinstance(part, str) else _beyond(chat, part) for part in completions]
        return {"prompt": chat, "completions": said}

    @staticmethod
    def _implied(sides: list[Any]) -> Document:
        """The prompt is what both start with, up to where a message ends or, in plain text, a word."""
        chosen, rejected = sides
        if type(chosen) is not type(rejected):
            raise BadRow("with no prompt, 'chosen' and 'rejected' should both be chats, or both be text")
        if isinstance(chosen, list):
            last = min(map(len, sides)) - 1
            end = next((index for index in range(last) if chosen[index] != rejected[index]), last)
        else:
            shared = len(os.path.commonprefix(sides))  # noqa: RUF071
            end = start_of_last_answer(chosen, shared) or _end_of_words(sides, shared)
        if not end:
            raise BadRow("'chosen' and 'rejected' start with no common prompt. Add one, or name it in data.prompt_key.")
        return {"prompt": chosen[:end], "completions": [chosen[end:], rejected[end:]]}

    def _finish_chat(self, document: Document, row: Row) -> None:
        if not self._has_template:
            raise BadRow("a chat needs a chat template, and the model has none. Name one in data.chat_template.")
        for completion in document["completions"]:
            turns = list(filter(is_trained, completion))
            if not document["prompt"] and turns and turns[0] is completion[0]:
                del turns[0]  # a greeting follows no prompt
            # Preference data sets have empty answers, which are fair to reject.
            if not turns or not (self._pairs or any(map(_says_something, turns))):
                raise BadRow("there is nothing to train: no assistant message with content follows a prompt")
        if "system" in row and (system := _system(row, document["prompt"] or document["completions"][0])):
            document["prompt"] = [_said("system", system), *document["prompt"]]
        column = "tools" if row.get("tools") else "functions"
        if row.get(column) and (tools := read_tools(row[column])):
            row.used.add(column)
            document["tools"] = tools
            for part in (document["prompt"], *document["completions"]):
                drop_foreign_nulls(part, tools)
        if KWARGS in row:
            row.used.add(KWARGS)
            if template_kwargs := read_template_kwargs(row[KWARGS]):
                document["chat_template_kwargs"] = template_kwargs
        for completion in document["completions"]:
            messages = document["prompt"] + completion
            if KWARGS in row or max(map(len, messages)) > 2:  # few have more than a role and a text
                self.unused.note_chat(messages, document.get("chat_template_kwargs", {}))
                self._check_masks(document["prompt"], completion)

    def _check_masks(self, prompt: list[Message], completion: list[Message]) -> None:
        """Note the masks that ask for what the method does not do, such as to train a user's message."""
        for index, message in enumerate(prompt + completion):
            if len(message) == 2:
                continue
            if self._algorithm.spec.scores:  # a reward model reads the whole chat
                self.unused.note_masks(message)
            elif self._algorithm.train_on == "all":
                is_masked(message)  # raises now what it would raise in mid-run
            elif (index < len(prompt) or message["role"] != "assistant") and _asks_to_be_trained(message):
                self.unused.note_masks(message)


def _asks_to_be_trained(message: Message) -> bool:
    try:
        return not is_masked(message)
    except BadRow:
        return True


def _says_something(turn: Message) -> bool:
    return not is_empty(turn["content"]) or "tool_calls" in turn or any(holds_the_turn(turn, name) for name in turn)


def _system(row: Row, chat: list[Message]) -> str | None:
    """Return the row's system prompt, unless the recipe has already put that column into the prompt."""
    if "system" in row.used or not (system := system_of(row, chat)):
        return None
    row.used.add("system")
    return system


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _text(row: Row, key: str) -> str:
    row.used.add(key)
    if isinstance(value := row[key], dict | list | bytes):
        raise BadRow(f"{key!r} should be text, not {value!r:.60}")
    return value.text if isinstance(value, SpelledNumber) else str(value)


def _number(value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"'margin' should be a number, such as 0.5, not {value!r:.40}")


def _repeats(side: Content, prompt: Content) -> bool:
    """Whether it is a whole chat, as in UltraFeedback."""
    if not isinstance(side, list):
        return False
    if isinstance(prompt, str):
        return side[0]["role"] != "assistant"
    return len(side) > len(prompt) and side[: len(prompt)] == prompt


def _beyond(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """Without what it repeats of the prompt's end."""
    counts = range(min(len(prompt), len(completion) - 1), 0, -1)
    return completion[next((count for count in counts if completion[:count] == prompt[-count:]), 0) :]


def _end_of_words(sides: list[str], shared: int) -> int:
    if all(side[shared : shared + 1].isspace() for side in sides):
        return shared
    return len(re.sub(r"^\S*\s*", "", sides[0][:shared][::-1]))
