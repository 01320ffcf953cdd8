"""After an update, a real server samples what the trainer computes: for each family that the CPU build can run."""

import pytest

from tests.support.adapters import with_sft_adapter
from tests.support.models import update_error
from tests.support.runs import REWARDS, live_settings, merge, train
from tests.support.vllm_servers import PROGRAM, SMALL

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
# That build has heads of 32, 64 and 128 only, and no kernels for experts or recurrent layers.
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
DENSE_GEMMA4 = {"global_head_dim": 64, "enable_moe_block": False, "num_experts": None}
FAMILIES = {
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "phi3": {"head_dim": ...},
    "olmo2": {},
    "olmo3": {},
    "smollm3": {},
    "granite": {"head_dim": ...},
    "gemma2": {},
    "gemma3_text": {},
    "gemma3": {"final_logit_softcapping": None},
    "gemma4_text": DENSE_GEMMA4,
    "gemma4": DENSE_GEMMA4,
}


def assert_in_step(model, folder, /, **sections):
    rollout = {"engine": "vllm", "vllm": {"program": PROGRAM, "args": SMALL}, "max_new_tokens": 12}
    keys = {"rollout": rollout, "rewards": [{"function": f"{REWARDS}:low_tokens"}], "train": {"steps": 3}}
    metrics = train(merge(live_settings(model, folder, **keys), sections))
    assert any(row["grad_norm"] > 0 for row in metrics[:-1]) and "max_seq_mult_prob_error" in metrics[-1]
    assert max(row.get("max_seq_mult_prob_error", 1) for row in metrics) < 1.001


@pytest.mark.parametrize("family", FAMILIES)
def test_streamed_weights(tiny, tmp_path, family):
    assert_in_step(tiny(family, **SIZES | FAMILIES[family]), tmp_path)


def test_a_folder_of_merged_weights_from_a_model_with_an_sft_adapter(tiny, tmp_path):
    both, merged = with_sft_adapter(tiny(**SIZES), tmp_path / "sft")
    assert_in_step(both, tmp_path, model={"lora": {"rank": 2}}, rollout={"weight_sync": "folder"})
    assert update_error(tiny(**SIZES), merged, tmp_path / "run/model") < 1
