"""Rendering of messages with a chat template, and the tools that all probes of a template share.

A probe renders a made-up conversation whose texts are unique markers, and looks at what the template puts around them.
"""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rlhf.runtime.errors import InputError
from rlhf.types import Message

Tools = list[dict[str, Any]] | None  # function schemas in OpenAI's format

# The markers have only letters and digits, so that no template escapes or splits them.
QUESTION, ANSWER, THOUGHT, REPLY = "QUESTION3d7b", "ANSWER3d7b", "THOUGHT3d7b", "REPLY3d7b"
USER_PROBE: Message = {"role": "user", "content": QUESTION}
ASSISTANT_PROBE: Message = {"role": "assistant", "content": ANSWER}
PROBE_TOOL_NAME = "probe_3d7b"
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_TOOL_NAME,
        "description": "-",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "-"}},
            "required": ["a"],
        },
    },
}

TAG_OR_CHARACTER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|.", re.DOTALL)


class TemplateFailure(InputError):
    """The prompt template or the chat template cannot render a row."""


class Renderer:
    """A tokenizer's chat template, together with the tools and template arguments that each rendering gets."""

    def __init__(self, tokenizer: Any, tools: Tools, template_kwargs: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.tools = tools or None
        self._template_kwargs = template_kwargs

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def template_source(self) -> str:
        """The template's Jinja source, or "" if the tokenizer has no template."""
        return str(self.tokenizer.chat_template or "")

    @functools.cached_property
    def control_ids(self) -> dict[str, int]:
        """The id of each control token by its text. Control tokens are the added tokens that are not whitespace."""
        added = self.tokenizer.added_tokens_decoder
        return {token.content: token_id for token_id, token in added.items() if token.content.strip()}

    @functools.cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """A regex that matches any control token, preferring the longest."""
        return literal_pattern(sorted(self.control_ids, key=len, reverse=True))

    def require_template(self, subject: str) -> None:
        """Raise InputError if the tokenizer has no chat template. `subject` names what needs one, for the message."""
        if not self.has_template:
            raise InputError(
                f"{subject} needs a chat template, and {self.tokenizer.name_or_path or 'the model'} has none. "
                "Choose a chat model, set data.chat_template, or use text prompts that data.prompt_template shapes."
            )

    def reads(self, variable: str) -> bool:
        """Return whether the template's source mentions a variable or message field of this name."""
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.template_source))

    def render(self, messages: list[Message], add_generation_prompt: bool, tools: Tools = None, **options: Any) -> str:
        """Apply the chat template to the messages as they are. Raise TemplateFailure if the template fails."""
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
        """Apply the chat template, and if it fails, try again with the tool calls' arguments as JSON strings.

        DeepSeek's templates need strings, where most others need dicts.
        """
        try:
            return self.render(messages, add_generation_prompt, tools, **options)
        except TemplateFailure:
            if not any("tool_calls" in message for message in messages):
                raise
        return self.render(list(map(with_arguments_as_text, messages)), add_generation_prompt, tools, **options)

    def probe(self, messages: list[Message], add_generation_prompt: bool, tools: Tools = None) -> str:
        """Render a made-up user's message, QUESTION, followed by `messages`, to see what the template writes.

        Returns "" if there is no template, or if it fails.
        """
        if not self.has_template:
            return ""
        try:
            return self.render([USER_PROBE, *messages], add_generation_prompt, tools)
        except TemplateFailure:
            return ""


def with_arguments_as_text(message: Message) -> Message:
    """Return the message with the arguments of each tool call as a JSON string."""
    calls = []
    for call in message.get("tool_calls") or ():
        if not isinstance(arguments := call["function"]["arguments"], str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def after_question(rendered: str) -> str:
    """Return the text after the last QUESTION marker in what `Renderer.probe` rendered, or all if it has none."""
    return rendered.rpartition(QUESTION)[2]


def after_common_prefix(text: str, other: str) -> str:
    """Return `text` without the prefix that it shares with `other`. The cut never falls inside a tag."""
    pieces = TAG_OR_CHARACTER.findall(text)
    return "".join(pieces[common_prefix_length(pieces, TAG_OR_CHARACTER.findall(other)) :])


def common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Return how many leading items two strings, or two lists, have in common."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # by halving, since comparing slices is far faster than a loop over a long text
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def any_of(patterns: Iterable[str]) -> str:
    """Join the non-empty regexes as alternatives. With none, the result never matches."""
    return "|".join(filter(None, patterns)) or r"\A(?!)"  # anchored, so that a search does not try every position


def literal_pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a regex that matches any of the texts literally."""
    return re.compile(any_of(map(re.escape, texts)))
