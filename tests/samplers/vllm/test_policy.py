"""`rlhf.Policy` on vLLM: it samples from its current weights, and survives servers that do not start."""

import pytest
import torch

import rlhf
from rlhf.samplers.vllm import launch
from tests.support.vllm_servers import recipe_for, stand_in

PROMPT = " ".join(str(word % 50) for word in range(140))  # longer than a block of the prefix cache


def sample(policy):
    return [episode.sequences[0] for episode in policy.sample([PROMPT], n=4)[0]]


def worst_gap(policy, sequences):
    pairs = zip(sequences, policy.forward(sequences), strict=True)
    return max((sequence.sampler_logprobs - outputs.logprobs).abs().max().item() for sequence, outputs in pairs)


def train_on(policy, sequences):
    policy.forward_backward(sequences, lambda sequence, outputs: outputs.logprobs.sum())
    assert policy.optim_step(lr=0.01) > 0


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("takes_adapters", "lora", "gpus"), [(False, None, None), (True, {"rank": 4}, None), (False, None, 2)]
)
def test_samples_come_from_the_current_weights_after_a_step_and_after_a_load(
    model, streaming, adapting, tmp_path, takes_adapters, lora, gpus
):
    if gpus and 0 < torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} CUDA devices, or none")
    recipe = recipe_for(model, tmp_path / "run", [adapting if takes_adapters else streaming], lora, temperature=0.8)
    with rlhf.Policy(recipe, ["train.zero_stage=3"], gpus=gpus) as policy:
        sequences = sample(policy)
        assert worst_gap(policy, sequences) < 1e-3
        for step in (1, 2):
            train_on(policy, sequences)
            assert worst_gap(policy, sequences) > 0.05  # the step is large enough to show stale weights
            sequences = sample(policy)
            assert worst_gap(policy, sequences) < 1e-3
            if step == 1:
                checkpoint = policy.save(tmp_path / "saved")
        latest = sample(policy)  # with no call between this and `load` that would end the sampling
        policy.load(checkpoint)
        assert worst_gap(policy, sample(policy)) < 1e-3
        assert worst_gap(policy, latest) > 0.05


def test_a_policy_gets_its_gpus_back_from_servers_that_do_not_start(model, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "place", lambda recipe, trainer: launch.Placement([[]], shared=True))
    recipe = recipe_for(model, tmp_path / "run", vllm={"program": stand_in(tmp_path, "exit 3")})
    sequences = [rlhf.Sequence([5, 6], [7, 8, 9])]
    with rlhf.Policy(recipe, ["train.zero_stage=3"]) as policy:
        [before] = policy.forward(sequences)
        with pytest.raises(rlhf.RunError, match="exited with status 3"):
            sample(policy)
        assert not policy._weights._offloaded  # a CPU could go on without the reload, and a GPU could not
        assert torch.equal(policy.forward(sequences)[0].logprobs, before.logprobs)
        train_on(policy, sequences)
