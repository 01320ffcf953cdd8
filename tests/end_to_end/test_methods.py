"""Plug-ins and process rewards give the updates of their formulas, on one rank and on DP 2 × SP 2."""

import math
import random
from statistics import fmean, stdev

import pytest
import torch
import yaml

from tests.support.models import load, update_error
from tests.support.oracle import Oracle, differ, sampled, token_outputs
from tests.support.runs import (
    ROOT,
    live_settings,
    make_rollouts,
    merge,
    read_rows,
    replay_settings,
    train,
    train_on_ranks,
    write_rows,
)
from tests.support.small_zero import shrink_thresholds

EXAMPLES, PLUGINS = ROOT / "examples/methods", ROOT / "tests/support/plugins.py"
SGD = {"optimizer": {"name": "sgd", "lr": 0.1, "max_grad_norm": None}, "train": {"steps": 2}}


class HighEntropyOracle(Oracle):
    def update(self, step, rows):
        outputs = [token_outputs(self.policy, row, self.temperature) for row in rows]
        entropies = sorted((value for _, entropy in outputs for value in entropy.tolist()), reverse=True)
        lowest, terms = entropies[math.ceil(len(entropies) / 5) - 1], []
        for row, (logprobs, entropy) in zip(rows, outputs, strict=True):
            correction = (row["old"] - row["smp"]).exp().clamp(max=2)
            terms.append((-correction * row["A"] * (logprobs - row["old"]).exp())[entropy >= lowest])
        loss = torch.cat(terms).mean()
        return {"loss": loss.item(), "grad_norm": self.descend(self.optimizer, loss)}


class ProcessOracle(Oracle):
    """Each row has `placed`: its rewards by the index of a sampled token, apart from what is left for the last."""

    def all_placed(self, row):
        last = len(sampled(row)) - 1
        earlier = {index: reward for index, reward in row["placed"].items() if index < last}
        return earlier | {last: row["reward"] - sum(earlier.values())}

    def advantages(self, row, scored):
        keys, own, length = self.keys, self.all_placed(row), len(sampled(row))
        if keys["estimator"] == "broadcast":
            group = [reward for peer in self.peers(row, scored) for reward in self.all_placed(peer).values()]
            scale = differ(group) / (stdev(group) + 1e-6 if keys["norm_std"] == "group" else 1)
            later = ([reward for index, reward in own.items() if index >= t] for t in range(length))
            return torch.tensor([sum(r - fmean(group) for r in each) * scale for each in later], dtype=torch.float64)
        values = [*row["V"].tolist(), 0.0] if keys["estimator"] == "gae" else [0.0] * (length + 1)
        penalties, result = keys["kl_coef"] * (row["old"] - row["ref"]), [0.0]
        for t in reversed(range(length)):
            error = own.get(t, 0.0) - penalties[t].item() + keys["gamma"] * values[t + 1] - values[t]
            result.insert(0, error + keys["gamma"] * keys["gae_lambda"] * result[0])
        row["R"] = torch.tensor(result[:-1], dtype=torch.float64) + row["V"]
        return row["R"] - row["V"]


class EverythingOracle(ProcessOracle):
    def advantages(self, row, scored):
        return torch.zeros(len(sampled(row)), dtype=torch.float64)

    def finish_advantages(self, rows):
        for row in rows:
            entropy = token_outputs(self.policy, row, self.temperature)[1]
            for t, at in enumerate(sampled(row)):
                row["A"][t] = self.all_placed(row).get(t, 0) + 0.1 * (row["response_tokens"][at] % 3) - 0.2 * entropy[t]
                row["A"][t] += 0.3 * ("turns" in row and at >= 6) + 0.5 * (row["data_source"] == "near")
            row["A"] += len(row["A"]) / sum(len(other["A"]) for other in rows)

    def token_losses(self, row, low, high):
        logits = self.policy(torch.tensor([row["prompt_tokens"] + row["response_tokens"]])).logits[0]
        whole = (logits[len(row["prompt_tokens"]) - 1 :][sampled(row)] / self.temperature).log_softmax(-1)
        top, ids = whole.sort(descending=True).values, torch.tensor(row["response_tokens"])[sampled(row)]
        row["custom/top"], row["custom/greedy"] = top[:, 0], (whole.argmax(1) == ids).double()
        teacher = token_outputs(self.teachers["far"], row, self.temperature)[0].detach()
        pull = teacher - row["ref"] + 0.5 * (row["smp"] - row["old"])
        losses = -(row["A"] + pull) * row["log_ratio"].exp() + 0.25 * row["H"] ** 2
        return (row["old"] - row["smp"]).exp().clamp(max=2) * (losses + ids % 2 * (top[:, 0] - 2 * top[:, 2]))

    def update(self, step, rows):
        logged = super().update(step, rows)
        for name in ("custom/top", "custom/greedy"):
            logged[name] = torch.cat([row[name] for row in rows]).mean().item()
        return logged


