"""A model's tool-call format: parsing its turns, preparing messages for its template, and probing for both.

The probe has the chat template write made-up calls, and picks the first syntax whose parser reads them back.
"""

import contextlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlhf.chat.call_syntaxes import (
    DEFAULT_SYNTAX,
    MAX_DEPTH,
    SYNTAXES,
    Call,
    ChannelParser,
    ParsedTurn,
    Schemas,
    Syntax,
    TurnParser,
    call_from_json,
)
from rlhf.chat.reasoning import END_THINKING, REASONING, REASONING_FIELDS, THINKING, after_thinking, opens_thinking
from rlhf.chat.rendering import (
    ANSWER,
    ASSISTANT_PROBE,
    PROBE_TOOL_NAME,
    REPLY,
    THOUGHT,
    Renderer,
    after_common_prefix,
    after_question,
)
from rlhf.runtime.errors import InputError
from rlhf.types import Message

MAX_CALLS_PER_TURN = 16
_MAX_RESPONSE_TEMPLATE_CHARS = 4096  # its regexes can take quadratic time, so longer answers go to our own parser


@dataclass(frozen=True)
class MessageAdapter:
    """Rewrites messages from OpenAI's format into the variant that one chat template renders correctly."""

    writes_calls: bool = True  # if False, the template ignores `tool_calls`, and they go into the content
    arguments_as_text: bool = False  # it wants arguments as a JSON string
    calls_need_no_content: bool = False  # R1's writes calls only if the content is None
    reasoning_field: str = REASONING  # where it reads the reasoning of a turn that has calls
    writes_think_tags: bool = False  # so a <think> block has to move from the content to that field
    preamble_as_reasoning: bool = False  # gpt-oss refuses text beside reasoning; Gemma 4 puts it after the replies
    shows_stray_replies: bool = True  # if False, a tool's message that answers no call becomes a user's message

    def apply(self, messages: list[Message]) -> list[Message]:
        """Return an adapted copy of each message."""
        adapted: list[Message] = []
        latest_calls: list[dict[str, Any]] = []
        reply_count = 0
        for message in messages:
            if message["role"] == "tool":
                adapted.append(self._adapt_reply(message, latest_calls, reply_count))
                reply_count += 1
            else:
                adapted.append(self._adapt_assistant(message) if message["role"] == "assistant" else dict(message))
                latest_calls, reply_count = message.get("tool_calls") or [], 0
        return adapted

    def _adapt_assistant(self, message: Message) -> Message:
        adapted = {key: value for key, value in message.items() if key not in ("tool_calls", REASONING)}
        content, reasoning = message.get("content") or "", message.get(REASONING) or ""
        calls = message.get("tool_calls")
        if isinstance(content, str):
            if self.writes_think_tags and not reasoning and END_THINKING in content:
                thought, _, content = content.partition(END_THINKING)
                reasoning, content = thought.lstrip().removeprefix(THINKING).strip("\n"), content.lstrip("\n")
            if calls and self.preamble_as_reasoning:
                reasoning, content = "\n".join(filter(None, (reasoning, content))), ""
            if calls and not self.writes_calls:
                content = "\n".join(filter(None, (content, *map(_as_hermes_text, calls))))
        if calls and self.writes_calls:
            adapted["tool_calls"] = list(map(self._adapt_call, calls))
        adapted["content"] = None if calls and self.calls_need_no_content else content
        if reasoning:
            adapted[self.reasoning_field] = reasoning
        return adapted

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _adapt_reply(self, message: Message, calls: list[dict[str, Any]], index: int) -> Message:
        """Return a tool's message with its tool's `name`, or as a user's message if the template would drop it.

        The name is the message's own, else that of the call in `calls` with its id, else that of `calls[index]`.
        """
        if not (self.shows_stray_replies or (calls and self.writes_calls)):
            return {"role": "user", "content": message["content"]}
        answered = [call for call in calls if call.get("id") == message.get("tool_call_id")] or calls[index:]
        name = answered[0]["function"]["name"] if answered else ""
        return message | {"name": message.get("name") or name}


def _as_hermes_text(call: dict[str, Any]) -> str:
    body = {key: call["function"][key] for key in ("name", "arguments")}
    return f"<tool_call>{json.dumps(body, ensure_ascii=False)}</tool_call>"


