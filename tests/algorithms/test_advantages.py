import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.algorithms.advantages import Moments, assign_advantages, whiten
from rlhf.algorithms.filters import apply_masks, sample_dynamically, shaped_reward
from rlhf.rewards.process import set_token_rewards
from rlhf.types import Turn
from tests.support.samples import algorithm, sample, trajectory, vector


def assign(batch, config):
    counts = apply_masks(batch, config)
    return counts | assign_advantages(batch, config, Moments())[0]


def unwhitened(config):
    return config.model_copy(update={"whiten_advantages": False})


def with_reward_kl(**fields):
    return trajectory(1.0, 3, old=vector(0.1, -0.2, 0.3), reference=vector(0, 0, 0), **fields)


def test_leave_one_out():
    batch = [trajectory(reward) for reward in (1.0, 0.0, None, 0.0, 0.0)] + [trajectory(1.0, group=1)]
    assign(batch, algorithm("rloo"))
    assert [t.advantages.item() for t in batch if t.in_loss] == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3, 0])


def test_returns_carry_the_reward_side_kl():
    assign(batch := [with_reward_kl()], unwhitened(algorithm("reinforce_plus_plus", kl_coef=0.1)))
    assert batch[0].advantages.tolist() == pytest.approx([0.98, 0.99, 0.97])


def test_gae_and_its_targets_which_clipping_leaves_alone():
    values = vector(0.5, 0.2, 0.8)
    keys = {"kl_coef": 0.1, "gamma": 0.9, "gae_lambda": 0.5, "whiten_advantages": False}
    plain, clipped = with_reward_kl(values=values), with_reward_kl(values=values)
    assign([plain], algorithm("ppo", **keys))
    assign([clipped], algorithm("ppo", advantage_clip_high=0.1, **keys))
    assert plain.advantages.tolist() == pytest.approx([-0.052575, 0.6165, 0.17])
    assert clipped.advantages.tolist() == pytest.approx([-0.052575, 0.1, 0.1])
    assert plain.value_targets.tolist() == clipped.value_targets.tolist() == pytest.approx([0.447425, 0.8165, 0.97])
    assert values.tolist() == [0.5, 0.2, 0.8]


@given(st.lists(st.floats(-2, 2), min_size=1, max_size=70), st.sampled_from([0.0, 0.3, 0.99, 1.0]))
def test_returns_of_any_length_are_the_papers_sum(gaps, gamma):
    config = unwhitened(algorithm("reinforce_plus_plus", kl_coef=1.0, gamma=gamma))
    batch = [trajectory(0.0, len(gaps), old=vector(*[0] * len(gaps)), reference=vector(*gaps))]
    assign(batch, config)
    expected = [sum(gamma**ahead * gap for ahead, gap in enumerate(gaps[at:])) for at in range(len(gaps))]
    assert batch[0].advantages.tolist() == pytest.approx(expected, abs=1e-9)


def test_statistics_span_the_chunks_of_a_large_step():
    lengths, rewards = (50_000, 40_000, 70_000, 3), (1.0, 0.0, 0.25, -2.0)
    batch = [trajectory(reward, length) for reward, length in zip(rewards, lengths, strict=True)]
    metrics = assign(batch, algorithm("reinforce_plus_plus_baseline"))
    tokens = vector(*rewards).repeat_interleave(torch.tensor(lengths))
    expected = (tokens - tokens.mean()) / tokens.std(correction=0)
    assert torch.cat([t.advantages for t in batch]).allclose(expected)
    figures = [metrics[f"advantages/{name}"] for name in ("mean", "min", "max")]
    assert figures == pytest.approx([0, expected.min().item(), expected.max().item()], abs=1e-9)


def test_whitening_is_over_tokens():
    batch = [trajectory(length=2, advantages=vector(0.5, 0.5)), trajectory(length=6, advantages=vector(*[-0.5] * 6))]
    whiten(batch)
    assert [t.advantages[0].item() for t in batch] == pytest.approx([1.73205, -0.57735], abs=1e-5)
    flat = [trajectory(length=3, advantages=vector(0.1, 0.1, 0.1))]
    whiten(flat)
    assert flat[0].advantages.tolist() == [0, 0, 0]


