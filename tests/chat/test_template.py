"""ChatFormat probes a template only when asked, only once, and again for a row's own template arguments."""

from unittest.mock import patch

import numpy as np
import pytest

from reward_server import protocol
from rlhf.chat.codec import ChatCodec
from rlhf.chat.reasoning import END_THINKING, THINKING
from rlhf.chat.rendering import PROBE_TOOL, TemplateFailure
from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig
from rlhf.types import Prompt
from tests.support.templates import TEMPLATES, tokenizer_for


def chat_for(template, stops=("</s>",)):
    tokenizer = tokenizer_for(template)
    return ChatFormat(tokenizer, DataConfig(), stop_tokens=tokenizer.convert_tokens_to_ids(list(stops)))


def answers_of(chat):
    return chat.turns, chat.stop_tokens, chat.reasoning, chat.reasoning_field, chat.call_format


def test_a_template_is_probed_on_first_use_and_never_again():
    tokenizer = tokenizer_for(TEMPLATES["qwen3"])
    with patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
        chat = ChatFormat(tokenizer, DataConfig())
        assert not render.called
        answers = answers_of(chat)
        assert all(answers) and render.called
        render.reset_mock()
        assert answers_of(chat) == answers_of(chat.for_row("Be brief.", {})) == answers
        row = Prompt(content="Hi", token_ids=np.int32([1]), template_kwargs={"enable_thinking": False})
        assert ChatCodec(chat).for_prompt(row).stop_tokens([PROBE_TOOL])
        assert not render.called


@pytest.mark.parametrize("recipe_probes_first", [False, True])
def test_a_rows_template_arguments_decide_where_its_reasoning_goes(recipe_probes_first):
    chat = chat_for("{% for m in messages %}{{ m.thinking if deep }}{{ m.content }}</s>{% endfor %}")
    if recipe_probes_first:
        assert not chat.has_reasoning
    message = {"role": "assistant", "content": "4", "reasoning_content": "Hm"}
    assert chat.for_row(None, {"deep": True}).with_own_reasoning(message) == message | {"thinking": "Hm"}
    assert chat.with_own_reasoning(message) == message


@pytest.mark.parametrize(("stops", "missing"), [(["</s>"], "<|im_end|>"), (["</s>", "<|im_end|>"], None)])
def test_sampling_stops_at_the_templates_end_of_turn(stops, missing):
    chat = chat_for(TEMPLATES["qwen2_5"], stops)
    assert chat.missing_stop_token == missing
    assert chat.stop_tokens == set(chat.tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"]))


def test_without_a_template_sampling_stops_at_the_models_own_tokens():
    chat = chat_for("")
    assert not chat.has_turns and chat.stop_tokens == {chat.tokenizer.eos_token_id}


def test_a_message_that_is_dropped_only_beside_tools_is_noticed():
    chat = chat_for("{% for m in messages if m.role != 'system' or not tools %}{{ m.content }}</s>{% endfor %}")
    messages = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Hi"}]
    chat.require_messages_shown(messages, None)
    with pytest.raises(TemplateFailure, match="leaves out a message of the system"):
        chat.require_messages_shown(messages, [PROBE_TOOL])


def test_the_reward_service_expects_our_think_tags():
    assert [protocol.THINKING, protocol.END_THINKING] == [THINKING, END_THINKING]
