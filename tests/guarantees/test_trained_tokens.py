"""LoRA on a base whose end-of-turn token was never trained learns to stop. PEFT is the oracle of the update."""

import json
import shutil

import peft
import pytest
import torch
import yaml
from transformers import AutoTokenizer, GenerationConfig

import rlhf
from tests.support.commands import run_command
from tests.support.models import END, TEMPLATE, load, update_error, weights_of, write_model
from tests.support.runs import (
    BUDGET,
    TEMPERATURE,
    live_settings,
    make_rollouts,
    merge,
    read_rows,
    replay_settings,
    train_on_ranks,
    write_recipe,
    write_rows,
)

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TOOL, UNUSED = 4, 40
IDS, TOKENS = [END, 7, 20], ["w20", "<end>", "w7"]
KL, RATE = 0.5, 0.1


def with_rows(folder, spoil, tied=False):
    """A model in which `spoil` gives the end token's rows."""
    model = load(write_model(folder, tie_word_embeddings=tied)).float()
    for weight in {model.get_input_embeddings().weight, model.lm_head.weight}:
        weight.data[END] = spoil(weight.data)
    model.save_pretrained(folder)
    return folder


def sft_settings(base, folder, steps, **lora):
    turns = [[{"role": "user", "content": f"w{n}"}, {"role": "assistant", "content": "w30 w31"}] for n in range(5, 13)]
    return {
        "output_dir": str(folder / "run"),
        "model": {"name": str(base), "dtype": "float32", "lora": {"rank": 4, **lora}},
        "data": {"train": write_rows(folder / "chats.jsonl", [{"messages": messages} for messages in turns])},
        "algorithm": {"name": "sft"},
        "optimizer": {"lr": 0.03},
        "train": {"steps": steps, "batch_size": 8},
    }


def trained_tokens(run):
    return yaml.safe_load((run / "config.yaml").read_text())["model"]["lora"]["train_tokens"]


def test_by_default_it_learns_to_stop(tmp_path):
    base = with_rows(tmp_path / "base", lambda rows: rows[UNUSED])
    run = rlhf.train(sft_settings(base, tmp_path, 40))
    assert trained_tokens(run) == ["<end>"]
    answered = AutoTokenizer.from_pretrained(base)("<user> w6 <end> <assistant> w30 w31", return_tensors="pt").input_ids
    for model in (load(run / "model"), peft.PeftModel.from_pretrained(load(base), run / "model/adapter")):
        # A frozen row could never get more than half, as an unused token has the same one.
        assert model(answered).logits[0, -1].softmax(0)[END] > 0.9
    changed = (load(run / "model").lm_head.weight != load(base).lm_head.weight).any(1)
    assert changed.nonzero().flatten().tolist() == [END]


@pytest.mark.parametrize(
    ("spoil", "keys", "expected"),
    [
        (lambda rows: 0, {}, ["<end>"]),
        (lambda rows: rows.mean(0), {}, ["<end>"]),
        (lambda rows: rows[END], {}, None),
        (lambda rows: 0, {"train_tokens": []}, []),
    ],
    ids=["zero", "mean", "trained", "turned off"],
)
def test_the_default_is_the_templates_tokens_that_the_base_never_trained(tmp_path, spoil, keys, expected):
    run = rlhf.train(sft_settings(with_rows(tmp_path / "base", spoil, tied=True), tmp_path, 1, **keys))
    assert trained_tokens(run) == expected
    config = json.loads((run / "model/adapter/adapter_config.json").read_text())
    assert bool(config["trainable_token_indices"]) is bool(expected)


def test_a_chat_model_whose_fine_tuning_barely_moved_its_control_tokens_trains_none(tmp_path):
    base = write_model(tmp_path / "base", tie_word_embeddings=False)
    model = load(base).float()
    model.get_input_embeddings().weight.data[END:TOOL] *= 0.02  # they began at zero
    head = model.lm_head.weight.data
    head[END:TOOL] = head[UNUSED] + 0.08 * head[END:TOOL]
    model.save_pretrained(base)
    assert trained_tokens(rlhf.train(sft_settings(base, tmp_path, 1))) is None


@pytest.mark.parametrize("tied", [True, False])
def test_a_new_model_that_pads_with_its_end_token_trains_none(tmp_path, tied):
    base = write_model(tmp_path / "base", pad_token_id=END, tie_word_embeddings=tied)
    assert not load(base).get_input_embeddings().weight[END].any()
    assert trained_tokens(rlhf.train(sft_settings(base, tmp_path, 1))) is None


def test_role_tokens_that_were_just_added_are_trained(tmp_path):
    model = load(base := write_model(tmp_path / "base")).float()
    model.lm_head.weight.data[END + 1 : TOOL] = model.lm_head.weight.data.mean(0)
    model.save_pretrained(base)
    assert trained_tokens(rlhf.train(sft_settings(base, tmp_path, 1))) == ["<user>", "<assistant>"]


