"""The weights after two steps equal the oracle's: for every algorithm, control, architecture and topology.

The tests on one rank run in this process, so on the GPU wherever there is one.
"""

import functools
import itertools
import json
import shutil

import pytest

from rlhf.config.registry import ALGORITHMS
from tests.support.models import load, update_error, update_errors
from tests.support.oracle import PAPERS, Oracle
from tests.support.runs import make_rollouts, merge, read_rows, replay_settings, train, train_on_ranks, write_rows
from tests.support.small_zero import shrink_thresholds

BFLOAT16_TOLERANCE = 0.06  # for each parameter
TOLERANCE = 1e-4
REGULARIZED = {"kl_coef": 0.2, "entropy_coef": 0.03}
ONE_SLIDING_LAYER = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
TWO_UPDATES = {"train": {"updates_per_step": 2}}


def off_policy(name, **keys):
    return {"algorithm": {"name": name, **keys}, **TWO_UPDATES}


ALGORITHM_CASES = {
    "grpo": off_policy("grpo", **REGULARIZED),
    "dr_grpo": off_policy("dr_grpo", clip_low=0.03, clip_high=0.03),
    "dapo": off_policy("dapo"),
    "gspo": off_policy("gspo", kl_coef=0.1, sampler_correction="none"),
    "sapo": off_policy("sapo"),
    "cispo": off_policy("cispo", clip_low=0.1, clip_high=0.1),
    "m2po": off_policy("m2po", m2po_budget=0.002, clip_low=0.01, clip_high=0.02),
    "rloo": {"algorithm": {"name": "rloo"}},
    "ppo": off_policy("ppo", kl_coef=0.2, gamma=0.9, gae_lambda=0.8, value_clip=0.01),
    "reinforce_plus_plus": off_policy("reinforce_plus_plus", kl_coef=0.2, gamma=0.95),
    "reinforce_plus_plus_baseline": off_policy("reinforce_plus_plus_baseline", kl_coef=0.2, kl_estimator="k2"),
    "opd": off_policy("opd", teachers={"near": 1, "far": 2, "same": 1}, default_teacher="far"),
}
CONTROL_CASES = {
    "regularized": {"algorithm": {"name": "dr_grpo", **REGULARIZED}},
    "threshold": {"algorithm": {"seq_logprob_error_threshold": 1.3, "overlong_filtering": True}},
    "icepop": off_policy("dapo", sampler_correction="icepop", sampler_clip_low=0.8, sampler_clip_high=1.3),
    "in_ratio": {
        "algorithm": {"sampler_correction": "in_ratio", "dual_clip": 1.4, "kl_coef": 0.2, "kl_estimator": "k3_ratio"}
    },
    "gspo_corrected": off_policy("gspo"),
    "m2po_in_ratio": off_policy("m2po", sampler_correction="in_ratio"),
    "unforced": {"algorithm": {"force_on_policy_ratio": False, "sampler_correction": "none"}},
    "penalties": off_policy(
        "reinforce_plus_plus_baseline", invalid_tool_call_advantage=-5, malformed_thinking_advantage=-0.5,
        advantage_clip_low=-2, advantage_clip_high=1,
    ),
    "running": {"algorithm": {"norm_mean": "running", "norm_std": "batch", "overlong_buffer": 8}},
    "warmup": off_policy("ppo", critic_warmup_steps=1, kl_in_reward=False, kl_coef=0.1, advantage_clip_high=0.5),
    "adamw": {"optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.1}},
    "qwen2": {"model": {"name": {"architecture": "qwen2", "tie_word_embeddings": False}}},
    "qwen3": {"model": {"name": {"architecture": "qwen3", **ONE_SLIDING_LAYER}}},
    "mistral": {"model": {"name": {"architecture": "mistral", "sliding_window": 7, "num_key_value_heads": 1}}},
}  # fmt: skip
CASES = ALGORITHM_CASES | CONTROL_CASES


def layout(sequence_parallel, tokens, stage=3, **keys):
    return {"sequence_parallel": sequence_parallel, "micro_batch_tokens": tokens, "zero_stage": stage, **keys}


def cut_in_two(rows):
    """Each sample as an episode of two sequences, whose rows stand far apart. The second's prompt holds the first."""
    firsts, seconds = [], []
    for number, row in enumerate(rows):
        tokens, turns = row["response_tokens"], row.get("turns")
        at = 3 if turns else len(tokens) // 2
        lists = [name for name in ("response_tokens", "action_mask", "sampler_logprobs") if name in row]
        firsts.append(row | {"episode": number} | {name: row[name][:at] for name in lists})
        seconds.append(row | {"episode": number} | {name: row[name][at:] for name in lists})
        seconds[-1]["prompt_tokens"] = row["prompt_tokens"] + tokens[:at]
        if turns:
            firsts[-1]["turns"] = turns[:1]
            seconds[-1]["turns"] = [turns[1] | {"start": turns[1]["start"] - at, "end": turns[1]["end"] - at}]
    return firsts + seconds


def interleaved(rows):
    """Each plain sample as a sequence whose middle third was sampled in another, as a sub-agent's turn is."""
    result = []
    for number, row in enumerate(rows):
        size = len(row["response_tokens"])
        if size < 3 or "turns" in row:
            result.append(row)
            continue
        start, end = size // 3, 2 * size // 3
        turns = [{"start": 0, "end": start, "order": 0}, {"start": end, "end": size, "order": 2}]
        mask = [int(not start <= index < end) for index in range(size)]
        middle = {name: row[name][start:end] for name in ("response_tokens", "sampler_logprobs") if name in row}
        middle |= {"prompt_tokens": row["prompt_tokens"] + row["response_tokens"][:start]}
        result.append(row | {"episode": number, "action_mask": mask, "turns": turns})
        result.append(row | {"episode": number, "turns": [{"start": 0, "end": end - start, "order": 1}]} | middle)
    return result


CUTS = {"cut": cut_in_two, "interleaved": interleaved}
EPISODE_CASES = ("grpo", "dr_grpo", "gspo", "ppo")

# (case, layout) by number of ranks. At 60 tokens most groups are split, and every shard's edge cuts a sample.
LAUNCHES = {
    2: [
        *[("regularized", layout(*sizes)) for sizes in itertools.product((1, 2), (1, 70, 4096))],
        *[("adamw", layout(shards, 70, stage)) for shards, stage in ((1, 0), (2, 0), (1, 1), (2, 2), (1, 3))],
        *[("adamw", layout(1, 70, stage, offload=offload)) for stage, offload in ((2, "optimizer"), (3, "all"))],
        ("ppo", layout(2, 70, activation_checkpointing=True)),
        ("ppo", layout(1, 70, stage=1)),
        *[(case, layout(1, 12, rows=rows)) for case in EPISODE_CASES for rows in (None, "cut")],
        ("gspo", layout(2, 12, rows="interleaved")),
    ],
    4: [
        *[(case, layout(2, 60)) for case in (*ALGORITHM_CASES, "threshold", "qwen2", "qwen3", "mistral")],
        ("gspo_corrected", layout(4, 4096)),
        ("mistral", layout(4, 100)),
        ("dapo", layout(1, 4096)),
    ],
}


class Bench:
    def __init__(self, tiny, folder):
        self.tiny, self.folder, self.numbers = tiny, folder, itertools.count()
        self.rows = make_rollouts(load(tiny()), shared=True)
        self.rollouts = write_rows(folder / "rollouts.jsonl", self.rows)
        self.oracle = functools.cache(lambda case: Oracle(self.settings(case)).run(self.rows))
        self.launch = functools.cache(self._launch)

    def settings(self, case, layout=None):
        keys = json.loads(json.dumps(CASES[case]))
        model = self.tiny(**keys.pop("model", {}).get("name", {}))
        if teachers := keys.get("algorithm", {}).get("teachers"):
            teachers.update({alias: str(self.tiny(seed=seed)) for alias, seed in teachers.items()})
        layout = dict(layout or {})
        cut = layout.pop("rows", None)
        rollouts = write_rows(self.folder / f"{cut}.jsonl", CUTS[cut](self.rows)) if cut else self.rollouts
        settings = replay_settings(model, rollouts, self.folder / f"run{next(self.numbers)}", **keys)
        return merge(settings, {"train": layout})

    def _launch(self, ranks):
        recipes = [self.settings(*entry) for entry in LAUNCHES[ranks]]
        try:
            train_on_ranks(ranks, recipes, self.folder)
        except AssertionError as error:
            return error  # so that a failed launch is not repeated for each of its cases
        return recipes

    def assert_matches(self, case, settings):
        oracle, output = self.oracle(case), settings["output_dir"]
        assert update_error(settings["model"]["name"], oracle.policy, f"{output}/model") < TOLERANCE
        metrics = read_rows(f"{output}/metrics.jsonl")
        for row, expected in zip(metrics, oracle.log, strict=True):
            assert {name: row[name] for name in expected} == pytest.approx(expected, rel=TOLERANCE, abs=1e-5)
            assert ("loss" in row) == ("loss" in expected)
            if "loss" in row:
                assert row["loss"] == pytest.approx(row["loss/policy"] + row["loss/kl"] + row["loss/entropy"])
        return metrics


@pytest.fixture(autouse=True)
def zero_releases_and_prefetches(monkeypatch):
    shrink_thresholds(monkeypatch.setattr)


@pytest.fixture(scope="module")
def bench(tiny, tmp_path_factory):
    return Bench(tiny, tmp_path_factory.mktemp("exact"))


def test_every_shipped_algorithm_has_a_case():
    assert set(ALGORITHM_CASES) == set(PAPERS) == set(list(ALGORITHMS)[: len(PAPERS)])


@pytest.mark.parametrize("stage", ["auto", 3])
@pytest.mark.parametrize("case", CASES)
def test_one_rank(bench, case, stage):
    settings = bench.settings(case, {"zero_stage": stage})
    train(settings)
    metrics = bench.assert_matches(case, settings)
    if case in ALGORITHM_CASES and case != "rloo":
        assert any(row["clip_fraction"] > 0 for row in metrics), "clipping should be active"
    if case == "ppo":
        assert any(row["value_clip_fraction"] > 0 for row in metrics)
    if case == "threshold":
        assert all(row["num_masked_seqs_by_logprob_error"] > 0 for row in metrics)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("ranks", "index"),
    [
        pytest.param(
            ranks,
            index,
            id=f"{ranks}ranks-{case}-{'-'.join(map(str, keys.values()))}",
            marks=[pytest.mark.xdist_group(f"{ranks}ranks"), *[pytest.mark.integration] * (ranks > 2)],
        )
        for ranks, entries in LAUNCHES.items()
        for index, (case, keys) in enumerate(entries)
    ],
)
def test_under_the_launcher(bench, ranks, index):
    recipes = bench.launch(ranks)
    if isinstance(recipes, Exception):
        raise recipes
    case, keys = LAUNCHES[ranks][index]
    bench.assert_matches(case, recipes[index])
    if keys.get("rows") == "cut":
        whole, cut = (f"{recipe['output_dir']}/model" for recipe in recipes[index - 1 : index + 1])
        print(f"{case}: {(error := update_error(recipes[index]['model']['name'], whole, cut)):.1e}")
        assert error < 1e-5


