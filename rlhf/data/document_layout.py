"""The layouts of SFT and preference data. A row in any of them becomes a document: a prompt and its completions."""

import math
import os
import re
from typing import Any, NotRequired, TypedDict

from reward_server.errors import InvalidReference
from reward_server.verifiers import options
from rlhf.chat.template import plain_with_system
from rlhf.config.algorithm import OfflineAlgorithmConfig
from rlhf.config.data import OfflineDataConfig, SourceConfig
from rlhf.data.layout import OPTION_COLUMNS, Content, Layout, answer_keys, is_essential_field, with_options
from rlhf.data.messages import (
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    TEMPLATE_KWARGS,
    drop_unknown_null_arguments,
    is_chat,
    is_masked,
    is_trained,
    is_transcript,
    mask_like_names,
    non_system_texts,
    read_conversation,
    read_system,
    read_template_kwargs,
    read_tools,
    read_transcript,
    refuse_masked_row,
    refuse_rejected_answer,
    start_of_last_answer,
)
from rlhf.data.rows import (
    BadRow,
    ColumnRenamer,
    PaddedRow,
    cell_text,
    decode_cell,
    is_empty,
    media_like_names,
    normalize_name,
    refuse_media,
    without_nulls,
)
from rlhf.types import Message

_DEFAULT_ANSWER_KEYS = answer_keys(OfflineDataConfig.model_fields["answer_key"].default)
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_MAIN_COLUMNS = (*_CHAT_COLUMNS, "instruction", "text", "chosen")  # every layout has one of these, or the prompt
_OTHER_COLUMNS = ("rejected", "margin", "question", "input", "context", "output", "history", "system", "tools")


class Document(TypedDict):
    """One row of SFT or preference data. The prompt and its completions are all chats, or all plain text.

    SFT has one completion. A preference pair has two, of which the chosen one comes first.
    """

    prompt: Any
    completions: list[Any]
    tools: NotRequired[list[dict[str, Any]]]
    margin: NotRequired[float]
    chat_template_kwargs: NotRequired[dict[str, Any]]


class TrackedRow(dict[str, Any]):
    """A row that remembers, in `used`, which of its columns went into its document."""

    __slots__ = ("used",)
    used: set[str]


