"""What a run does around its updates, and how one stage's output is the next one's input."""

import asyncio
import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

import rlhf
from reward_server.protocol import Item
from reward_server.verifiers.reward_model import RewardModel
from rlhf.cli import main
from rlhf.runs.export import export
from rlhf.trainer.client import Model
from rlhf.trainer.snapshot import open_snapshot
from tests.support.models import END, WORDS, load, weights_of
from tests.support.offline import export_error, load_classifier, make_pairs, offline_settings, tokens_of
from tests.support.runs import ROOT, live_settings, merge, read_rows, train, write_recipe, write_rows

pytestmark = pytest.mark.integration

ADAMW = {"name": "adamw", "lr": 0.01}


def stored(run):
    return (run / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize(("method", "lora"), [("sft", None), ("reward_model", {"rank": 2}), ("sigmoid", None)])
def test_it_resumes_bit_for_bit(tiny, tmp_path, method, lora):
    def run(output, **train_keys):
        keys = {"model": {"lora": lora}, "optimizer": ADAMW, "data": {"shuffle": True}, "train": train_keys}
        return [row["loss"] for row in train(offline_settings(tiny(), tmp_path, method, output=output, **keys))]

    whole = run("whole", epochs=3)
    assert len(whole) == 6 and run("parts", steps=3) == whole[:3] and run("parts", epochs=3) == whole
    assert stored(tmp_path / "parts") == stored(tmp_path / "whole")
    with pytest.raises(rlhf.InputError, match="already trained 3"):
        run("parts", epochs=2)
    with pytest.raises(rlhf.InputError, match="finished run with other settings"):
        run("parts", epochs=3, batch_size=2)
    export(tmp_path / "parts", tmp_path / "copy/model")
    assert stored(tmp_path / "copy") == stored(tmp_path / "whole")


def test_no_rows_reference_is_computed_twice_and_a_pairs_prompt_once(tiny, tmp_path, monkeypatch):
    asked, predict = [], Model.predict

    def counting_predict(model, sequences, **keywords):
        asked.append(len(sequences))
        return predict(model, sequences, **keywords)

    monkeypatch.setattr(Model, "predict", counting_predict)
    held_out = write_rows(tmp_path / "held_out.jsonl", make_pairs(3, seed=1))
    keys = {"data": {"eval": held_out, "shuffle": True}, "eval": {"every": 1}}
    for epochs in (1.5, 3):
        metrics = train(offline_settings(tiny(), tmp_path, "hinge", train={"epochs": epochs}, **keys))
    assert sum(asked) == 2 * (7 + 3)
    prompts = sum(len(tokens_of(row["prompt"])[0]) for row in make_pairs())
    assert sum(row["tokens/unshared"] - row["tokens/computed"] for row in metrics[:2]) >= prompts


def test_a_long_row_is_dropped_and_counted_as_if_it_were_not_there(tiny, tmp_path):
    rows, long = make_pairs(8), {"messages": [{"role": role, "content": "w5 " * 99} for role in ("user", "assistant")]}
    clean = train(offline_settings(tiny(), tmp_path / "clean", "sft", rows))
    mixed = [long, *rows[:3], long, long, *rows[3:], long]
    metrics = train(offline_settings(tiny(), tmp_path / "mixed", "sft", mixed, data={"max_tokens": 100}))
    assert [row["loss"] for row in metrics] == [row["loss"] for row in clean]
    assert [(row["num_overlong_rows"], row["epoch"]) for row in metrics] == [(3, 7 / 12), (1, 1)]
    with pytest.raises(rlhf.InputError, match="every row is over the limit of 3 tokens"):
        train(offline_settings(tiny(), tmp_path / "none", "sft", data={"max_tokens": 3}))


def test_the_schedule_spans_the_epochs(tiny, tmp_path):
    keys = {"optimizer": {"lr": 0.04, "schedule": "linear"}, "train": {"epochs": 2}}
    metrics = train(offline_settings(tiny(), tmp_path, "sft", **keys))
    assert [row["lr"] for row in metrics] == pytest.approx([0.04, 0.03, 0.02, 0.01])


def test_dpo_learns_under_lora(tiny, tmp_path):
    keys = {"model": {"lora": {"rank": 4}}, "optimizer": ADAMW, "train": {"epochs": 4, "batch_size": 8}}
    metrics = train(offline_settings(tiny(), tmp_path, "hinge", **keys))
    assert metrics[0]["loss"] == pytest.approx(1) and metrics[-1]["loss"] < 0.3 and metrics[-1]["accuracy"] == 1
    page = (ROOT / "docs/reference/metrics.md").read_text()
    assert [name for name in metrics[0] if f"`{name}`" not in page] == []


def served(model, items):
    async def score():
        await (verifier := RewardModel(model=str(model))).start()
        results = await verifier.score(items)
        await verifier.close()
        return [result.reward for result in results]

    return asyncio.run(score())


@pytest.mark.parametrize("pad", ["<end>", "<tool>", None])
@pytest.mark.parametrize("is_chat", [True, False])
def test_a_reward_model_scores_the_same_in_the_trainer_in_transformers_and_in_the_verifier(
    tiny, tmp_path, pad, is_chat
):
    load(tiny()).float().save_pretrained(base := tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.pad_token, tokenizer.chat_template = pad, tokenizer.chat_template if is_chat else None
    tokenizer.save_pretrained(base)
    rows = [{"prompt": f"w{5 + index} w9", "chosen": " w7" * (1 + index), "rejected": " w8"} for index in range(4)]
    settings = offline_settings(base, tmp_path, "reward_model", rows, train={"steps": 2})
    train(merge(settings, {"data": {"eval": settings["data"]["train"]}}))
    logged = read_rows(tmp_path / "run/eval.jsonl")[-1]["sets"]["eval"]["reward/chosen"]

    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert model.config.pad_token_id == tokenizer.pad_token_id is not None
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["chosen"]}] for r in rows]
    scores = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]
    assert abs(logged) > 0.01 and scores.mean().item() == pytest.approx(logged, abs=1e-5)
    items = [Item(prompt=row["prompt"], response=row["chosen"]) for row in rows]
    assert served(tmp_path / "run/model", items) == pytest.approx(scores.tolist(), abs=1e-5)


