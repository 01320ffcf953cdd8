"""`ChatFormat`, the one view of a model's chat template that SFT, RL and agents share."""

import copy
import math
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeGuard

from rlhf.chat.calls import CallFormat, probe_call_format
from rlhf.chat.reasoning import (
    END_THINKING,
    REASONING_FIELDS,
    THINKING,
    ReasoningParser,
    probe_reasoning_field,
    probe_reasoning_formats,
)
from rlhf.chat.rendering import (
    PROBE_TOOL,
    PROBE_TOOL_NAME,
    USER_PROBE,
    Renderer,
    TemplateFailure,
    Tools,
    literal_pattern,
)
from rlhf.chat.turns import Outline, TurnFormat, check_prompt_outline, outline_of
from rlhf.config.data import SourcesConfig
from rlhf.runtime.errors import InputError
from rlhf.types import Message, Prompt, with_system

_TRAILING_EMPTY_THINKING = re.compile(rf"{THINKING}\s*({END_THINKING}\s*)?$")
_MAX_TEMPLATE_BYTES = 2**20
_FIRST_CHARS = 2**16  # how much of a long text is tokenized first, to see whether the rest is worth it
_CUT_MARGIN_TOKENS = 1024  # far more than a cut in mid-word can add


class ChatFormat(Renderer):
    """A model's chat template under a recipe's settings: it turns prompts into tokens, and says what the template does.

    `turns` says how turns end, `reasoning` where reasoning is, `call_format` how tool calls are written, and the
    `require_*_shown` methods what the model gets to see. Each answer is probed on first use, and then cached.

    `vocabulary` is the number of rows in the model's embedding, and `stop_tokens` are the ids of its own EOS tokens.
    """

    def __init__(
        self,
        tokenizer: Any,
        config: SourcesConfig,
        tools: Tools = None,
        vocabulary: int | None = None,
        stop_tokens: Collection[int] = (),
    ) -> None:
        super().__init__(tokenizer, tools, config.chat_template_kwargs)
        self._vocabulary, self._model_stop_tokens = vocabulary, frozenset(stop_tokens)
        self._recipe_system = config.system_prompt
        self._row_system: str | None = None
        self._checked_outlines: set[tuple[Outline, bool]] = set()  # shared with the copies that `for_row` makes
        # The template that data.chat_template names, if any. It is part of the data's fingerprint.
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
        self._bos = [bos] if adds_bos else []

    def for_row(self, system: str | None, template_kwargs: dict[str, Any]) -> Self:
        """Return the format with a row's own system prompt and template arguments, which override the recipe's."""
        if template_kwargs.items() <= self._template_kwargs.items():  # a prompt repeats its source's
            template_kwargs = {}
        if not template_kwargs and system in (None, self._recipe_system):
            return self
        row = copy.copy(self)
        row._row_system, row._template_kwargs = system, self._template_kwargs | template_kwargs
        if template_kwargs:  # they can change what the template does, so the copy probes again
            for name in _PROBED:
                vars(row).pop(name, None)
        return row

    def for_prompt(self, prompt: Prompt) -> Self:
        """Return the format with this prompt's own system prompt and template arguments."""
        return self.for_row(prompt.system_prompt, prompt.template_kwargs)

    # How turns end

    @cached_property
    def turns(self) -> TurnFormat:
        """How the template starts and ends a turn. Raises InputError if there is none, or it writes no answers."""
        return TurnFormat(self, self._model_stop_tokens)

    @cached_property
    def has_turns(self) -> bool:
        """Whether there is a template that writes answers, so that `turns` does not raise."""
        try:
            return bool(self.turns)
        except InputError:
            return False

    @property
    def missing_stop_token(self) -> str | None:
        """The text of the template's end-of-turn token if the model's EOS tokens lack it (a base model), or None."""
        if self.has_turns and self.tokenizer.convert_tokens_to_ids(self.turns.end) not in self._model_stop_tokens:
            return self.turns.end
        return None

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The ids at which sampling stops: the model's EOS tokens and the template's end-of-turn token."""
        if missing := self.missing_stop_token:
            return self._model_stop_tokens | {self.tokenizer.convert_tokens_to_ids(missing)}
        return self._model_stop_tokens

    @cached_property
    def separators(self) -> re.Pattern[str]:
        """A regex for the tokens after which a rendered chat can be cut, and its parts tokenized apart.

        The end-of-turn token alone will not do, since gpt-oss and GLM write none between tool calls.
        """
        source, texts = self.template_source, {self.turns.end}
        for token in self.tokenizer.added_tokens_decoder.values():
            is_always_split_off = token.special and not token.normalized and not token.single_word
            if is_always_split_off and token.content in source:
                texts.add(token.content)
        inside_another = {text for text in texts for other in self.control_ids if text in other and text != other}
        return literal_pattern(texts - inside_another)

    # Where reasoning is

    @cached_property
    def reasoning(self) -> ReasoningParser:
        """The parser for reasoning in the model's native formats."""
        return ReasoningParser(probe_reasoning_formats(self, self.reasoning_field))

    @cached_property
    def reasoning_field(self) -> str | None:
        """The message field from which the template writes reasoning, or None if it reads no such field."""
        return probe_reasoning_field(self)

    @property
    def has_reasoning(self) -> bool:
        """Whether the template knows of reasoning, either as a message field or in `<think>` tags."""
        return bool(self.reasoning_field) or END_THINKING in self.template_source

    def with_own_reasoning(self, message: Message) -> Message:
        """Return the message with its reasoning copied to where this template reads it: a field, or `<think>` tags.

        The given message is not modified. It is returned as it is if it has no reasoning, or the template knows of
        none.
        """
        thought = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        if not isinstance(thought, str) or not self.has_reasoning:
            return message
        if field := self.reasoning_field:
            return message | {field: message.get(field) or thought}
        if END_THINKING in message["content"] or message["role"] != "assistant":
            return message
        return message | {"content": f"{THINKING}\n{thought.strip()}\n{END_THINKING}\n\n{message['content']}"}

    # How tool calls are written

    @property
    def call_format(self) -> CallFormat | None:
        """How the model writes tool calls, or None if they cannot be parsed. `call_format_error` then says why."""
        return self._probed_calls[0]

    @property
    def call_format_error(self) -> str | None:
        """The error message for a template whose tool calls cannot be parsed, or None if they can."""
        return self._probed_calls[1]

    @cached_property
    def _probed_calls(self) -> tuple[CallFormat | None, str | None]:
        try:
            return probe_call_format(self, self.stop_tokens), None
        except InputError as error:
            return None, str(error)

    # What the model is shown

    def require_messages_shown(self, messages: list[Message], tools: Tools) -> None:
        """Raise TemplateFailure if the template would drop one of a prompt's messages or tool calls."""
        if messages[-1]["role"] == "assistant":  # a prefill, which `prompt_text` handles
            messages = messages[:-1]
        if len(messages) <= 1 or not self.has_template:
            return
        outline, has_tools = outline_of(messages), bool(tools)
        if (outline, has_tools) not in self._checked_outlines:
            check_prompt_outline(self, outline, has_tools)
            self._checked_outlines.add((outline, has_tools))

    def require_tools_shown(self, messages: list[Message], tools: Tools) -> None:
        """Raise TemplateFailure if neither the template nor a message tells the model of a row's tools."""
        if not tools or self._lists_tools:
            return
        instructions = "\n".join(message["content"] for message in messages if message["role"] in ("system", "user"))
        if hidden := [name for tool in tools if (name := tool["function"]["name"]) not in instructions]:
            raise TemplateFailure(
                f"the row has the tool {hidden[0]!r:.60}, and the chat template does not show tools. Describe each in "
                "the system prompt, name another template in data.chat_template, or remove the column."
            )

    def shows_tools(self, tools: list[dict[str, Any]]) -> bool:
        """Return whether a prompt names all of these tools, through the template or through `data.system_prompt`."""
        prompt = self.render(self.messages("?"), True, tools) if self.has_template else ""
        return all(tool["function"]["name"] in prompt for tool in tools)

    @cached_property
    def _lists_tools(self) -> bool:
        """Whether the template writes tool schemas into a prompt. Some do so only in a system message."""
        if not self.has_template:
            return False
        probes = ([USER_PROBE], with_system([USER_PROBE], "."))
        return any(PROBE_TOOL_NAME in self.render(messages, True, [PROBE_TOOL]) for messages in probes)

    # From a prompt to tokens

    def messages(self, content: str | list[Message]) -> list[Message]:
        """Return a prompt as a list of messages, with the row's or the recipe's system prompt if it has none."""
        messages = with_system(content, self._row_system)
        if self._recipe_system and not any(message["role"] == "system" for message in messages):
            return [{"role": "system", "content": self._recipe_system}, *messages]
        return messages

    def prompt_text(self, messages: list[Message], tools: Tools = None) -> str:
        """Render the text that the model continues. A final assistant's message is a prefill, and is left open."""
        if messages[-1]["role"] != "assistant":
            return self.render_chat(messages, True, tools)
        prefill = messages[-1]["content"]
        is_thinking = prefill.lstrip().startswith(THINKING) and END_THINKING not in prefill
        if prefill.strip() and not is_thinking:
            return self.render_chat(messages, False, tools, continue_final_message=True)
        text = self.render_chat(messages[:-1], True, tools)
        if is_thinking:  # a template would put an empty reasoning block before the unfinished one
            text = _TRAILING_EMPTY_THINKING.sub("", text)
        return text + prefill

    def text(self, content: str | list[Message], tools: Tools = None) -> str:
        """Return the text that the model sees for a prompt: system prompt included, and rendered by any template."""
        if self._is_plain_text(content):
            return plain_with_system(content, self._row_system)
        return self.prompt_text(self.messages(content), tools)

    def encode(self, content: str | list[Message], limit: float = math.inf, tools: Tools = None) -> list[int]:
        """Render and tokenize a prompt. It is not cut to `limit`, so the caller must check the length.

        A prompt far over `limit` tokens may be tokenized only in part, but still exceeds it. Raises TemplateFailure if
        the template fails or gives no tokens, and InputError if a prompt that fits has a token outside the embedding.
        """
        ids = self.ids_until(self.text(content, tools), limit)
        if self._is_plain_text(content):  # otherwise the template alone decides on BOS, as it does in a server
            ids = self.with_bos(ids)
        if not ids:
            raise TemplateFailure("the prompt has no tokens")
        return self.require_embedded(ids) if len(ids) <= limit else ids

    def ids(self, text: str) -> list[int]:
        """Tokenize the text, adding no special tokens."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def ids_until(self, text: str, limit: float) -> list[int]:
        """Tokenize the text, or only a prefix of it if that prefix is already well over `limit` tokens.

        A tokenizer takes some 200 bytes of memory per character, so a huge text is not given to it whole.
        """
        size = max(_FIRST_CHARS, 8 * limit)  # a prompt that fits is seldom longer, and so is tokenized once
        while size < len(text):
            if len(ids := self.ids(text[: int(size)])) > limit + _CUT_MARGIN_TOKENS:
                return ids
            size *= 2
        return self.ids(text)

    def with_bos(self, ids: list[int]) -> list[int]:
        """Prepend BOS to the tokens of a plain text, if the tokenizer would add it and it is not there."""
        return ids if ids[:1] == self._bos else self._bos + ids

    def require_embedded(self, ids: list[int]) -> list[int]:
        """Return `ids`, or raise InputError if one of them has no row in the model's embedding."""
        if self._vocabulary is not None and (token := max(ids, default=0)) >= self._vocabulary:
            raise InputError(
                f"the token {self.tokenizer.convert_ids_to_tokens(token)!r} has the id {token}, and the model's "
                f"embedding has only {self._vocabulary} rows. Remove the token, or resize the embedding."
            )
        return ids

    def tokens_without_embedding(self) -> tuple[list[str], bool]:
        """Return the added tokens that have no embedding row, and whether any ordinary token lacks one too."""
        if self._vocabulary is None:
            return [], False
        added = self.tokenizer.added_tokens_decoder
        has_others = any(token not in added for token in range(self._vocabulary, len(self.tokenizer)))
        return [added[token].content for token in added if token >= self._vocabulary], has_others

    def _is_plain_text(self, content: str | list[Message]) -> TypeGuard[str]:
        return isinstance(content, str) and not self.has_template


_PROBED = [name for name, member in vars(ChatFormat).items() if isinstance(member, cached_property)]


def plain_with_system(text: str, system: str | None) -> str:
    """Put a row's system prompt before its text, for a model that has no chat template."""
    return f"{system}\n\n{text}" if system else text


def read_template_file(setting: str) -> str | None:
    """Return the Jinja source in the file that `data.chat_template` names, or None if the setting is "none"."""
    if setting.lower() == "none":
        return None
    try:
        if (path := Path(setting).expanduser()).stat().st_size > _MAX_TEMPLATE_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        raise InputError(
            f"data.chat_template={setting:.200} should be a Jinja file or none, or name a model: {cause}"
        ) from None
    if "messages" not in text or path.suffix.lower() == ".json":
        raise InputError(f"data.chat_template={setting} is not a Jinja file that reads `messages`")
    return text
