"""From a prompt to the tokens that the model sees."""

import contextlib
import copy
import functools
import json
import math
import re
from pathlib import Path
from typing import Any, Self, TypeGuard

from reward_server.protocol import END_THINKING, THINKING
from rlhf.config.data import SourcesConfig
from rlhf.runtime.errors import InputError
from rlhf.types import Message, Prompt, with_system

Tools = list[dict[str, Any]] | None  # OpenAI's schemas

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PROBE = "probe_5c1e"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "-"}}, "required": ["a"]}
PROBE_TOOL = {"type": "function", "function": {"name": _PROBE, "description": "-", "parameters": _PARAMETERS}}

_LAST_THOUGHT = re.compile(rf"{THINKING}\s*({END_THINKING}\s*)?$")
_FIRST_CHARS = 2**16  # of a long text, to see whether the rest is worth tokenizing
_TEMPLATE_BYTES = 2**20
_CUT_TOKENS = 1024  # far more than a cut in mid-word can add


class TemplateFailure(InputError):
    """The prompt template or the chat template makes no prompt of a row."""


def read_chat_template(setting: str) -> str | None:
    """Of `data.chat_template`. Jinja drops a file's last line break, and reads any kind of line break as LF."""
    if setting.lower() == "none":
        return None
    try:
        if (path := Path(setting).expanduser()).stat().st_size > _TEMPLATE_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        raise InputError(f"data.chat_template={setting:.200} should be a Jinja file or none: {cause}") from None
    if "messages" not in text or path.suffix.lower() == ".json":
        raise InputError(f"data.chat_template={setting} is not a Jinja file that reads `messages`")
    return text


def plain_with_system(text: str, system: str | None) -> str:
    """Put a row's system prompt before its text, for a model that has no chat template."""
    return f"{system}\n\n{text}" if system else text


