"""Parsers for the syntaxes in which model families write tool calls. `SYNTAXES`, at the end, lists them.

A malformed call raises a ValueError whose message is shown to the model. That, and parsing in linear time whatever a
model samples, is why these are written by hand and not as response templates for transformers' `parse_response`.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from rlhf.chat.reasoning import END_THINKING, THINKING
from rlhf.chat.rendering import literal_pattern

MAX_DEPTH = 32  # of a call's arguments, as templates render values by recursion

Schemas = list[dict[str, Any]]  # of the tools on offer, in OpenAI's format


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ParsedTurn:
    """A sampled turn, split into its text, its reasoning and its tool calls."""

    content: str
    reasoning: str = ""  # only that in a native format; a <think> block stays in `content`
    calls: list[Call] = field(default_factory=list)


TurnParser = Callable[[str, Schemas], ParsedTurn]


@dataclass(frozen=True)
class Syntax:
    """One model family's way of writing tool calls."""

    name: str
    parse: TurnParser
    framing: tuple[str, ...] = ()  # the tokens that divide a turn into channels, which belong in no message's text
    extra_end_tokens: tuple[str, ...] = ()  # models end a call with these, though their template may write another

    def without_framing(self, text: str) -> str:
        """Replace each channel token in the text with a space, so that its two sides cannot join into a token."""
        for token in self.framing:
            text = text.replace(token, " ")
        return text


# Scanning

_SPACE = re.compile(r"\s*")
_TOOL_NAME = re.compile(r"[\w.:/-]+")
_JSON_DECODER = json.JSONDecoder(strict=False)  # models break lines inside strings


class Cursor:
    """A position in a text that is being parsed. It only moves forward, which keeps parsing linear in time.

    Every method but `until` skips leading whitespace.
    """

    def __init__(self, text: str, position: int = 0) -> None:
        self.text, self.position = text, position

    def sees(self, token: str) -> bool:
        """Return whether `token` comes next, without consuming it."""
        return self.text.startswith(token, self._after_space())

    def take(self, token: str) -> bool:
        """Consume `token` if it comes next, and return whether it did."""
        if found := self.sees(token):
            self.position = self._after_space() + len(token)
        return found

    def expect(self, token: str) -> None:
        """Consume `token`, or raise ValueError if something else comes next."""
        if not self.take(token):
            raise ValueError(f"expected {token}")

    def expect_end(self) -> None:
        """Raise ValueError if anything but whitespace is left."""
        if self._after_space() < len(self.text):
            raise ValueError("expected nothing after the call")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume and return the pattern's match at this position, or return None."""
        if found := pattern.match(self.text, self._after_space()):
            self.position = found.end()
        return found

    def expect_match(self, pattern: re.Pattern[str], description: str) -> re.Match[str]:
        """Consume and return the pattern's match, or raise a ValueError that says `description` was expected."""
        if not (found := self.match(pattern)):
            raise ValueError(f"expected {description}")
        return found

    def name(self, description: str = "the tool's name") -> str:
        """Consume and return a tool's name, or raise a ValueError that says `description` was expected."""
        return self.expect_match(_TOOL_NAME, description)[0]

    def until(self, token: str) -> str:
        """Consume the text through the next `token`, and return the part before the token, whitespace included.

        Raises ValueError if `token` does not occur.
        """
        if (end := self.text.find(token, self.position)) < 0:
            raise ValueError(f"expected {token}")
        text, self.position = self.text[self.position : end], end + len(token)
        return text

    def json(self) -> Any:
        """Consume and return one JSON value."""
        try:
            value, self.position = _JSON_DECODER.raw_decode(self.text, self._after_space())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        return value

    def items(self, closing: str) -> Iterator[None]:
        """Step through a comma-separated list up to `closing`, yielding before each item for the caller to parse it."""
        while not self.take(closing):
            yield
            if not (self.take(",") or self.sees(closing)):
                raise ValueError(f"expected a comma or {closing}")

    def _after_space(self) -> int:
        return _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]