def test_an_end_token_that_a_new_template_brings_is_trained_and_goes_with_the_adapter(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    (tmp_path / "chat.jinja").write_text(TEMPLATE.replace("<end>", "<tool>"))
    run = rlhf.train(merge(sft_settings(base, tmp_path, 1), {"data": {"chat_template": str(tmp_path / "chat.jinja")}}))
    assert trained_tokens(run) == ["<tool>"]
    assert GenerationConfig.from_pretrained(run / "model/adapter").eos_token_id == [END, TOOL]


@pytest.mark.parametrize("token", ["<missing>", "w5 w6", ""])
def test_what_is_not_one_token_is_refused(tiny, tmp_path, token):
    recipe = write_recipe(tmp_path / "recipe.yaml", sft_settings(tiny(), tmp_path, 1, train_tokens=[token]))
    status, output = run_command("train", recipe)
    assert status == 2 and "model.lora.train_tokens" in output


def exact_case(base, folder, **train):
    """Two steps of Dr. GRPO with a KL term, whose second shows whether the reference has stayed the base."""
    folder.mkdir()
    kept = ("step", "group", "prompt_tokens", "response_tokens", "finish_reason", "reward")
    rows = [{key: row[key] for key in kept} for row in make_rollouts() if row["group"] == "g3"]
    settings = replay_settings(base, write_rows(folder / "rollouts.jsonl", rows), folder / "run")
    sections = {"algorithm": {"name": "dr_grpo", "kl_coef": KL}, "train": {"micro_batch_tokens": 32, **train}}
    return merge(settings, sections | {"model": {"lora": {"rank": 2, "train_tokens": TOKENS}}})


def assert_as_in_peft(settings):
    base, run = settings["model"]["name"], settings["output_dir"]
    reference, rows = load(base), read_rows(settings["rollout"]["replay_path"])
    still = merge(settings, {"output_dir": f"{run}-start", "optimizer": {"lr": 0}})
    first = rlhf.train(merge(still, {"train": {"steps": 1, "sequence_parallel": 1}})) / "model/adapter"
    model = peft.PeftModel.from_pretrained(load(base), first, is_trainable=True).eval()
    assert all(ids == IDS for ids in model.peft_config["default"].trainable_token_indices.values())

    def logprobs(model, row):
        prompt, response = row["prompt_tokens"], row["response_tokens"]
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        return (logits / TEMPERATURE).log_softmax(1)[range(len(response)), response]

    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)
    for step in (1, 2):
        group = [row for row in rows if row["step"] == step]
        mean = sum(row["reward"] for row in group) / len(group)
        for row in group:
            own = logprobs(model, row)
            gap = logprobs(reference, row).detach() - own
            loss = -(row["reward"] - mean) * own + KL * (gap.exp() - gap - 1)
            (loss.sum() / (len(group) * BUDGET)).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = model.merge_and_unload()
    assert update_error(base, expected, f"{run}/model") < 1e-3
    adapted = peft.PeftModel.from_pretrained(load(base), f"{run}/model/adapter").merge_and_unload()
    assert update_error(base, expected, adapted) < 1e-3


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("gemma2", True)])
def test_the_update_is_pefts(tiny, tmp_path, family, tied):
    settings = exact_case(tiny(family, tie_word_embeddings=tied), tmp_path / "case")
    rlhf.train(settings)
    assert_as_in_peft(settings)


@pytest.mark.slow
def test_the_update_is_pefts_on_two_ranks(tiny, tmp_path):
    layouts = [(True, {"zero_stage": 3}), (False, {"zero_stage": 3}), (True, {"zero_stage": 2, "sequence_parallel": 2})]
    cases = [
        exact_case(tiny(tie_word_embeddings=tied), tmp_path / str(number), **train)
        for number, (tied, train) in enumerate(layouts)
    ]
    train_on_ranks(2, [merge(cases[0], {"train": {"steps": 1}}), *cases], tmp_path)
    for settings in cases:
        assert_as_in_peft(settings)


@pytest.mark.parametrize(("tied", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_the_rows_reach_the_sampler_a_resume_an_export_and_the_next_run(tmp_path, tied, dtype):
    base = with_rows(tmp_path / "base", lambda rows: rows[UNUSED], tied)

    def train(model, output, steps, lr=0.05):
        settings = live_settings(model, tmp_path, output, optimizer={"lr": lr}, train={"steps": steps})
        return rlhf.train(merge(settings, {"model": {"lora": {}, "dtype": dtype}}))

    whole = train(base, "whole", 2)
    assert trained_tokens(whole) == ["<end>"]
    if dtype == "float32":
        assert read_rows(whole / "metrics.jsonl")[1]["max_seq_mult_prob_error"] < 1.001
    train(base, "resumed", 1)
    assert run_command("export", whole, tmp_path / "out")[0] == 0
    continued = train(whole / "model/adapter", "next", 1, lr=0)
    assert yaml.safe_load((continued / "config.yaml").read_text())["model"]["lora"]["reuse"] is True
    for folder in (train(base, "resumed", 2) / "model", tmp_path / "out"):
        assert weights_of(folder).equal(weights_of(whole / "model"))
    assert load(continued / "model").lm_head.weight.equal(load(whole / "model").lm_head.weight)
    assert (
        not load(whole / "model")
        .lm_head.weight[END]
        .equal(load(base).lm_head.weight[END].to(getattr(torch, dtype)).double())
    )
