import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.algorithms.losses import (
    UNCLIPPED,
    PolicyInputs,
    ValueInputs,
    fixed_band,
    m2po_band,
    policy_loss,
    sampler_correction,
    token_kl,
    value_loss,
)
from rlhf.algorithms.mismatch import mask_by_sequence_error, mismatch_metrics, sequence_error
from rlhf.algorithms.offline_losses import PairInputs, dpo_loss
from tests.support.samples import algorithm, trajectory, vector


def evaluate(name, log_ratios, advantage, sampler=None, **keys):
    """The loss, its gradient by each logprob and the token sums, for one sample whose old logprobs are −1."""
    config = algorithm(name, force_on_policy_ratio=False, **keys)
    count = len(log_ratios)
    fields = {"old": vector(*[-1] * count), "advantages": vector(*[advantage] * count), "sampler_logprobs": sampler}
    logprobs = (vector(*log_ratios) - 1).requires_grad_()
    outputs = {"logprobs": logprobs, "entropy": torch.zeros_like(logprobs)}
    loss = policy_loss(
        PolicyInputs.of([trajectory(length=count, weight=1.0, **fields)]), outputs, config, fixed_band(config)
    )
    value = loss.terms["loss/policy"]
    return value.item(), torch.autograd.grad(value, logprobs)[0].tolist(), loss.sums


@pytest.mark.parametrize(
    ("name", "keys", "ratio", "advantage", "loss", "gradient", "clipped"),
    [
        ("grpo", {}, 1.5, 1, -1.2, 0, True),
        ("grpo", {}, 1.5, -1, 1.5, 1.5, False),
        ("grpo", {}, 0.5, -1, 0.8, 0, True),
        ("grpo", {}, 0.5, 1, -0.5, -0.5, False),
        ("grpo", {"dual_clip": 3}, 5, -1, 3, 0, False),
        ("grpo", {"clip_low": 0, "clip_high": 0}, 1, 1, -1, -1, False),
        ("dapo", {}, 1.25, 1, -1.25, -1.25, False),
        ("sapo", {}, 1.5, 1, -2.48984, -1.41002, False),
        ("sapo", {}, 1.5, -1, 2.39359, 1.40121, False),
        ("sapo", {}, 2, 1, -2.92423, -1.57290, True),
        ("cispo", {}, math.e**2, 1, -6, -6, True),
        ("cispo", {"clip_low": 0.5}, math.e**-1, -1, -1, 0.5, True),
        ("rloo", {}, 1.5, 2, -2, -2, False),
    ],
)
def test_token_losses(name, keys, ratio, advantage, loss, gradient, clipped):
    value, gradients, sums = evaluate(name, [math.log(ratio)], advantage, **keys)
    assert (value, gradients[0]) == pytest.approx((loss, gradient), abs=2e-5)
    assert sums["clip_fraction"] == clipped


def test_the_sequence_ratio():
    value, gradients, _ = evaluate("gspo", [0.2, -0.1, 0.2], -1)
    assert [value / 3, *gradients] == pytest.approx([1.10517] * 4, abs=1e-5)


def test_an_extreme_ratio_stays_finite():
    assert evaluate("grpo", [500], -1)[:2] == (pytest.approx(math.exp(20)), [0])


def test_a_nan_that_icepop_masks_reaches_nothing():
    assert evaluate("grpo", [0, 0], 1, [math.nan, -1], sampler_correction="icepop")[:2] == (-1, [0, -1])


def test_the_m2po_band():
    log_ratios, advantages = vector(0.1, -0.5, 0.6, 1, 3, -3, 2), vector(1, -1, 1, 1, -1, 1, 0)
    band, metrics = m2po_band(log_ratios, advantages, algorithm("m2po", m2po_budget=0.25))
    assert band == pytest.approx((0.53986, 1.85232), abs=1e-5)
    assert metrics == pytest.approx({"m2po/m2_before": 0.405, "m2po/m2_after": 0.25, "m2po/tau": 0.38**0.5})
    assert m2po_band(log_ratios, advantages, algorithm("m2po", m2po_budget=0.5))[0] == UNCLIPPED
    assert m2po_band(log_ratios, advantages, algorithm("m2po", m2po_budget=0.001))[0] == (0.7, 1.5)


