"""Tool calls are read as each template writes them, on every template in TRL's package."""

import copy
import functools
import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.chat.calls import probe_call_format
from rlhf.chat.template import ChatFormat
from rlhf.config.data import OfflineDataConfig
from rlhf.runtime.errors import InputError
from tests.support.templates import TEMPLATES, tokenizer_for


def made_up(call, between="", opening="", closing="", reply="{{ m.content }}"):
    """Build a template that writes each tool call `c` with the Jinja snippet `call`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'tool' %}" + reply + "{% else %}"
        "{{ m.content }}{% endif %}{% if m.tool_calls %}" + opening + "{% for call in m.tool_calls %}"
        "{% set c = call.function %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + closing
        + "{% endif %}<|stop|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )  # fmt: skip


UNKNOWN = made_up("<act {{ c.name }}>{{ c.arguments | tojson }}</act>")
OWN = {
    "mistral_list": made_up(
        '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}, "id": "{{ call.id }}"}',
        between=", ",
        opening="[TOOL_CALLS] [",
        closing="]",
    ),
    "mistral_ids": made_up("[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ call.id }}[ARGS]{{ c.arguments | tojson }}"),
    "unquoted_arguments": made_up('<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.arguments }} }</tool_call>'),
    "no_calls": made_up(""),
}
# One template for each form
FORMS = [
    "qwen2_5", "qwen3_coder", "glm4moe", "llama3_1", "mistral_medium_3_5", "mistral_list", "deepseekv3",
    "deepseekv3_v5", "deepseekv4_1_flash", "gemma4", "gptoss", "olmo3_instruct", "lfm2_v2", "muse_spark", "inkling",
]  # fmt: skip
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ARGUMENTS = {"city": "San José, CR", "zip": "10101", "days": 3, "hot": False, "at": [1.5, {"x": None}]}
QUESTION = {"role": "user", "content": "Which?"}


def tools_for(arguments, name="look_up"):
    properties = {key: {"type": TYPES.get(type(value), "null"), "description": "-"} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return [{"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}]


TOOLS = tools_for(ARGUMENTS)


def chat_for(template, response_template=None):
    tokenizer = tokenizer_for(template + "{# <|assistant|> #}" * (template not in TEMPLATES.values()))
    tokenizer.response_template = response_template
    return ChatFormat(tokenizer, OfflineDataConfig())


def form_of(chat):
    return probe_call_format(chat, {chat.tokenizer.eos_token_id})


@functools.cache
def model(name):
    chat = chat_for((TEMPLATES | OWN)[name])
    return chat, form_of(chat)


def calling(*arguments, content=""):
    functions = ({"name": "look_up", "arguments": each} for each in arguments)
    calls = [{"type": "function", "id": f"a1b2c3d4{n}", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def reply(text, index=0):
    return {"role": "tool", "content": text, "tool_call_id": f"a1b2c3d4{index}"}


def arguments_of(message):
    assert all(call["function"]["name"] == "look_up" for call in message.get("tool_calls", ()))
    return [call["function"]["arguments"] for call in message.get("tool_calls", ())]


def sampled(chat, form, messages, tools=TOOLS):
    """Return the first answer as an engine would sample it: the text after the prompt, up to an end token."""
    texts = chat.render([QUESTION], True, tools), chat.render(form.for_template([QUESTION, *messages]), False, tools)
    prompt, whole = (chat.ids(text.partition(QUESTION["content"])[2]) for text in texts)
    turn = whole[next((index for index, token in enumerate(prompt) if token != whole[index]), len(prompt)) :]
    return chat.tokenizer.decode(turn[: next(index for index, token in enumerate(turn) if token in form.end_tokens)])


def read(name, text, tools=TOOLS):
    return model(name)[1].parse(text, tools)


@pytest.mark.parametrize("name", [name for name, text in (TEMPLATES | OWN).items() if re.search("tools|tool_c", text)])
def test_a_call_is_read_back_and_its_reply_is_shown(name):
    chat, form = model(name)
    made = [ARGUMENTS, {}][: form.max_calls]
    messages = [calling(*made), *(reply(f"Sunny {index}", index) for index in range(len(made)))]
    before = copy.deepcopy(messages)
    shaped = form.for_template([QUESTION, *messages])
    assert messages == before and len(shaped) == 1 + len(messages)
    if not form.adapter.writes_calls:
        assert not re.match(r"qwen(2_5(?!_vl)|3)|llama3_[12](?!_v2)|mistral_[lm]|glm|deepseekv4|gemma4|gptoss", name)
        assert arguments_of(form.parse(shaped[1]["content"], TOOLS)) == made
    else:
        message = form.parse(sampled(chat, form, messages), TOOLS)
        assert json.dumps(arguments_of(message), sort_keys=True) == json.dumps(made, sort_keys=True)
        assert not re.sub("</?think>", "", message["content"]).strip()
    if form.adapter.writes_calls or "Looks." in chat.render([QUESTION], True, TOOLS):
        assert all(message["content"] in chat.render(shaped, True, TOOLS) for message in messages[1:])


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("gptoss", "<|call|>"),
        ("glm4moe", "<|observation|>"),
        ("gemma4", "<|tool_response>"),
        ("llama3_1", "<|eom_id|> <|eot_id|>"),
        ("olmo3_instruct", "</s> <|im_end|>"),
        ("no_calls", ""),
    ],
)
def test_the_tokens_that_end_a_call(name, ends):
    chat, form = model(name)
    assert form.end_tokens == set(chat.tokenizer.convert_tokens_to_ids(ends.split()))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (UNKNOWN, "cannot be read: '<act probe"),
        (made_up('<tool_call>{"name": "{{ c.name }}"}</tool_call>'), "cannot be read"),
        (made_up("<tool_call>{{ c | tojson }}</tool_call>", reply=""), "leaves out or refuses a tool's reply"),
    ],
)
def test_a_template_is_refused(template, cause):
    with pytest.raises(InputError, match=f"{cause}.*data.chat_template"):
        form_of(chat_for(template))


def test_a_model_with_no_template_has_the_default_forms():
    chat = chat_for("")
    chat.tokenizer.chat_template = None
    assert arguments_of(form_of(chat).parse('[TOOL_CALLS][{"name": "look_up"}]', [])) == [{}]


def response_template(opening, closing, function):
    transform = {"type": "function", "function": function}
    calls = {"open_pattern": opening, "close": closing, "repeats": True, "content": "json", "transform": transform}
    fields = {"tool_calls": calls, "thinking": {"open": "<hm>", "close": "</hm>"}, "content": {"close": "<|stop|>"}}
    return {"start_anchor": "<|assistant|>", "fields": fields}


def test_a_response_template_reads_a_form_that_we_do_not_know():
    schema = response_template(r"<act (?P<name>\w+)>", "</act>", {"name": "{name}", "arguments": "{content}"})
    form = form_of(chat := chat_for(UNKNOWN, schema))
    assert arguments_of(form.parse(sampled(chat, form, [calling(ARGUMENTS, {})]), TOOLS)) == [ARGUMENTS, {}]
    message = form.parse("<think><act no>{}</act></think><hm>Why</hm>So<act look_up>{}</act>", TOOLS)
    assert arguments_of(message) == [{}] and message["reasoning_content"] == "Why"
    assert message["content"] == "<think><act no>{}</act></think>So"
    assert form.parse(" Plain\n", TOOLS) == {"role": "assistant", "content": " Plain\n"}
    with pytest.raises(ValueError):
        form.parse("<act look_up>{oops</act>", TOOLS)


def test_a_response_template_comes_first_unless_it_misreads_the_template():
    template, call = made_up("<tool_call>{{ c | tojson }}</tool_call>"), '{"name": "look_up"}</tool_call>'
    form = form_of(chat_for(template, response_template("<(tool_)?call>", "</tool_call>", "{content}")))
    assert arguments_of(form.parse(f"<call>{call}", TOOLS)) == [{}]
    with pytest.raises(ValueError, match="not valid JSON"):
        form.parse("<tool_call>{oops}</tool_call>", TOOLS)
    form = form_of(chat_for(template, response_template("<tool_call>", "</tool_call>", {"name": "wrong"})))
    assert arguments_of(form.parse(f"<tool_call>{call}", TOOLS)) == [{}]


JSON = '{"name": "look_up", "arguments": {"days": 1}}'
HERMES = f"<tool_call>{JSON}</tool_call>"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "content", "reasoning"),
    [
        ("no_calls", f"Let me see.\n{HERMES}", "Let me see.", None),
        ("no_calls", f"[TOOL_CALLS] [{JSON}]", "", None),
        ("no_calls", '<|python_tag|>{"name": "look_up", "parameters": {"days": 1}}', "", None),
        ("qwen2_5", '<tool_call>{"name": "look_up", "arguments": "{\\"days\\": 1}"}</tool_call>', "", None),
        ("qwen2_5", f"<think>{HERMES}</think>A{HERMES}B", f"<think>{HERMES}</think>AB", None),
        ("qwen2_5", f"{HERMES} or <tool_call></think>{HERMES}", f"{HERMES} or <tool_call></think>", None),
        ("qwen3_coder", "<function=look_up><parameter=days>1</parameter></function>\n</tool_call>", "", None),
        ("llama3_1", '</think> {"type": "function", "name": "look_up", "parameters": {"days": 1}}', "</think>", None),
        ("mistral_medium_3_5", '[THINK][TOOL_CALLS][/THINK]So[TOOL_CALLS]look_up{"days": 1}', "So", "[TOOL_CALLS]"),
        ("olmo3_instruct", "<function_calls>[look_up( days = 1, )]</function_calls>", "", None),
        ("gemma4", "<|channel>thought\nHm\n<channel|>So<|tool_call>call:look_up{days: 1}<tool_call|>", "So", "Hm"),
        ("gemma4", 'Hm<channel|><|tool_call>call:look_up{"days":1}<tool_call|>', "", "Hm"),
        ("gptoss", ' to=functions.look_up<|channel|>commentary json<|message|>{"days": 1}', "", None),
        (
            "gptoss",
            f"<|channel|>analysis<|message|>Hm to=x{NEXT}<|channel|>commentary<|message|>So{NEXT}"
            '<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{"days": 1}',
            "So",
            "Hm to=x",
        ),
        ("gptoss", '<|channel|>analysis to=functions.look_up code<|message|>{"days": 1}', "", None),
    ],
)  # fmt: skip
def test_what_models_sample(name, text, content, reasoning):
    message = read(name, text)
    assert arguments_of(message) == [{"days": 1}]
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>final<|message|>Four"),
        ("gemma4", "<|channel>thought\nHm<channel|>Four"),
        ("muse_spark", " to=self<|message|>Hm<|eom|><|start|>assistant to=user<|message|>Four"),
        ("inkling", "<|content_thinking|>Hm<|end_message|><|message_model|><|content_text|>Four<|end_message|>"),
    ],
)
def test_reasoning_leaves_an_answer_without_calls(name, text):
    assert read(name, text) == {"role": "assistant", "content": "Four", "reasoning_content": "Hm"}


@pytest.mark.parametrize("name", [*FORMS, "no_calls"])
def test_text_without_a_call_is_unchanged(name):
    for text in ("", " Four\n", '{"name": "Ann"}', f"<think>{HERMES}", f"{HERMES}</think>\nf(a=1) "):
        assert read(name, text) == {"role": "assistant", "content": text}


def test_an_argument_may_hold_markup():
    arguments = {"city": "</think></tool_call><think>"}
    call = json.dumps({"name": "look_up", "arguments": arguments})
    assert arguments_of(read("qwen2_5", f"<tool_call>{call}</tool_call>")) == [arguments]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\n  null\n\n", "  null\n"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "seven", "seven"),
        ({"$ref": "#/$defs/Place"}, "{'a': (1, True)}", {"a": [1, True]}),
        (None, "007", "007"),
        (True, "1.5", 1.5),
    ],
)
def test_the_schema_types_an_argument(schema, text, value):
    tools = [{"function": {"name": "look_up", "parameters": {"properties": {"a": schema}}}}]
    text = f"<tool_call><function=look_up><parameter=a>{text}</parameter></function></tool_call>"
    assert arguments_of(read("qwen3_coder", text, tools)) == [{"a": value}]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("no_calls", f"<tool_call>{JSON}", "expected </tool_call>"),
        ("no_calls", f"{JSON}</tool_call>", "expected <tool_call>"),
        ("no_calls", "<tool_call>[1]</tool_call>", "write"),
        ("no_calls", "[TOOL_CALLS] []", "empty"),
        ("no_calls", "[TOOL_CALLS]" + "[" * 10**5, "too deeply"),
        ("no_calls", HERMES * 17, "limit is 16"),
        ("qwen2_5", HERMES.replace("1", "[" * 40 + "]" * 40), "too deeply"),
        ("qwen2_5", HERMES.replace("1", "NaN"), "not finite"),
        ("qwen2_5", HERMES.replace("1", '"\\ud800"'), "half of a character"),
        ("qwen3_coder", HERMES, "expected <function="),
        ("llama3_1", '{"name": "f", "parameters": {}}; ' * 2, "limit is 1"),
        ("olmo3_instruct", "<function_calls>f(a=open('x'))</function_calls>", "expected a value"),
        ("olmo3_instruct", "<function_calls>f(1)</function_calls>", "name=value"),
        ("gemma4", "<|tool_call>call:f{a:" + "[" * 10**5, "too deeply"),
        ("gptoss", "<|channel|>commentary to=functions.f {}", "no body"),
    ],
    ids=lambda value: value[:30],
)
def test_markup_that_is_no_call(name, text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read(name, text)


@pytest.mark.parametrize("name", [*FORMS, "no_calls"])
def test_the_reply_to_a_turn_that_could_not_be_read_is_shown(name):
    chat, form = model(name)
    broken = {"role": "assistant", "content": "<|channel|>analysis<|message|>Hm <tool_call>{"}
    assert "Not valid" in chat.render(form.for_template([QUESTION, broken, reply("Not valid")]), True, TOOLS)


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_reasoning_and_text_stand_before_the_call(name):
    chat, form = model(name)
    turn = calling({"city": "Lima"}, content="Said") | {"reasoning_content": "Pondered"}
    text = chat.render(form.for_template([QUESTION, turn, reply("Sunny")]), True, TOOLS)
    assert re.search("Pondered.*Said.*Lima.*Sunny", text, re.DOTALL)


@pytest.mark.parametrize("name", ["qwen3", "deepseekv4_1_flash", "nemotron_3_nano", "glm5"])
@pytest.mark.parametrize("opening", ["<think>", ""])
def test_thinking_is_rendered_once(name, opening):
    chat, form = model(name)
    text = chat.render(form.for_template([QUESTION, calling({}, content=f"{opening}Hm</think>So")]), False, TOOLS)
    assert re.findall("</?think>|Hm|So", text.partition("Which?")[2]) == ["<think>", "Hm", "</think>", "So"]


def test_a_reply_gets_the_name_of_its_call():
    turn = calling({}, {})
    turn["tool_calls"][1]["function"]["name"] = "second"
    shaped = model("qwen2_5")[1].for_template([turn, reply("b", 1), reply("a", 0)])
    assert [message["name"] for message in shaped[1:]] == ["second", "look_up"]


KEYS = st.sampled_from(["a", "b_2", "Name", "from"])
TEXTS = st.text(st.sampled_from("a1 \n\t\"'\\,:(){}[]=>é😀"), max_size=8) | st.sampled_from(["null", "True", "[1]"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=25)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_arguments_come_back(arguments):
    tools = tools_for(arguments)
    for name in FORMS:
        chat, form = model(name)
        message = form.parse(sampled(chat, form, [calling(arguments), reply("Sunny")], tools), tools)
        assert json.dumps(arguments_of(message), sort_keys=True) == json.dumps([arguments], sort_keys=True), name


@functools.cache
def pieces(name):
    chat, form = model(name)
    text = sampled(chat, form, [calling(ARGUMENTS, content="So") | {"reasoning_content": "Hm"}, reply("Sunny")])
    return re.findall(r"<[^<>]+>|\[[A-Z_/]+\]|\w+|.", text, re.DOTALL)


STRAY = st.sampled_from(["", "<think>", "</think>", "\ud800", "\\", '"', "[", "1e999"]) | st.text(max_size=3)


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), STRAY), min_size=1, max_size=4))
def test_any_text_gives_a_message_or_a_value_error(edits):
    for name in FORMS:
        text = list(pieces(name))
        for place, length, piece in edits:
            text[place % len(text) : place % len(text) + length] = [piece]
        for reader in (name, "no_calls"):
            try:
                message = read(reader, "".join(text))
            except ValueError as error:
                assert len(str(error)) < 100
            else:
                assert isinstance(message["content"], str)
                json.dumps(message.get("tool_calls"), allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize("name", FORMS)
def test_a_model_that_repeats_itself_is_read_in_linear_time(name):
    parts, started = pieces(name), time.process_time()
    texts = [
        "".join(parts[:index]) + filler * (50_000 // len(filler))
        for index in (0, len(parts) // 8, len(parts) // 2)
        for filler in (" ", "a", parts[index], "".join(parts[: index + 1]) + "</think>")
    ]
    for text in texts:
        try:
            read(name, text)
        except ValueError:
            continue
    assert time.process_time() - started < 3  # a quadratic reader takes longer on any one of them
