"""What the engine does with memory, and what it asks of the host."""

import itertools
import re
import traceback
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Qwen3Config

from rlhf.algorithms.losses import Loss
from rlhf.config.recipe import TrainConfig
from rlhf.memory.training import USABLE, activation_bytes, layers_to_recompute
from rlhf.methods.rl.learner import RLLearner
from rlhf.models.packing import pack
from rlhf.models.shape import ModelShape
from rlhf.runs.rollout_log import RolloutRow
from rlhf.runs.state import LearnerState
from rlhf.runtime.ranks import open_ranks
from rlhf.runtime.topology import connect
from rlhf.trainer import engine, recomputation, zero
from rlhf.trainer.client import Batch
from rlhf.trainer.offload import offload, reload
from rlhf.trainer.recipe_models import load_models, open_sources
from rlhf.trainer.weights import PolicyWeights
from tests.support.models import load
from tests.support.runs import make_rollouts
from tests.support.samples import recipe, sample
from tests.support.small_zero import shrink_thresholds

SAMPLES = [RolloutRow(**row).to_sample("") for row in make_rollouts(steps=1) if row["response_tokens"]]
SEQUENCES = [sample.sequences[0] for sample in SAMPLES]
QWEN3_8B = ModelShape.of(Qwen3Config(num_hidden_layers=36, intermediate_size=12288, num_key_value_heads=8))


@pytest.fixture
def learner_of():
    with open_ranks() as ranks:

        def build(folder, dtype="float32", algorithm=None, optimizer=None, **train):
            sections = {"train": train, "algorithm": algorithm or {}, "optimizer": optimizer or {}}
            settings = recipe(model={"name": str(folder), "dtype": dtype}, **sections)
            models = load_models(ranks, settings, open_sources(settings, ranks))
            return RLLearner(settings, models, LearnerState(), lambda _: settings.train.steps)

        yield build


def weights_of(learner):
    return {name: w.cpu().clone() for name, w in PolicyWeights(learner.models.policy.shard, None).named_weights()}


def logprob_loss(_, outputs):
    return Loss({"loss": outputs["logprobs"].sum() / 100}, {})


@pytest.mark.parametrize(
    ("dtype", "stage", "offloaded"),
    [
        *((dtype, 0, "none") for dtype in ("float32", "bfloat16")),
        *itertools.product(("float32", "bfloat16"), (1, 2, 3), ("none", "optimizer")),
        ("float32", 3, "all"),
    ],
)
def test_gradients_add_up_over_calls_whatever_happens_between_them(
    tiny, learner_of, monkeypatch, dtype, stage, offloaded
):
    """Each sequence is a micro-batch, so one call on two sequences adds the same two gradients as two calls do."""
    shrink_thresholds(monkeypatch.setattr)
    keys = {"zero_stage": stage, "offload": offloaded, "micro_batch_tokens": 1, "compile": False}
    plain, busy = (learner_of(tiny(), dtype, optimizer={"name": "sgd"}, **keys) for _ in range(2))
    start, policy, (first, second, discarded) = weights_of(plain), busy.models.policy, SEQUENCES[:3]
    for _ in range(2):
        plain.models.policy.forward_backward(Batch([first, second], logprob_loss))
        expected = plain.models.policy.optim_step(0.1)

        policy.forward_backward(Batch([discarded], logprob_loss))
        policy.shard.discard_gradient()
        policy.forward_backward(Batch([first], logprob_loss))
        policy.predict([discarded])
        weights_of(busy)
        reload(offload([policy.shard]))
        policy.forward_backward(Batch([second], logprob_loss))
        policy.predict([discarded])
        reload(offload([policy.shard]))
        assert policy.optim_step(0.1) == pytest.approx(expected, rel=1e-6)
        torch.testing.assert_close(weights_of(busy), weights_of(plain))
    assert not any(weight.equal(start[name]) for name, weight in weights_of(busy).items() if weight.ndim > 1)


@given(st.integers(1, 2**17), st.floats(-1e10, 1e11))
def test_the_fewest_layers_that_fit_are_recomputed(tokens, room):
    fitting = [n for n in range(37) if activation_bytes(QWEN3_8B, TrainConfig(), tokens, n, 2) <= room * USABLE]
    assert layers_to_recompute(QWEN3_8B, TrainConfig(), tokens, room, 2) == min(fitting, default=36)