def test_penalties_overwrite_a_turn_and_metrics_come_after_clipping():
    turns = [Turn(0, 2), Turn(3, 5, invalid_tool_call=True, malformed_thinking=True)]
    batch = [
        trajectory(1.5, 5, action_mask=[1, 1, 0, 1, 1], turns=turns),
        trajectory(9.0, turns=turns, mask_sample=True),
    ]
    config = algorithm(
        norm_mean="none", norm_std="none", invalid_tool_call_advantage=-5, malformed_thinking_advantage=-1,
        advantage_clip_low=-2, advantage_clip_high=1,
    )  # fmt: skip
    metrics = assign(batch, config)
    assert batch[0].advantages.tolist() == [1, 1, -2, -2]
    assert not batch[1].in_loss
    expected = {
        "advantages/min": -2, "advantages/max": 1, "advantages/mean": -0.5, "num_assistant_messages": 2,
        "num_invalid_tool_calls": 1, "num_malformed_thinking": 0, "invalid_tool_call_rate": 0.5,
        "malformed_thinking_rate": 0,
    }  # fmt: skip
    assert {name: metrics[name] for name in expected} == expected


def test_distillation_statistics_come_before_clipping():
    batch = [trajectory(length=2, old=vector(-1, -4), teacher=vector(-2, -1))]
    metrics = assign(batch, algorithm("opd", teachers={"t": "m"}, advantage_clip_high=0.5))
    assert metrics["on_policy_distillation/teacher_student_logprob_gap_mean"] == 1
    assert metrics["on_policy_distillation/adv_mean"] == 1
    assert metrics["on_policy_distillation/adv_std"] == pytest.approx(8**0.5)
    assert (metrics["advantages/max"], metrics["advantages/mean"]) == (0.5, -0.25)


def test_a_mask_clears_the_loss_but_not_the_baseline_and_counts_its_first_cause():
    batch = [
        trajectory(1.0),
        trajectory(None, length=0, mask_sample=True),
        trajectory(0.0, length=0, mask_sample=True),
        trajectory(0.0, mask_sample=True, finish_reason="length"),
        trajectory(0.0, finish_reason="length"),
    ]
    metrics = assign(batch, algorithm("dr_grpo", overlong_filtering=True))
    assert [t.in_loss for t in batch] == [True, False, False, False, False]
    assert [value for name, value in metrics.items() if name.startswith("num_")] == [1, 1, 1, 1]
    assert torch.equal(batch[0].advantages, vector(0.75))


def test_overlong_shaping():
    config = algorithm(overlong_buffer=20)
    assert [shaped_reward(sample(0.0, length), config, 100) for length in (10, 80, 90, 100, 120)] == [
        0,
        0,
        -0.5,
        -1,
        -1,
    ]
    assert shaped_reward(sample(None, 100), config, 100) is None


def test_dynamic_sampling_keeps_the_first_groups_whose_raw_rewards_differ():
    rewards = {"flat": (1, 1), "a": (1, 0), "unscored": (None, None), "lone": (1, None), "b": (0, 1), "c": (0, 2)}
    samples = [sample(reward, 1 + index, group) for group, pair in rewards.items() for index, reward in enumerate(pair)]
    kept, metrics = sample_dynamically(samples, 2)
    assert [s.group for s in kept] == ["a", "a", "b", "b"]
    assert (metrics["dynamic_sampling/dropped_groups"], metrics["dynamic_sampling/surplus_groups"]) == (3, 1)


@pytest.mark.parametrize("groups", [[0, 0, 0], [0, 1, 2]])
def test_with_process_credit_a_response_gains_nothing_by_failing(groups):
    steps = [[1.0, 1.0, 1.0, 1.0], [1.0, 0.0, 1.0, 1.0]]
    scored = [trajectory(sum(own), 4, group) for own, group in zip(steps, groups, strict=False)]
    for each, own in zip(scored, steps, strict=True):
        set_token_rewards(each.sample, vector(*own).numpy())
    failed = trajectory(3.0, 4, groups[2], failure="response")  # with the lowest reward, as `settle_failures` leaves it
    config = algorithm(credit="process", norm_mean="batch", norm_std="none")
    assign_advantages([*scored, failed], config, Moments())
    assert [t.advantages[0].item() for t in scored] == pytest.approx([4 - 4 * 10 / 9, 3 - 4 * 10 / 9])
    assert failed.advantages.tolist() == pytest.approx([3 - 4 * 10 / 9] * 4)
