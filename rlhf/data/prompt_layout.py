"""The layout of RL data: finds a row's prompt and reference answer, and passes its other columns on as metadata."""

import re
from typing import Any

from reward_server.verifiers import options
from rlhf.chat.reasoning import END_THINKING, THINKING
from rlhf.chat.rendering import Tools
from rlhf.config.data import DataConfig, SourceConfig
from rlhf.data.layout import OPTION_COLUMNS, Content, Layout, with_options
from rlhf.data.messages import (
    PREFILL_FIELDS,
    TEMPLATE_KWARGS,
    drop_unknown_null_arguments,
    is_chat,
    non_system_texts,
    read_system,
    read_template_kwargs,
    read_tools,
    standard_message,
)
from rlhf.data.rows import (
    BadRow,
    ColumnRenamer,
    CommaNumber,
    PaddedRow,
    Row,
    ShortRow,
    SpelledNumber,
    decode_cell,
    is_empty,
    media_like_names,
    normalize_name,
    refuse_media,
    serialize_row,
    without_nulls,
)
from rlhf.types import Message, Prompt

# Columns that the trainer and the built-in verifiers look up by name.
_KNOWN_COLUMNS = {
    *("data_source", "extra_info", "reward_model", "tools"),
    *("test", "entry_point", "test_list", "test_imports", "test_setup_code", "inputs", "outputs"),
    *("code_prompt", "fn_name", "checker", "input_output", "test_cases", "tests"),
    *("instruction_id_list", "kwargs"),
}
_CHECKED_IN_EVERY_ROW = {"tools", TEMPLATE_KWARGS, *options.COLUMNS}
_SCHEMAS_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["'](function|parameters)["']\s*:""", re.DOTALL)
_VERL_REFERENCE = ["reward_model", "ground_truth"]


class PromptLayout(Layout):
    """Reads RL rows in two passes: `check` validates every row of a source, and `prompt` then converts any of them."""

    def __init__(self, source: SourceConfig, config: DataConfig, require_reference: bool) -> None:
        super().__init__(source, config)
        self._data_source, self._system_prompt = source.data_source, config.for_source(source).system_prompt
        self._template_kwargs, self._max_new_tokens = source.chat_template_kwargs or {}, source.max_new_tokens
        self._source_key = config.key_of(source)
        self._source_name = config.names_in_the_mix().get(self._source_key or "")
        self._require_reference = require_reference
        self._nested_answers = [key.split(".") for key in self._answer_keys if "." in key]
        if "answer" in self._answer_keys:
            self._nested_answers.append(_VERL_REFERENCE)
        self._named_columns = [*self._prompt_columns, *self._answer_keys]
        self._rename = ColumnRenamer(
            [*_KNOWN_COLUMNS, *self._named_columns, *(path[0] for path in self._nested_answers)]
        )
        # These keep their spelling in the stored row, which decides the fingerprint, and are renamed as it is drawn.
        named = set(map(normalize_name, self._named_columns))
        self._setting_columns = [name for name in ("system", TEMPLATE_KWARGS, *OPTION_COLUMNS) if name not in named]
        self._rename_settings = ColumnRenamer(self._setting_columns)
        self._always_used = {*self._prompt_columns, "data_source", TEMPLATE_KWARGS, options.KIND_COLUMN}
        self._padded_columns: set[str] = set()
        self.trailing_answers = TrailingAnswers()
        self.first_chat_index: int | None = None
        self.has_tools = False

    def check(self, raw: Any) -> tuple[Row, list[str]] | None:
        """Check a raw row, and return it with the recipe's column names, and its prompt's texts. None if blank."""
        if isinstance(raw, ShortRow):
            self._require_cells(raw)
        if isinstance(raw, PaddedRow):
            self._padded_columns.update(map(normalize_name, raw.padded))
        row = self._rename(raw)
        for key in self._named_columns:
            if isinstance(value := row.get(key), SpelledNumber):
                row[key] = value.text
        parent, key = self._locate_reference(row)
        if isinstance(value := parent.get(key), SpelledNumber):
            parent[key] = value.text
        is_complete = not any(map(is_empty, map(row.get, self._prompt_columns)))
        if not is_complete and all(map(is_empty, row.values())):
            return None

        # A template is slow, so it waits until the row is drawn if all the columns that it reads are filled.
        content = None if is_complete and self.template else self._content(row)
        chat = content if isinstance(content, list) else []
        is_settled = self._settled_columns.issuperset(row) and ("system" not in row or self._row_system(row, chat))
        if not is_settled:
            refuse_media(row, self._named_columns)
        reference = None if is_empty(value := parent.get(key)) else value
        if isinstance(reference, CommaNumber):
            raise BadRow(
                f"the answer {reference!r} may be a decimal, a number with thousands or a list. Write "
                f"{reference.replace(',', '.')}, {reference.replace(',', '')} or {reference.replace(',', ', ')}."
            )
        if self._require_reference and reference is None:
            raise _missing_column_error(row, self._answer_keys[0], "answer_key")

        if chat:
            texts = non_system_texts(chat[:-1] if chat[-1]["role"] == "assistant" else chat)
        else:
            texts = [str(row.get(name)) for name in self._prompt_columns]
        template_kwargs: dict[str, Any] = {}
        if not is_settled:
            renamed = self._rename_settings(row)
            answer_column = key if parent is row else next(path[0] for path in self._nested_answers if path[-1] == key)
            if listed_options := self._check_other_columns(renamed, chat, reference, answer_column):
                texts.append(listed_options)
            template_kwargs = read_template_kwargs(renamed.get(TEMPLATE_KWARGS))
        if chat or template_kwargs:
            self._note_chat(chat, reference, template_kwargs)
        if self._data_source:
            row["data_source"] = self._data_source
        return row, texts

    def prompt(self, row: Row, origin: str) -> Prompt:
        """Convert a stored row into a prompt without tokens. The row is modified, and becomes the prompt's metadata."""
        row = self._rename_settings(row)
        for name in (self._prompt_key, "tools"):
            if name in row and normalize_name(name) in self._padded_columns:
                row[name] = without_nulls(row[name])
        content, tools = self._content(row), _row_tools(row)
        parent, key = self._locate_reference(row)
        reference = None if is_empty(value := parent.get(key)) else value
        chat: list[Message] = []
        if isinstance(content, list):
            if isinstance(row[self._prompt_key], str):
                serialize_row(content)  # JSON inside a cell may escape half a surrogate pair, which no tokenizer takes
            content = chat = self.trailing_answers.without_answer(content, reference)
            drop_unknown_null_arguments(chat, tools or [])
        row |= self._answer_kind.column(row)
        if all(name in self._setting_columns for name in options.COLUMNS):  # else the recipe shows the options itself
            content = with_options(content, row, reference)
        system = self._row_system(row, chat)
        if not system and all(message["role"] != "system" for message in chat):
            system = self._system_prompt
        parent.pop(key, None)
        if not self.template:
            row.pop(self._prompt_key, None)
        return Prompt(
            content=content,
            reference=reference,
            metadata=row,
            origin=origin,
            tools=tools,
            system_prompt=system,
            template_kwargs=self._template_kwargs | read_template_kwargs(row.get(TEMPLATE_KWARGS)),
            max_new_tokens=self._max_new_tokens,
            source_name=self._source_name,
            source_key=self._source_key,
        )

    def _check_other_columns(self, row: Row, chat: list[Message], reference: Any, answer_column: str) -> str:
        """Check the system, tools and multiple-choice columns, and note the row's unused columns.

        Returns the choices as lettered lines, or "" if there are fewer than two or `reference` names none of them.
        """
        used = {answer_column, *self._always_used}
        if "system" in row and self._row_system(row, chat):
            used.add("system")
        if "tools" in row and _row_tools(row):
            used.add("tools")
            self.has_tools = True
        listed_options = ""
        if not row.keys().isdisjoint(options.COLUMNS):
            self._answer_kind.observe(row, reference)
            if listed_options := options.unlisted_options(row, reference, ""):
                used.update(options.COLUMNS)
        self.unused.note_columns(row, used)
        if row.keys().isdisjoint(_CHECKED_IN_EVERY_ROW):
            seen = row.keys() & {*used, *self.unused.columns}
            self._settled_columns |= seen.difference(media_like_names(tuple(row)))
        return listed_options

    def _note_chat(self, chat: list[Message], reference: Any, template_kwargs: dict[str, Any]) -> None:
        if chat and self.first_chat_index is None:
            self.first_chat_index = self.unused.row_index
        if chat and chat[-1]["role"] == "assistant":
            self.trailing_answers.observe(chat, reference)
            chat = self.trailing_answers.without_answer(chat, reference)
        self.unused.note_chat(chat, template_kwargs)

    def _row_system(self, row: Row, chat: list[Message]) -> str | None:
        """Return the row's system prompt. A `system` column that holds no text is only metadata."""
        if "system" in self._setting_columns and isinstance(row.get("system"), str):
            return read_system(row["system"], chat)
        return None

    def _require_cells(self, row: ShortRow) -> None:
        """Raise BadRow if a CSV row ends before a prompt column, or before all columns that may hold the answer."""
        answers = set(map(normalize_name, self._answer_keys))
        has_an_answer = any(normalize_name(name) in answers for name in row if name not in row.missing)
        needed = self.header_columns if has_an_answer else self.header_columns | answers
        if lacking := [name for name in row.missing if normalize_name(name) in needed]:
            raise BadRow(
                f"the row ends before its {lacking[0]!r} cell. Put a cell that holds a line break in double quotes, "
                "and keep the separator before an empty one."
            )

    def _content(self, row: Row) -> Content:
        """Return the row's prompt as text or as a chat, from the prompt template or else the prompt column."""
        if self.template:
            return self.template.render(row)
        value: Any = row.get(self._prompt_key)
        if is_empty(value):
            raise _missing_column_error(row, self._prompt_key, "prompt_key")
        if is_chat(value):
            return _read_prompt_chat(value)
        if isinstance(value, (dict, bool, bytes)):
            raise BadRow(f"{self._prompt_key!r} should be text or a list of chat messages, not {value!r:.60}")
        return str(value)

    def _locate_reference(self, row: Row) -> tuple[Row, str]:
        """Return the mapping that holds the reference answer, which is the row or one nested in it, and its key."""
        for key in self._answer_keys:
            if not is_empty(row.get(key)):
                return row, key
        for *path, key in self._nested_answers:
            parent: Any = row
            for name in path:
                parent = parent.get(name) if isinstance(parent, dict) else None
            if isinstance(parent, dict) and key in parent:
                return parent, key
        return row, self._answer_keys[0]


def _row_tools(row: Row) -> Tools:
    """Return the schemas in a row's `tools` column. Anything else there, such as tools' names, is only metadata."""
    value = row.get("tools")
    if isinstance(value, str):
        return read_tools(value) if _SCHEMAS_AS_TEXT.match(value) else None
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, str):  # Arrow holds each item of a `Json` feature as text
        return read_tools(value) if _SCHEMAS_AS_TEXT.match(f"[{first}") else None
    is_schema = isinstance(first, dict) and ("function" in first or {"name", "parameters"} <= first.keys())
    return read_tools(value) if is_schema else None