@pytest.mark.integration
@pytest.mark.parametrize(
    ("case", "rows"),
    [*itertools.product(("ppo", "penalties"), CUTS), ("m2po_in_ratio", "cut"), ("reinforce_plus_plus", "interleaved")],
)
def test_an_episode_of_several_sequences_is_one_sample(bench, case, rows):
    settings = bench.settings(case, {"rows": rows})
    train(settings)
    bench.assert_matches(case, settings)
    again = merge(settings, {"output_dir": f"{settings['output_dir']}-again"})
    train(merge(again, {"rollout": {"replay_path": f"{settings['output_dir']}/rollouts.jsonl"}}))
    bench.assert_matches(case, again)


@pytest.mark.parametrize("keys", [layout(1, 50, stage) for stage in (0, 1, 2)] + [layout(1, 50, offload="optimizer")])
def test_the_micro_batch_count_may_change_between_steps(bench, keys):
    settings = bench.settings("adamw", keys)
    train(settings)
    bench.assert_matches("adamw", settings)


@pytest.mark.integration
@pytest.mark.parametrize(("stage", "tokens"), [(1, 30), (2, 30), (3, 30), (3, 4096)])
def test_in_bfloat16_each_parameters_update_is_close(tiny, tmp_path, stage, tokens):
    """The start is exact in bfloat16, and the step is long, so that rounding the result takes little of it."""
    model, rows = shutil.copytree(tiny("qwen3"), tmp_path / "start"), make_rollouts(steps=1, shared=True)
    load(model).bfloat16().float().save_pretrained(model)
    keys = {"model": {"dtype": "bfloat16"}, "optimizer": {"lr": 100}, "train": layout(1, tokens, stage, steps=1)}
    rollouts = write_rows(tmp_path / "rollouts.jsonl", rows)
    settings = merge(replay_settings(model, rollouts, tmp_path / "run", **CASES["regularized"]), keys)
    train(settings)
    errors = update_errors(model, Oracle(settings).run(rows).policy, tmp_path / "run/model")
    assert {name: error for name, error in errors.items() if not error < BFLOAT16_TOLERANCE} == {}
