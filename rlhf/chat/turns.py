"""Turns in a chat template: which token ends one, what text a model writes for one, and which messages are dropped."""

import bisect
import functools
from collections.abc import Collection
from typing import NamedTuple

from rlhf.chat.reasoning import END_THINKING, REASONING_FIELDS, THINKING, opens_thinking
from rlhf.chat.rendering import (
    ANSWER,
    ASSISTANT_PROBE,
    PROBE_TOOL,
    QUESTION,
    REPLY,
    TAG_OR_CHARACTER,
    USER_PROBE,
    Renderer,
    TemplateFailure,
    Tools,
    after_common_prefix,
    after_question,
    common_prefix_length,
)
from rlhf.types import Message

_ADVICE = "Name another in data.chat_template."


class MessageOutline(NamedTuple):
    """The structure of a message, without its text."""

    role: str
    has_text: bool
    has_think_tags: bool
    reasoning_fields: tuple[str, ...]
    call_count: int


# Templates treat conversations with the same outline alike, so each outline is checked once.
Outline = tuple[MessageOutline, ...]


class TurnFormat:
    """How a chat template starts and ends an assistant's turn, found by rendering a probe conversation.

    The constructor raises InputError if there is no template, or if it leaves out the question or the answer.
    """

    end: str  # the end-of-turn token
    writes_its_end: bool  # False if the template puts no such token after the last turn
    closers: set[str]  # every token with which the template closes a turn, whether the last or an earlier one
    prompt_markup: str  # what the template writes around a prompt
    chat_markup: str  # what it writes around a question and its answer

    def __init__(self, renderer: Renderer, stop_tokens: Collection[int]) -> None:
        self._render, self._controls = renderer.render_chat, renderer.control_pattern
        self._stop_texts = {text for text, token in renderer.control_ids.items() if token in stop_tokens}
        self._check_outline_once = functools.lru_cache(4096)(self._check_outline)

        prompt, answered = self._render([USER_PROBE], True), self._render([USER_PROBE, ASSISTANT_PROBE], False)
        if QUESTION not in prompt or ANSWER not in answered:
            raise TemplateFailure(f"the chat template leaves a message's text out. {_ADVICE}")
        self.prompt_markup = prompt.replace(QUESTION, " ")
        self.chat_markup = answered.replace(QUESTION, " ").replace(ANSWER, " ")
        # Some generation prompts end with text that no finished message has, such as an empty reasoning block.
        self._prompt_only_suffix = after_common_prefix(after_question(prompt), after_question(answered))
        self._after_last_answer = answered.rpartition(ANSWER)[2]

        try:
            continued = self._render([USER_PROBE, ASSISTANT_PROBE, {"role": "user", "content": REPLY}], True)
        except TemplateFailure:  # the template takes one turn only
            continued = answered
        between_turns = continued.partition(ANSWER)[2].partition(REPLY)[0]
        self.end = self._find_end_token(between_turns, renderer.tokenizer.eos_token)
        self.writes_its_end = self.end in self._after_last_answer
        self.closers = set()
        if self.writes_its_end:
            before_end = self._controls.findall(self._after_last_answer.partition(self.end)[0])
            self.closers = {self.end, *before_end, *self._controls.findall(between_turns)[:1]}

    def whole(self, messages: list[Message], tools: Tools) -> str:
        """Render the whole conversation. Raise TemplateFailure if the template drops a message or a tool call."""
        self._check_outline_once(outline_of(messages), bool(tools), False)
        return self._render(messages, False, tools)

    def turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """Return (prompt, completion) for the last message: what a server would show the model, and what it must write.

        The completion includes its end-of-turn token. Raise TemplateFailure if the template drops or moves a message.
        """
        self._check_outline_once(outline_of(messages), bool(tools), True)
        return self._split_last_turn(messages, tools)

    def _find_end_token(self, between_turns: str, eos_token: str | None) -> str:
        """Return the end-of-turn token, given the text between an answer and the next question."""
        after_last = self._controls.findall(self._after_last_answer)
        # Phi ends a whole text with a further token, and gpt-oss ends its last turn differently from earlier ones.
        in_every_turn = after_last[: common_prefix_length(after_last, self._controls.findall(between_turns))]
        if candidates := in_every_turn or after_last:
            return next((token for token in candidates if token in self._stop_texts), candidates[0])
        if next_turn := self._controls.match(between_turns.lstrip()):  # GLM stops by opening the next turn
            return next_turn[0]
        if not eos_token:
            raise TemplateFailure(f"the chat template ends a turn with no token, nor has the model one. {_ADVICE}")
        return eos_token

    def _check_outline(self, outline: Outline, has_tools: bool, split_last_turn: bool) -> None:
        """Raise TemplateFailure if the template drops a part of such a conversation, or moves it to another turn."""
        messages, tools = _probe_messages(outline), [PROBE_TOOL] if has_tools else None
        if split_last_turn:
            _require_markers(outline, *self._split_last_turn(messages, tools))
        else:
            _require_markers(outline, self._render(messages, False, tools))

    def _split_last_turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        prompt, whole = self._render(messages[:-1], True, tools), self._render(messages, False, tools)
        completion = whole[len(prompt) :] if whole.startswith(prompt) else self._find_last_turn(prompt, whole)
        completion = _restore_reasoning(completion, messages[-1]["content"])
        if opens_thinking(prompt):
            completion = _without_opening_tag(completion)
        return prompt, self._with_end_token(completion, whole, messages, tools)

    def _find_last_turn(self, prompt: str, whole: str) -> str:
        """Return the last turn's text from a rendered conversation that does not start with that turn's prompt."""
        prefix = prompt.removesuffix(self._prompt_only_suffix)
        # Earlier messages may differ too, as Mistral's templates move the system prompt. So anchor on the longest
        # suffix of the prompt that the conversation contains.
        skipped = 0
        if not whole.startswith(prefix):
            skipped = bisect.bisect(range(len(prefix)), False, key=lambda start: prefix[start:] in whole)
        if not (anchor := prefix[skipped:]).strip():
            raise TemplateFailure(f"the chat template does not write its own generation prompt. {_ADVICE}")
        anchor_start = whole.rindex(anchor) if skipped else 0
        completion = whole[anchor_start + len(anchor) :]

        first = TAG_OR_CHARACTER.match(prompt[len(prefix) :])
        repeats_a_tag = first and len(first[0]) > 1 and completion.startswith(first[0])
        if repeats_a_tag and not opens_thinking(prompt):
            raise TemplateFailure(
                "the message has reasoning, and the chat template's generation prompt leaves no room for any. "
                "Set data.chat_template_kwargs={enable_thinking: true}."
            )
        return completion

    def _with_end_token(self, completion: str, whole: str, messages: list[Message], tools: Tools) -> str:
        """Cut the completion after the token that ends it, or append that token if the template writes none."""
        if self.writes_its_end and self.end in completion:
            return completion[: completion.rindex(self.end) + len(self.end)]
        if self.writes_its_end and (controls := list(self._controls.finditer(completion))):
            # A tool call may end with a token of its own.
            stops = [found for found in controls if found[0] in self._stop_texts]
            return completion[: (stops or controls)[-1].end()]
        if "tool_calls" in messages[-1]:  # the model stops by opening the tool's reply
            replied = self._render([*messages, {"role": "tool", "content": REPLY}], False, tools)
            if replied.startswith(whole) and (opening := self._controls.match(replied[len(whole) :].lstrip())):
                return completion + opening[0]
        return completion.removesuffix(self._after_last_answer) + self.end