def _read_prompt_chat(value: str | list[Any]) -> list[Message]:
    messages = list(map(standard_message, decode_cell(value, "the prompt looks like a list of chat messages")))
    if messages[-1]["role"] == "assistant" and (len(messages) == 1 or messages[-1].get("tool_calls")):
        raise BadRow("an assistant's message at the end is the start of the answer: it needs a question, and no calls.")
    return messages


def _missing_column_error(row: Row, key: str, setting: str) -> BadRow:
    if key in row:
        return BadRow(f"{key!r} is empty")
    return BadRow(f"there is no column {key!r}. The columns are {list(row)}; choose one with data.{setting}.")


# An assistant's message at the end of a prompt: a prefill for the model to continue, or a finished answer

_FINAL_ANSWER = re.compile(
    r"\\(boxed|fbox)(\s*\{[\s\S]*\}| \w)|^####\s*\S+\s*\Z|</answer>|\banswer(?: is\b:?|:)[\s*$(\[\\-]*+(?!boxed)\w",
    re.I | re.M,
)
_NUMBER_AT_END = re.compile(r"(?<![A-Za-z_\d])\d++[\s$*%)\]}\\]*+\Z")
_SENTENCE_END = re.compile(r"(?<!\.\.)[.!?。！？][\"'”)*$]*\Z")  # not "..."
_NUMBERED_STEP = re.compile(r"(?i)(\bstep \d\.?|\n\d\.|\A1\.)\**\Z")
_OPENING_PHRASE = re.compile(
    r"(?i)\b(let['’]?s|let me|let us|step.by.step|i will|i'll|i need to)\b|^(sure|okay|ok|certainly)\W*$"
)
_MAX_OPENING_CHARS = 100