@given(st.lists(st.floats(0.3, 5), min_size=1, max_size=20))
def test_the_m2po_band_spends_exactly_its_budget(log_ratios):
    _, metrics = m2po_band(vector(*log_ratios, 0.01), vector(*[1] * (len(log_ratios) + 1)), algorithm("m2po"))
    assert metrics["m2po/m2_after"] == pytest.approx(0.04)


def test_kl_estimators():
    values = [token_kl(vector(0.5), vector(2), name).item() for name in ("k1", "k2", "k3", "k3_ratio")]
    assert values == pytest.approx([0.5, 0.125, 0.10653, 0.21306], abs=1e-5)


@pytest.mark.parametrize(("limit", "expected"), [(0.2, 0.045), (None, 0.005)])
def test_the_value_loss(limit, expected):
    batch = [trajectory(values=vector(0.5), value_targets=vector(1), weight=1.0)]
    loss = value_loss(ValueInputs.of(batch), {"values": vector(0.9)}, algorithm("ppo", value_clip=limit))
    assert loss.terms["value_loss"].item() == pytest.approx(expected)


def test_sequence_error_its_mask_and_its_metrics():
    gaps = vector(0, -0.1, 1.5)
    far = trajectory(1.0, 3, old=gaps, sampler_logprobs=[0, 0, 0])
    near = trajectory(0.0, 2, old=vector(0, math.log(2.5)), sampler_logprobs=[0, 0])
    broken, absent = trajectory(0.0, old=vector(0), sampler_logprobs=[math.nan]), trajectory(old=vector(0))
    assert sequence_error(far) == pytest.approx(2.19562, abs=1e-5)
    assert sampler_correction(gaps.exp(), algorithm()).tolist() == pytest.approx([1, 0.90484, 2], abs=1e-5)
    assert sampler_correction(
        vector(0.4, 0.5, 2, 2.1), algorithm(sampler_correction="icepop", sampler_clip_low=0.5)
    ).tolist() == [0, 0.5, 2, 0]

    batch = [far, near, broken, absent]
    mask_by_sequence_error(batch, 2.0)
    assert [t.in_loss for t in batch] == [False, True, False, True]
    assert mismatch_metrics(batch, algorithm()) == pytest.approx(
        {
            "num_masked_seqs_by_logprob_error": 2, "masked_correct_pct": 0.5,
            "max_seq_mult_prob_error": 2.19562, "mean_seq_mult_prob_error": 1.97281, "min_seq_mult_prob_error": 1.75,
            **{f"{which}_seq_mult_prob_error_after_mask": 1.75 for which in ("max", "mean", "min")},
            "token_mult_prob_error": 1.75, "gen_kl_error": (1.5 - math.log(2.5)) / 2,
            "sampling_importance_ratio": 1.5, "is_oob_ratio": 0.5,
        },
        abs=1e-5,
    )  # fmt: skip


@pytest.mark.parametrize("logprobs", [(0.0, -1.0), (-1.0, 0.0), (0.0, 0.0), (-1e-7, -1e-7), (-200.0, -1.0)])
def test_orpo_stays_finite_on_a_certain_or_an_impossible_completion(logprobs):
    config = rlhf.load_recipe({"model": {"name": "m"}, "algorithm": {"name": "dpo", "loss": "orpo"}}).algorithm
    sizes = {"lengths": [1, 1], "completions": [0, 1], "tokens": np.ones((1, 2), int), "all_chosen_tokens": 1}
    pair = PairInputs(reference=np.zeros((1, 2)), margins=np.zeros(1), all_pairs=1, **sizes)
    logprobs = torch.tensor(logprobs, requires_grad=True)
    loss = sum(dpo_loss(pair, {"logprobs": logprobs}, config).terms.values())
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all() and logprobs.grad[0] <= -1 and logprobs.grad[1] >= 0
    assert not config.needs_reference
