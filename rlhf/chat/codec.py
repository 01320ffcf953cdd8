"""Between messages and a model's own text: what its template puts after a turn, and the calls that a turn makes."""

import copy
import functools
import re
from typing import Any, Self

from reward_server.protocol import END_THINKING, THINKING
from rlhf.chat.calls import CallForm, call_form
from rlhf.chat.calls.channels import Channels
from rlhf.chat.calls.shape import REASONING
from rlhf.chat.detokenizer import Detokenizer
from rlhf.chat.reasoning import Reasoning
from rlhf.chat.reasoning_forms import reasoning_forms
from rlhf.chat.template import ChatFormat, Tools
from rlhf.chat.thinking import as_plain_text
from rlhf.chat.turns import TurnFinder
from rlhf.episodes.environment import Unsupported
from rlhf.models.pretrained import Pretrained
from rlhf.runtime.errors import InputError
from rlhf.types import Message, Prompt

_PLACEHOLDER = "ASSISTANT-TURN-7f3a91"


class ChatCodec:
    def __init__(self, chat: ChatFormat, policy: Pretrained) -> None:
        self.chat, self._tokenizer, self.reasoning = chat, chat.tokenizer, Reasoning(reasoning_forms(chat))
        self.detokenizer = Detokenizer(chat.tokenizer, self.reasoning.tags)
        self._added = added = self._tokenizer.added_tokens_decoder
        controls = [token.content for token in added.values() if token.special]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        try:
            turns = TurnFinder(chat, policy.stop_tokens)
        except InputError:  # there is no template, or it writes no answers
            self._closers = set[int]()
        else:
            self._closers = set(map(self._tokenizer.convert_tokens_to_ids, turns.closers))
            if self._tokenizer.convert_tokens_to_ids(turns.end) not in policy.stop_tokens:
                policy.stop_at(turns.end)
        self._stop_tokens = policy.stop_tokens

    def for_prompt(self, prompt: Prompt) -> Self:
        """Return a codec that renders with the row's own system prompt and template arguments."""
        if (chat := self.chat.for_prompt(prompt)) is self.chat:
            return self
        codec = copy.copy(self)
        codec.chat, codec._form = chat, self._form  # probed once, and not in each copy
        return codec

    def stop_tokens(self, tools: Tools) -> frozenset[int]:
        return self._stop_tokens | self.form.end_tokens if tools and self.can_read_calls else self._stop_tokens

    @property
    def form(self) -> CallForm:
        if isinstance(self._form, InputError):
            raise Unsupported(str(self._form))
        return self._form

    def require_readable_calls(self) -> None:
        self.form  # noqa: B018

    @property
    def can_read_calls(self) -> bool:
        return not isinstance(self._form, InputError)

    @functools.cached_property
    def _form(self) -> CallForm | InputError:
        try:
            return call_form(self.chat, self._stop_tokens)
        except InputError as error:
            return error

    def translate(self, text: str, is_open: bool = False) -> str:
        """Return a turn with its reasoning in `<think>` tags. `is_open`: the prompt opens the model's own form."""
        return self.detokenizer.without_marks(self.reasoning.translate(text, is_open))

    def read(self, text: str, plain: str, tools: Tools, is_open: bool) -> tuple[Message, str | None]:
        """A turn, with its special tokens and without, as a message; and why its markup is no call, if it is none."""
        thought, answer = self.reasoning.part(plain, is_open)
        as_it_is = {"role": "assistant", "content": self.translate(answer)} | ({REASONING: thought} if thought else {})
        if not self.can_read_calls:
            return as_it_is, None
        if not isinstance(self.form.syntax.read, Channels):  # which reads the header of each message
            text = self.reasoning.part(text, is_open).rest
        try:
            message = self.form.read(text, tools or [])
        except ValueError as error:
            return as_it_is, str(error) if tools else None
        if "tool_calls" in message:
            if not tools:
                return as_it_is, None
        elif thought or REASONING not in message:  # only a response template finds reasoning that we do not
            return as_it_is, None
        content = self.detokenizer.without_specials(self.reasoning.translate(message["content"]))
        return as_it_is | message | {"content": content}, None

    def render(self, messages: list[Message], tools: Tools) -> str:
        """The text that a server would sample the next turn from."""
        if not self._tokenizer.chat_template:
            return "".join(message["content"] for message in messages)
        if self.can_read_calls:
            messages = self.form.for_template(messages)
        return self.chat.prompt_text(messages, tools)

    def text_after(self, messages: list[Message], index: int, tools: Tools, shown: str, answer: Message) -> str | None:
        """What the template puts after `messages[index]`, which it writes at the start of `shown`.

        None if it drops the thinking of `answer`, which that message was sampled as.
        """
        if messages[index].get("tool_calls"):  # the first token that would stop a model ends it
            ends = (self._added[token].content for token in self.stop_tokens(tools) if token in self._added)
            if not (places := [place for end in ends if (place := shown.find(end)) >= 0]):
                return None
            rest = shown[min(places) :]
        else:
            marked = [*messages[:index], {"role": "assistant", "content": _PLACEHOLDER}, *messages[index + 1 :]]
            _, found, rest = self.render(marked, tools).partition(_PLACEHOLDER)
            if not found or not shown.endswith(rest):
                return None
        inline, closed, _ = answer["content"].rpartition(END_THINKING)
        thought = answer.get("reasoning_content") or inline.lstrip().removeprefix(THINKING) + closed
        return rest if _squeezed(thought) in _squeezed(shown[: len(shown) - len(rest)]) else None

    def without_closer(self, tokens: list[int], last: int, tools: Tools) -> list[int]:
        """Of the tokens after a turn whose own last one is `last`: a turn that the model ended is not closed again."""
        if last not in self.stop_tokens(tools):
            return tokens
        closed = 0  # some templates close a turn with two tokens
        for place, token in enumerate(tokens):
            if token == last:
                return tokens[place + 1 :]
            if token in self._closers:
                closed = place + 1
            elif self._tokenizer.decode([token]).strip():
                break
        return tokens[closed:]

    def as_text(self, message: Message) -> Message:
        """With a space inside any control token, so that neither a tool nor the model can forge a turn."""
        kept = (THINKING, END_THINKING) if message.get("role") == "assistant" else ()

        def escape(value: Any) -> Any:
            if isinstance(value, dict):
                return {escape(key): escape(item) for key, item in value.items()}
            if not isinstance(value, str):
                return list(map(escape, value)) if isinstance(value, list) else value
            text = value.encode(errors="replace").decode()
            return self._controls.sub(lambda found: found[0] if found[0] in kept else as_plain_text(found), text)

        return escape(message)

    def cut(self, text: str, limit: int) -> str:
        head = text[: limit * 32].encode(errors="replace").decode()  # bounds the tokenizer's work
        if len(head) == len(text) and len(head.encode()) < limit:
            return text
        tokens = self.chat.ids(head)
        return (
            text
            if len(tokens) <= limit and len(head) == len(text)
            else self._tokenizer.decode(tokens[:limit]) + "\n[cut]"
        )


def _squeezed(text: str) -> str:
    return "".join(text.split())