class TrailingAnswers:
    """Tells whether the assistant messages that end a source's prompts are prefills or finished answers."""

    def __init__(self) -> None:
        # Two of each are enough to show that the rows differ.
        self._texts: set[str] = set()
        self._references: set[str] = set()
        self._finished = 0

    def observe(self, chat: list[Message], reference: Any) -> None:
        """Record the assistant message that ends a chat, and the row's reference answer."""
        self._finished += _is_finished_answer(chat[-1], reference)
        if len(self._texts) < 2:
            self._texts.add(chat[-1]["content"])
        if len(self._references) < 2:
            self._references.add(str(reference))

    @property
    def finished_count(self) -> int:
        """The number of observed chats that end with a finished answer."""
        return 0 if self._is_common_prefill() else self._finished

    def without_answer(self, chat: list[Message], reference: Any) -> list[Message]:
        """Return the chat without any finished answer at its end.

        Verifiers read a prefill together with the response, so a finished answer left there would earn the reward.
        """
        if self._is_common_prefill():
            return chat
        while len(chat) > 1 and chat[-1]["role"] == "assistant" and _is_finished_answer(chat[-1], reference):
            chat = chat[:-1]
        return chat

    def _is_common_prefill(self) -> bool:
        """Return True if all rows end with the same text though their references differ. This works in any language."""
        return len(self._texts) == 1 and len(self._references) > 1 and not _FINAL_ANSWER.search(min(self._texts))


