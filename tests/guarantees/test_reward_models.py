"""A served reward model gives the scores of a plain forward pass over the whole conversation."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.commands import run_command
from tests.support.models import END, TEMPLATE, write_model
from tests.support.runs import write_recipe, write_rows
from tests.support.servers import reward_server, score

pytestmark = pytest.mark.integration

LIMIT = 4400
RESPONSES = ["w5", "w6 w7 w8 w9 w10", "w11 w11"]
NO_SYSTEM = "{{ raise_exception('System role not supported') if messages[0].role == 'system' }}" + TEMPLATE
OPENRLHF = {  # the head's name, and what its config adds
    "current": ("score", {"value_head_prefix": "score", "normalize_reward": False, "mean": 0.5, "std": 2.0}),
    "normalized": ("value_head", {"normalize_reward": True, "mean": 0.5, "std": 2.0}),
    "renamed": ("reward_head", {"value_head_prefix": "reward_head"}),
}


def last_logit(model, folder, text):
    with torch.no_grad():
        return model.eval()(**AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")).logits.item()


def chat(response, prompt="w20 w21"):
    return f"<user> {prompt} <end> <assistant> {response} <end>"


def served(server, name):
    results = score(server, name, *({"prompt": "w20 w21", "response": text} for text in RESPONSES))
    return [result["reward"] for result in results]


def write_openrlhf(folder, head, settings):
    write_model(folder, pad_token_id=END)
    weights = load_file(folder / "model.safetensors") | {f"{head}.weight": torch.randn(1, 27)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["RewardModel"]} | settings
    (folder / "config.json").write_text(json.dumps(config))


def train_with_lora(base, output):
    pairs = [{"prompt": f"w{20 + index}", "chosen": "w5 w6", "rejected": f"w{7 + index}"} for index in range(4)]
    settings = {
        "output_dir": str(output),
        "model": {"name": str(base), "dtype": "float32", "lora": {"rank": 2}},
        "algorithm": {"name": "reward_model"},
        "data": {"train": write_rows(output.with_suffix(".jsonl"), pairs)},
        "optimizer": {"lr": 0.05},
        "train": {"steps": 3, "batch_size": 4},
    }
    status, said = run_command("train", write_recipe(output.with_suffix(".yaml"), settings))
    assert status == 0, said


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reward_models")


@pytest.fixture(scope="module")
def classifier(folder):
    """Its template has no system role, and its tokenizer states a lower limit than the model has."""
    small = {"num_hidden_layers": 1, "num_attention_heads": 3, "max_position_embeddings": LIMIT}
    write_model(folder / "long", template=NO_SYSTEM, pad_token_id=0, **small)
    model = AutoModelForSequenceClassification.from_pretrained(folder / "long", num_labels=1)
    model.save_pretrained(folder / "long")
    AutoTokenizer.from_pretrained(folder / "long", model_max_length=4096).save_pretrained(folder / "long")
    return model


@pytest.fixture(scope="module")
def adapted(folder):
    base = AutoModelForSequenceClassification.from_pretrained(write_model(folder / "base"), num_labels=1)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
    model.save_pretrained(folder / "peft")
    return model


@pytest.fixture(scope="module")
def server(folder, classifier, adapted):
    for name, layout in OPENRLHF.items():
        write_openrlhf(folder / name, *layout)
    train_with_lora(folder / "base", folder / "ours")
    train_with_lora(write_model(folder / "bare", template=None), folder / "ours_bare")
    models = {name: folder / name for name in ("long", "peft", *OPENRLHF)}
    models |= {name: folder / name / "model" / "adapter" for name in ("ours", "ours_bare")}
    options = [f"{name}.{option}" for name, path in models.items() for option in (f"model={path}", "device=cpu")]
    with reward_server(",".join(f"{name}=reward_model" for name in models), *options) as url:
        yield url


@pytest.mark.parametrize("name", OPENRLHF)
def test_openrlhf_s_head_reads_the_end_token(name, server, folder):
    backbone, tokenizer = AutoModel.from_pretrained(folder / name).eval(), AutoTokenizer.from_pretrained(folder / name)
    head = load_file(folder / name / "model.safetensors")[f"{OPENRLHF[name][0]}.weight"][0]
    states = [backbone(**tokenizer(chat(text), return_tensors="pt")).last_hidden_state[0, -1] for text in RESPONSES]
    expected = [(state @ head).item() for state in states]
    if name == "normalized":
        expected = [(value - 0.5) / 2 for value in expected]
    assert served(server, name) == pytest.approx(expected, abs=1e-4)


def test_a_peft_folder_scores_as_the_model_that_was_saved(server, folder, adapted):
    expected = [last_logit(adapted, folder / "base", chat(text)) for text in RESPONSES]
    assert served(server, "peft") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["ours", "ours_bare"])
def test_our_adapter_scores_as_the_merged_model(name, server, folder):
    path = folder / name / "model"
    merged, tokenizer = AutoModelForSequenceClassification.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    chats = [[{"role": "user", "content": "w20 w21"}, {"role": "assistant", "content": text}] for text in RESPONSES]
    expected = [last_logit(merged, path, text) for text in tokenizer.apply_chat_template(chats, tokenize=False)]
    assert max(expected) - min(expected) > 0.01
    assert served(server, name) == pytest.approx(expected, abs=1e-4)


def test_a_text_is_read_whole_up_to_the_model_s_own_limit_and_never_cut(server, folder, classifier):
    fits, over = "w9 " * (LIMIT - 6), "w9 " * (LIMIT - 5)
    items = [{"prompt": "w20 w21", "response": text} for text in (fits, over)]
    whole, too_long, bad_row = score(server, "long", *items, {"prompt": "w9 " * LIMIT, "response": "w5"})
    assert whole["reward"] == pytest.approx(last_logit(classifier, folder / "long", chat(fits)), abs=1e-4)
    assert (too_long["reward"], too_long["caused_by_response"]) == (None, True)
    assert bad_row["status"] == "invalid_reference" and str(LIMIT) in bad_row["detail"]


def test_the_system_prompt_is_read_even_by_a_template_without_that_role(server, folder, classifier, adapted):
    prompt = [{"role": "system", "content": "w30"}, {"role": "user", "content": "w20 w21"}]
    [joined], [own] = (score(server, name, {"prompt": prompt, "response": "w5"}) for name in ("long", "peft"))
    expected = last_logit(classifier, folder / "long", chat("w5", "w30 w20 w21"))
    assert joined["reward"] == pytest.approx(expected, abs=1e-4)
    expected = last_logit(adapted, folder / "base", "<system> w30 <end> " + chat("w5"))
    assert own["reward"] == pytest.approx(expected, abs=1e-4)
