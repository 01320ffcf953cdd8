"""What a model would have to write for an assistant's message, found by rendering its chat template as published."""

import bisect
import functools
import re
from collections.abc import Collection

from reward_server.protocol import END_THINKING, THINKING
from rlhf.chat.outline import OTHER_TEMPLATE, Outline, outline_of, require_whole, stand_ins
from rlhf.chat.template import PROBE_TOOL, ChatFormat, TemplateFailure, Tools
from rlhf.types import Message

_QUESTION, _ANSWER, _NEXT = "QUESTION-5c1e", "ANSWER-5c1e", "NEXT-5c1e"
_PIECES = re.compile(r"<[^<>\s]+>|.", re.DOTALL)  # a tag is never split


class TurnFinder:
    """It learns a template's habits from one made-up chat."""

    def __init__(self, chat: ChatFormat, stop_tokens: Collection[int]) -> None:
        self._chat, added = chat, chat.tokenizer.added_tokens_decoder
        controls = sorted((token.content for token in added.values() if token.content.strip()), key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._stops = {added[token].content for token in stop_tokens if token in added}

        self._render, self._check = chat.render_chat, functools.lru_cache(4096)(self._try_outline)

        probe = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
        prompt, whole = self._render(probe[:1], True), self._render(probe, False)
        if _QUESTION not in prompt or _ANSWER not in whole:
            raise TemplateFailure(f"the chat template leaves a message's text out. {OTHER_TEMPLATE}")
        # Some end their generation prompt with what they never write in a message, such as an empty thought.
        served, written = (_PIECES.findall(text.rpartition(_QUESTION)[2]) for text in (prompt, whole))
        self._unwritten = "".join(served[_common(served, written) :])
        self._closing = whole.rpartition(_ANSWER)[2]
        try:
            later = self._render([*probe, {"role": "user", "content": _NEXT}], True)
        except TemplateFailure:  # it takes one turn only
            later = whole
        between = later.partition(_ANSWER)[2].partition(_NEXT)[0]
        self.end = self._end_of_turn(between)
        self.writes_its_end = self.end in self._closing
        # The tokens with which it closes a turn. An earlier turn's may differ from the last one's.
        closing = self._controls.findall(self._closing.partition(self.end)[0])
        self.closers = {self.end, *closing, *self._controls.findall(between)[:1]} if self.writes_its_end else set()

    def whole(self, messages: list[Message], tools: Tools) -> str:
        """The conversation as the template writes it."""
        self._check(outline_of(messages), bool(tools), False)
        return self._render(messages, False, tools)

    def turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The context in which the last message is served, and its text up to and including its end-of-turn token."""
        self._check(outline_of(messages), bool(tools), True)
        return self._turn(messages, tools)

    def _turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        message, context = messages[-1], self._render(messages[:-1], True, tools)
        whole = self._render(messages, False, tools)
        said = whole[len(context) :] if whole.startswith(context) else self._after(context, whole)
        return context, self._ended(_with_thinking(said, context, message), whole, messages, tools)

    def _try_outline(self, outline: Outline, has_tools: bool, is_turn: bool) -> None:
        """Templates drop what they do not know, and some move text between turns. Marked stand-ins show either."""
        messages, tools = stand_ins(outline), [PROBE_TOOL] if has_tools else None
        context, said = self._turn(messages, tools) if is_turn else (self._render(messages, False, tools),) * 2
        require_whole(outline, context, said, is_turn)

    def _end_of_turn(self, between: str) -> str:
        """`between` is what stands between an answer and the next question."""
        closing, between_ = self._controls.findall(self._closing), self._controls.findall(between)
        # Phi ends a whole text with a further token, and gpt-oss ends its last turn with another than the earlier ones.
        if found := closing[: _common(closing, between_)] or closing:
            return next((token for token in found if token in self._stops), found[0])
        if opening := self._controls.match(between.lstrip()):  # GLM stops by opening the next turn
            return opening[0]
        if not self._chat.tokenizer.eos_token:
            raise TemplateFailure(
                f"the chat template ends a turn with no token, nor has the model one. {OTHER_TEMPLATE}"
            )
        return self._chat.tokenizer.eos_token

    def _after(self, context: str, whole: str) -> str:
        """The last message of a rendering that does not start with the context."""
        stem = context.removesuffix(self._unwritten)
        # The earlier messages may differ too: Mistral's templates move the system prompt.
        skipped = (
            0 if whole.startswith(stem) else bisect.bisect(range(len(stem)), False, key=lambda n: stem[n:] in whole)
        )
        if not (anchor := stem[skipped:]).strip():
            raise TemplateFailure(f"the chat template does not write its own generation prompt. {OTHER_TEMPLATE}")
        said = whole[(whole.rindex(anchor) if skipped else 0) + len(anchor) :]
        opening = _PIECES.match(self._unwritten if stem != context else "")
        if opening and len(opening[0]) > 1 and said.startswith(opening[0]) and not _is_thinking(context):
            raise TemplateFailure(
                "the message has reasoning, and the chat template's generation prompt leaves no room for any. "
                "Set data.chat_template_kwargs={enable_thinking: true}."
            )
        return said

    def _ended(self, said: str, whole: str, messages: list[Message], tools: Tools) -> str:
        if self.writes_its_end and self.end in said:
            return said[: said.rindex(self.end) + len(self.end)]
        if self.writes_its_end and (controls := list(self._controls.finditer(said))):
            # A tool call may end with a token of its own.
            stops = [found for found in controls if found[0] in self._stops]
            return said[: (stops or controls)[-1].end()]
        if "tool_calls" in messages[-1]:
            reply = self._render([*messages, {"role": "tool", "content": _NEXT}], False, tools)
            if reply.startswith(whole) and (opening := self._controls.match(reply[len(whole) :].lstrip())):
                return said + opening[0]
        return said.removesuffix(self._closing) + self.end


def _with_thinking(said: str, context: str, message: Message) -> str:
    """Some templates drop even the last message's reasoning, which the model does write."""
    if END_THINKING in message["content"] and END_THINKING not in said and message["content"].strip() not in said:
        reasoning, _, answer = message["content"].rpartition(END_THINKING)
        if said.lstrip().startswith(answer.strip()):
            said = reasoning + END_THINKING + said
    if not _is_thinking(context):
        return said
    if END_THINKING not in said:
        raise TemplateFailure(
            f"the chat template's generation prompt opens {THINKING}, and the assistant's message never closes it. "
            f"Give it reasoning that ends with {END_THINKING}, or name another template in data.chat_template."
        )
    return said.lstrip().removeprefix(THINKING).lstrip("\n") if said.lstrip().startswith(THINKING) else said


def _is_thinking(context: str) -> bool:
    return context.rstrip().endswith(THINKING)


def _common(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
