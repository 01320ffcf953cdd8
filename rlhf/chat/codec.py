"""Conversion between an episode's messages and the model's own text, in both directions."""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any, Self

from rlhf.chat.detokenizer import Detokenizer
from rlhf.chat.reasoning import END_THINKING, REASONING, THINKING, escape_tag
from rlhf.chat.rendering import Tools, literal_pattern
from rlhf.chat.template import ChatFormat
from rlhf.types import Message, Prompt

_PLACEHOLDER = "ASSISTANT-TURN-7f3a91"
_MAX_CHARS_PER_TOKEN = 32  # assumed when truncating, to bound the tokenizer's work
_MAX_CACHED_CHARS = 512  # for a longer text, the call of the tokenizer is a small part of its time


class ChatCodec:
    """Parses sampled turns into messages, and renders messages into the text that the next turn is sampled from."""

    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat  # renders; `for_prompt` replaces it with the row's
        self._recipe_chat = chat  # parses and stops every row's turns, so that no row probes the template again
        self._tokenizer = tokenizer = chat.tokenizer
        self.reasoning = chat.reasoning
        self.detokenizer = Detokenizer(tokenizer, self.reasoning.tags)
        self._added_tokens = added = tokenizer.added_tokens_decoder
        self._special_pattern = literal_pattern(token.content for token in added.values() if token.special)
        self._closers = set(map(tokenizer.convert_tokens_to_ids, chat.turns.closers if chat.has_turns else ()))
        self._cached_ids = functools.lru_cache(1024)(chat.ids)

    def for_prompt(self, prompt: Prompt) -> Self:
        """Return a codec that renders with the row's own system prompt and template arguments."""
        if (chat := self.chat.for_prompt(prompt)) is self.chat:
            return self
        codec = copy.copy(self)
        codec.chat = chat
        return codec

    def stop_tokens(self, tools: Tools) -> frozenset[int]:
        """Return the token ids that end a turn. If tools are offered, they include those that end a tool call."""
        if tools and (call_format := self._recipe_chat.call_format):
            return self._recipe_chat.stop_tokens | call_format.end_tokens
        return self._recipe_chat.stop_tokens

    def translate(self, text: str, is_open: bool = False) -> str:
        """Return a turn with its reasoning in `<think>` tags, in place of the model's native ones.

        `is_open` says that the prompt has opened a reasoning block in the native format.
        """
        return self.detokenizer.without_native_tags(self.reasoning.translate(text, is_open))

    def read(self, text: str, plain: str, tools: Tools, is_open: bool) -> tuple[Message, str | None]:
        """Parse a sampled turn, and return (the assistant's message, None or the error of a malformed tool call).

        `text` and `plain` are the turn with and without its special tokens. Calls count only if `tools` are offered,
        and after an error the message has none. `is_open` says that the prompt has opened a reasoning block in the
        model's native format.
        """
        thought, answer = self.reasoning.split(plain, is_open)
        without_calls: Message = {"role": "assistant", "content": self.translate(answer)}
        if thought:
            without_calls[REASONING] = thought
        if not (call_format := self._recipe_chat.call_format):
            return without_calls, None
        if not call_format.parses_channels:  # a parser of channels needs the header of every message
            text = self.reasoning.split(text, is_open).rest
        try:
            message = call_format.parse(text, tools or [])
        except ValueError as error:
            return without_calls, str(error) if tools else None
        if "tool_calls" in message:
            if not tools:
                return without_calls, None
        elif thought or REASONING not in message:  # only a response template can find reasoning that we missed
            return without_calls, None
        content = self.detokenizer.without_specials(self.reasoning.translate(message["content"]))
        return without_calls | message | {"content": content}, None

    def render(self, messages: list[Message], tools: Tools) -> str:
        """Return the prompt text from which a server would sample the turn that follows these messages."""
        if not self.chat.has_template:
            return "".join(message["content"] for message in messages)
        if call_format := self._recipe_chat.call_format:
            messages = call_format.for_template(messages)
        return self.chat.prompt_text(messages, tools)

    def text_after(
        self, messages: list[Message], index: int, tools: Tools, rendered: str, answer: Message
    ) -> str | None:
        """Return the template's text from the end of the assistant's turn `messages[index]` to the next sampled turn.

        `rendered` is the rendered conversation from that turn on, and `answer` is the turn as it was sampled. Return
        None if the sampled tokens cannot be kept: the turn's end is not found, or the template drops its reasoning.
        """
        if messages[index].get("tool_calls"):  # the turn ends at the first token that would stop the model
            added = self._added_tokens
            ends = (added[token].content for token in self.stop_tokens(tools) if token in added)
            if not (positions := [position for end in ends if (position := rendered.find(end)) >= 0]):
                return None
            rest = rendered[min(positions) :]
        else:
            marked = [*messages[:index], {"role": "assistant", "content": _PLACEHOLDER}, *messages[index + 1 :]]
            _, found, rest = self.render(marked, tools).partition(_PLACEHOLDER)
            if not found or not rendered.endswith(rest):
                return None
        inline_thought, closing_tag, _ = answer["content"].rpartition(END_THINKING)
        thought = answer.get(REASONING) or (inline_thought.lstrip().removeprefix(THINKING) + closing_tag)
        turn = rendered[: len(rendered) - len(rest)]
        return rest if _without_whitespace(thought) in _without_whitespace(turn) else None

    def ids_until(self, text: str, limit: int) -> list[int]:
        """Tokenize as `ChatFormat.ids_until` does, but cache short texts, since many episodes get the same replies."""
        return list(self._cached_ids(text)) if len(text) <= _MAX_CACHED_CHARS else self.chat.ids_until(text, limit)

    def without_closer(self, tokens: list[int], last_sampled: int, tools: Tools) -> list[int]:
        """Drop the template's end-of-turn tokens from the start of `tokens`, if the model has already sampled one.

        `tokens` are what the template writes after a turn, and `last_sampled` is that turn's last token.
        """
        if last_sampled not in self.stop_tokens(tools):
            return tokens
        dropped = 0  # some templates close a turn with two tokens
        for position, token in enumerate(tokens):
            if token == last_sampled:
                return tokens[position + 1 :]
            if token in self._closers:
                dropped = position + 1
            elif self._tokenizer.decode([token]).strip():
                break
        return tokens[dropped:]

    def escape_specials(self, message: Message) -> Message:
        """Return a copy of the message with a space inside each special token, so that no text can forge a turn.

        An assistant's think tags are kept. Lone surrogates, on which a tokenizer fails, are replaced.
        """
        kept = (THINKING, END_THINKING) if message.get("role") == "assistant" else ()

        def escape_token(token: re.Match[str]) -> str:
            return token[0] if token[0] in kept else escape_tag(token)

        return _map_strings(lambda text: self._special_pattern.sub(escape_token, _without_surrogates(text)), message)

    def truncate(self, text: str, limit: int) -> str:
        """Return the text if it has at most `limit` tokens, or else its first `limit` tokens followed by "[cut]"."""
        head = _without_surrogates(text[: limit * _MAX_CHARS_PER_TOKEN])
        is_whole = len(head) == len(text)
        if is_whole and len(head.encode()) < limit:  # a token has at least a byte
            return text
        tokens = self.chat.ids(head)
        if is_whole and len(tokens) <= limit:
            return text
        return self._tokenizer.decode(tokens[:limit]) + "\n[cut]"


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Return a copy of a JSON value with `change` applied to each string, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(change, key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, item) for item in value]
    return value


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _without_surrogates(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()