@dataclass(frozen=True)
class CallFormat:
    """How one model writes tool calls, and how its template wants them back."""

    syntax: Syntax
    adapter: MessageAdapter
    end_tokens: frozenset[int] = frozenset()  # the ids that end a turn with calls
    max_calls: int = MAX_CALLS_PER_TURN  # 1 if the template can write no more

    @property
    def parses_channels(self) -> bool:
        """Whether the parser reads a turn as a series of messages with headers, as in gpt-oss."""
        return isinstance(self.syntax.parse, ChannelParser)

    def parse(self, text: str, tools: Schemas) -> Message:
        """Parse a sampled turn into an assistant's message. Raise ValueError if it has a malformed tool call.

        `text` has the turn's special tokens, except the one that ended it.
        """
        turn = self.syntax.parse(text, tools)
        if len(turn.calls) > self.max_calls:
            raise ValueError(f"the turn makes {len(turn.calls)} calls, and the limit is {self.max_calls}")
        message: Message = {"role": "assistant", "content": self.syntax.without_framing(turn.content)}
        if turn.reasoning:
            message[REASONING] = self.syntax.without_framing(turn.reasoning)
        if turn.calls:
            for call in turn.calls:
                _require_serializable(call)
            message["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in turn.calls]
        return message

    def for_template(self, messages: list[Message]) -> list[Message]:
        """Rewrite OpenAI-format messages, one for one, so that this model's template renders them correctly."""
        return self.adapter.apply(list(map(self._without_framing, messages)))

    def _without_framing(self, message: Message) -> Message:
        """Remove channel tokens from an assistant's text. A malformed turn still has them, and gpt-oss refuses it."""
        if message["role"] == "assistant" and isinstance(message.get("content"), str):
            return message | {"content": self.syntax.without_framing(message["content"])}
        return message


def _require_serializable(call: Call) -> None:
    """Raise ValueError if a call holds a value on which JSON, the chat template or the tokenizer would fail."""
    containers: list[Any] = [call.arguments]  # the dicts and lists at the current depth
    for _ in range(MAX_DEPTH):
        if not containers:
            break
        contents = (each.values() if isinstance(each, dict) else each for each in containers)
        containers = [value for values in contents for value in values if isinstance(value, dict | list)]
    if containers:
        raise ValueError("it is nested too deeply")
    try:
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        raise ValueError("it holds a number that is not finite, or half of a character") from None


@dataclass(frozen=True)
class _ResponseTemplateParser:
    """A turn parser that uses transformers' `parse_response`, for a tokenizer that has a `response_template`."""

    tokenizer: Any
    prompt: str  # any prompt that ends with the generation prompt
    end_token: str  # of a turn with calls; the response template's patterns may require it
    fallback: Syntax | None  # used when no call is found, as ours know more variants and say what is wrong

    def __call__(self, text: str, tools: Schemas) -> ParsedTurn:
        if self.fallback is None:
            return self.parse_without_fallback(text, tools)
        if len(after_thinking(text)) <= _MAX_RESPONSE_TEMPLATE_CHARS:
            with contextlib.suppress(ValueError):
                turn = self.parse_without_fallback(text, tools)
                # A channel's closing token is left over if this turn's prompt opened the channel and `prompt` does not.
                if turn.calls and self.fallback.without_framing(turn.content) == turn.content:
                    return turn
        return self.fallback.parse(text, tools)

    def parse_without_fallback(self, text: str, tools: Schemas) -> ParsedTurn:
        answer = after_thinking(text).lstrip() if END_THINKING in text else text
        if THINKING in answer:  # the reasoning never ends
            return ParsedTurn(text)
        prefix = self.prompt + END_THINKING if opens_thinking(self.prompt) else self.prompt
        try:
            message = self.tokenizer.parse_response(answer + self.end_token, prefix=prefix, tools=tools)
            calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        except Exception:  # a response template can fail in every way that a chat template can
            raise ValueError("it is not written as the tools' description says") from None
        reasoning = str(message.get(REASONING) or message.get("thinking") or "").strip()
        if not (calls or reasoning):
            return ParsedTurn(text)
        content = text.removesuffix(answer) + str(message.get("content") or "").removesuffix(self.end_token)
        return ParsedTurn(content.rstrip() if calls else content, reasoning, list(map(call_from_json, calls)))


_VALUE, _OTHER_VALUE = "VALUE-3d7b", "OTHER-3d7b"
_TYPED_ARGUMENTS: dict[str, tuple[str, Any]] = {
    "mark": ("string", _VALUE),
    "text": ("string", "  é, (b): {c}\nd"),  # no quotes, as some templates do not escape what their models do
    "digits": ("string", "42"),
    "count": ("integer", -7),
    "ratio": ("number", 0.5),
    "flag": ("boolean", True),
    "nothing": ("null", None),
    "row": ("array", [1, "x", [False]]),
    "table": ("object", {"k": {"n": None}}),
}
_CALL = Call(PROBE_TOOL_NAME, {key: value for key, (_, value) in _TYPED_ARGUMENTS.items()})
_OTHER_CALL = Call("other_3d7b", {"mark": _OTHER_VALUE})
_PROPERTIES = {key: {"type": kind, "description": "-"} for key, (kind, _) in _TYPED_ARGUMENTS.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["mark"]}
_TOOLS = [
    {"type": "function", "function": {"name": call.name, "description": "-", "parameters": _PARAMETERS}}
    for call in (_CALL, _OTHER_CALL)
]
_CANDIDATE_ADAPTERS = (
    MessageAdapter(),
    MessageAdapter(arguments_as_text=True),
    MessageAdapter(calls_need_no_content=True),
    MessageAdapter(arguments_as_text=True, calls_need_no_content=True),
)
_ADVICE = "Set data.chat_template to a template with a known form of calls, or choose another model"


def probe_call_format(renderer: Renderer, stop_tokens: Collection[int]) -> CallFormat:
    """Find out how the template writes tool calls. A template that writes none gets the default syntax.

    Raise InputError if it writes calls that no parser reads back, or if it drops a tool's reply.
    """
    probe = _CallProbe(renderer, stop_tokens)
    problems = []
    for adapter in _CANDIDATE_ADAPTERS:
        turn = probe.render_turn(adapter, [_message_with(_CALL)])
        if _VALUE not in turn and turn.count(_CALL.name) <= probe.plain_turn.count(_CALL.name):
            continue  # the template wrote no call
        if REPLY not in probe.render_turn(adapter, _calls_and_replies(_CALL), True):
            problems.append(f"writes tool calls, but leaves out or refuses a tool's reply. {_ADVICE}.")
        elif call_format := probe.find_format(adapter):
            return call_format
        else:
            problems.append(
                f"writes tool calls in a form that cannot be read: {turn!r:.200}. {_ADVICE}, or add a "
                "response_template that reads them to its tokenizer_config.json."
            )
    if problems:
        raise InputError(f"the chat template of {renderer.tokenizer.name_or_path or 'the model'} {problems[0]}")
    parser = probe.response_template_parser("", DEFAULT_SYNTAX) or DEFAULT_SYNTAX.parse
    return CallFormat(replace(DEFAULT_SYNTAX, parse=parser), probe.refine_adapter(MessageAdapter(writes_calls=False)))


class _CandidateTurn(NamedTuple):
    """A guess at the text that a model samples for a turn with calls, and at the tokens that follow that text."""

    text: str
    end_tokens: list[str]


class _CallProbe:
    """Renders made-up tool calls with a chat template, to see how it writes them."""

    def __init__(self, renderer: Renderer, stop_tokens: Collection[int]) -> None:
        self._renderer, self._stop_tokens = renderer, stop_tokens
        self._prompt = renderer.probe([], True, _TOOLS)
        self.plain_turn = self.render_turn(MessageAdapter(), [ASSISTANT_PROBE])

    def render_turn(self, adapter: MessageAdapter, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """Render the messages as the answer to the probe question, and return the text after the generation prompt.

        The result is "" if the template fails.
        """
        rendered = self._renderer.probe(adapter.apply(messages), add_generation_prompt, _TOOLS)
        return after_common_prefix(after_question(rendered), after_question(self._prompt))

    def find_format(self, adapter: MessageAdapter) -> CallFormat | None:
        """Return the call format that parses what the template writes with this adapter, or None if none does."""
        both = self.render_turn(adapter, [_message_with(_OTHER_CALL, _CALL)])
        writes_several = _VALUE in both and _OTHER_VALUE in both
        calls = [_OTHER_CALL, _CALL] if writes_several else [_CALL]
        if not (found := self._find_syntax(list(self._candidate_turns(adapter, calls)), calls)):
            return None
        syntax, ends = found
        ids = self._renderer.control_ids
        end_tokens = frozenset(ids[end] for end in (*ends, *syntax.extra_end_tokens) if end in ids)
        return CallFormat(syntax, self.refine_adapter(adapter), end_tokens, MAX_CALLS_PER_TURN if writes_several else 1)

    def refine_adapter(self, adapter: MessageAdapter) -> MessageAdapter:
        """Return a copy of `adapter` with the options that probing shows this template to need.

        They cover where reasoning goes, text beside a tool call, and a tool's reply that follows no call.
        """
        call, reply = _calls_and_replies(_CALL)
        stray_reply = self.render_turn(adapter, [ASSISTANT_PROBE, reply], True)
        adapter = replace(adapter, shows_stray_replies=REPLY in stray_reply or not self._prompt)
        if not adapter.writes_calls:
            return adapter

        # Some templates write reasoning only beside a call, so the field for a final answer's reasoning will not do.
        for field in REASONING_FIELDS:
            candidate = replace(adapter, reasoning_field=field)
            with_reasoning = self.render_turn(candidate, [call | {REASONING: THOUGHT}, reply], True)
            if THOUGHT in with_reasoning:
                adapter = candidate
                break
        closes_reasoning = with_reasoning.partition(THOUGHT)[2].lstrip().startswith(END_THINKING)
        with_tags = adapter.apply([call | {"content": f"{THINKING}{THOUGHT}{END_THINKING}{ANSWER}"}])
        closes_twice = after_question(self._renderer.probe(with_tags, False, _TOOLS)).count(END_THINKING) > 1

        with_preamble = self.render_turn(adapter, [call | {"content": ANSWER, REASONING: THOUGHT}, reply], True)
        misplaces_text = not with_preamble or ANSWER in with_preamble.partition(REPLY)[2]
        return replace(
            adapter, writes_think_tags=closes_twice or closes_reasoning, preamble_as_reasoning=misplaces_text
        )

    def response_template_parser(self, end_token: str, fallback: Syntax | None) -> _ResponseTemplateParser | None:
        """Return a parser that uses the tokenizer's `response_template`, or None if it has none."""
        tokenizer = self._renderer.tokenizer
        if not getattr(tokenizer, "response_template", None):  # older versions of transformers lack the attribute
            return None
        return _ResponseTemplateParser(tokenizer, self._prompt, end_token, fallback)

    def _find_syntax(self, candidates: list[_CandidateTurn], calls: list[Call]) -> tuple[Syntax, list[str]] | None:
        """Return the syntax that reads `calls` back from one of the candidates, and that candidate's end tokens.

        The tokenizer's response template is used if it reads them back too, and alone if none of our syntaxes does.
        """
        for text, ends in candidates:
            if syntax := next((syntax for syntax in SYNTAXES if _parses_to(syntax.parse, text, calls)), None):
                parser = self.response_template_parser(ends[0] if ends else "", syntax)
                if parser and _parses_to(parser.parse_without_fallback, text, calls):
                    syntax = replace(syntax, parse=parser)
                return syntax, ends
        for text, ends in candidates:
            parser = self.response_template_parser(ends[0] if ends else "", None)
            if parser and _parses_to(parser, text, calls):
                return Syntax("response_template", parser), ends
        return None

    def _candidate_turns(self, adapter: MessageAdapter, calls: list[Call]) -> Iterator[_CandidateTurn]:
        """Yield the texts that a model may sample for these calls, which differ in where they end. Likeliest first."""
        controls, ids = self._renderer.control_pattern, self._renderer.control_ids
        # What follows the last call's first argument: at the end of a conversation, and before the tools' replies.
        head, value, at_end = self.render_turn(adapter, [_message_with(*calls)]).partition(_VALUE)
        with_replies = self.render_turn(adapter, _calls_and_replies(*calls), True)
        before_reply = with_replies.partition(_VALUE)[2].partition(REPLY)[0]

        tails = []
        if stops := [found for found in controls.finditer(before_reply) if ids[found[0]] in self._stop_tokens]:
            tails.append(before_reply[: stops[0].start()])
        tails += [at_end[: found.start()] for found in controls.finditer(at_end) if found.end() == len(at_end.rstrip())]
        tails.append(at_end.removesuffix(self.plain_turn.partition(ANSWER)[2]))  # GLM stops by opening the reply
        for tail in tails:
            rests = (text[len(tail) :].lstrip() for text in (before_reply, at_end) if text.startswith(tail))
            yield _CandidateTurn(head + value + tail, [found[0] for rest in rests if (found := controls.match(rest))])


def _message_with(*calls: Call) -> Message:
    """Build an assistant's message that makes these calls."""
    # Mistral's templates want ids of 9 characters.
    tool_calls = [{"type": "function", "id": call.name[:5] + "3d7b", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def _calls_and_replies(*calls: Call) -> list[Message]:
    message = _message_with(*calls)
    replies = [{"role": "tool", "content": REPLY, "tool_call_id": call["id"]} for call in message["tool_calls"]]
    return [message, *replies]


def _parses_to(parse: TurnParser, text: str, calls: list[Call]) -> bool:
    """Return whether the parser finds exactly these calls in the text."""
    try:  # compared as JSON, in which 1 is not True
        return json.dumps(parse(text, _TOOLS).calls, sort_keys=True) == json.dumps(calls, sort_keys=True)
    except ValueError:
        return False