def _is_finished_answer(message: Message, reference: Any) -> bool:
    """Return True if an assistant's message at the end of a prompt is a whole answer, and not a prefill to continue.

    It is if it gives a final answer, closed code or the `reference`, or ends with a number or a sentence other than a
    step's number or an opening such as "Let's think." A message marked `prefix` or `partial` never is.
    """
    if any(message.get(field) for field in PREFILL_FIELDS):
        return False
    answer = message["content"].rpartition(END_THINKING)[2].strip()
    if THINKING in answer or not answer:
        return False
    has_closed_code = "```" in answer and answer.count("```") % 2 == 0
    references = reference if isinstance(reference, list) else [reference]
    if has_closed_code or _FINAL_ANSWER.search(answer) or any(_states_reference(answer, one) for one in references):
        return True
    if _NUMBERED_STEP.search(answer):
        return False
    if _NUMBER_AT_END.search(answer.removesuffix(".")):  # it may be the reference in another form
        return True
    is_opening = len(answer) <= _MAX_OPENING_CHARS and _OPENING_PHRASE.search(answer)
    return not is_opening and bool(_SENTENCE_END.search(answer))


def _states_reference(answer: str, reference: Any) -> bool:
    """Return True if the answer's last line, or its last line with a number, holds the reference as a whole word.

    An answer that ends in a colon or a comma, such as "Step 1:", leads on to more, and states nothing.
    """
    if not isinstance(reference, str | int | float) or answer.endswith((":", ",")):
        return False
    lines = answer.splitlines()
    with_number = next((line for line in reversed(lines) if any(map(str.isdigit, line))), "")
    wanted = str(reference).strip().rpartition("\n")[2]
    flags = re.IGNORECASE if len(wanted) > 1 else re.NOFLAG  # the option A is not the word "a"
    return bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", f"{with_number}\n{lines[-1]}", flags))