def test_a_reward_model_starts_from_an_sft_adapter_and_peft_reads_its_own(tiny, tmp_path):
    adapted = get_peft_model(load(tiny()).float(), LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    adapted.save_pretrained(tmp_path / "sft")
    keys = {"model": {"lora": {"rank": 2}}, "optimizer": ADAMW}
    train(settings := offline_settings(tmp_path / "sft", tmp_path, "reward_model", **keys))
    merged = PeftModel.from_pretrained(load_classifier(tiny()), tmp_path / "run/model/adapter").merge_and_unload()
    assert export_error(merge(settings, {"model": {"name": tiny()}}), merged) < 1e-4


def test_the_stages_join(tiny, tmp_path, capsys):
    train(offline_settings(tiny(), tmp_path / "sft", "sft"))
    policy, scorer = tmp_path / "sft/run/model", tmp_path / "rm/run/model"
    train(
        live_settings(
            policy, tmp_path, "rl", rollout={"samples_per_prompt": 16, "max_new_tokens": 20}, train={"steps": 2}
        )
    )
    log = {"train": str(tmp_path / "rl/rollouts.jsonl")}
    assert train(offline_settings(policy, tmp_path / "best", "sft", data=log))[0]["tokens/response"] > 0
    train(offline_settings(policy, tmp_path / "rm", "reward_model", data=log, train={"steps": 3}))
    keys = {"name": "ppo", "critic_model": str(scorer), "critic_lr": 0}
    train(live_settings(policy, tmp_path, "ppo", algorithm=keys, train={"steps": 1}))
    head = open_snapshot(tmp_path / "ppo/checkpoints/step-000001/critic")["weight/lm_head.weight"]
    assert head.get_tensor("weight/lm_head.weight").equal(load_classifier(scorer).score.weight.float())
    with pytest.raises(rlhf.InputError, match="is a classifier"):
        train(offline_settings(scorer, tmp_path / "wrong", "sft"))


def test_a_base_model_is_given_a_template_and_learns_to_stop(tiny, tmp_path):
    base = tmp_path / "base"
    load(tiny()).float().save_pretrained(base)
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.chat_template = None
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})  # the template's end of turn, and no stop token
    tokenizer.save_pretrained(base)
    rows = [{"messages": [*row["prompt"][-1:], {"role": "assistant", "content": "w7 w8"}]} for row in make_pairs(16)]
    settings = offline_settings(base, tmp_path, "sft", rows, optimizer=ADAMW, train={"epochs": 6})
    with pytest.raises(rlhf.InputError, match=r"line 1: a chat needs a chat template.*data\.chat_template"):
        train(settings)
    template = AutoTokenizer.from_pretrained(tiny()).chat_template.replace("<end>", "<tool>")
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf" + template.encode() + b"\r\n")
    train(merge(settings, {"data": {"chat_template": str(tmp_path / "chat.jinja")}}))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert GenerationConfig.from_pretrained(tmp_path / "run/model").eos_token_id == [END, WORDS.index("<tool>")]
    prompt = tokenizer.apply_chat_template(rows[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    said = load(tmp_path / "run/model").generate(input_ids=prompt["input_ids"], max_new_tokens=9)[0]
    assert tokenizer.decode(said[prompt["input_ids"].shape[1] :]) == "w7 w8 <tool>"


def test_evaluation_alone_gives_the_runs_last_figures(tiny, tmp_path):
    settings = offline_settings(tiny(), tmp_path, "ipo", data={"eval": str(tmp_path / "rows.jsonl")})
    train(settings)
    settings = merge(settings, {"model": {"name": str(tmp_path / "run/model")}, "output_dir": str(tmp_path / "eval")})
    with pytest.raises(rlhf.InputError, match="reference_model"):
        rlhf.evaluate(rlhf.load_recipe(settings))
    results = rlhf.evaluate(rlhf.load_recipe(settings, [f"algorithm.reference_model={tiny()}"]))
    assert json.loads(json.dumps(results)) == read_rows(tmp_path / "run/eval.jsonl")[-1]["sets"]


def test_in_bfloat16_it_trains(tiny, tmp_path):
    metrics = train(offline_settings(tiny(), tmp_path, "sigmoid", model={"dtype": "bfloat16"}))
    assert metrics[0]["margin"] == 0 and not torch.equal(weights_of(tiny()), weights_of(tmp_path / "run/model"))


def test_check_shows_the_trained_tokens_and_the_memory(tiny, tmp_path, capsys):
    row = {"prompt": "w5 \x1b[2J", "chosen": "w6", "rejected": "w7 w8"}

    def shown(settings, *flags):
        assert main(["check", write_recipe(tmp_path / "recipe.yaml", settings), *flags]) == 0
        return capsys.readouterr().out

    text = shown(offline_settings(tiny(), tmp_path, "hinge", [row, row]), "--show", "1")
    assert text.count("line 1") == 2 and "line 2" not in text and "rejected: 8 tokens, 3 trained" in text
    assert "<user> w5 <unk> <end> <assistant>⟦ w7 w8 <end>⟧" in text
    text = shown(offline_settings(tiny(), tmp_path, "reward_model", [row]), "--show", "3", "--memory")
    assert "<assistant> w7⟦ w8⟧" in text and "An estimate" in text and "local engine" not in text
    assert "<user> w5 w20 <end> <assistant>⟦…⟧" in shown(live_settings(tiny(), tmp_path), "--show", "1")
    plain = live_settings(tiny(), tmp_path, data={"chat_template": "none"})
    assert "\nw5 w20⟦…⟧" in shown(plain, "--show", "1")