def with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls") or ():
        if not isinstance(arguments := call["function"]["arguments"], str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        config: SourcesConfig,
        tools: Tools = None,
        vocabulary: int | None = None,
    ) -> None:
        """`vocabulary` is the number of rows in the model's embedding."""
        self.tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._config = config
        self._row_system: str | None = None
        self._template_kwargs: dict[str, Any] = config.chat_template_kwargs
        self.tools = tools or None
        self.given_template: str = (tokenizer.chat_template or "") if config.chat_template else ""
        needing_a_template = {
            "data.system_prompt": config.system_prompt,
            "data.chat_template_kwargs": config.chat_template_kwargs,
            "rollout.environment.tools": tools,
        }
        for key, value in needing_a_template.items():
            if value:
                self.require_template(key)
        bos = tokenizer.bos_token_id
        adds_bos = self.ids("a")[:1] != [bos] and tokenizer.encode("a")[:1] == [bos]
        self._plain_start = [bos] if adds_bos else []

    def for_row(self, system: str | None, template_kwargs: dict[str, Any]) -> Self:
        """Return the format with a row's own system prompt and template arguments, which outrank the recipe's."""
        if not template_kwargs and system in (None, self._config.system_prompt):
            return self
        own = copy.copy(self)
        own._row_system, own._template_kwargs = system, self._template_kwargs | template_kwargs
        return own

    def for_prompt(self, prompt: Prompt) -> Self:
        return self.for_row(prompt.system_prompt, prompt.template_kwargs)

    def require_template(self, subject: str) -> None:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{subject} needs a chat template, and {self.tokenizer.name_or_path or 'the model'} has none. "
                "Choose a chat model, set data.chat_template, or use text prompts that data.prompt_template shapes."
            )

    def messages(self, content: str | list[Message]) -> list[Message]:
        messages = with_system(content, self._row_system)
        if self._config.system_prompt and not any(message["role"] == "system" for message in messages):
            return [{"role": "system", "content": self._config.system_prompt}, *messages]
        return messages

    def render(self, messages: list[Message], add_generation_prompt: bool, tools: Tools = None, **options: Any) -> str:
        self.require_template("A chat")
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or self.tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._template_kwargs | options,
            )
        except Exception as error:  # a template can fail in every way that Python can
            raise TemplateFailure(f"the model's chat template refuses the messages: {error!s:.300}") from error

    def render_chat(
        self, messages: list[Message], add_generation_prompt: bool, tools: Tools = None, **options: Any
    ) -> str:
        """Render messages whose calls have mappings as arguments. DeepSeek's templates take those as JSON text."""
        try:
            return self.render(messages, add_generation_prompt, tools, **options)
        except TemplateFailure:
            if not any("tool_calls" in message for message in messages):
                raise
        return self.render(list(map(with_arguments_as_text, messages)), add_generation_prompt, tools, **options)

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", str(self.tokenizer.chat_template or "")))

    def require_shown(self, messages: list[Message], tools: Tools) -> None:
        """Raise TemplateFailure if neither the template nor a message tells the model of a row's tools."""
        if not tools or self._lists_tools:
            return
        told = "\n".join(message["content"] for message in messages if message["role"] in ("system", "user"))
        if hidden := [name for tool in tools if (name := tool["function"]["name"]) not in told]:
            raise TemplateFailure(
                f"the row has the tool {hidden[0]!r:.60}, and the chat template does not show tools. Describe each in "
                "the system prompt, name another template in data.chat_template, or remove the column."
            )

    @functools.cached_property
    def _lists_tools(self) -> bool:
        asked = [{"role": "user", "content": "?"}]
        if not self.tokenizer.chat_template:
            return False
        if _PROBE in self.render(asked, True, [PROBE_TOOL]):
            return True
        return _PROBE in self.render(with_system(asked, "."), True, [PROBE_TOOL])

    @property
    def has_reasoning(self) -> bool:
        return bool(self._reasoning_field) or END_THINKING in str(self.tokenizer.chat_template)

    @functools.cached_property
    def _reasoning_field(self) -> str | None:
        """The field of a message from which the template writes reasoning."""
        for field in filter(self.reads, REASONING_FIELDS):
            probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!", field: _PROBE}]
            with contextlib.suppress(TemplateFailure):
                if _PROBE in self.render(probe, False):
                    return field
        return None

    def with_own_reasoning(self, message: Message) -> Message:
        """Move a message's reasoning to where this template takes it: its own field, or else the text."""
        thought = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        if not isinstance(thought, str) or not self.has_reasoning:
            return message
        if field := self._reasoning_field:
            return message | {field: message.get(field) or thought}
        if END_THINKING in message["content"] or message["role"] != "assistant":
            return message
        return message | {"content": f"{THINKING}\n{thought.strip()}\n{END_THINKING}\n\n{message['content']}"}

    def shows(self, tools: list[dict[str, Any]]) -> bool:
        """By the template, or by `data.system_prompt`, which is where DeepSeek V3's are described."""
        shown = self.render(self.messages("?"), True, tools) if self.tokenizer.chat_template else ""
        return all(schema["function"]["name"] in shown for schema in tools)

    def prompt_text(self, messages: list[Message], tools: Tools = None) -> str:
        """What the model continues. An assistant's message at the end is the start of its answer."""
        if messages[-1]["role"] != "assistant":
            return self.render_chat(messages, True, tools)
        start = messages[-1]["content"]
        is_thinking = start.lstrip().startswith(THINKING) and END_THINKING not in start
        if start.strip() and not is_thinking:
            return self.render_chat(messages, False, tools, continue_final_message=True)
        # A template would put an empty thought before an unfinished one.
        text = self.render_chat(messages[:-1], True, tools)
        return (_LAST_THOUGHT.sub("", text) if is_thinking else text) + start

    def text(self, content: str | list[Message], tools: Tools = None) -> str:
        if self._is_plain(content):
            return plain_with_system(content, self._row_system)
        return self.prompt_text(self.messages(content), tools)

    def encode(self, content: str | list[Message], limit: float = math.inf, tools: Tools = None) -> list[int]:
        """Of a prompt that is far over `limit`, only enough tokens to show that."""
        ids = self.ids_until(self.text(content, tools), limit)
        # A template alone decides on BOS, as it does when the model is served.
        if self._is_plain(content):
            ids = self.with_start(ids)
        if not ids:
            raise TemplateFailure("the prompt has no tokens")
        return self.require_embedded(ids) if len(ids) <= limit else ids

    def with_start(self, ids: list[int]) -> list[int]:
        """Of plain text: with BOS, if the tokenizer would add one."""
        return ids if ids[:1] == self._plain_start else self._plain_start + ids

    def require_embedded(self, ids: list[int]) -> list[int]:
        if self._vocabulary is not None and (token := max(ids, default=0)) >= self._vocabulary:
            raise InputError(
                f"the token {self.tokenizer.convert_ids_to_tokens(token)!r} has the id {token}, and the model's "
                f"embedding has only {self._vocabulary} rows. Remove the token, or resize the embedding."
            )
        return ids

    def tokens_without_embedding(self) -> tuple[list[str], bool]:
        """The added tokens that have none, and whether ordinary tokens lack one too."""
        if self._vocabulary is None:
            return [], False
        added = self.tokenizer.added_tokens_decoder
        has_others = any(token not in added for token in range(self._vocabulary, len(self.tokenizer)))
        return [added[token].content for token in added if token >= self._vocabulary], has_others

    def _is_plain(self, content: str | list[Message]) -> TypeGuard[str]:
        return isinstance(content, str) and not self.tokenizer.chat_template

    def ids_until(self, text: str, limit: float) -> list[int]:
        """A tokenizer takes some 200 bytes of memory a character, so it gets no more text than decides the matter."""
        size = max(_FIRST_CHARS, 8 * limit)  # a prompt that fits is seldom longer, and so is tokenized once
        while size < len(text):
            if len(ids := self.ids(text[: int(size)])) > limit + _CUT_TOKENS:
                return ids
            size *= 2
        return self.ids(text)

    def ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