def with_token_rewards(rows, seed=1):
    """Most rows get rewards on a third of their sampled tokens, some of which are 0."""
    rng = random.Random(seed)
    for row in rows:
        chosen = [t for t in range(len(sampled(row)) - 1) if rng.random() < 0.3] if rng.random() < 0.8 else []
        placed = {t: rng.choice([0.0, rng.uniform(-1, 1)]) for t in chosen} if row["reward"] is not None else {}
        by_position = {sampled(row)[t]: reward for t, reward in placed.items()}
        if placed:
            by_position[sampled(row)[-1]] = row["reward"] - sum(placed.values())
            row = row | {"token_rewards": [by_position.get(at) for at in range(len(row["response_tokens"]))]}
        yield row, placed


def steps_of(row):
    tokens = row["response_tokens"]
    placed = {t: token % 10 for t, token in enumerate(tokens) if token >= 5 and token % 3 == 0}
    assert row["reward"] == sum(placed.values()) + len(placed) / 2
    return placed


def turns_of(row):
    words = [row["response_tokens"][turn["start"] : turn["end"]] for turn in row["turns"]]
    ends = [sum(map(len, words[: number + 1])) - 1 for number in range(len(words))]
    return {end: sum(5 <= token < 20 for token in own) for end, own in zip(ends, words, strict=True)}


class Bench:
    """Each case gives the settings to train with, and a function that runs the oracle once they have trained."""

    def __init__(self, tiny, folder):
        self.tiny, self.folder = tiny, folder
        pairs = list(with_token_rewards(make_rollouts(load(tiny()), shared=True)))
        self.rollouts = write_rows(folder / "rollouts.jsonl", [row for row, _ in pairs])
        self.rows = [row | {"placed": placed} for row, placed in pairs]

    def replayed(self, output, kind, algorithm, like=None, **sections):
        settings = replay_settings(self.tiny(), self.rollouts, self.folder / output, algorithm=algorithm, **sections)
        return settings, lambda: kind(merge(settings, {"algorithm": like or {}})).run(self.rows)

    def live(self, output, example, place, **sections):
        algorithm = {"algorithm": yaml.safe_load((EXAMPLES / example).read_text())["algorithm"]}
        settings = merge(live_settings(self.tiny(), self.folder, output, **SGD | algorithm), sections)

        def expected():
            rows = read_rows(self.folder / output / "rollouts.jsonl")
            assert sum(len(place(row)) > 1 for row in rows) > 8
            return ProcessOracle(settings).run([row | {"placed": place(row)} for row in rows])

        return settings, expected

    def high_entropy_tokens(self, output):
        algorithm = {"name": "high_entropy_tokens", "plugin": str(EXAMPLES / "high_entropy_tokens.py")}
        return self.replayed(output, HighEntropyOracle, algorithm, {"name": "grpo"})

    def process_supervision(self, output):
        rewards = [{"function": f"{PLUGINS}:every_third_word"}]
        return self.live(output, "process_supervision.yaml", steps_of, rewards=rewards, rollout={"max_new_tokens": 12})

    def turn_credit(self, output):
        environment = {"factory": f"{PLUGINS}:PaysForLowWords"}
        rollout = {"environment": environment, "max_new_tokens": 200, "stop": [f"w{n}" for n in range(30, 40)]}
        return self.live(output, "turn_credit.yaml", turns_of, rewards=[], rollout=rollout)

    def everything(self, output):
        algorithm = {"name": "everything", "plugin": str(PLUGINS), "options": {"entropy": 0.25}}
        algorithm["teachers"] = {"far": str(self.tiny(seed=2))}
        keys = {"train": {"updates_per_step": 2}, "optimizer": {"lr": 0.02}}  # its gradient is large
        return self.replayed(output, EverythingOracle, algorithm, {"name": "grpo"}, **keys)

    def process_dapo(self, output):
        return self.replayed(output, ProcessOracle, {"name": "dapo", "credit": "process"})

    def process_dr_grpo(self, output):
        return self.replayed(output, ProcessOracle, {"name": "dr_grpo", "credit": "process"})

    def process_ppo(self, output):
        algorithm = {"name": "ppo", "credit": "process", "kl_coef": 0.2, "gamma": 0.9, "gae_lambda": 0.8}
        return self.replayed(output, ProcessOracle, algorithm, train={"updates_per_step": 2})

    def outcome_ignores_the_places(self, output):
        return self.replayed(output, Oracle, {"name": "grpo"})


