"""LoRA adapters made by PEFT, as users bring them."""

import shutil

import peft
import torch

from tests.support.models import load


def with_sft_adapter(model, folder, with_model=True, **options):
    """Save a random adapter for `model` in `folder`. Return that folder, and one of the two merged."""
    if with_model:
        shutil.copytree(model, folder)
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options
    )
    adapted = peft.get_peft_model(load(model).float(), config)
    adapted.save_pretrained(folder)
    adapted.merge_and_unload().save_pretrained(merged := shutil.copytree(model, folder.with_name("merged")))
    return folder, merged
