"""Which column of a row is its prompt, which its reference, and whether they can be used."""

import functools
import re
from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox

from reward_server.verifiers import options
from rlhf.chat.rendering import Tools
from rlhf.config.data import DataConfig, SourceConfig
from rlhf.data.conversations import (
    drop_foreign_nulls,
    read_system,
    read_template_kwargs,
    read_tools,
    standard_message,
    without_nulls,
)
from rlhf.data.formats import CommaNumber, PaddedRow, ShortRow, SpelledNumber, fold
from rlhf.data.media import suspects
from rlhf.data.messages import BadRow, decoded, is_chat, is_empty, refuse_media
from rlhf.data.prefill import Endings
from rlhf.data.unused import Unused
from rlhf.runtime.errors import InputError
from rlhf.types import Message, Prompt

Row = dict[str, Any]

# Columns that the trainer and the built-in verifiers look up by name.
_KNOWN_COLUMNS = {
    *("data_source", "extra_info", "reward_model", "tools"),
    *("test", "entry_point", "test_list", "test_imports", "test_setup_code", "inputs", "outputs"),
    *("code_prompt", "fn_name", "checker", "input_output", "test_cases", "tests"),
    *("instruction_id_list", "kwargs"),
}
KWARGS = "chat_template_kwargs"
OPTION_COLUMNS = (*options.COLUMNS, options.KIND_COLUMN)
_STRUCTURED = {"tools", KWARGS, *options.COLUMNS}  # these are checked in every row
_SCHEMAS_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["'](function|parameters)["']\s*:""", re.DOTALL)
_VERL_REFERENCE = ["reward_model", "ground_truth"]


class Renamer:
    """Gives a row's columns the names that the recipe has for them, whatever their letter case and spacing."""

    def __init__(self, names: list[str]) -> None:
        self._names = {fold(name): name for name in names}
        self._renamed = functools.lru_cache(256)(self._rename)

    def __call__(self, row: Any) -> Row:
        if not isinstance(row, dict):
            raise BadRow(f"a row should be an object of columns, not {row!r:.60}")
        return dict(zip(names, row.values(), strict=True)) if (names := self._renamed(tuple(row))) else row

    def _rename(self, columns: tuple[str, ...]) -> list[str] | None:
        names = [self._names.get(fold(column), column) for column in columns]
        names = [column if name in columns else name for column, name in zip(columns, names, strict=True)]
        if clashing := [column for column, name in zip(columns, names, strict=True) if names.count(name) > 1]:
            raise BadRow(f"the columns {clashing} differ only in letter case or spacing. Rename one.")
        return names if tuple(names) != columns else None


class Layout:
    def __init__(self, source: SourceConfig, config: DataConfig, require_reference: bool) -> None:
        self.template_text = source.prompt_template or (None if source.prompt_key else config.prompt_template)
        self._prompt_key = source.prompt_key or config.prompt_key
        self._answer_keys = answer_keys(source.answer_key or config.answer_key)
        self._nested_answers = [key.split(".") for key in self._answer_keys if "." in key]
        if "answer" in self._answer_keys:
            self._nested_answers.append(_VERL_REFERENCE)
        self._data_source = source.data_source
        self._require_reference = require_reference
        self._template: jinja2.Template | None = None
        inputs = [self._prompt_key]
        if self.template_text:
            self._template, inputs = compile_template(self.template_text)
        self._inputs = inputs
        self.prompt_columns = {fold(name) for name in inputs}
        self._used = [*inputs, *self._answer_keys]
        self._renamed = Renamer([*_KNOWN_COLUMNS, *self._used, *(path[0] for path in self._nested_answers)])
        # These are renamed only as a row is drawn, as its stored form decides the fingerprint of the data.
        named = set(map(fold, self._used))
        self._settings = [name for name in ("system", KWARGS, *OPTION_COLUMNS) if name not in named]
        self._renamed_settings = Renamer(self._settings)
        self._always_used = {*inputs, "data_source", KWARGS, options.KIND_COLUMN}
        self._system_prompt = config.system_prompt
        self._answer_kind = options.AnswerKind()
        self._padded: set[str] = set()
        self._settled: set[str] = set()  # columns of which no later row can say anything new
        self.unused, self.endings = Unused(), Endings()
        self.first_chat: int | None = None
        self.has_tools = False
        self._identity: list[str] = []

    def checked(self, row: Any) -> Row | None:
        """The row with its columns named as the recipe names them; None if it is blank."""
        if isinstance(row, ShortRow):
            self._require_cells(row)
        if isinstance(row, PaddedRow):
            self._padded.update(map(fold, row.padded))
        row = self._renamed(row)
        for key in self._used:
            if isinstance(value := row.get(key), SpelledNumber):
                row[key] = value.text
        holder, key = self._place_of_reference(row)
        if isinstance(value := holder.get(key), SpelledNumber):
            holder[key] = value.text
        is_complete = not any(map(is_empty, map(row.get, self._inputs)))
        if not is_complete and all(map(is_empty, row.values())):
            return None
        content = None
        if not (is_complete and self._template):  # a template is slow, and can wait if it has all that it reads
            content = self._content(row)
        chat = content if isinstance(content, list) else []
        is_settled = self._settled.issuperset(row) and ("system" not in row or self._row_system(row, chat))
        if not is_settled:
            refuse_media(row, self._used)
        reference = None if is_empty(value := holder.get(key)) else value
        if isinstance(reference, CommaNumber):
            raise BadRow(
                f"the answer {reference!r} may be a decimal, a number with thousands or a list. Write "
                f"{reference.replace(',', '.')}, {reference.replace(',', '')} or {reference.replace(',', ', ')}."
            )
        if self._require_reference and reference is None:
            raise BadRow(_absent(row, self._answer_keys[0], "answer_key"))
        self._identity = said_in(_question(chat)) if chat else [str(row.get(name)) for name in self._inputs]
        template_kwargs: dict[str, Any] = {}
        if not is_settled:
            answer = key if holder is row else next(path[0] for path in self._nested_answers if path[-1] == key)
            template_kwargs = self._survey_columns(self._renamed_settings(row), chat, reference, answer)
        if chat or template_kwargs:
            self._survey_chat(chat, reference, template_kwargs)
        if self._data_source:
            row["data_source"] = self._data_source
        return row

    def _survey_columns(self, row: Row, chat: list[Message], reference: Any, answer_column: str) -> dict[str, Any]:
        """Check the columns that shape the prompt, note the others, and return the row's template arguments."""
        used = {answer_column, *self._always_used}
        if "system" in row and self._row_system(row, chat):
            used.add("system")
        if "tools" in row and tools_of(row):
            used.add("tools")
            self.has_tools = True
        if not row.keys().isdisjoint(options.COLUMNS):
            self._answer_kind.observe(row, reference)
            if listed := options.unlisted_options(row, reference, ""):
                used.update(options.COLUMNS)
                self._identity.append(listed)
        self.unused.note_columns(row, used)
        if row.keys().isdisjoint(_STRUCTURED):
            self._settled |= (row.keys() & {*used, *self.unused.columns}).difference(suspects(tuple(row)))
        return read_template_kwargs(row[KWARGS]) if KWARGS in row else {}

    def _survey_chat(self, chat: list[Message], reference: Any, template_kwargs: dict[str, Any]) -> None:
        if chat and self.first_chat is None:
            self.first_chat = self.unused.row
        if chat and chat[-1]["role"] == "assistant":
            self.endings.observe(chat, reference)
            chat = self.endings.without_answer(chat, reference)
        self.unused.note_chat(chat, template_kwargs)

    def identity(self, row: Row) -> list[str]:
        """Return the prompt of the row that was just checked, without its system messages."""
        return self._identity

    def prompt(self, row: Row, origin: str) -> Prompt:
        """Make a checked row into a prompt without tokens. The row is used up."""
        row = self._renamed_settings(row)
        for name in (self._prompt_key, "tools"):
            if name in row and fold(name) in self._padded:
                row[name] = without_nulls(row[name])
        content, reference, tools = self._content(row), self._reference(row), tools_of(row)
        chat: list[Message] = []
        if isinstance(content, list):
            content = chat = self.endings.without_answer(content, reference)
            drop_foreign_nulls(chat, tools or [])
        row |= self._answer_kind.column(row)
        if all(name in self._settings for name in options.COLUMNS):  # else the recipe shows them in its own way
            content = with_options(content, row, reference)
        system = self._row_system(row, chat)
        if not system and all(message["role"] != "system" for message in chat):
            system = self._system_prompt
        holder, key = self._place_of_reference(row)
        holder.pop(key, None)
        if not self._template:
            row.pop(self._prompt_key, None)
        return Prompt(
            content=content,
            tokens=[],
            reference=reference,
            metadata=row,
            origin=origin,
            tools=tools,
            system_prompt=system,
            template_kwargs=read_template_kwargs(row.get(KWARGS)),
        )

    def _row_system(self, row: Row, chat: list[Message]) -> str | None:
        """Return the row's system prompt. A column of that name that holds no text is only metadata."""
        return system_of(row, chat) if "system" in self._settings and isinstance(row.get("system"), str) else None

    def _require_cells(self, row: ShortRow) -> None:
        """Of several columns that may hold the answer, one is enough."""
        answers = set(map(fold, self._answer_keys))
        has_an_answer = any(fold(name) in answers for name in row if name not in row.left_off)
        needed = self.prompt_columns if has_an_answer else self.prompt_columns | answers
        if lacking := [name for name in row.left_off if fold(name) in needed]:
            raise BadRow(
                f"the row ends before its {lacking[0]!r} cell. Put a cell that holds a line break in double quotes, "
                "and keep the separator before an empty one."
            )

    def _content(self, row: Row) -> str | list[Message]:
        if self._template:
            return render_template(self._template, self._inputs, row)
        value: Any = row.get(self._prompt_key)
        if is_empty(value):
            raise BadRow(_absent(row, self._prompt_key, "prompt_key"))
        if is_chat(value):
            return _chat(value)
        if isinstance(value, (dict, bool, bytes)):
            raise BadRow(f"{self._prompt_key!r} should be text or a list of chat messages, not {value!r:.60}")
        return str(value)

    def _place_of_reference(self, row: Row) -> tuple[Row, str]:
        for key in self._answer_keys:
            if not is_empty(row.get(key)):
                return row, key
        for *parents, key in self._nested_answers:
            holder: Any = row
            for parent in parents:
                holder = holder.get(parent) if isinstance(holder, dict) else None
            if isinstance(holder, dict) and key in holder:
                return holder, key
        return row, self._answer_keys[0]

    def _reference(self, row: Row) -> Any:
        holder, key = self._place_of_reference(row)
        return None if is_empty(reference := holder.get(key)) else reference


def system_of(row: Row, chat: list[Message]) -> str | None:
    """Return the row's `system` column, unless its chat starts with a system message, which outranks it."""
    return None if chat and chat[0]["role"] == "system" else read_system(row.get("system"))


def said_in(chat: list[Message]) -> list[str]:
    return [message["content"] for message in chat if message["role"] != "system"]


def _question(chat: list[Message]) -> list[Message]:
    return chat[:-1] if chat[-1]["role"] == "assistant" else chat


def with_options(content: str | list[Message], row: Row, reference: Any) -> str | list[Message]:
    """Append a multiple-choice row's options to its question, unless it lists them."""
    if isinstance(content, str):
        return content + options.unlisted_options(row, reference, content)
    questions = [index for index, message in enumerate(content) if message["role"] == "user"]
    if not questions or not (listed := options.unlisted_options(row, reference, content[questions[-1]]["content"])):
        return content
    last = questions[-1]
    return [*content[:last], content[last] | {"content": content[last]["content"] + listed}, *content[last + 1 :]]


def tools_of(row: Row) -> Tools:
    """A column of that name that holds anything but schemas, such as tools' names, is only metadata."""
    value = row.get("tools")
    if isinstance(value, str):
        return read_tools(value) if _SCHEMAS_AS_TEXT.match(value) else None
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, str):  # Arrow holds each item of a `Json` feature as text
        return read_tools(value) if _SCHEMAS_AS_TEXT.match(f"[{first}") else None
    is_schema = isinstance(first, dict) and ("function" in first or {"name", "parameters"} <= first.keys())
    return read_tools(value) if is_schema else None