ON_FOUR_RANKS = ["high_entropy_tokens", "process_supervision", "turn_credit", "everything"]


@pytest.fixture(scope="module")
def bench(tiny, tmp_path_factory):
    return Bench(tiny, tmp_path_factory.mktemp("methods"))


def assert_matches(settings, expected):
    oracle, output = expected(), settings["output_dir"]
    print(f"{output}: {(error := update_error(settings['model']['name'], oracle.policy, f'{output}/model')):.1e}")
    assert error < 1e-4
    for row, figures in zip(read_rows(f"{output}/metrics.jsonl"), oracle.log, strict=True):
        assert {name: row[name] for name in figures} == pytest.approx(figures, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    "case", [*ON_FOUR_RANKS, "process_dapo", "process_dr_grpo", "process_ppo", "outcome_ignores_the_places"]
)
def test_one_rank(bench, case, monkeypatch):
    shrink_thresholds(monkeypatch.setattr)
    settings, expected = getattr(bench, case)(case)
    train(settings)
    assert_matches(settings, expected)


@pytest.mark.integration
def test_on_two_replicas_of_two_ranks(bench):
    cases = [getattr(bench, name)(f"{name}-4") for name in ON_FOUR_RANKS]
    layout = {"train": {"sequence_parallel": 2, "micro_batch_tokens": 60}}
    train_on_ranks(4, [merge(settings, layout) for settings, _ in cases], bench.folder)
    for settings, expected in cases:
        assert_matches(settings, expected)


@pytest.mark.parametrize("name", ["grpo", "reinforce_plus_plus"])
def test_with_only_final_rewards_both_kinds_of_credit_give_the_same_update(tiny, tmp_path, name):
    rollouts = write_rows(tmp_path / "rollouts.jsonl", make_rollouts())
    for credit in ("outcome", "process"):
        train(replay_settings(tiny(), rollouts, tmp_path / credit, algorithm={"name": name, "credit": credit}))
    assert update_error(tiny(), tmp_path / "outcome/model", tmp_path / "process/model") == 0


def test_each_source_has_the_mean_entropy_of_its_tokens(tiny, tmp_path):
    rows = make_rollouts(steps=1)
    keys = {"algorithm": {"entropy_coef": 0.1}, "train": {"steps": 1}}
    settings = replay_settings(tiny(), write_rows(tmp_path / "rollouts.jsonl", rows), tmp_path / "run", **keys)
    (metrics,), model = train(settings), load(tiny())
    trained = [row for row in rows if row["reward"] is not None and not row["mask_sample"] and sampled(row)]
    for source in ("near", "far", "other"):
        own = [token_outputs(model, row, 0.8)[1] for row in trained if row["data_source"] == source]
        assert metrics[f"source/{source}/entropy"] == pytest.approx(torch.cat(own).mean().item(), rel=1e-5)