class DocumentLayout(Layout):
    """Recognizes each row's layout (messages, ShareGPT, Alpaca, plain text, pairs), and converts it to a Document.

    If the model has a chat template, a text prompt becomes a user's message, as it does in RL.
    """

    def __init__(
        self,
        source: SourceConfig,
        config: OfflineDataConfig,
        algorithm: OfflineAlgorithmConfig,
        has_chat_template: bool,
        is_held_out: bool,
    ) -> None:
        super().__init__(source, config)
        self._algorithm, self._reads_pairs = algorithm, algorithm.spec.reads_pairs
        self._has_chat_template, self._is_held_out = has_chat_template, is_held_out
        # Columns that the recipe names are never passed over for another layout's.
        self._recipe_names_columns = (
            bool(self.template) or self._prompt_key != "prompt" or self._answer_keys != _DEFAULT_ANSWER_KEYS
        )
        self.header_columns.update(_MAIN_COLUMNS)
        known = (*_MAIN_COLUMNS, *_OTHER_COLUMNS, TEMPLATE_KWARGS, *OPTION_COLUMNS)
        self._rename = ColumnRenamer([*known, *self._prompt_columns, *self._answer_keys])

    def check(self, raw: Any) -> tuple[Document, list[str]] | None:
        """Check a raw row, and return its document and all the texts in it but system messages. None if it is blank."""
        if isinstance(raw, PaddedRow):
            raw = raw | {name: without_nulls(raw[name]) for name in raw.padded}
        if (row := self._tracked(raw)) is None:
            return None
        document = self._read_pair(row) if self._reads_pairs else self._read_single(row)
        if isinstance(document["prompt"], list):
            self._finish_chat(document, row)
        elif document["prompt"]:
            document["prompt"] = plain_with_system(document["prompt"], _take_system(row, []))
        if not self._settled_columns.issuperset(row.keys() - row.used):
            self._check_unused_columns(row, document)
        prompt, completions = document["prompt"], document["completions"]
        texts = [prompt, *completions] if isinstance(prompt, str) else non_system_texts(sum(completions, prompt))
        return document, texts

    def _tracked(self, raw: Any) -> TrackedRow | None:
        """Return a raw row with the expected column names and no column used yet, or None if it is blank."""
        row = TrackedRow(self._rename(raw))
        row.used = set()
        return None if all(map(is_empty, row.values())) else row

    def _read_single(self, row: TrackedRow) -> Document:
        """Return the document of an SFT row, from the first layout that its columns fit."""
        for key in self._answer_keys:
            if key in row and not is_empty(row[key]):
                return self._with_answer(self._prompt(row), row, key)
        if self._recipe_names_columns:
            keys = [*self._answer_keys, "output"] if self._answer_keys == _DEFAULT_ANSWER_KEYS else self._answer_keys
            key = next((key for key in keys if key in row), keys[0])
            return self._document(self._prompt(row), [self._content(row, key)])
        for key in _CHAT_COLUMNS:
            if not is_empty(row.get(key)):
                row.used.add(key)
                return {"prompt": [], "completions": [self._conversation(row[key], key)]}
        if not is_empty(row.get("output")) or not is_empty(row.get("instruction")):
            return self._document(self._prompt(row), [self._content(row, "output")])
        if not is_empty(row.get("chosen")):
            pair = self._read_pair(row, "rejected" if "rejected" in row else "chosen")
            row.used.discard("rejected")
            return {"prompt": pair["prompt"], "completions": pair["completions"][:1]}
        if not is_empty(row.get("text")) and is_empty(row.get(self._prompt_key)):
            return {"prompt": "", "completions": [_take_text(row, "text")]}
        if empty := [key for key in (*self._answer_keys, *_CHAT_COLUMNS, "text") if key in row]:
            raise BadRow(f"{empty[0]!r} is empty, so there is nothing to train")
        raise BadRow(
            f"the columns {list(row)} fit no layout. Give messages, prompt and completion, text, conversations, or "
            "instruction and output; or name yours with data.prompt_key and data.answer_key."
        )

    def _with_answer(self, prompt: Content, row: TrackedRow, key: str) -> Document:
        """Return the document whose completion is the column `key`.

        A multiple-choice row shows its options in the prompt, as in RL, and an index becomes that option's letter.
        """
        answer = self._content(row, key)
        has_options = not row.keys().isdisjoint(options.COLUMNS) and row.used.isdisjoint(options.COLUMNS)
        if has_options and (extended := with_options(prompt, row, row[key])) != prompt:
            self._answer_kind.observe(row, row[key])
            try:
                option = options.named_option(row | self._answer_kind.column(row), row[key])
            except InvalidReference as error:
                raise BadRow(str(error)) from None
            if option:
                row.used.update(name for name in OPTION_COLUMNS if name in row)
                prompt = extended
                if answer != option.text:
                    answer = option.letter
        return self._document(prompt, [answer])

    def _read_pair(self, row: TrackedRow, rejected_key: str = "rejected") -> Document:
        """Return the document of a preference row, whose prompt is in a column or at the start of both completions."""
        pair: list[Any] = [self._content(row, "chosen"), self._content(row, rejected_key)]
        prompt = self._prompt(row, required=False)
        if all(map(is_transcript, pair)):
            document = _split_shared_prompt(list(map(read_transcript, pair)) if self._has_chat_template else pair)
        elif prompt is None and self._prompt_key in row and isinstance(pair[0], str):
            raise BadRow(f"{self._prompt_key!r} is empty")
        elif prompt is None or all(_includes_prompt(completion, prompt) for completion in pair):
            document = _split_shared_prompt(pair)
        else:
            document = self._document(prompt, pair)
        became_chat = isinstance(prompt, str) and isinstance(document["prompt"], list) and not is_transcript(prompt)
        if became_chat and prompt.strip() not in (message["content"].strip() for message in document["prompt"]):
            row.used.difference_update(self._prompt_columns)  # the chats brought a different prompt of their own
        if not is_empty(margin := row.get("margin")):
            document["margin"] = _read_margin(margin)
            if self._algorithm.spec.scores:
                row.used.add("margin")
        return document

    def _prompt(self, row: TrackedRow, required: bool = True) -> Any:
        """Return the row's prompt as text or a chat. If it has none, raise BadRow if `required`, or return None."""
        if self.template:
            row.used.update(name for name in self._prompt_columns if name in row)
            return self.template.render(row)
        if not is_empty(row.get(self._prompt_key)):
            return self._content(row, self._prompt_key)
        if not is_empty(row.get("instruction")):
            return self._alpaca_prompt(row)
        for key in _CHAT_COLUMNS:
            if not is_empty(row.get(key)) and (chat := self._conversation(row[key], key))[-1]["role"] != "assistant":
                row.used.add(key)
                return chat
        if self._reads_pairs and self._prompt_key not in row and not self._recipe_names_columns:
            for key in ("question", "input"):
                if key in row:
                    return self._content(row, key)
        if required or self._prompt_key != "prompt":
            raise _missing_column_error(row, "instruction" if "instruction" in row else self._prompt_key)
        return None

    def _alpaca_prompt(self, row: TrackedRow) -> Content:
        """Join an Alpaca row's instruction, input and context, after any earlier turns in its `history`."""
        keys = [key for key in ("instruction", "input", "context") if not is_empty(row.get(key))]
        prompt = "\n\n".join(_take_text(row, key) for key in keys)
        if is_empty(row.get("history")) or not (history := decode_cell(row["history"], "'history' should be a list")):
            return prompt if self._has_chat_template else f"{prompt}\n\n"
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise BadRow("'history' should be a list of [instruction, output]")
        row.used.add("history")
        earlier = []
        for instruction, output in history:
            earlier += [_message("user", instruction), _message("assistant", output)]
        return self._conversation([*earlier, _message("user", prompt)], "history")

    def _content(self, row: TrackedRow, key: str) -> Content:
        """Return a column as text or as a chat, and mark it used. Raises BadRow if it is missing or empty."""
        if is_empty(value := row.get(key)):
            raise _missing_column_error(row, key)
        row.used.add(key)
        if isinstance(value, dict) or is_chat(value):
            return self._conversation(value, key)
        return value if type(value) is str else _take_text(row, key)

    @staticmethod
    def _conversation(value: Any, column: str) -> list[Message]:
        """Read a cell's chat. This is a method so that `LegacyLayout` can override it."""
        return read_conversation(value, column)

    def _document(self, prompt: Content, completions: list[Any]) -> Document:
        """Combine a prompt and its completions as chats, unless all are text and the model has no chat template."""
        if not self._has_chat_template and all(isinstance(part, str) for part in (prompt, *completions)):
            return {"prompt": prompt, "completions": completions}
        if isinstance(prompt, str) and is_transcript(prompt) and prompt.rstrip().endswith("Assistant:"):
            prompt = read_transcript(prompt)[:-1]
            completions = [part.strip() if isinstance(part, str) else part for part in completions]
        chat = [_message("user", prompt)] if isinstance(prompt, str) else prompt
        completions = [
            [_message("assistant", part)] if isinstance(part, str) else _without_repeated_prompt(chat, part)
            for part in completions
        ]
        return {"prompt": chat, "completions": completions}

    def _finish_chat(self, document: Document, row: TrackedRow) -> None:
        """Check that a chat has something to train, and add the row's system prompt, tools and template arguments."""
        if not self._has_chat_template:
            raise BadRow("a chat needs a chat template, and the model has none. Name one in data.chat_template.")
        for completion in document["completions"]:
            turns = list(filter(is_trained, completion))
            if not document["prompt"] and turns and turns[0] is completion[0]:
                del turns[0]  # an opening greeting answers no prompt
            # Preference data sets have empty answers, which are fair to reject.
            if not turns or not (self._reads_pairs or any(map(_has_content, turns))):
                raise BadRow("there is nothing to train: no assistant message with content follows a prompt")
        if "system" in row and (system := _take_system(row, document["prompt"] or document["completions"][0])):
            document["prompt"] = [_message("system", system), *document["prompt"]]
        column = "tools" if row.get("tools") else "functions"
        if row.get(column) and (tools := read_tools(row[column])):
            row.used.add(column)
            document["tools"] = tools
            for part in (document["prompt"], *document["completions"]):
                drop_unknown_null_arguments(part, tools)
        if TEMPLATE_KWARGS in row:
            row.used.add(TEMPLATE_KWARGS)
            if template_kwargs := read_template_kwargs(row[TEMPLATE_KWARGS]):
                document["chat_template_kwargs"] = template_kwargs
        for completion in document["completions"]:
            messages = document["prompt"] + completion
            if TEMPLATE_KWARGS in row or max(map(len, messages)) > 2:  # most have only a role and a text
                self.unused.note_chat(messages, document.get("chat_template_kwargs", {}))
                self._check_masks(document["prompt"], completion)

    def _check_masks(self, prompt: list[Message], completion: list[Message]) -> None:
        """Record for the start-up warning the per-message loss masks that have no effect, such as to train a prompt.

        With `train_on: all`, raises BadRow for a mask whose meaning is unclear.
        """
        for index, message in enumerate(prompt + completion):
            if len(message) == 2:
                continue
            if self._algorithm.spec.scores:  # a reward model reads the whole chat
                self.unused.note_masks(message)
            elif self._algorithm.train_on == "all":
                is_masked(message)  # raises now what it would raise in mid-run
            elif (index < len(prompt) or message["role"] != "assistant") and _may_ask_to_be_trained(message):
                self.unused.note_masks(message)

    def _check_unused_columns(self, row: TrackedRow, document: Document) -> None:
        """Record for the start-up warning the columns that the document left out.

        Raises BadRow if one holds media, masks the row out of the loss, or labels its answer as bad.
        """
        prompt, answer = document["prompt"], document["completions"][0]
        if prompt != "":  # a plain text, such as a transcript, asks nothing about its recording
            refuse_media(row, row.used)
        names = tuple(row)
        for column in mask_like_names(names):
            if column in row.used or (self._is_held_out and normalize_name(column) in SPLIT_COLUMNS):
                continue
            if normalize_name(column) not in LABEL_COLUMNS:
                refuse_masked_row(column, row[column], len(prompt) + len(answer) if isinstance(answer, list) else 0)
            elif prompt != "" and not self._reads_pairs:
                answer_text = answer if isinstance(answer, str) else answer[-1]["content"]
                refuse_rejected_answer(column, row[column], answer_text)
        self.unused.note_columns(row, row.used)
        noted = row.keys() & self.unused.columns
        self._settled_columns |= noted.difference(media_like_names(names), mask_like_names(names))