# Values

_GEMMA_QUOTE = '<|"|>'
_STRING = re.compile(r"""("{3}|'{3}|"|')((?:\\.|[^\\])*?)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": ""} | {same: same for same in "\\/'\""}
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_CONSTANT = literal_pattern(_CONSTANTS)
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_SCHEMA_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def _parse_json(text: str) -> Any:
    """Parse a text that is exactly one JSON value."""
    cursor = Cursor(text)
    value = cursor.json()
    cursor.expect_end()
    return value


def _parse_literal(cursor: Cursor, depth: int = 0) -> Any:
    """Parse one value in JSON's, Python's or Gemma's notation. Templates mix the three, even within one value."""
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if cursor.take("{"):
        return {_parse_key(cursor): _parse_literal(cursor, depth + 1) for _ in cursor.items("}")}
    for opening, closing in ("[]", "()"):
        if cursor.take(opening):
            return [_parse_literal(cursor, depth + 1) for _ in cursor.items(closing)]
    if (text := _parse_string(cursor)) is not None:
        return text
    if number := cursor.match(_NUMBER):
        return int(number[0]) if number[0].lstrip("+-").isdigit() else float(number[0])
    return _CONSTANTS[cursor.expect_match(_CONSTANT, "a value, such as a number or a string in quotes")[0]]


def _parse_key(cursor: Cursor) -> str:
    """Parse a dict's key, quoted or not, and the colon after it."""
    if (key := _parse_string(cursor)) is None:
        key = cursor.expect_match(_BARE_KEY, "a key")[0].rstrip()
    cursor.expect(":")
    return key


def _parse_string(cursor: Cursor) -> str | None:
    """Parse a quoted string, or return None if no quote comes next."""
    if cursor.take(_GEMMA_QUOTE):
        return cursor.until(_GEMMA_QUOTE)
    if not (cursor.sees('"') or cursor.sees("'")):
        return None
    if not (found := cursor.match(_STRING)):
        raise ValueError("a string is not closed")
    # JSON escapes a rare character as a surrogate pair, which a round trip through UTF-16 joins.
    return _ESCAPE.sub(_unescape, found[2]).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _unescape(escape: re.Match[str]) -> str:
    if len(escape[1]) > 1:  # a code point in hex
        return chr(int(escape[1][1:], 16))
    return _ESCAPED.get(escape[1], escape[0])


def _typed_argument(text: str, tools: Schemas, tool_name: str, key: str) -> Any:
    """Convert an argument's text to the type that the tool's schema gives it, as XML syntaxes write 7 and "7" alike.

    Text that fits no type stays text, so that the tool can say what is wrong with it.
    """
    functions = (_lookup(tool, "function") or tool for tool in tools)
    function = next((function for function in functions if _lookup(function, "name") == tool_name), None)
    allowed = _allowed_types(_lookup(function, "parameters", "properties", key))
    if allowed == {"string"}:
        return text
    cursor = Cursor(text)
    try:
        value = _parse_literal(cursor)
        cursor.expect_end()
    except ValueError:
        return text
    if isinstance(value, str) or ("string" in allowed and not allowed & _SCHEMA_TYPES[type(value)]):
        return text
    return value


def _allowed_types(schema: Any) -> set[str]:
    """Return the names of the JSON types that a parameter's schema allows."""
    allowed = {name for name in _as_list(_lookup(schema, "type")) if isinstance(name, str)}
    if _lookup(schema, "nullable"):
        allowed.add("null")
    if any(isinstance(choice, str) for choice in _as_list(_lookup(schema, "enum"))):
        allowed.add("string")
    alternatives = _as_list(_lookup(schema, "anyOf")) + _as_list(_lookup(schema, "oneOf"))
    return allowed.union(*map(_allowed_types, alternatives))


def _lookup(value: Any, *keys: str) -> Any:
    """Follow the keys through nested dicts, or return None where that fails, as an agent's schemas are unchecked."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


# Calls whose arguments are JSON

_deepseek_tag = "<｜tool▁{}｜>".format


def call_from_json(value: Any) -> Call:
    """Convert a JSON object such as {"name": ..., "arguments": {...}} to a Call, or raise ValueError."""
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError('write {"name": ..., "arguments": {...}}')
    arguments: Any = next((value[key] for key in ("arguments", "parameters", "args") if key in value), {})
    return _make_call(value["name"], arguments)


def _make_call(name: str, arguments: Any) -> Call:
    """Build a Call from arguments that are a dict, or a JSON string of one."""
    if isinstance(arguments, str):
        arguments = _parse_json(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments should be a JSON object")
    return Call(name, arguments)


def _parse_hermes(cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse a tool call written as `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""
    cursor.expect("<tool_call>")
    call = call_from_json(cursor.json())
    cursor.expect("</tool_call>")
    return [call]


def _parse_llama(cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse tool calls written as bare JSON objects, which have to reach to the end of the turn."""
    cursor.take("<|python_tag|>")
    calls: list[Call] = []
    while not calls or cursor.sees("{"):
        calls.append(call_from_json(cursor.json()))
        cursor.take(";")
    cursor.expect_end()
    return calls


def _parse_mistral(cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse the tool calls after `[TOOL_CALLS]`: a JSON list of calls, or one written as `name[ARGS]{...}`."""
    cursor.expect("[TOOL_CALLS]")
    if cursor.sees("["):
        if not (calls := cursor.json()):
            raise ValueError("the list of calls is empty")
        return list(map(call_from_json, calls))
    name = cursor.name()
    if cursor.take("[CALL_ID]"):
        cursor.name("the call's id")
    cursor.take("[ARGS]")
    return [_make_call(name, cursor.json())]


def _parse_deepseek(cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse a block of DeepSeek's tool calls, each a name and JSON arguments between special tokens."""
    cursor.expect(_deepseek_tag("calls▁begin"))
    calls: list[Call] = []
    while not calls or cursor.sees(_deepseek_tag("call▁begin")):
        cursor.expect(_deepseek_tag("call▁begin"))
        name = cursor.name()
        cursor.expect(_deepseek_tag("sep"))
        if not cursor.sees("{"):  # before V3.1, the call's type comes first and the arguments are in a code fence
            name = cursor.name()
            cursor.expect("```")
            cursor.take("json")
        calls.append(_make_call(name, cursor.json()))
        cursor.take("```")
        cursor.expect(_deepseek_tag("call▁end"))
    cursor.take(_deepseek_tag("calls▁end"))  # R1's template writes it only after several calls
    return calls


# Calls with a tag for each argument. They only look like XML: nothing in a value is escaped.

_INVOKE_PREFIX = r"(?:｜DSML｜ ?|\w{1,20}:)"
_INVOKE_BLOCK = r"(?:function_calls|tool_calls?|calls)"
_INVOKE_OPENING = re.compile(f"<({_INVOKE_PREFIX}){_INVOKE_BLOCK}>")
_INVOKE_ATTRIBUTES = re.compile(r'name="([^"]+)"(?:\s+string="(true|false)")?\s*>')


def _parse_qwen_xml(cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse a tool call written as `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`."""
    is_wrapped = cursor.take("<tool_call>")  # Qwen3-Coder often leaves it out
    cursor.expect("<function=")
    name, arguments = cursor.name(), {}
    cursor.expect(">")
    while cursor.take("<parameter="):
        key = cursor.until(">").strip()
        text = cursor.until("</parameter>").removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed_argument(text, tools, name, key)
    cursor.expect("</function>")
    if not cursor.take("</tool_call>") and is_wrapped:
        raise ValueError("expected </tool_call>")
    return [Call(name, arguments)]


def _parse_glm(cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse a tool call written as `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`."""
    cursor.expect("<tool_call>")
    name, arguments = cursor.name(), {}
    while cursor.take("<arg_key>"):
        key = cursor.until("</arg_key>").strip()
        cursor.expect("<arg_value>")
        arguments[key] = _typed_argument(cursor.until("</arg_value>"), tools, name, key)
    cursor.expect("</tool_call>")
    return [Call(name, arguments)]


def _parse_invoke(cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse tool calls written as `<P:calls><P:invoke name="f"><P:parameter name="a">1</P:parameter>...`.

    Each model family has its own prefix P.
    """
    opening = cursor.expect_match(_INVOKE_OPENING, "the tag that opens the calls")
    prefix = opening[1]
    calls: list[Call] = []
    while not calls or cursor.sees(f"<{prefix}invoke"):
        cursor.expect(f"<{prefix}invoke")
        name, arguments = cursor.expect_match(_INVOKE_ATTRIBUTES, 'name="..."')[1], {}
        while cursor.take(f"<{prefix}parameter"):
            key, is_string = cursor.expect_match(_INVOKE_ATTRIBUTES, 'name="..."').groups()
            text = cursor.until(f"</{prefix}parameter>")
            if is_string is None:
                arguments[key] = _typed_argument(text, tools, name, key)
            else:
                arguments[key] = text if is_string == "true" else _parse_json(text)
        cursor.expect(f"</{prefix}invoke>")
        calls.append(Call(name, arguments))
    cursor.expect("</" + opening[0][1:])
    return calls


# Calls that look like code. They are parsed and never run: every argument is a literal.

_KEYWORD = re.compile(r"[\w.$-]+(?=\s*=)")


def _parse_python(opening: str, closing: str, cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse tool calls written as `f(a=1)` between the two tags, either in a list or one to a line."""
    cursor.expect(opening)
    is_list = cursor.take("[")
    calls: list[Call] = []
    while not calls or not cursor.take("]" if is_list else closing):
        name = cursor.name(f"a call or {closing}") if calls else cursor.name()
        cursor.expect("(")
        arguments = {}
        for _ in cursor.items(")"):
            keyword = cursor.expect_match(_KEYWORD, "an argument as name=value")[0]
            cursor.expect("=")
            arguments[keyword] = _parse_literal(cursor)
        calls.append(Call(name, arguments))
        cursor.take(",")
    if is_list:
        cursor.expect(closing)
    return calls


def _parse_gemma(cursor: Cursor, tools: Schemas) -> list[Call]:
    """Parse a tool call written as `<|tool_call>call:f{a:1}<tool_call|>`."""
    cursor.expect("<|tool_call>")
    cursor.expect("call:")
    name = cursor.name()
    if not cursor.sees("{"):
        raise ValueError("expected {")
    arguments = _parse_literal(cursor)
    cursor.expect("<tool_call|>")
    return [Call(name, arguments)]


# Whole turns

BlockParser = Callable[[Cursor, Schemas], list[Call]]


class InlineParser:
    """A parser for turns in which tool calls and reasoning stand within the text. Calls inside reasoning do not count.

    `blocks` maps a regex for a call's markup to the function that parses from there. The regex matches closing tags
    too, so that a stray one is an error. `reasoning_tags` maps each native opening tag of reasoning to its closing tag.
    """

    def __init__(self, blocks: dict[str, BlockParser], reasoning_tags: dict[str, str] | None = None) -> None:
        self._blocks = {f"block{index}": block for index, block in enumerate(blocks.values())}
        self._closing_tags = {THINKING: END_THINKING} | (reasoning_tags or {})
        self._reasoning_end = literal_pattern(self._closing_tags.values())
        groups = dict(zip(self._blocks, blocks, strict=True))
        groups |= {"opening": literal_pattern(self._closing_tags).pattern, "closing": self._reasoning_end.pattern}
        self._markup = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in groups.items()), re.DOTALL)

    def __call__(self, text: str, tools: Schemas) -> ParsedTurn:
        pieces: list[str] = []  # of the content
        thoughts: list[str] = []
        calls: list[Call] = []
        piece_start = position = 0  # the text between the two is content that is not yet in `pieces`
        may_be_reasoning = True  # the prompt may have opened a reasoning block, which shows only when it closes
        while match := self._markup.search(text, position):
            if parse_block := self._blocks.get(match.lastgroup or ""):
                cursor = Cursor(text, match.start())
                try:
                    calls += parse_block(cursor, tools)
                except ValueError:
                    if not (may_be_reasoning and (reasoning_end := self._reasoning_end.search(text, match.start()))):
                        raise
                    match = reasoning_end  # the malformed call was only part of the reasoning
                else:
                    pieces.append(text[piece_start : match.start()])
                    piece_start = position = cursor.position
                    continue

            if match[0] in self._closing_tags:  # a reasoning block opens
                closing_tag, block_start, thought_start = self._closing_tags[match[0]], match.start(), match.end()
                if (thought_end := text.find(closing_tag, thought_start)) < 0:
                    thought_end = len(text)
            elif may_be_reasoning:  # the prompt's block closes, so everything before was reasoning
                closing_tag, block_start, thought_start, thought_end = match[0], 0, 0, match.start()
                pieces, calls, piece_start = [], [], 0
            else:  # a stray closing tag
                position = match.end()
                continue
            position, may_be_reasoning = thought_end + len(closing_tag), False
            if closing_tag != END_THINKING:  # only reasoning in a native format leaves the content
                pieces.append(text[piece_start:block_start])
                thoughts.append(text[thought_start:thought_end].strip())
                piece_start = position
        content = "".join(pieces) + text[piece_start:]
        return ParsedTurn(content.rstrip() if calls else content, "\n".join(filter(None, thoughts)), calls)


MessageParser = Callable[[str, str, Schemas], ParsedTurn]  # takes a message's header and its body

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_WITH_RECIPIENT = re.compile(r"(?:\A\s*|<\|channel\|>\w{0,20} )to=\S")


class ChannelParser:
    """A parser for turns that are a series of messages, each with a header that names its channel or recipient.

    `header_end` and `body_end` are regexes for the tokens that end those two parts of a message.
    """

    def __init__(self, header_end: str, body_end: str, parse_message: MessageParser) -> None:
        self._header_end, self._body_end = re.compile(header_end), re.compile(body_end)
        self._parse_message = parse_message

    def __call__(self, text: str, tools: Schemas) -> ParsedTurn:
        messages = [self._split_and_parse(message, tools) for message in self._body_end.split(text)]
        return ParsedTurn(
            "\n".join(message.content for message in messages if message.content),
            "\n".join(message.reasoning for message in messages if message.reasoning),
            [call for message in messages for call in message.calls],
        )

    def _split_and_parse(self, message: str, tools: Schemas) -> ParsedTurn:
        if found := self._header_end.search(message):
            return self._parse_message(message[: found.end()], message[found.end() :], tools)
        if _HEADER_WITH_RECIPIENT.search(message):
            raise ValueError("the message has a recipient and no body")
        return ParsedTurn(message)  # the model wrote no header


def _parse_harmony_message(header: str, body: str, tools: Schemas) -> ParsedTurn:
    """Parse one gpt-oss message as a tool call, reasoning or text. One addressed to a tool is a call on any channel."""
    if (recipient := _RECIPIENT.search(header)) and recipient[1] not in ("user", "assistant"):
        call = _make_call(recipient[1].removeprefix("functions."), _parse_json(body.strip() or "{}"))
        return ParsedTurn("", calls=[call])
    return ParsedTurn("", reasoning=body) if "<|channel|>analysis" in header else ParsedTurn(body)


def _parse_muse_message(header: str, body: str, tools: Schemas) -> ParsedTurn:
    """Parse one Muse message as reasoning, text or tool calls, according to its recipient."""
    recipient = found[1] if (found := _RECIPIENT.search(header)) else "user"
    if recipient == "self":
        return ParsedTurn("", reasoning=body)
    if recipient in ("user", "commentary"):
        return ParsedTurn(body)
    cursor = Cursor(body)
    calls = _parse_invoke(cursor, tools)
    cursor.expect_end()
    return ParsedTurn("", calls=calls)


def _parse_inkling_message(header: str, body: str, tools: Schemas) -> ParsedTurn:
    """Parse one Inkling message as a tool call, reasoning or text, according to its header's last token."""
    if header.endswith("<|content_invoke_tool_json|>"):
        return ParsedTurn("", calls=[call_from_json(_parse_json(body))])
    return ParsedTurn("", reasoning=body) if header.endswith("<|content_thinking|>") else ParsedTurn(body)


# The syntaxes

_HERMES: dict[str, BlockParser] = {"</?tool_call>": _parse_hermes}
_MISTRAL: dict[str, BlockParser] = {r"\[TOOL_CALLS\]": _parse_mistral}
# No tag marks Llama's call, so it has to be the whole answer, and to have the keys of a call.
_BARE_OBJECT = rf'(?:\A|(?<={END_THINKING}))\s*(?:<\|python_tag\|>\s*)?\{{\s*"(?:name|type)".{{0,300}}?"parameters"'
_LLAMA: dict[str, BlockParser] = {_BARE_OBJECT: _parse_llama}
_LFM_TAGS = "<|tool_call_start|>", "<|tool_call_end|>"
_OLMO_TAGS = "<function_calls>", "</function_calls>"

DEFAULT_SYNTAX = Syntax("default", InlineParser(_HERMES | _MISTRAL | _LLAMA))  # for a template that writes no calls
# A template gets the first of these that reads its own calls back.
SYNTAXES = (
    Syntax("hermes", InlineParser(_HERMES)),
    Syntax("qwen_xml", InlineParser({"</?tool_call>|<function=": _parse_qwen_xml})),
    Syntax("glm", InlineParser({"</?tool_call>": _parse_glm})),
    Syntax("llama_json", InlineParser(_LLAMA | {r"<\|python_tag\|>": _parse_llama}), extra_end_tokens=("<|eom_id|>",)),
    Syntax("mistral_calls", InlineParser(_MISTRAL, {"[THINK]": "[/THINK]"}), framing=("[THINK]", "[/THINK]")),
    Syntax("deepseek", InlineParser({"<｜tool▁calls?▁(?:begin|end)｜>": _parse_deepseek})),
    Syntax("olmo", InlineParser({"</?function_calls>": partial(_parse_python, *_OLMO_TAGS)})),
    Syntax("lfm", InlineParser({r"<\|tool_call_(?:start|end)\|>": partial(_parse_python, *_LFM_TAGS)})),
    Syntax(
        "gemma",
        InlineParser(
            {r"<\|tool_call>|<tool_call\|>": _parse_gemma},
            {"<|channel>thought": "<channel|>", "<|channel>": "<channel|>"},
        ),
        framing=("<|channel>", "<channel|>"),
        extra_end_tokens=("<|tool_response>",),
    ),
    Syntax(
        "harmony",
        ChannelParser(r"<\|message\|>", r"<\|end\|>|<\|start\|>assistant", _parse_harmony_message),
        framing=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        extra_end_tokens=("<|call|>",),
    ),
    Syntax(
        "muse",
        ChannelParser(r"<\|message\|>", r"<\|eom\|>|<\|start\|>assistant", _parse_muse_message),
        framing=("<|start|>", "<|message|>", "<|eom|>"),
    ),
    Syntax(
        "inkling",
        ChannelParser(
            r"<\|content_(?:text|thinking|invoke_tool_json)\|>",
            r"<\|end_message\|>|<\|message_model\|>",
            _parse_inkling_message,
        ),
        framing=("<|content_text|>", "<|content_thinking|>", "<|end_message|>", "<|message_model|>"),
    ),
    # This comes after Muse, whose channels hold the same tags.
    Syntax("invoke", InlineParser({f"</?{_INVOKE_PREFIX}(?:{_INVOKE_BLOCK}>|invoke)": _parse_invoke})),
)
