"""What a real vLLM server is sent, and what counts when its context is full. One run serves both tests."""

import os

import pytest
import torch

import rlhf
from tests.support.commands import run_command
from tests.support.models import load, write_model
from tests.support.runs import live_settings, read_rows, write_rows

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.xdist_group("one-vllm-run")]
CONTEXT = 64


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """LoRA in bfloat16 with trained tokens, so that merged weights are sent. The server computes in float32."""
    folder = tmp_path_factory.mktemp("on-vllm")
    base = write_model(folder / "base", hidden_size=64, num_attention_heads=2, num_key_value_heads=2, head_dim=32)
    load(base).bfloat16().save_pretrained(base)
    vllm = {"program": os.environ.get("RLHF_VLLM", "vllm"), "args": [f"--max-model-len={CONTEXT}", "--dtype=float32"]}
    held_out = [{"prompt": "w5 w6"}, {"prompt": "w7"}, {"prompt": "w8"}, {"prompt": "w5 " * 2 * CONTEXT}]
    settings = live_settings(
        base,
        folder,
        model={"dtype": "bfloat16", "lora": {"rank": 4, "train_tokens": ["<end>"]}},
        data={"eval": write_rows(folder / "held.jsonl", held_out)},
        rollout={"engine": "vllm", "vllm": vllm},
        optimizer={"lr": 3e-5},
        train={"steps": 3, "checkpoint_every": 1},
        eval={"samples_per_prompt": 0, "metric": "reward/right"},
    )

    def right(completions, **_):
        return [1.0] * len(completions)

    return rlhf.train(settings, [*settings["rewards"], right])


def test_the_server_samples_from_the_merge_that_an_export_has(run):
    """`test_exports.py` shows that this merge has its adapter's effect, though the update is too small for bfloat16."""
    assert run_command("export", run / "checkpoints/step-000002", run.parent / "second")[0] == 0
    rows = [row for row in read_rows(run / "rollouts.jsonl") if row["step"] == 3]

    def distance(folder):
        model, gaps = load(folder), []
        for row in rows:
            prompt, response = row["prompt_tokens"], row["response_tokens"]
            logprobs = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            gaps.append(logprobs[range(len(response)), response] - torch.tensor(row["sampler_logprobs"]))
        return torch.cat(gaps).abs().mean()

    assert distance(run.parent / "second") < distance(run.parent / "base") / 20


def test_a_prompt_that_fills_the_context_counts_as_wrong(run):
    result = read_rows(run / "eval.jsonl")[-1]["sets"]["eval"]
    assert result["greedy"]["accuracy"] == 3 / 4 and result["greedy"]["failed"] + result["dropped_prompts"] == 1
