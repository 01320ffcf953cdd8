"""Which of the trainer and vLLM give up a shared GPU, on the shapes of published models."""

import pytest

import rlhf
from rlhf.memory.job import Job, choose_sharing, fits, host_bytes, phases_of
from rlhf.memory.report import describe_memory
from tests.support.published_shapes import published_config

GIB = 2**30
SMALL, MEDIUM = "Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-7B-Instruct"
NOTHING, VLLM, BOTH = (False, False), (True, False), (True, True)
SMALL_BYTES_PER_TOKEN = 28 * 2 * 8 * 128 * 2  # layers, keys and values, heads, their size, and bfloat16


@pytest.fixture
def job(tmp_path):
    def make(model, *overrides, gib=79, gpus=1):
        published_config(model).save_pretrained(tmp_path)
        rollout = {"prompts_per_step": 32, "samples_per_prompt": 8, "max_new_tokens": 300}
        settings = {"output_dir": "run", "model": {"name": str(tmp_path)}, "data": {"train": "rows.jsonl"}}
        return Job.of(rlhf.load_recipe(settings | {"rollout": rollout}, overrides), gpus, 1, gib * GIB)

    return make


def moves(sharing):
    return sharing.vllm_sleeps, sharing.trainer_offloads


def cache_of(job):
    return phases_of(job)[-1].parts["vLLM's cache"]


def test_a_small_model_moves_nothing_on_an_h100_and_keeps_its_micro_batch(job):
    shared = job(SMALL)
    assert moves(shared.sharing) == NOTHING
    assert shared.micro_batch_tokens == job(SMALL, "rollout.engine=local").micro_batch_tokens
    assert cache_of(shared) > (32 * 800 + 256 * 300) * SMALL_BYTES_PER_TOKEN
    assert host_bytes(shared).get("the trainer's offloaded state", 0) == 0
    report = "\n".join(describe_memory(shared.recipe, gpu_gib=79)[0])
    assert "neither moves" in report and "recomputes 0 of" in report


@pytest.mark.parametrize(
    ("model", "overrides", "hardware", "expected"),
    [
        (SMALL, ["rollout.prompts_per_step=512"], {}, NOTHING),  # a part of the round already saturates the GPU
        (SMALL, ["rollout.max_new_tokens=1500"], {}, VLLM),
        (SMALL, ["rollout.max_new_tokens=1500"], {"gpus": 8}, NOTHING),
        (SMALL, ["rollout.max_new_tokens=8000"], {}, BOTH),
        (SMALL, ["data.max_prompt_tokens=8000"], {}, VLLM),
        (SMALL, ["data.eval.test=held.jsonl", "eval.max_new_tokens=8000"], {}, BOTH),
        (SMALL, [], {"gib": 40}, VLLM),
        (SMALL, ["train.activation_checkpointing=true"], {"gib": 48}, NOTHING),
        (SMALL, ["train.micro_batch_tokens=4096"], {"gib": 48}, NOTHING),
        (SMALL, [], {"gib": 24}, BOTH),
        (MEDIUM, ["model.lora.rank=16"], {}, VLLM),
        (MEDIUM, [], {"gpus": 2}, BOTH),
        (SMALL, ["rollout.vllm.args=[--enable-sleep-mode]"], {}, VLLM),
        (SMALL, ["rollout.vllm.args=[--config, own.yaml]"], {}, BOTH),
    ],
)
def test_only_what_does_not_fit_moves(job, model, overrides, hardware, expected):
    assert moves(job(model, *overrides, **hardware).sharing) == expected


@pytest.mark.parametrize(
    ("flag", "expected", "cache_gib"),
    [
        ("--gpu-memory-utilization=0.1", NOTHING, 7.9 - 1.1 - 2),  # less the weights and the workspace
        ("--gpu_memory_utilization=0.5", VLLM, 39.5 - 1.1 - 2),
        ("--gpu-memory-utilization=0.9", BOTH, 71.1 - 1.1 - 2),
        ("--kv-cache-memory-bytes=2G", NOTHING, 2),
        ("--kv-cache-memory-bytes=40G", VLLM, 40),
    ],
)
def test_the_users_own_size_is_kept_and_decides_what_moves(job, flag, expected, cache_gib):
    sized = job(SMALL, f"rollout.vllm.args=[{flag}]")
    assert moves(sized.sharing) == expected
    assert cache_of(sized) / GIB == pytest.approx(cache_gib, abs=0.05)


def test_other_processes_on_the_gpu_count(job):
    small = job(SMALL)
    assert [moves(choose_sharing(small, small.recipe, gib * GIB)) for gib in (1, 20, 50)] == [NOTHING, VLLM, BOTH]


@pytest.mark.parametrize("gib", range(16, 144, 12))
def test_a_trainer_that_stays_leaves_vllm_its_whole_context_and_every_phase_fits(job, gib):
    tiny_round = job(SMALL, "rollout.prompts_per_step=1", "train.micro_batch_tokens=4096", gib=gib)
    assert fits(tiny_round)
    assert all(sum(phase.parts.values()) <= gib * GIB for phase in phases_of(tiny_round))
    if not tiny_round.sharing.trainer_offloads:
        assert cache_of(tiny_round) >= published_config(SMALL).max_position_embeddings * SMALL_BYTES_PER_TOKEN


def test_a_recurrent_models_cache_has_a_block_for_each_sequence_that_vllm_may_run(job):
    """With fewer blocks than its 1,024 sequences, vLLM refuses to start (vLLM #34094)."""
    small = ["model.lora.rank=8", "data.max_prompt_tokens=256", "rollout.vllm.args=[--max-model-len=1024]"]
    shared = job("Qwen/Qwen3.5-4B", *small, "rollout.prompts_per_step=2", "train.micro_batch_tokens=1024")
    block = 8 * 32 * 128 * 128 * 4  # a third of the 24 recurrent layers, each with 32 heads' float32 states
    assert moves(shared.sharing) != BOTH
    assert shared.sharing.server_bytes > 4.2e9 * 2 + 1024 * block