def _split_shared_prompt(pair: list[Any]) -> Document:
    """Return a Document whose prompt is the common start of `[chosen, rejected]`, and whose completions are the rest.

    Chats are cut between messages, and texts after the last shared "Assistant:" or else the last shared word. Raises
    BadRow if they share no start, or if only one is a chat.
    """
    chosen, rejected = pair
    if type(chosen) is not type(rejected):
        raise BadRow("with no prompt, 'chosen' and 'rejected' should both be chats, or both be text")
    if isinstance(chosen, list):
        last = min(map(len, pair)) - 1
        end = next((index for index in range(last) if chosen[index] != rejected[index]), last)
    else:
        shared = len(os.path.commonprefix(pair))  # noqa: RUF071
        end = start_of_last_answer(chosen, shared) or _end_of_shared_words(pair, shared)
    if not end:
        raise BadRow("'chosen' and 'rejected' start with no common prompt. Add one, or name it in data.prompt_key.")
    return {"prompt": chosen[:end], "completions": [chosen[end:], rejected[end:]]}


def _end_of_shared_words(texts: list[str], shared: int) -> int:
    """Return the offset at which the last whole word ends, within the `shared` characters that start all texts."""
    if all(text[shared : shared + 1].isspace() for text in texts):
        return shared
    backwards = texts[0][:shared][::-1]  # a pattern anchored at the end would take quadratic time
    return len(re.sub(r"^\S*\s*", "", backwards))


