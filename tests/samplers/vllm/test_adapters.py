"""Adapters that vLLM cannot take as LoRA, on a real server that does take adapters."""

from pathlib import Path

import peft
import pytest
from transformers import AutoModelForCausalLM

import rlhf
from tests.support.runs import train, write_rows

pytestmark = pytest.mark.vllm
USER_CODE = Path(__file__).with_name("user_code.py")


def settings_for(model, url, folder, lora):
    return {
        "output_dir": str(folder / "run"),
        "model": {"name": str(model), "lora": lora},
        "data": {"train": write_rows(folder / "rows.jsonl", [{"prompt": f"7 8 {row} 7"} for row in range(4)])},
        "rewards": [{"function": f"{USER_CODE}:even_tokens"}],
        "rollout": {"engine": "vllm", "urls": [url], "prompts_per_step": 4, "max_new_tokens": 8},
        "optimizer": {"lr": 0.03},
        "train": {"steps": 3},
    }


def test_trained_tokens_reach_the_server(model, adapting, tmp_path):
    rows = train(settings_for(model, adapting, tmp_path, {"rank": 4, "train_tokens": ["7", "</s>"]}))
    assert all(row["grad_norm"] > 0 and row["max_seq_mult_prob_error"] < 1.001 for row in rows)


def test_an_adapter_that_unties_the_head_is_refused_with_a_way_out(model, adapting, tmp_path):
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(rlhf.InputError, match=r"unties the head.*rlhf export"):
        train(settings_for(tmp_path / "adapter", adapting, tmp_path, None))
