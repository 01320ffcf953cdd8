"""Training starts from the model that PEFT loads, and `model/adapter` on its base is `model/`."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf
from tests.support.commands import run_command
from tests.support.models import VOCABULARY, load
from tests.support.runs import live_settings, merge, read_rows, write_recipe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LAYERS = ["q_proj", "up_proj"]
# `tied` and `size` are the base's; the rest is PEFT's.
KINDS = {
    "tied head": {"target_modules": [*LAYERS, "lm_head"]},
    "tied embedding": {"target_modules": [*LAYERS, "embed_tokens"]},
    "both, kept tied": {"target_modules": [*LAYERS, "embed_tokens", "lm_head"], "ensure_weight_tying": True},
    "modules to save": {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    "added tokens": {"size": VOCABULARY + 2, "modules_to_save": ["embed_tokens", "lm_head"]},
    "added rows": {"size": VOCABULARY + 2, "tied": False, "trainable_token_indices": [VOCABULARY, VOCABULARY + 1]},
    "token rows": {"trainable_token_indices": [7, 3], "alpha_pattern": {"q_proj": 9}},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora", "use_rslora": True, "rank_pattern": {"up_proj": 5}},
    "dora": {"use_dora": True},
}
NO_SUM = {"dora"}  # LoRA on top of it is no PEFT adapter of the bare base


def bare(base, size=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return model


def write_adapter(base, folder, size=None, **keys):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **{"target_modules": LAYERS} | keys)
    model = peft.get_peft_model(bare(base, size), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if size:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens([f"<new{number}>" for number in range(VOCABULARY, size)], special_tokens=True)
        tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def logprobs(model, tokens=None):
    tokens = tokens or range(len(model.get_input_embeddings().weight))
    return model.eval()(torch.tensor([list(tokens)])).logits[0].double().log_softmax(1)


def assert_same(one, other):
    torch.testing.assert_close(logprobs(one), logprobs(other), rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_starts_from_pefts_model_and_exports_an_adapter_of_the_bare_base(tiny, tmp_path, kind):
    keys = dict(KINDS[kind])
    base, size = tiny(tie_word_embeddings=keys.pop("tied", True)), keys.get("size")
    adapter = write_adapter(base, tmp_path / "adapter", **keys)
    start = peft.PeftModel.from_pretrained(bare(base, size), adapter)
    settings = live_settings(adapter, tmp_path, train={"steps": 1}, log={"rollouts": "all"})
    run = rlhf.train(merge(settings, {"model": {"lora": {"rank": 2, "train_tokens": ["w9"]}}}))

    assert read_rows(run / "metrics.jsonl")[0]["max_seq_mult_prob_error"] < 1.001
    for row in read_rows(run / "rollouts.jsonl")[:3]:
        prompt, response = row["prompt_tokens"], row["response_tokens"]
        expected = logprobs(start, prompt + response)[len(prompt) - 1 : -1][range(len(response)), response]
        assert row["sampler_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)

    trained = load(run / "model")
    assert (logprobs(trained) - logprobs(start)).abs().max() > 0.01
    has_head = "lm_head.weight" in load_file(run / "model/model.safetensors")
    assert json.loads((run / "model/config.json").read_text())["tie_word_embeddings"] is not has_head
    assert len(AutoTokenizer.from_pretrained(run / "model")) == (size or VOCABULARY)
    assert (run / "model/adapter").exists() is (kind not in NO_SUM)
    if kind not in NO_SUM:
        assert_same(peft.PeftModel.from_pretrained(bare(base, size), run / "model/adapter"), trained)
    assert run_command("export", run, tmp_path / "again")[0] == 0
    assert_same(load(tmp_path / "again"), trained)
    assert run_command("export", adapter, tmp_path / "merged")[0] == 0
    assert_same(load(tmp_path / "merged"), start)


@pytest.mark.parametrize("kind", ["tied head", "added tokens"])
def test_all_weights_train_from_it_and_the_reference_is_the_same_model(tiny, tmp_path, kind):
    adapter = write_adapter(tiny(), tmp_path / "adapter", **KINDS[kind])
    settings = live_settings(adapter, tmp_path, optimizer={"lr": 0}, algorithm={"kl_coef": 0.1}, train={"steps": 1})
    run, start = rlhf.train(settings), peft.PeftModel.from_pretrained(bare(tiny(), KINDS[kind].get("size")), adapter)
    assert read_rows(run / "metrics.jsonl")[0]["kl"] < 1e-9
    shutil.rmtree(adapter)
    assert run_command("export", run, tmp_path / "again")[0] == 0
    for folder in (run / "model", tmp_path / "again"):
        assert_same(load(folder), start)


def test_an_adapter_of_a_folder_that_holds_an_older_one_applies_to_its_bare_weights(tiny, tmp_path):
    both = write_adapter(tiny(), shutil.copytree(tiny(), tmp_path / "both"))
    run = rlhf.train(merge(live_settings(both, tmp_path, train={"steps": 1}), {"model": {"lora": {"rank": 2}}}))
    assert run_command("export", run / "model/adapter", tmp_path / "merged")[0] == 0
    assert_same(load(tmp_path / "merged"), load(run / "model"))


def refusal(adapter, folder):
    status, output = run_command("train", write_recipe(folder / "recipe.yaml", live_settings(adapter, folder)))
    assert status == 2 and "Traceback" not in output
    return output


@pytest.mark.parametrize(
    "keys",
    [{"init_lora_weights": "pissa_niter_4"}, {"init_lora_weights": "corda"}, {"layer_replication": [[0, 2], [0, 1]]}],
    ids=str,
)
def test_an_adapter_whose_model_cannot_be_rebuilt_is_refused(tiny, tmp_path, keys):
    path = write_adapter(tiny(), tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    assert "cannot be merged" in refusal(path.parent, tmp_path)


def test_added_tokens_whose_rows_were_not_saved_are_refused(tiny, tmp_path):
    adapter = write_adapter(tiny(tie_word_embeddings=False), tmp_path / "adapter", size=VOCABULARY + 2)
    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file({n: t.clone() for n, t in tensors.items() if "lm_head" not in n}, adapter / "adapter_model.safetensors")
    assert "does not store their rows" in refusal(adapter, tmp_path)
