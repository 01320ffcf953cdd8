"""Load balance and its loss, against one plain pass for each sample."""

import pytest
import torch

import rlhf
from tests.support.models import load, update_error
from tests.support.oracle import sampled
from tests.support.runs import make_rollouts, merge, read_rows, replay_settings, train, train_on_ranks, write_rows

COEF = 0.5
# Flat rewards, so that the balancing loss is all that moves the weights.
ROWS = [row | {"reward": 1.0, "mask_sample": False} for row in make_rollouts(steps=1, shared=True)]
ACTIVATIONS = {"qwen3_moe": lambda x: x.softmax(1), "glm4_moe": torch.sigmoid, "gemma4_text": lambda x: x}


def settings_of(model, folder, output="run", **train):
    keys = {"algorithm": {"router_balance_coef": COEF}, "train": {"steps": 1, **train}}
    return replay_settings(model, write_rows(folder / "rollouts.jsonl", ROWS), folder / output, **keys)


def expected_of(folder, family):
    """The model after the update, and the metrics."""
    model, seen, metrics = load(folder), {}, {}
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Router"):
            seen[layer := int(name.split(".")[2])] = []
            module.register_forward_hook(lambda _, __, out, to=seen[layer]: to.append((out[0][places], out[2][places])))
    for row in ROWS:
        places = [len(row["prompt_tokens"]) - 1 + index for index in sampled(row)]
        model(torch.tensor([row["prompt_tokens"] + row["response_tokens"]]))
    loss = 0
    for layer, outputs in seen.items():
        scores, chosen = map(torch.cat, zip(*outputs, strict=True))
        weights = ACTIVATIONS[family](scores)
        shares = chosen.flatten().bincount(minlength=scores.shape[1]) / chosen.numel()
        loss += COEF * len(shares) * (shares * (weights / weights.sum(1, keepdim=True)).mean(0)).sum() / len(seen)
        metrics[f"experts/imbalance/{layer}"] = (shares.max() * len(shares)).item()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model, metrics | {
        "experts/imbalance": max(metrics.values()),
        "loss/balance": loss.item(),
        "loss": loss.item(),
    }


def assert_as_expected(settings, family):
    model, metrics = expected_of(settings["model"]["name"], family)
    (row,) = read_rows(f"{settings['output_dir']}/metrics.jsonl")
    assert {name: row[name] for name in metrics} == pytest.approx(metrics, rel=1e-5)
    assert update_error(settings["model"]["name"], model, f"{settings['output_dir']}/model") < 1e-3


@pytest.mark.parametrize(
    ("family", "tokens", "recomputed"), [("qwen3_moe", 4096, False), ("glm4_moe", 40, True), ("gemma4_text", 90, False)]
)
def test_the_balancing_loss_is_of_the_whole_step(tiny, tmp_path, family, tokens, recomputed):
    train(
        settings := settings_of(tiny(family), tmp_path, micro_batch_tokens=tokens, activation_checkpointing=recomputed)
    )
    assert_as_expected(settings, family)


@pytest.mark.integration
def test_the_balancing_loss_is_right_on_two_ranks_where_most_experts_get_no_token(tiny, tmp_path):
    model = tiny("qwen3_moe", num_experts=256)
    recipes = [settings_of(model, tmp_path, f"sp{n}", sequence_parallel=n, micro_batch_tokens=60) for n in (1, 2)]
    train_on_ranks(2, recipes, tmp_path)
    for settings in recipes:
        assert_as_expected(settings, "qwen3_moe")
        assert read_rows(f"{settings['output_dir']}/metrics.jsonl")[0]["experts/idle"] > 0.2


def test_the_balancing_loss_is_off_by_default_and_the_balance_is_still_logged(tiny, tmp_path):
    rollouts = write_rows(tmp_path / "rollouts.jsonl", make_rollouts(steps=1))
    (row,) = train(replay_settings(tiny("glm4_moe"), rollouts, tmp_path / "run", train={"steps": 1}))
    assert [name for name in row if "balance" in name] == ["experts/imbalance", "experts/imbalance/1"]


def test_a_dense_model_refuses_what_is_for_experts(tiny, tmp_path):
    with pytest.raises(rlhf.InputError, match=r"router_balance_coef=0\.5 has no effect"):
        train(settings_of(tiny(), tmp_path))
    keys = {"model": {"lora": {"target_modules": ["experts"]}}, "algorithm": {"router_balance_coef": 0}}
    with pytest.raises(rlhf.InputError, match="this llama model has none"):
        train(merge(settings_of(tiny(), tmp_path), keys))
