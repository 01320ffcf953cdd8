"""Each method's update and figures are the formula's, and TRL's."""

import os
from unittest import mock

import pytest
from datasets import Dataset
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

import rlhf
from tests.support.families import FAMILIES
from tests.support.models import TEMPLATE, load
from tests.support.offline import (
    BATCH,
    LR,
    METHODS,
    export_error,
    load_classifier,
    make_pairs,
    offline_settings,
    oracle,
)
from tests.support.runs import merge, read_rows, train, train_on_ranks
from tests.support.small_zero import shrink_thresholds

pytestmark = pytest.mark.integration

ROWS = make_pairs()
THREE = ["sft", "reward_model", "sigmoid"]


@pytest.fixture(autouse=True)
def zero_releases_and_prefetches(monkeypatch):
    shrink_thresholds(monkeypatch.setattr)


def evaluated(model, folder, method, **train):
    settings = offline_settings(model, folder, method, train={"epochs": 2, "micro_batch_tokens": 40} | train)
    return merge(settings, {"data": {"eval": settings["data"]["train"]}})


def assert_exact(settings, tolerance=1e-4):
    model, expected = oracle(settings, ROWS, epochs=2)
    assert export_error(settings, model) < tolerance
    logged = read_rows(f"{settings['output_dir']}/metrics.jsonl")
    logged.append(read_rows(f"{settings['output_dir']}/eval.jsonl")[-1]["sets"]["eval"])
    expected[0].pop("accuracy", None)  # all are ties, but for rounding
    for row, figures in zip(logged, expected, strict=True):
        assert {name: row[name] for name in figures} == pytest.approx(figures, abs=5 * tolerance, rel=5 * tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_one_rank(tiny, tmp_path, method):
    metrics = train(settings := evaluated(tiny(), tmp_path, method))
    assert_exact(settings)
    assert [(row["epoch"], row["num_rows"]) for row in metrics] == [(4 / 7, 4), (1, 3), (11 / 7, 4), (2, 3)]


@pytest.mark.parametrize(
    ("ranks", "shards"), [(2, 2), *(pytest.param(*one, marks=pytest.mark.slow) for one in ((2, 1), (4, 2)))]
)
def test_under_the_launcher(tiny, tmp_path, ranks, shards):
    keys = {"sequence_parallel": shards, "offload": "all" if shards > 1 else "none"}
    recipes = [evaluated(tiny(), tmp_path / method, method, **keys) for method in THREE]
    train_on_ranks(ranks, recipes, tmp_path)
    for settings in recipes:
        assert_exact(settings)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        pytest.param(family, method, marks=() if family in ("qwen3_moe", "qwen3_5") else pytest.mark.slow)
        for family in FAMILIES
        for method in THREE
    ],
)
def test_families(tiny, tmp_path, monkeypatch, family, method):
    # For Qwen3.5, transformers would build that model's own tokenizer over the toy vocabulary.
    monkeypatch.setattr("rlhf.models.pretrained.AutoTokenizer", PreTrainedTokenizerFast)
    settings = evaluated(tiny(family), tmp_path, method)
    if method == "reward_model" and family not in CLASSIFIERS:
        with pytest.raises(rlhf.InputError, match=f"{family} model, which has no sequence classifier"):
            train(settings)
    else:
        train(settings)
        assert_exact(settings, 2e-3)


@pytest.mark.parametrize("method", [*THREE, "hinge", "ipo"])
def test_trl_gives_the_same_update(tiny, tmp_path, request, method):
    import trl

    # With nothing after the end-of-turn token and one turn to train, both train the same tokens.
    model = tiny(template=TEMPLATE.replace("<end> ", "<end>"), attention_dropout=0.0)
    rows = [row | {"chosen": row["chosen"][:1]} for row in make_pairs(BATCH)]
    if method == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    settings = offline_settings(model, tmp_path, method, rows, train={"epochs": 3})
    kind, keys = {
        "sft": ("SFT", {}),
        "reward_model": ("Reward", {"center_rewards_coefficient": 0.1}),
    }.get(method, ("DPO", {"beta": METHODS[method].get("beta"), "loss_type": [method]}))
    if method == "sigmoid":  # TRL reads these two otherwise
        settings["algorithm"] = settings["algorithm"] | {"label_smoothing": 0, "sft_coef": 0}
    train(settings)

    # Accelerate sets a launcher's variables, which the commands of later tests would inherit.
    (environment := mock.patch.dict(os.environ)).start()
    request.addfinalizer(environment.stop)
    config = getattr(trl, f"{kind}Config")(
        output_dir=str(tmp_path / "trl"), use_cpu=True, bf16=False, optim="sgd", max_grad_norm=0, learning_rate=LR,
        lr_scheduler_type="constant", per_device_train_batch_size=BATCH, num_train_epochs=3, report_to="none",
        save_strategy="no", disable_tqdm=True, **keys,
    )  # fmt: skip
    theirs = (load_classifier if method == "reward_model" else load)(model).float()
    more = {"ref_model": load(model).float()} if kind == "DPO" else {}
    getattr(trl, f"{kind}Trainer")(
        theirs,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
        **more,
    ).train()
    assert export_error(settings, theirs.double()) < 1e-4
