"""The loops in examples/loops give the updates of their methods."""

import random
import runpy
import sys
from statistics import fmean

import pytest
import torch

import rlhf
from tests.support.models import END, load, update_error, weights_of
from tests.support.own_loop import plain_outputs, policy_settings
from tests.support.runs import ROOT, live_settings, merge, read_rows, train, write_recipe, write_rows

LOOPS = ROOT / "examples/loops"
SGD = {"optimizer": {"name": "sgd", "lr": 0.1, "max_grad_norm": None}}


def some_unscored(completions, **_):
    return [None if len(text) % 7 == 0 else text.count("1") for text in completions]


@pytest.mark.integration
def test_grpo_samples_and_updates_as_rlhf_train_does(tiny, tmp_path):
    rewards = [{"function": f"{__file__}:some_unscored"}]
    settings = merge(live_settings(tiny(), tmp_path, train={"steps": 3}, rewards=rewards), SGD)
    train(settings)
    logged = read_rows(tmp_path / "run/rollouts.jsonl")
    assert any(row["reward"] is None for row in logged)
    train_step = runpy.run_path(LOOPS / "grpo.py")["train_step"]
    with rlhf.Policy(settings) as policy:
        for step in (1, 2, 3):
            rows = [row for row in logged if row["step"] == step]
            reward = train_step(policy, [row["prompt"] for row in rows[::4]])
            assert reward == pytest.approx(fmean(row["reward"] for row in rows if row["reward"] is not None))
        policy.export(tmp_path / "model")
    assert update_error(tiny(), tmp_path / "run/model", tmp_path / "model") < 1e-5


def test_rejection_sampling_is_sft_on_each_groups_best(tiny, tmp_path):
    settings, prompts = merge(live_settings(tiny(), tmp_path), SGD), ["w5", "w6 w7", "w8", "w9"]
    with rlhf.Policy(settings) as policy:
        groups = [zip(policy.score(group), group, strict=True) for group in policy.sample(prompts, n=4)]
        best = [max(group, key=lambda pair: pair[0]) for group in groups]
    with rlhf.Policy(settings) as policy:  # it draws the same samples
        accepted = runpy.run_path(LOOPS / "rejection_sampling.py")["train_step"](policy, prompts)
        policy.export(tmp_path / "model")
    model = load(tiny())
    logprobs = [plain_outputs(model, episode.sequences[0]).logprobs for reward, episode in best if reward > 0]
    (-torch.cat(logprobs).mean()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert accepted == len(logprobs) and update_error(tiny(), model, tmp_path / "model") < 1e-4


def test_kto_is_the_papers_loss(tiny, tmp_path):
    rng = random.Random(0)
    rows = [
        (rng.choices(range(5, 40), k=3), [*rng.choices(range(5, 12), k=4), END], rng.random() < 0.8) for _ in range(40)
    ]
    with rlhf.Policy(merge(policy_settings(tiny(), tmp_path), SGD)) as policy:
        runpy.run_path(LOOPS / "kto.py")["train"](policy, rows)
        policy.export(tmp_path / "model")

    model, reference, kls = load(tiny()), load(tiny()), []

    def log_ratio(prompt, completion):
        ours, theirs = (plain_outputs(one, rlhf.Sequence(prompt, completion)).logprobs for one in (model, reference))
        return ours.sum() - theirs.sum().detach()

    for batch in (rows[:16], rows[16:32], rows[32:]):
        kl = max(0, fmean(log_ratio(batch[at - 1][0], row[1]).item() for at, row in enumerate(batch)))
        values = [torch.sigmoid(0.1 * (log_ratio(x, y) - kl) * (1 if label else -1)) for x, y, label in batch]
        model.zero_grad()
        (1 - torch.stack(values).mean()).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        kls.append(kl)
    assert max(kls) > 0 and update_error(tiny(), model, tmp_path / "model") < 1e-4


@pytest.mark.parametrize("name", ["grpo", "kto", "rejection_sampling"])
def test_an_example_runs_as_a_program(tiny, tmp_path, monkeypatch, name):
    recipe = write_recipe(tmp_path / "recipe.yaml", live_settings(tiny(), tmp_path))
    rows = [{"prompt": f"w{5 + n}", "completion": f"w{20 + n}", "label": n % 2 == 0} for n in range(6)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    monkeypatch.setattr(sys, "argv", [name, "--local_rank=0", recipe, f"data.train={data}", "train.steps=2"])
    runpy.run_path(LOOPS / f"{name}.py", run_name="__main__")
    assert not weights_of(tmp_path / "run/model").equal(weights_of(tiny()))
