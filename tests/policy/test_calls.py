"""Each call of `rlhf.Policy` on one rank, against plain transformers."""

import math
import os
import signal

import numpy as np
import pytest
import torch

import rlhf
from tests.support.models import VOCABULARY, load, update_error, weights_of
from tests.support.own_loop import (
    interleaved_loop,
    make_items,
    pair_loss,
    plain_loop,
    plain_outputs,
    policy_settings,
    single_loss,
)
from tests.support.runs import ROOT, live_settings, merge, train

pytestmark = pytest.mark.integration

STAGES = [(0, "none"), (1, "none"), (2, "none"), (3, "none"), (1, "optimizer"), (2, "optimizer"), (3, "optimizer")]
ADAM = {"optimizer": {"name": "adamw", "lr": 0.01}}


@pytest.fixture
def settings(tiny, tmp_path):
    return policy_settings(tiny(), tmp_path)


@pytest.fixture
def policy(settings):
    with rlhf.Policy(settings) as policy:
        yield policy


def take_step(policy, seed):
    policy.forward_backward(make_items(seed)[0], single_loss)
    return policy.optim_step()


@pytest.mark.parametrize(("stage", "offload"), STAGES)
def test_the_update_is_the_gradient_of_the_summed_loss(tiny, tmp_path, stage, offload):
    with rlhf.Policy(policy_settings(tiny(), tmp_path, zero_stage=stage, offload=offload)) as policy:
        figures = interleaved_loop(policy, tmp_path)
    expected, expected_figures = plain_loop(tiny())
    assert update_error(tiny(), expected, tmp_path / "model") < 1e-4
    assert figures == pytest.approx(expected_figures, rel=1e-4)


def test_the_update_in_bfloat16(tiny, settings, tmp_path):
    with rlhf.Policy(settings, ["model.dtype=bfloat16"]) as policy:
        interleaved_loop(policy, tmp_path)
    assert update_error(tiny(), plain_loop(tiny())[0], tmp_path / "model") < 0.1


def test_forward_gives_each_sequence_its_own_outputs(tiny, settings):
    singles, pairs = make_items(3)
    sequences, model = [*singles, *pairs[0], singles[0]], load(tiny())
    with rlhf.Policy(settings) as policy:
        results = policy.forward(iter(sequences), top_k=4)
    for sequence, outputs in zip(sequences, results, strict=True):
        expected = plain_outputs(model, sequence)
        top = expected.rows.topk(4)
        assert outputs.top_tokens.equal(top.indices) and not outputs.logprobs.requires_grad
        torch.testing.assert_close(
            [outputs.logprobs, outputs.entropy, outputs.candidate_logprobs, outputs.top_logprobs],
            [expected.logprobs, expected.entropy, expected.candidate_logprobs, top.values],
            check_dtype=False, atol=1e-4, rtol=0,
        )  # fmt: skip


def test_outputs_and_samples_agree_at_the_recipes_temperature(settings):
    with rlhf.Policy(settings, ["rollout.temperature=0.6"]) as policy:
        for seed in range(2):  # the second round must come from the new weights
            groups = policy.sample(["w5", [{"role": "user", "content": "w6 w7"}], {"prompt": "w8", "answer": "1"}], n=2)
            sequences = [sequence for group in groups for episode in group for sequence in episode.sequences]
            assert len(sequences) == 6
            for sequence, outputs in zip(sequences, policy.forward(sequences), strict=True):
                torch.testing.assert_close(outputs.logprobs, sequence.sampler_logprobs, atol=1e-4, rtol=0)
            take_step(policy, seed)


def test_sampling_twice_gives_other_samples_unless_it_is_greedy(policy):
    def texts(**keywords):
        return [episode.text for episode in policy.sample(["w5"], n=4, **keywords)[0]]

    assert texts() != texts()
    assert len({*texts(temperature=0), *texts(temperature=0), *texts(top_k=1)}) == 1
    [[episode]] = policy.sample(["w5"], temperature=0, max_new_tokens=1)
    assert len(episode.sequences[0].response_tokens) == 1 and episode.truncated


def test_lists_arrays_and_tensors_are_the_same_tokens(policy):
    forms = (list, tuple, np.array, torch.tensor)
    results = policy.forward([rlhf.Sequence(form([5, 6]), form([7, 8, 9]), form([1, 0, 1])) for form in forms])
    assert all(outputs.logprobs.equal(results[0].logprobs) and len(outputs.logprobs) == 2 for outputs in results)


def test_a_sequence_with_no_outputs_adds_nothing(policy, tiny, tmp_path):
    empty = [rlhf.Sequence([5], []), rlhf.Sequence([5, 6], [7], mask=[False])]
    assert [len(outputs.logprobs) for outputs in policy.forward(empty)] == [0, 0]
    assert policy.forward_backward(empty, lambda _, outputs: outputs.logprobs.sum()) == 0
    assert policy.forward_backward([rlhf.Sequence([5], [6])], lambda *_: 2.5) == 2.5
    assert policy.optim_step() == 0
    assert weights_of(policy.export(tmp_path / "model")).equal(weights_of(tiny()))


