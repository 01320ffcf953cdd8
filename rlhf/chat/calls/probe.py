"""Finds a model's form by having its chat template write made-up calls, and trying to read them back."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from reward_server.protocol import END_THINKING, THINKING
from rlhf.chat.calls.form import MAX_CALLS_A_TURN, CallForm
from rlhf.chat.calls.reading import Call, Reader, Syntax
from rlhf.chat.calls.response_template import ResponseTemplate
from rlhf.chat.calls.shape import REASONING, Shape
from rlhf.chat.calls.syntaxes import DEFAULT, SYNTAXES
from rlhf.chat.template import ChatFormat, TemplateFailure
from rlhf.runtime.errors import InputError
from rlhf.types import Message

_QUESTION, _ANSWER, _THOUGHT, _REPLY = (f"{word}-3d7b" for word in ("QUESTION", "ANSWER", "THOUGHT", "REPLY"))
_VALUE, _OTHER_VALUE = "VALUE-3d7b", "OTHER-3d7b"
_ARGUMENTS: dict[str, tuple[str, Any]] = {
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
_CALL = Call("probe_3d7b", {key: value for key, (_, value) in _ARGUMENTS.items()})
_OTHER_CALL = Call("other_3d7b", {"mark": _OTHER_VALUE})
_PROPERTIES = {key: {"type": kind, "description": "-"} for key, (kind, _) in _ARGUMENTS.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["mark"]}
_TOOLS = [
    {"type": "function", "function": {"name": call.name, "description": "-", "parameters": _PARAMETERS}}
    for call in (_CALL, _OTHER_CALL)
]
_SHAPES = [
    Shape(arguments_as_text=as_text, calls_need_no_content=bare) for bare in (False, True) for as_text in (False, True)
]
_PIECES = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|.", re.DOTALL)  # a tag is never split
_WAY_OUT = "Set data.chat_template to a template with a known form of calls, or choose another model"


def call_form(chat: ChatFormat, stop_tokens: Collection[int]) -> CallForm:
    """InputError: the template writes calls that cannot be read. One that writes none gets the default forms."""
    probe = _Probe(chat, stop_tokens)
    fault = None
    for shape in _SHAPES:
        turn = probe.turn(shape, [_calling(_CALL)])
        if _VALUE not in turn and turn.count(_CALL.name) <= probe.answered.count(_CALL.name):
            continue
        if _REPLY not in probe.turn(shape, _exchange(_CALL), True):
            fault = fault or f"writes tool calls, but leaves out or refuses a tool's reply. {_WAY_OUT}."
        elif form := probe.form(shape):
            return form
        else:
            way_out = f"{_WAY_OUT}, or add a response_template that reads them to its tokenizer_config.json."
            fault = fault or f"writes tool calls in a form that cannot be read: {turn!r:.200}. {way_out}"
    if fault:
        raise InputError(f"the chat template of {chat.tokenizer.name_or_path or 'the model'} {fault}")
    syntax = replace(DEFAULT, read=probe.parser("", DEFAULT) or DEFAULT.read)
    return CallForm(syntax, probe.completed(Shape(writes_calls=False)))


class _Probe:
    def __init__(self, chat: ChatFormat, stop_tokens: Collection[int]) -> None:
        self._chat, self._stops = chat, stop_tokens
        added = chat.tokenizer.added_tokens_decoder
        self._ids = {token.content: index for index, token in added.items() if token.content.strip()}
        self._controls = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self._prompt = self._render(Shape(), [], True)
        self.answered = self.turn(Shape(), [{"role": "assistant", "content": _ANSWER}])

    def turn(self, shape: Shape, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """What follows the generation prompt, or as much of it as is written. Empty if the template refuses."""
        texts = self._prompt, self._render(shape, messages, add_generation_prompt)
        served, written = (_PIECES.findall(text.rpartition(_QUESTION)[2]) for text in texts)
        pairs = enumerate(zip(served, written, strict=False))
        return "".join(written[next((index for index, (one, other) in pairs if one != other), len(served)) :])

    def form(self, shape: Shape) -> CallForm | None:
        both = self.turn(shape, [_calling(_OTHER_CALL, _CALL)])
        calls = [_OTHER_CALL, _CALL] if _VALUE in both and _OTHER_VALUE in both else [_CALL]
        if not (found := self._syntax(list(self._cuts(shape, calls)), calls)):
            return None
        syntax, ends = found
        tokens = frozenset(self._ids[end] for end in (*ends, *syntax.also_ends) if end in self._ids)
        return CallForm(syntax, self.completed(shape), tokens, MAX_CALLS_A_TURN if len(calls) > 1 else 1)

    def _syntax(self, cuts: list[tuple[str, list[str]]], calls: list[Call]) -> tuple[Syntax, list[str]] | None:
        for text, ends in cuts:
            if own := next((syntax for syntax in SYNTAXES if _reads_back(syntax.read, text, calls)), None):
                parser = self.parser("".join(ends[:1]), own)
                return replace(own, read=parser) if parser and _reads_back(parser.parse, text, calls) else own, ends
        for text, ends in cuts:
            if (parser := self.parser("".join(ends[:1]), None)) and _reads_back(parser, text, calls):
                return Syntax("response_template", parser), ends
        return None

    def _cuts(self, shape: Shape, calls: list[Call]) -> Iterator[tuple[str, list[str]]]:
        """Where the sampled text may end, the likeliest first, each with the tokens that the template puts there."""
        head, value, last = self.turn(shape, [_calling(*calls)]).partition(_VALUE)
        earlier = self.turn(shape, _exchange(*calls), True).partition(_VALUE)[2].partition(_REPLY)[0]
        stops = [found.start() for found in self._controls.finditer(earlier) if self._ids[found[0]] in self._stops]
        closings = [found.start() for found in self._controls.finditer(last) if found.end() == len(last.rstrip())]
        unclosed = last.removesuffix(self.answered.partition(_ANSWER)[2])  # GLM stops by opening the reply
        for tail in (*(earlier[:stop] for stop in stops[:1]), *(last[:start] for start in closings), unclosed):
            rests = (text[len(tail) :].lstrip() for text in (earlier, last) if text.startswith(tail))
            yield head + value + tail, [found[0] for rest in rests if (found := self._controls.match(rest))]

    def parser(self, ending: str, own: Syntax | None) -> ResponseTemplate | None:
        tokenizer = self._chat.tokenizer
        has_one = getattr(tokenizer, "response_template", None)  # older versions of transformers have none
        return ResponseTemplate(tokenizer, self._prompt, ending, own) if has_one else None

    def completed(self, shape: Shape) -> Shape:
        """With what the template does to reasoning, to text beside a call, and to a reply that follows no call."""
        call, reply = _exchange(_CALL)
        stray = self.turn(shape, [{"role": "assistant", "content": _ANSWER}, reply], True)
        shape = replace(shape, shows_stray_replies=_REPLY in stray or not self._prompt)
        if not shape.writes_calls:
            return shape
        for key in (REASONING, "thinking", "reasoning"):
            reasoned = self.turn(replace(shape, reasoning_key=key), [call | {REASONING: _THOUGHT}, reply], True)
            if _THOUGHT in reasoned:
                shape = replace(shape, reasoning_key=key)
                break
        inline = self._render(shape, [call | {"content": f"{THINKING}{_THOUGHT}{END_THINKING}{_ANSWER}"}], False)
        closes_twice = inline.rpartition(_QUESTION)[2].count(END_THINKING) > 1
        closes_reasoning = reasoned.partition(_THOUGHT)[2].lstrip().startswith(END_THINKING)
        both = self.turn(shape, [call | {"content": _ANSWER, REASONING: _THOUGHT}, reply], True)
        misplaces_text = not both or _ANSWER in both.partition(_REPLY)[2]
        return replace(shape, parts_thinking=closes_twice or closes_reasoning, preamble_as_reasoning=misplaces_text)

    def _render(self, shape: Shape, messages: list[Message], add_generation_prompt: bool) -> str:
        if not self._chat.tokenizer.chat_template:
            return ""
        try:
            chat = shape.apply([{"role": "user", "content": _QUESTION}, *messages])
            return self._chat.render(chat, add_generation_prompt, _TOOLS)
        except TemplateFailure:
            return ""


def _calling(*calls: Call) -> Message:
    written = [{"type": "function", "id": call.name[:5] + "3d7b", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": written}


def _exchange(*calls: Call) -> list[Message]:
    turn = _calling(*calls)
    return [turn, *({"role": "tool", "content": _REPLY, "tool_call_id": call["id"]} for call in turn["tool_calls"])]


def _reads_back(read: Reader, text: str, calls: list[Call]) -> bool:
    try:  # compared as JSON, in which 1 is not True
        return json.dumps(read(text, _TOOLS).calls, sort_keys=True) == json.dumps(calls, sort_keys=True)
    except ValueError:
        return False
