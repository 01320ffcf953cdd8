"""`data.chat_template` as another model's name."""

import shutil

import peft
import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import rlhf
from rlhf.models.chat_templates import apply_chat_template, names_a_model, read_chat_template
from rlhf.models.pretrained import open_pretrained
from tests.support.commands import run_command
from tests.support.models import END, VOCABULARY, WORDS, write_model
from tests.support.offline import offline_settings
from tests.support.runs import merge

TEMPLATE = (
    "{% for message in messages %}<|turn|> <{{ message.role }}> {{ message.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}<|turn|> <assistant> {% endif %}"
)
CHAT = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7 w8"}]
TURN, END_OF_TURN = VOCABULARY, VOCABULARY + 1


@pytest.fixture(scope="module")
def siblings(tmp_path_factory):
    """A base with spare rows, and a tokenizer whose template has two tokens more, of which one is its `eos_token`."""
    folder = tmp_path_factory.mktemp("siblings")
    base = write_model(folder / "base", template=None, vocab_size=VOCABULARY + 3)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "<|eot|>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "instruct")
    return base, folder / "instruct"


def borrowing(base, instruct, folder, **sections):
    keys = {"data": {"chat_template": str(instruct)}, "optimizer": {"name": "adamw", "lr": 0.03}}
    return offline_settings(base, folder, "sft", [{"messages": CHAT}] * 2, **merge(keys, sections))


@pytest.mark.integration
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_the_export_chats_in_transformers_with_the_siblings_tokens(siblings, tmp_path, lora):
    base, instruct = siblings
    run = rlhf.train(borrowing(base, instruct, tmp_path, model={"lora": lora}, train={"steps": 25}))
    assert run_command("export", run, tmp_path / "out")[0] == 0
    expected = AutoTokenizer.from_pretrained(instruct).apply_chat_template(CHAT)["input_ids"]
    assert {TURN, END_OF_TURN} < set(expected)
    for folder in (run / "model", tmp_path / "out", *([run / "model/adapter"] if lora else [])):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(CHAT)["input_ids"] == expected
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [END, END_OF_TURN]
    inputs = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(run / "model").generate(**inputs, max_new_tokens=9)
    assert output[0].tolist() == expected
    if lora:
        indices = peft.PeftConfig.from_pretrained(run / "model/adapter").trainable_token_indices
        assert {TURN, END_OF_TURN} <= set(indices["model.embed_tokens"])
        assert "<|eot|>" in yaml.safe_load((run / "config.yaml").read_text())["model"]["lora"]["train_tokens"]


@pytest.mark.integration
def test_a_resume_refuses_a_sibling_whose_template_has_changed(siblings, tmp_path):
    instruct = shutil.copytree(siblings[1], tmp_path / "instruct")
    for steps in (1, 2):
        rlhf.train(borrowing(siblings[0], instruct, tmp_path, train={"steps": steps}))
    (instruct / "chat_template.jinja").write_text("w9 " + TEMPLATE)
    with pytest.raises(rlhf.InputError, match=r"data\.chat_template"):
        rlhf.train(borrowing(siblings[0], instruct, tmp_path, train={"steps": 3}))


def test_special_tokens_without_a_spare_row_are_refused(siblings, tiny):
    with pytest.raises(rlhf.InputError, match=r"writes <\|turn\|> <\|eot\|>, which .* spare rows for 0"):
        apply_chat_template(open_pretrained(str(tiny()), "model.name"), str(siblings[1]))


def test_named_templates_are_chosen_as_in_transformers(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.chat_template = {"default": "\n{{ messages[0].content }}\n", "tool_use": "{{ tools|length }} messages\n"}
    tokenizer.save_pretrained(tmp_path)
    model = open_pretrained(str(tiny()), "model.name")
    apply_chat_template(model, str(tmp_path))
    for tools in (None, [{"type": "function", "function": {"name": WORDS[5]}}]):
        ours, theirs = (one.apply_chat_template(CHAT, tools, tokenize=False) for one in (model.tokenizer, tokenizer))
        assert ours == theirs


def test_a_mistyped_file_is_not_looked_for_on_the_hub(siblings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "templates").mkdir()
    assert names_a_model("Qwen/Qwen2.5-0.5B-Instruct")
    for setting in ("chat.jinja", "chatml", "templates/chatml", "tempaltes/chat.jinja", "a/chat.jinj", "/no/such"):
        with pytest.raises(rlhf.InputError, match="No such file"):
            read_chat_template(setting)
    with pytest.raises(rlhf.InputError, match="neither a file nor a model"):
        read_chat_template("templates")
    with pytest.raises(rlhf.InputError, match="a model without a chat template"):
        read_chat_template(str(siblings[0]))