def _restore_reasoning(completion: str, content: str) -> str:
    """Put a message's `<think>` block back before its completion, as some templates drop even the last turn's."""
    if END_THINKING in content and END_THINKING not in completion and content.strip() not in completion:
        reasoning, _, answer = content.rpartition(END_THINKING)
        if completion.lstrip().startswith(answer.strip()):
            return reasoning + END_THINKING + completion
    return completion


def _without_opening_tag(completion: str) -> str:
    """Remove the `<think>` that the prompt already has. Raise TemplateFailure if the completion never closes it."""
    if END_THINKING not in completion:
        raise TemplateFailure(
            f"the chat template's generation prompt opens {THINKING}, and the assistant's message never closes it. "
            f"Give it reasoning that ends with {END_THINKING}, or name another template in data.chat_template."
        )
    if completion.lstrip().startswith(THINKING):
        return completion.lstrip().removeprefix(THINKING).lstrip("\n")
    return completion


def outline_of(messages: list[Message]) -> Outline:
    """Return the structure of a conversation, without its text."""
    return tuple(
        MessageOutline(
            role=message["role"],
            has_text=bool(message["content"].strip()),
            has_think_tags=END_THINKING in message["content"] and message["role"] == "assistant",
            reasoning_fields=tuple(field for field in REASONING_FIELDS if message.get(field)),
            call_count=len(message.get("tool_calls", ())),
        )
        for message in messages
    )


