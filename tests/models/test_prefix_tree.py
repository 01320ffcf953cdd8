"""A model over a prefix tree, against one plain pass of transformers for each sequence."""

import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlhf.models.heads import HeadOptions
from rlhf.models.kernels.fused_layers import fuse_layers
from rlhf.models.kernels.linear import speed_up_linear_layers
from rlhf.models.networks import language_model
from rlhf.models.packing import pack
from rlhf.models.pretrained import open_pretrained
from rlhf.types import TokenSequence
from tests.support.families import FAMILIES
from tests.support.models import VOCABULARY, load
from tests.support.oracle import token_outputs
from tests.support.runs import TEMPERATURE, replay_settings, train, write_rows
from tests.support.trees import forests, token_sequences

CPU = torch.device("cpu")
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1},
    "qwen3": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
}


def sequence(prompt, response, mask=None):
    return TokenSequence(np.array(prompt, np.int32), np.array(response, np.int32), mask and np.array(mask, bool))


EVERY_KIND_OF_SHARING = [
    sequence([5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15]),
    sequence([5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15]),  # twice
    sequence([5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 16], [1, 0, 0, 1, 1, 0, 1, 1]),  # the same input, another target
    sequence([5, 6, 7], [8, 9, 20, 21]),
    sequence([5, 6], [7, 8]),  # inside the first
    sequence([5, 6, 7, 8, 9, 10], [30, 31, 32], [0, 1, 1]),  # a response is part of its prompt
    sequence([5], []),
    sequence([6], [7]),
]


@functools.cache
def models_of(folder):
    network = language_model(open_pretrained(str(folder), "model.name"), torch.float64, TEMPERATURE)
    fuse_layers(network.model)
    speed_up_linear_layers(network)
    return network, load(folder)


def outputs_of_shards(network, sequences, shards):
    """One pass over the shards' tokens side by side, which is what Ulysses's exchanges amount to."""
    parts = [pack(sequences, shard, shards, CPU) for shard in range(shards)]
    joined = {
        name: torch.cat([getattr(part, name) for part in parts]) for name in ("tokens", "positions", "rows", "targets")
    }
    predicting = torch.cat([part.predicting + shard * len(part.tokens) for shard, part in enumerate(parts)])
    batch = dataclasses.replace(parts[0], predicting=predicting, **joined)
    return network(batch, options=HeadOptions(entropy_gradient=True))[batch.rows.argsort()]


def outputs_alone(model, sequence):
    row = {"prompt_tokens": sequence.prompt.tolist(), "response_tokens": sequence.response.tolist()}
    if sequence.action_mask is not None:
        row["action_mask"] = sequence.action_mask
    return torch.stack(token_outputs(model, row, TEMPERATURE), 1)


@pytest.mark.parametrize("architecture", MODELS)
@settings(max_examples=20)
@given(st.builds(token_sequences, forests(10), st.sampled_from([2, VOCABULARY])), st.integers(1, 5))
@example(EVERY_KIND_OF_SHARING, 1)
@example(EVERY_KIND_OF_SHARING, 4)
def test_a_tree_equals_one_pass_for_each_sequence_in_value_and_gradient(tiny, architecture, sequences, shards):
    assert_tree_equals_passes(tiny(architecture, **MODELS[architecture]), sequences, shards)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tree_equals_separate_passes_in_every_family(tiny, family):
    assert_tree_equals_passes(tiny(family), EVERY_KIND_OF_SHARING, 3)


@settings(max_examples=12)
@given(st.builds(token_sequences, forests(6) | forests(100, 4), st.sampled_from([2, VOCABULARY])), st.integers(1, 3))
def test_a_recurrent_branch_starts_from_its_parents_state(tiny, sequences, shards):
    assert_tree_equals_passes(tiny("qwen3_5_text"), sequences, shards)


def assert_tree_equals_passes(folder, sequences, shards):
    network, plain = models_of(folder)
    actual = outputs_of_shards(network, sequences, shards)
    expected = torch.cat([outputs_alone(plain, each) for each in sequences])
    direction = torch.arange(1.0, expected.numel() + 1).sin().view_as(expected)

    def with_gradients(outputs, model):
        names, parameters = zip(*model.named_parameters(), strict=True)
        gradients = torch.autograd.grad((outputs * direction).sum(), parameters, allow_unused=True)  # vision towers
        named = zip((name.replace("language_model.", "") for name in names), gradients, strict=True)
        return outputs, {name: gradient for name, gradient in named if gradient is not None}

    # Even in a float64 model, transformers' norms are float32.
    torch.testing.assert_close(with_gradients(actual, network), with_gradients(expected, plain), atol=1e-4, rtol=1e-4)


def test_three_groups_whose_prompts_share_300_tokens_compute_those_once(tiny, tmp_path):
    shared = random.Random(0).choices(range(VOCABULARY), k=300)
    rows = [
        {
            "step": 1, "group": group, "prompt_tokens": shared + [5 + group] * 10, "response_tokens": [5 + member] * 8,
            "finish_reason": "stop", "reward": member,
        }
        for group in range(3)
        for member in range(4)
    ]  # fmt: skip
    keys = {"rollout": {"prompts_per_step": 3}, "train": {"steps": 1}}
    (metrics,) = train(replay_settings(tiny(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", **keys))
    assert metrics["tokens/computed"] == 300 + 3 * (10 + 4 * 7)  # no model reads a response's last token
