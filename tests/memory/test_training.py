import functools

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import rlhf
from rlhf.config.recipe import TrainConfig
from rlhf.memory.training import (
    GIB,
    TrainerMemory,
    auto_micro_batch_tokens,
    micro_batch_fits,
    resident_bytes,
    saved_per_layer,
)
from rlhf.models.kernels.fused_layers import fuse_layers
from rlhf.models.kernels.linear import speed_up_linear_layers
from rlhf.models.networks import language_model
from rlhf.models.packing import pack
from rlhf.models.planning import plan_micro_batches
from rlhf.models.pretrained import open_pretrained
from rlhf.models.shape import ModelShape
from rlhf.runtime.topology import connect
from rlhf.trainer.recomputation import Recomputation
from tests.support.families import FAMILIES
from tests.support.models import load
from tests.support.published_shapes import PUBLISHED, published_config
from tests.support.samples import sequence

H100 = 85e9


def matrix_weights(model):
    return sum(weight.numel() for weight in model.parameters() if weight.ndim == 2 and weight.requires_grad)


def estimate(model, ranks, *overrides):
    recipe = rlhf.load_recipe("quickstart", overrides)
    return resident_bytes(recipe, ModelShape.of(model.config), ranks, 2)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_the_config_gives_the_number_of_weights(tiny, architecture, tied):
    model = load(tiny(architecture, tie_word_embeddings=tied))
    assert ModelShape.of(model.config).parameters == matrix_weights(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_gives_the_text_models_weights_in_every_family(tiny, family):
    model = load(tiny(family))
    weights = {weight: name for name, weight in model.get_decoder().named_parameters()} | {model.lm_head.weight: "head"}
    expected = sum(weight.numel() for weight, name in weights.items() if weight.ndim > 1 and not name.endswith("bias"))
    assert ModelShape.of(model.config).parameters == expected


def test_a_token_meets_only_its_experts_and_a_recurrent_layer_has_no_keys():
    """Qwen3-30B-A3B's model card says 30.5B in all, and 3.3B activated."""
    sizes = {"num_hidden_layers": 48, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
    shape = ModelShape.of(AutoConfig.for_model("qwen3_moe", **sizes))
    assert shape.parameters == pytest.approx(30.5e9, abs=5e7)
    assert shape.layers * shape.layer_parameters + 2 * shape.head_parameters == pytest.approx(3.3e9, abs=6e7)
    hybrid = ModelShape.of(AutoConfig.for_model("qwen3_next"))  # three layers in four are recurrent
    assert (hybrid.key_width, hybrid.recurrent_state) == (2 * 256 / 4, 32 * 128 * 128 * 3 / 4)


@pytest.mark.parametrize(("stage", "bytes_a_weight"), [(1, 2 + 4 + 12 / 8), (2, 2 + 16 / 8), (3, 18 / 8)])
def test_each_zero_stage_shards_one_more_part(tiny, stage, bytes_a_weight):
    model = load(tiny())
    assert sum(estimate(model, 8, f"train.zero_stage={stage}").values()) == bytes_a_weight * matrix_weights(model)


def test_lora_has_gradients_for_its_adapters_alone(tiny):
    model = load(tiny())
    gradients = estimate(model, 1, "model.lora.rank=4")["gradients"]
    assert gradients == 4 * matrix_weights(
        peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    )


@functools.cache
def published(name):
    return ModelShape.of(published_config(name))


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_shapes_have_the_published_number_of_parameters(name):
    assert published(name).parameters / 1e9 == pytest.approx(PUBLISHED[name][2], rel=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_bfloat16_no_family_keeps_much_more_than_the_estimate(tiny, family):
    """The trainer recomputes by this figure, and leaves a margin of a seventh and two layers."""
    network = language_model(open_pretrained(str(tiny(family)), "model.name"), torch.bfloat16)
    fuse_layers(network.model)
    speed_up_linear_layers(network)
    Recomputation(network, TrainConfig(), connect(1), torch.bfloat16)

    def kept(tokens):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        batch = pack([sequence(prompt=[5] * tokens, response_tokens=[6])], 0, 1, torch.device("cpu"))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            graph = network(batch)  # alive, so that no two of its tensors have had one address
        assert graph.requires_grad
        return sum(sizes.values())

    shape = network.shape
    outside_layers = 4 * shape.hidden
    estimate = shape.layers * saved_per_layer(shape, TrainConfig(), 2) + outside_layers
    assert 0.6 < (kept(256) - kept(128)) / (128 * 2) / estimate < 1.2


def job(name, *overrides, ranks=1):
    return rlhf.load_recipe("quickstart", overrides), published(name), ranks, 2


def test_a_large_teacher_leaves_room_for_fewer_tokens(tmp_path):
    published_config("Qwen/Qwen3-32B").save_pretrained(tmp_path)
    taught = job("Qwen/Qwen3-0.6B", "algorithm.name=opd", f"algorithm.teachers.big={tmp_path}", "rewards=[]")
    assert resident_bytes(*taught)["weights"] == pytest.approx(2 * (32.76e9 + 0.596e9), rel=0.01)
    assert auto_micro_batch_tokens(*taught, H100) == 4096


def test_a_reward_model_that_cannot_be_sized_does_not_stop_a_run():
    rewards = "rewards=[{verifier: reward_model, options: {model: /on/node/0}}]"
    assert auto_micro_batch_tokens(*job("Qwen/Qwen3-0.6B", rewards), H100) == 32_768


def test_on_an_h100_a_small_models_group_stays_whole():
    budget = auto_micro_batch_tokens(*job("Qwen/Qwen3-0.6B"), H100)
    group = [sequence(prompt=[5] * 512, response_tokens=[token] * 1984) for token in range(8)]
    assert budget == 32_768 and plan_micro_batches(group, budget, 1) == [list(range(8))]


@given(st.sampled_from(list(PUBLISHED)), st.sampled_from([1, 4, 32]), st.floats(4, 200))
def test_auto_takes_the_most_tokens_for_which_no_layer_is_recomputed(name, ranks, gib):
    arguments = job(name, ranks=ranks)
    tokens, memory = auto_micro_batch_tokens(*arguments, gib * GIB), TrainerMemory(*arguments)
    assert 4096 <= tokens <= 32_768 and tokens % 4096 == 0
    assert tokens == 4096 or memory.recomputed(tokens, gib * GIB) == 0
    assert tokens == 32_768 or memory.recomputed(tokens + 4096, gib * GIB) > 0


def test_auto_leaves_memory_to_a_sleeping_vllm_and_to_reward_models(tmp_path):
    published_config("Qwen/Qwen2.5-7B-Instruct").save_pretrained(tmp_path)

    def tokens(*overrides):
        return auto_micro_batch_tokens(*job("Qwen/Qwen3-0.6B", *overrides), 40 * GIB)

    def reward_model(options=""):
        return f"rewards=[{{verifier: reward_model, options: {{model: {tmp_path}, {options}}}}}]"

    assert tokens(reward_model()) < tokens() == tokens(reward_model("gpu: 1")) == tokens(reward_model("device: cpu"))
    alone, shared = (TrainerMemory(*job("Qwen/Qwen3-0.6B", f"rollout.engine={engine}")) for engine in ("local", "vllm"))
    assert shared.needed(4096, 0) - alone.needed(4096, 0) >= GIB


def test_sequence_parallelism_and_recomputing_every_layer_make_auto_larger():
    def tokens(*overrides):
        return auto_micro_batch_tokens(*job("Qwen/Qwen2.5-7B-Instruct", *overrides, ranks=4), H100)

    assert tokens() < tokens("train.sequence_parallel=2") < tokens("train.activation_checkpointing=true")


def test_a_recorded_micro_batch_is_kept_while_recomputing_makes_it_fit():
    def fits(gib, *overrides):
        return micro_batch_fits(*job("Qwen/Qwen3-0.6B", *overrides), gib * GIB, 32_768)

    assert fits(24) and not fits(16) and not fits(24, "train.activation_checkpointing=false")