def test_score_gives_the_recipes_rewards_once(settings):
    calls = []

    def length(completions, answer, **_):
        calls.append(len(completions))
        return [len(text) + int(right) if right else None for text, right in zip(completions, answer, strict=True)]

    with rlhf.Policy(settings | {"rewards": [length]}) as policy:
        scored, unscored = policy.sample([{"prompt": "w5", "answer": "100"}, {"prompt": "w6", "answer": ""}], n=3)
        assert policy.score(scored + unscored) == [len(episode.text) + 100 for episode in scored] + [None] * 3
        assert policy.score(scored[::-1]) == [len(episode.text) + 100 for episode in scored[::-1]]
    assert sum(calls) == 6


def test_an_environments_replies_are_masked(settings):
    environment = {"factory": f"{ROOT}/tests/support/environments.py:Moody", "max_turns": 3}
    with rlhf.Policy(merge(settings, {"rollout": {"environment": environment, "max_new_tokens": 200}})) as policy:
        [group] = policy.sample([{"prompt": "w5", "answer": "talk"}], n=4)
        sequences = [episode.sequences[0] for episode in group]
        assert any(not all(sequence.mask) for sequence in sequences) and max(policy.score(group)) >= 1
        for sequence, outputs in zip(sequences, policy.forward(sequences), strict=True):
            torch.testing.assert_close(outputs.logprobs, sequence.sampler_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("stage", "offload"), STAGES)
def test_a_loss_that_raises_drops_the_gradient_and_the_policy_goes_on(tiny, tmp_path, stage, offload):
    singles, pairs = make_items(7)

    def fails_late(sequence, outputs):
        return 1 / (sequence is not singles[4]) * single_loss(sequence, outputs)

    with rlhf.Policy(policy_settings(tiny(), tmp_path, zero_stage=stage, offload=offload)) as policy:
        policy.forward_backward(pairs, pair_loss)
        with pytest.raises(ZeroDivisionError):
            policy.forward_backward(singles, fails_late)
        interleaved_loop(policy, tmp_path)
    assert update_error(tiny(), plain_loop(tiny())[0], tmp_path / "model") < 1e-4


def test_a_gradient_that_is_not_finite_changes_no_weight(tiny, policy, tmp_path):
    policy.forward_backward(make_items(0)[0], lambda _, outputs: outputs.logprobs.sum() * math.nan)
    assert not math.isfinite(policy.optim_step())
    interleaved_loop(policy, tmp_path)
    assert update_error(tiny(), plain_loop(tiny())[0], tmp_path / "model") < 1e-4


def test_the_gradient_is_clipped_and_its_norm_is_from_before(tiny, settings, tmp_path):
    with rlhf.Policy(settings, ["optimizer.max_grad_norm=0.5"]) as policy:
        assert take_step(policy, 0) > 1
        moved = weights_of(policy.export(tmp_path / "model")) - weights_of(tiny())
    assert moved.norm() == pytest.approx(0.05 * 0.5, rel=1e-3)


def test_ctrl_c_leaves_the_policy_usable(tiny, policy, tmp_path):
    def interrupted(sequence, outputs):
        if sequence.data == singles[0].data:
            os.kill(os.getpid(), signal.SIGINT)
        return single_loss(sequence, outputs)

    singles = make_items(5)[0]
    with pytest.raises(KeyboardInterrupt):
        policy.forward_backward(singles, interrupted)
    interleaved_loop(policy, tmp_path)
    assert update_error(tiny(), plain_loop(tiny())[0], tmp_path / "model") < 1e-4


@pytest.mark.parametrize("model", [{}, {"dtype": "bfloat16"}, {"lora": {"rank": 2}}], ids=["full", "bfloat16", "lora"])
def test_a_loaded_policy_goes_on_bit_for_bit(settings, tmp_path, model):
    def go_on(policy, name):
        texts = [episode.text for episode in policy.sample(["w5 w6"], n=4)[0]]
        take_step(policy, 1)
        return texts, policy.steps, weights_of(policy.export(tmp_path / name)).tolist()

    settings = merge(settings, ADAM | {"model": model})
    with rlhf.Policy(settings) as policy:
        take_step(policy, 0)
        policy.sample(["w7"])
        policy.save(tmp_path / "saved")
        expected = go_on(policy, "first")
        policy.forward_backward(make_items(2)[0], single_loss)  # `load` drops this gradient
        policy.load(tmp_path / "saved")
        assert go_on(policy, "back") == expected
    with rlhf.Policy(settings) as policy:
        policy.load(tmp_path / "saved")
        assert go_on(policy, "another") == expected


