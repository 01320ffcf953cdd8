"""The forms that we read. A template gets the first that reads its own calls back."""

from functools import partial

from reward_server.protocol import END_THINKING
from rlhf.chat.calls import channels, code_calls, json_calls, xml_calls
from rlhf.chat.calls.channels import Channels
from rlhf.chat.calls.inline import Block, Inline
from rlhf.chat.calls.reading import Syntax

_HERMES: dict[str, Block] = {"</?tool_call>": json_calls.hermes}
_MISTRAL: dict[str, Block] = {r"\[TOOL_CALLS\]": json_calls.after_marker}
# Nothing marks Llama's call, so it has to be the whole answer, and to have the keys of one.
_BARE_OBJECT = rf'(?:\A|(?<={END_THINKING}))\s*(?:<\|python_tag\|>\s*)?\{{\s*"(?:name|type)".{{0,300}}?"parameters"'
_LLAMA: dict[str, Block] = {_BARE_OBJECT: json_calls.bare_object}
_LFM = "<|tool_call_start|>", "<|tool_call_end|>"
_OLMO = "<function_calls>", "</function_calls>"

# For a template that writes no calls.
DEFAULT = Syntax("default", Inline(_HERMES | _MISTRAL | _LLAMA))
SYNTAXES = (
    Syntax("hermes", Inline(_HERMES)),
    Syntax("qwen_xml", Inline({"</?tool_call>|<function=": xml_calls.qwen})),
    Syntax("glm", Inline({"</?tool_call>": xml_calls.glm})),
    Syntax("llama_json", Inline(_LLAMA | {r"<\|python_tag\|>": json_calls.bare_object}), also_ends=("<|eom_id|>",)),
    Syntax("mistral_marker", Inline(_MISTRAL, {"[THINK]": "[/THINK]"}), frame=("[THINK]", "[/THINK]")),
    Syntax("deepseek", Inline({"<｜tool▁calls?▁(?:begin|end)｜>": json_calls.deepseek})),
    Syntax("olmo", Inline({"</?function_calls>": partial(code_calls.python, *_OLMO)})),
    Syntax("lfm", Inline({r"<\|tool_call_(?:start|end)\|>": partial(code_calls.python, *_LFM)})),
    Syntax(
        "gemma",
        Inline(
            {r"<\|tool_call>|<tool_call\|>": code_calls.gemma},
            {"<|channel>thought": "<channel|>", "<|channel>": "<channel|>"},
        ),
        frame=("<|channel>", "<channel|>"),
        also_ends=("<|tool_response>",),
    ),
    Syntax(
        "harmony",
        Channels(r"<\|message\|>", r"<\|end\|>|<\|start\|>assistant", channels.harmony),
        frame=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        also_ends=("<|call|>",),
    ),
    Syntax(
        "muse",
        Channels(r"<\|message\|>", r"<\|eom\|>|<\|start\|>assistant", channels.muse),
        frame=("<|start|>", "<|message|>", "<|eom|>"),
    ),
    Syntax(
        "inkling",
        Channels(
            r"<\|content_(?:text|thinking|invoke_tool_json)\|>",
            r"<\|end_message\|>|<\|message_model\|>",
            channels.inkling,
        ),
        frame=("<|content_text|>", "<|content_thinking|>", "<|end_message|>", "<|message_model|>"),
    ),
    # After Muse, whose channels hold these tags.
    Syntax("invoke", Inline({f"</?{xml_calls.PREFIX}(?:{xml_calls.CALLS}>|invoke)": xml_calls.invocations})),
)
