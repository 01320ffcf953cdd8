import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from rlhf.models.prefix_tree import attention_pairs
from rlhf.models.shape import ModelShape
from rlhf.reporting.metrics import Throughput, sample_metrics
from rlhf.trainer.schedule import schedule_factor
from rlhf.types import TokenSequence
from tests.support.samples import recipe, sample
from tests.support.trees import forests, token_sequences


def test_lengths_of_correct_and_incorrect_responses():
    samples = [sample(*pair) for pair in ((2, 3), (1, 5), (-3, 2), (0, 4), (None, 16))]
    samples[0].mask_sample = True
    metrics = sample_metrics(1, samples, has_rewards=True)
    assert (metrics["response_len/Correct/mean"], metrics["response_len/Incorrect/mean"]) == (4.0, 3.0)
    assert (metrics["reward/mean"], metrics["response_len/mean"], metrics["tokens/response"]) == (0, 6, 30)


def test_a_mean_over_nothing_is_left_out():
    metrics = sample_metrics(1, [sample(0.0, group=1), sample(None, group=2)], has_rewards=True)
    assert not {"response_len/Correct/mean", "flat_group_fraction"} & metrics.keys()
    assert "reward/mean" not in sample_metrics(1, [sample(0.0)], has_rewards=False)


@pytest.mark.parametrize(
    ("schedule", "later"),
    [
        ("constant", [1, 1, 1]),
        ("linear", [0.75, 0.5, 0.25]),
        ("cosine", [0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4]),
    ],
)
def test_schedules(schedule, later):
    settings = recipe(optimizer={"schedule": schedule, "warmup_steps": 1}, train={"steps": 3, "updates_per_step": 2})
    assert [schedule_factor(settings, done, 6 - done) for done in range(6)] == pytest.approx([0.5, 1, 1, *later])


LAYERS = {
    "llama": ({}, [None]),
    "mistral": ({"sliding_window": 4}, [4]),
    "gpt_oss": ({"sliding_window": 3, "num_hidden_layers": 2}, [3, None]),
    "qwen3_next": ({"num_hidden_layers": 4}, [None]),  # three of its layers are recurrent
}
CONFIGS = {name: AutoConfig.for_model(name, **settings) for name, (settings, _) in LAYERS.items()}


@given(st.sampled_from(list(LAYERS)), st.builds(token_sequences, forests(10), st.just(2)))
def test_attention_pairs_are_the_keys_that_each_distinct_prefix_sees(name, sequences):
    read = [(*sequence.prompt.tolist(), *sequence.response[:-1].tolist()) for sequence in sequences]
    prefixes = {tokens[:end] for tokens in read for end in range(1, len(tokens) + 1)}
    by_layer = [sum(len(prefix[-window:] if window else prefix) for prefix in prefixes) for window in LAYERS[name][1]]
    assert attention_pairs(CONFIGS[name], sequences) == sum(by_layer) // len(by_layer)


def test_mfu_counts_the_flops_of_a_long_sample(tiny, monkeypatch):
    tokens, model = 600, AutoModelForCausalLM.from_pretrained(tiny(), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, tokens, dtype=torch.long)).logits.sum().backward()
    by_operation = counter.get_flop_counts()["Global"]
    # Eager attention also computes the half that the causal mask hides.
    expected = by_operation[torch.ops.aten.mm] + by_operation[torch.ops.aten.bmm] / 2
    assert by_operation[torch.ops.aten.bmm] > 10 * by_operation[torch.ops.aten.mm]

    monkeypatch.setattr("rlhf.reporting.metrics.measure_peak", lambda *_: 1.0)
    pairs = attention_pairs(model.config, [TokenSequence(np.zeros(1, np.int32), np.zeros(tokens, np.int32))])
    row = {f"tokens/{name}": tokens for name in ("response", "computed", "predicted", "unshared")}
    row |= {"tokens/attention_pairs": pairs, "time/step": 1.0, "time/train": 1.0}
    meter = Throughput(ModelShape.of(model.config), False, torch.float32, torch.device("cpu"), 1)
    assert meter.metrics(row)["perf/mfu"] == pytest.approx(expected, rel=0.005)