def test_a_checkpoint_from_before_the_first_step_takes_adam_back_too(settings, tmp_path):
    with rlhf.Policy(merge(settings, ADAM)) as policy:
        policy.save(tmp_path / "saved")
        take_step(policy, 0)
        policy.export(tmp_path / "first")
        policy.load(tmp_path / "saved")
        take_step(policy, 0)
        assert weights_of(policy.export(tmp_path / "again")).equal(weights_of(tmp_path / "first"))


def test_a_runs_folder_loads_and_a_saved_policy_starts_a_run(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, train={"steps": 2})
    train(settings)
    before = sorted((tmp_path / "run").rglob("*"))
    with rlhf.Policy(settings) as policy:
        policy.load(tmp_path / "run")
        assert policy.steps == 2
        assert weights_of(policy.export(tmp_path / "model")).equal(weights_of(tmp_path / "run/model"))
        policy.save(tmp_path / "saved")
    assert sorted((tmp_path / "run").rglob("*")) == before
    with rlhf.Policy(policy_settings(tmp_path / "saved", tmp_path)) as policy:  # the weights, with a new optimizer
        assert weights_of(policy.export(tmp_path / "again")).equal(weights_of(tmp_path / "model"))


def test_a_checkpoint_of_something_else_is_refused(tiny, settings, policy, tmp_path):
    others = {"another model": {"model": {"name": str(tiny(intermediate_size=20))}}, "optimizer.name=adamw": ADAM}
    for words, other in others.items():
        with rlhf.Policy(merge(settings, other)) as another:
            another.save(tmp_path / "saved")
        with pytest.raises(rlhf.InputError, match=words):
            policy.load(tmp_path / "saved")
    with pytest.raises(rlhf.InputError, match="nowhere"):
        policy.load(tmp_path / "nowhere")


def test_two_policies_are_open_at_once(tiny, settings, policy, tmp_path):
    sequences = make_items(0)[0]
    with rlhf.Policy(settings) as reference:
        before = reference.forward(sequences)
        interleaved_loop(policy, tmp_path)
        assert all(a.logprobs.equal(b.logprobs) for a, b in zip(before, reference.forward(sequences), strict=True))
    assert update_error(tiny(), plain_loop(tiny())[0], tmp_path / "model") < 1e-4
    assert take_step(policy, 0) > 0


def test_no_folder_of_the_users_is_replaced(tiny, policy, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("mine")
    for write in (policy.export, policy.save):
        with pytest.raises(rlhf.InputError, match="notes"):
            write(tmp_path / "notes")
        with pytest.raises(rlhf.InputError, match="started from"):
            write(tiny())
    assert [path.name for path in (tmp_path / "notes").iterdir()] == ["mine.txt"]


def test_the_returned_folder_is_the_one_that_was_written(policy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (policy.export("~/model") / "config.json").exists() and (policy.save("~/saved") / "state.json").exists()


def test_only_the_models_name_is_needed_and_nothing_is_left(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rlhf.Policy({"model": {"name": tiny()}}) as policy:
        assert len(policy.sample(["w5"], max_new_tokens=2)) == 1
    assert not list(tmp_path.iterdir())
    with pytest.raises(rlhf.InputError, match="closed"):
        policy.optim_step()


def test_mistakes_are_named(policy):
    good = rlhf.Sequence([5], [6, 7])
    mistakes = {
        r"sequences\[1\]: prompt_tokens is empty": lambda: policy.forward([good, rlhf.Sequence([], [6])]),
        f"has {VOCABULARY}, outside": lambda: policy.forward([rlhf.Sequence([5], [VOCABULARY])]),
        "has -100, outside": lambda: policy.forward([rlhf.Sequence([5], [-100])]),
        "flat list of token ids": lambda: policy.forward([rlhf.Sequence("w5", [6])]),
        r"of shape \(1, 1\)": lambda: policy.forward([rlhf.Sequence(torch.tensor([[5]]), [6])]),
        "each of the 2 response": lambda: policy.forward([rlhf.Sequence([5], [6, 7], mask=[True])]),
        "candidates has 1 rows": lambda: policy.forward([rlhf.Sequence([5], [6, 7], candidates=[[3]])]),
        "context 1024": lambda: policy.forward([rlhf.Sequence([5] * 1000, [6] * 25)]),
        "Put it in brackets": lambda: policy.forward(good),
        "top_k=99": lambda: policy.forward([good], top_k=99),
        r"items\[0\]\[1\]: expected an rlhf.Sequence": lambda: policy.forward_backward([(good, 1.0)], pair_loss),
        r"shape \[2\]": lambda: policy.forward_backward([good], lambda _, outputs: outputs.logprobs),
        "returned NoneType": lambda: policy.forward_backward([good], lambda *_: None),
        "lr=-1": lambda: policy.optim_step(-1),
        "n=0": lambda: policy.sample(["w5"], n=0),
        "a list": lambda: policy.sample("w5 w6"),
        "flat list of episodes": lambda: policy.score(policy.sample(["w5"])),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(rlhf.InputError, match=words):
            mistake()
