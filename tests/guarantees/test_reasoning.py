"""Reasoning is no part of the answer, in whatever form a model marks it. Each model knows its turns by heart."""

import re

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import rlhf
from tests.support.commands import run_command
from tests.support.runs import read_rows, write_recipe, write_rows

FIVE, FOUR = r"\boxed{5}", r"\boxed{4}"
CALL = '<tool_call>{"name":"note","arguments":{}}</tool_call>'
NEXT = "<|end|> <|start|> assistant"
# What a model writes before its reasoning, after it, and before its answer; and what its prompt ends with.
FORMS = {
    "think": ("<think>", "</think>", "", ""),
    "opened_think": ("<think>", "</think>", "", "<think>"),
    "gpt_oss": ("<|channel|> analysis <|message|>", NEXT, "<|channel|> final <|message|>", ""),
    "gemma4": ("<|channel> thought", "<channel|>", "", ""),
    "magistral": ("[THINK]", "[/THINK]", "", ""),
    "opened_seed": ("<seed:think>", "</seed:think>", "", "<seed:think>"),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", ""),
    "unheard_of": ("<|open|> ponder <|sep|>", "<|close|> ponder <|sep|>", "<|open|> say <|sep|>", ""),
}
# The templates of these show nothing of their reasoning, so only the tokenizer does.
SILENT_TEMPLATES = ("magistral", "cohere")


def turns_of(form):
    """By the prompt. Spaces part the tokens, and are not in the text."""
    opening, closing, header, prompt_end = FORMS[form]
    opening = "" if prompt_end else opening
    imitation = closing.replace("<", "< ").replace("[", "[ ")
    return {
        "right": f"{opening} {FOUR} {closing} {header} {FIVE}",
        "thought": f"{opening} {FIVE} {closing} {header} Bye.",
        "unfinished": f"{opening} Hm {FIVE}",
        "imitated": f"{opening} Hm {imitation} {FIVE}",
        "spelled": f"{opening} Hm </ think> {FIVE}",
        "pondered": f"{opening} {CALL} {closing} {header} Bye.",
        "uncalled": f"{opening} {CALL}",
    }


def write_reciter(folder, form):
    opening, closing, header, prompt_end = (text.replace(" ", "") for text in FORMS[form])
    reasoning = opening + "{{ m.reasoning_content }}" + closing if form not in SILENT_TEMPLATES else ""
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}<|{{ m.role }}|>"
        f"{{% if m.reasoning_content %}}{reasoning}{{% endif %}}{{% if m.role == 'assistant' %}}{header}{{% endif %}}"
        "{{ m.content }}<|stop|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|assistant|>{prompt_end}{{% endif %}}"
    )
    turns = turns_of(form)
    marks = re.findall(r"<\S+>|\[\S+\]", " ".join(FORMS[form]))
    specials = ["<unk>", "<|stop|>", "<|user|>", "<|assistant|>", *marks]
    words = list(dict.fromkeys([*specials, "note", *turns, *" ".join(turns.values()).split()]))
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    core.add_special_tokens(specials)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|stop|>", chat_template=template)
    tokenizer.save_pretrained(folder)

    texts = [
        f"{tool} <|user|> {prompt} <|stop|> <|assistant|> {prompt_end} {turn} <|stop|>".split()
        for prompt, turn in turns.items()
        for tool in ("", "note")
    ]
    longest = max(map(len, texts))
    labels = torch.tensor([[*map(words.index, text), *[-100] * (longest - len(text))] for text in texts])
    tokens = labels.clamp(min=0)
    for row, text in zip(labels, texts, strict=True):
        row[: text.index("<|assistant|>") + 1] = -100
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), bos_token_id=None, eos_token_id=1, **sizes))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(1000):
        output = model(tokens, labels=labels)
        if (
            (output.logits[:, :-1].softmax(-1).gather(2, tokens[:, 1:, None])[..., 0] > 0.8) | (labels[:, 1:] < 0)
        ).all():
            return model.save_pretrained(folder)
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
    raise AssertionError("the model did not learn its turns")


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    """`answer(form, **sections)` evaluates that form's model, and returns its logged responses by their prompt."""
    folders = {}

    def evaluate(form, rewards=(), **rollout):
        if form not in folders:
            write_reciter(folders.setdefault(form, tmp_path_factory.mktemp(form)), form)
        folder = tmp_path_factory.mktemp("eval")
        rows = write_rows(folder / "rows.jsonl", [{"prompt": prompt, "answer": "5"} for prompt in turns_of(form)])
        settings = {
            "output_dir": str(folder / "run"),
            "model": {"name": str(folders[form]), "dtype": "float32"},
            "data": {"eval": rows},
            "eval": {"samples_per_prompt": 0},
            "rewards": list(rewards),
            "rollout": {"engine": "local", "max_new_tokens": 20, **rollout},
        }
        status, output = run_command("eval", write_recipe(folder / "recipe.yaml", settings))
        assert status == 0, output
        return {row["prompt"]: row for row in read_rows(folder / "run/eval_samples.jsonl")}

    return evaluate


def paid(rows):
    return [prompt for prompt, row in rows.items() if row["reward"]]


class Quiz:
    def reset(self, prompt):
        pass

    def step(self, message):
        return rlhf.Reply(done=True, reward=float(FIVE in message.split("</think>")[-1]))


def note() -> str:
    """Takes a note."""
    return "Noted."


def agent(prompt, base_url):
    import httpx

    request = {"messages": [{"role": "user", "content": prompt.content}]}
    reply = httpx.post(f"{base_url}/chat/completions", json=request, verify=False, timeout=60)
    return float(FIVE in reply.json()["choices"][0]["message"]["content"].split("</think>")[-1])


def after_reasoning(completions, **_):
    return [float(chat[-1]["content"].split("</think>")[-1] == FIVE) for chat in completions]


@pytest.mark.parametrize("form", FORMS)
def test_an_environment_a_function_and_the_log_get_reasoning_in_think_tags(answer, form):
    rows = answer(form, [{"function": f"{__name__}:after_reasoning"}], environment={"factory": f"{__name__}:Quiz"})
    opening = "" if FORMS[form][3] else "<think>"
    assert rows["right"]["response"] == f"{opening}{FOUR}</think>{FIVE}"
    assert rows["thought"]["response"] == f"{opening}{FIVE}</think>Bye."
    assert rows["unfinished"]["response"] == f"{opening}Hm{FIVE}"
    assert paid(rows) == ["right"] and rows["right"]["reward"] == 2


@pytest.mark.integration
@pytest.mark.parametrize("form", ["gpt_oss", "gemma4", "opened_seed"])
def test_a_verifier_grades_only_the_answer(answer, form):
    assert paid(answer(form, [{"verifier": "math"}])) == ["right"]


@pytest.mark.parametrize("form", ["opened_think", "gpt_oss", "cohere"])
def test_an_agent_gets_no_reasoning_for_an_answer(answer, form):
    assert paid(answer(form, environment={"agent": f"{__name__}:agent"})) == ["right"]


@pytest.mark.parametrize("form", ["opened_think", "opened_seed", "magistral", "unheard_of"])
def test_a_call_within_reasoning_is_not_made(answer, form):
    rewards = [{"function": "tests.support.rewards:counts_calls"}]
    rows = answer(form, rewards, environment={"tools": [f"{__name__}:note"]})
    assert [message["role"] for row in rows.values() for message in row["messages"]] == ["assistant"] * len(rows)
    assert rows["uncalled"]["messages"][0]["content"] == ""