@pytest.mark.integration
def test_less_memory_recomputes_more_layers_and_makes_the_same_update(tiny, learner_of, monkeypatch):
    shrink_thresholds(monkeypatch.setattr)

    def step(free, **train):
        monkeypatch.setattr(recomputation, "free_bytes", lambda device: free)
        learner, calls = learner_of(tiny(num_hidden_layers=4), compile=False, zero_stage=3, **train), []
        for layer in learner.models.policy.shard.network.model.layers:
            layer.mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        learner.models.policy.forward_backward(Batch(SEQUENCES, logprob_loss))
        learner.models.policy.optim_step(1e-3)
        return len(calls) - 4, weights_of(learner)

    monkeypatch.setattr(recomputation, "pass_bytes", lambda *_: {})
    tokens = len(pack(SEQUENCES, 0, 1, connect(1).device).tokens)
    recomputed, expected = step(1e9)
    assert recomputed == 0
    shape = ModelShape.of(load(tiny(num_hidden_layers=4)).config)
    for layers in (1, 3):
        recomputed, weights = step(activation_bytes(shape, TrainConfig(), tokens, layers, 4) / USABLE + 1)
        assert recomputed == layers
        torch.testing.assert_close(weights, expected)
    assert (step(0)[0], step(0, activation_checkpointing=False)[0], step(1e9, activation_checkpointing=True)[0]) == (
        4,
        0,
        4,
    )


def test_weights_can_be_gathered_after_forward_passes_with_no_update(tiny, learner_of, monkeypatch):
    shrink_thresholds(monkeypatch.setattr)
    learner = learner_of(tiny(num_hidden_layers=4), compile=False, zero_stage=3)
    policy = learner.models.policy
    learner.learn(1, SAMPLES)
    expected = weights_of(learner)
    assert any(p.ds_status.name == "NOT_AVAILABLE" for p in policy.shard.network.parameters()), (
        "weights should be released"
    )
    for passes in (1, 2, 3):
        for _ in range(passes):
            policy.predict(SEQUENCES[:2])
        torch.testing.assert_close(weights_of(learner), expected, atol=0, rtol=0)
        learner.learn(1, SAMPLES)
        expected = weights_of(learner)


def test_a_float32_checkpoint_is_narrowed_a_layer_at_a_time(tiny, learner_of, monkeypatch):
    folder, whole_copies = tiny(num_hidden_layers=4, tie_word_embeddings=False), []
    partition, build = zero.deepspeed.zero.Init, engine.ShardedModel.__init__

    def remember(self, network, *arguments, **keywords):
        remember.network = network
        build(self, network, *arguments, **keywords)

    def count_then_partition(**keywords):
        narrowed = [p for p in remember.network.parameters() if p.dtype == torch.bfloat16 and not hasattr(p, "ds_id")]
        whole_copies.append(sum(p.numel() for p in narrowed))
        return partition(**keywords)

    monkeypatch.setattr(engine.ShardedModel, "__init__", remember)
    monkeypatch.setattr(zero.deepspeed.zero, "Init", count_then_partition)
    learner, stored = learner_of(folder, "bfloat16", compile=False, zero_stage=3), load(folder)
    assert max(whole_copies) == sum(p.numel() for p in stored.model.layers[0].parameters())
    expected = {name: weight.detach().bfloat16() for name, weight in stored.named_parameters()}
    torch.testing.assert_close(weights_of(learner), expected, atol=0, rtol=0)
    assert learner.models.policy.shard.network.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", [{"kl_coef": 0.1, "entropy_coef": 0.01}, {"name": "gspo"}, {"name": "ppo"}])
def test_our_code_does_not_wait_for_the_gpu_between_micro_batches(tiny, learner_of, monkeypatch, algorithm):
    learner, own = learner_of(tiny(), algorithm=algorithm, micro_batch_tokens=60), engine.ShardedModel._packed
    learner.learn(1, SAMPLES)
    waits = []

    def note(message, *_):
        if "called a synchronizing" in str(message):
            callers = traceback.extract_stack()[:-1]
            waits.append(
                [frame for frame in callers if not re.search(r"/torch/|/_?(py_)?warnings\.py", frame.filename)]
            )

    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield from own(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(engine.ShardedModel, "_packed", watched)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        learner.learn(2, SAMPLES)
        torch.cuda.set_sync_debug_mode("warn")
        torch.ones(1, device="cuda").item()  # shows that waits are seen
        torch.cuda.set_sync_debug_mode("default")
    *during_the_step, control = waits
    assert control[-1].filename == __file__
    assert [stack[-1] for stack in during_the_step if "/deepspeed/" not in stack[-1].filename] == []


@pytest.mark.gpu
def test_a_pass_that_would_not_fit_the_gpu_recomputes_some_layers(tiny, learner_of):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "num_hidden_layers": 12, "initializer_range": 0.02}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    learner = learner_of(tiny(**sizes), "bfloat16", micro_batch_tokens=2**15)
    # 14 GB of activations
    samples = [sample(reward=index % 2, response_tokens=[index] * 1000) for index in range(32)]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + 16e9) / torch.cuda.mem_get_info()[1])
    try:
        assert all(learner.learn(step, samples)["grad_norm"] > 0 for step in (1, 2))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 0 < learner.models.policy.shard.recomputation.layers < 12