def _includes_prompt(completion: Content, prompt: Content) -> bool:
    """Return True if a completion is a whole chat that starts with its prompt, as in UltraFeedback."""
    if not isinstance(completion, list):
        return False
    if isinstance(prompt, str):
        return completion[0]["role"] != "assistant"
    return len(completion) > len(prompt) and completion[: len(prompt)] == prompt


def _without_repeated_prompt(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """Return a completion without any first messages that repeat the last messages of its prompt."""
    for count in range(min(len(prompt), len(completion) - 1), 0, -1):
        if completion[:count] == prompt[-count:]:
            return completion[count:]
    return completion


def _may_ask_to_be_trained(message: Message) -> bool:
    try:
        return not is_masked(message)
    except BadRow:
        return True


def _has_content(turn: Message) -> bool:
    return not is_empty(turn["content"]) or "tool_calls" in turn or any(is_essential_field(turn, name) for name in turn)


def _take_system(row: TrackedRow, chat: list[Message]) -> str | None:
    """Return the row's `system` column as text, and mark it used.

    Returns None if it is empty or already used, or if `chat` starts with a system message of its own.
    """
    if "system" in row.used or not (system := read_system(row.get("system"), chat)):
        return None
    row.used.add("system")
    return system


def _take_text(row: TrackedRow, key: str) -> str:
    """Return a scalar column as text, and mark it used."""
    row.used.add(key)
    if isinstance(value := row[key], dict | list | bytes):
        raise BadRow(f"{key!r} should be text, not {value!r:.60}")
    return cell_text(value)


def _read_margin(value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"'margin' should be a number, such as 0.5, not {value!r:.40}")


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _missing_column_error(row: TrackedRow, key: str) -> BadRow:
    return BadRow(f"{key!r} is empty" if key in row else f"there is no column {key!r}. The columns are {list(row)}.")