def check_prompt_outline(renderer: Renderer, outline: Outline, has_tools: bool) -> None:
    """Raise TemplateFailure if the template drops a message or a tool call from a prompt with this outline."""
    _require_markers(outline, renderer.render_chat(_probe_messages(outline), True, [PROBE_TOOL] if has_tools else None))


def _probe_messages(outline: Outline) -> list[Message]:
    """Build a conversation with this outline, in which each text and each call's name is a unique marker."""
    messages: list[Message] = []
    unanswered_ids: list[str] = []
    for index, entry in enumerate(outline):
        content = _marker("text", index) if entry.has_text else ""
        if entry.has_think_tags:
            content = f"{THINKING}\n{_marker('reasoning', index)}\n{END_THINKING}\n\n{content}"
        message: Message = {"role": entry.role, "content": content}
        message |= dict.fromkeys(entry.reasoning_fields, _marker("reasoning", index))
        if entry.call_count:
            # Mistral's templates want ids of 9 characters.
            unanswered_ids = [f"c{index:05}{number:03}" for number in range(entry.call_count)]
            message["tool_calls"] = [
                {"type": "function", "id": call_id, "function": {"name": name, "arguments": {"a": "b"}}}
                for call_id, name in zip(unanswered_ids, _call_markers(entry, index), strict=True)
            ]
        if entry.role == "tool":
            message |= {"tool_call_id": unanswered_ids.pop(0) if unanswered_ids else "c" * 9, "name": "tool"}
        messages.append(message)
    return messages


def _require_markers(outline: Outline, rendered: str, last_turn: str | None = None) -> None:
    """Raise TemplateFailure if a rendering of `_probe_messages(outline)` lacks a marker or has it in the wrong turn.

    A marker is the unique string that stands for one message's text or one call's name. If `last_turn` is given, it is
    the last message's text, and `rendered` is everything before it.
    """
    for index, entry in enumerate(outline):
        text, calls, is_last = _marker("text", index), _call_markers(entry, index), index == len(outline) - 1
        expected_in = last_turn if is_last and last_turn is not None else rendered
        if any(call not in expected_in for call in calls):
            when = " when there are several" if calls[0] in expected_in else ""
            raise TemplateFailure(f"the chat template does not write tool calls{when}. {_ADVICE}")
        if entry.has_text and text not in expected_in and not entry.call_count:
            raise TemplateFailure(f"the chat template leaves out a message of the {entry.role}. {_ADVICE}")
        if last_turn and not is_last and any(marker in last_turn for marker in (text, *calls)):
            raise TemplateFailure(f"the chat template writes an earlier message inside a later turn. {_ADVICE}")


def _marker(kind: str, index: int) -> str:
    return f"{kind}_{index}_3d7b"


def _call_markers(entry: MessageOutline, index: int) -> list[str]:
    return [_marker(f"call{number}", index) for number in range(entry.call_count)]