def answer_keys(setting: str) -> list[str]:
    return [key.strip() for key in setting.split("|")]


def compile_template(text: str) -> tuple[jinja2.Template, list[str]]:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, finalize=_printable, comment_start_string="{##", comment_end_string="##}"
    )
    try:
        columns = jinja2.meta.find_undeclared_variables(environment.parse(text))
        template = environment.from_string(text)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"prompt_template is not Jinja: {error}") from None
    if not columns:
        raise InputError("prompt_template reads no column. Write each in double braces: {{ question }}")
    return template, sorted(columns)


def render_template(template: jinja2.Template, inputs: list[str], row: Row) -> str:
    cells = {key: "" if row[key] is None else row[key] for key in inputs if key in row}
    if cells and all(map(is_empty, cells.values())):
        raise BadRow(f"{next(iter(cells))!r} is empty")
    try:
        return template.render(cells)
    except Exception as error:  # a template can fail in every way that Python can
        raise BadRow(f"prompt_template failed: {error!s:.300}. The columns are {list(row)}.") from None


def _printable(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        raise TypeError("it builds text, and this column holds a chat")
    return value


def _absent(row: Row, key: str, setting: str) -> str:
    if key in row:
        return f"{key!r} is empty"
    return f"there is no column {key!r}. The columns are {list(row)}; choose one with data.{setting}."


def _chat(value: str | list[Any]) -> list[Message]:
    messages = list(map(standard_message, decoded(value, "the prompt looks like a list of chat messages")))
    if messages[-1]["role"] == "assistant" and (len(messages) == 1 or messages[-1].get("tool_calls")):
        raise BadRow("an assistant's message at the end is the start of the answer: it needs a question, and no calls.")
    return messages
