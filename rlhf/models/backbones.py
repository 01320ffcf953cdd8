"""Construction of transformers models with this trainer's attention and expert kernels."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rlhf.models.kernels.attention import IMPLEMENTATION
from rlhf.models.kernels.grouped_experts import GROUPED_EXPERTS


def is_multimodal(config: Any) -> bool:
    """Return True if the config holds a text model beside other parts, such as a vision tower."""
    return config.get_text_config() is not config


def model_class(config: Any) -> Any:
    """Return the transformers auto class that loads the whole checkpoint, including any vision tower."""
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def kernels(on_gpu: bool) -> dict[str, Any]:
    """Return the keywords that make transformers use this trainer's attention and experts."""
    return {"attn_implementation": IMPLEMENTATION, "experts_implementation": GROUPED_EXPERTS if on_gpu else "eager"}


def skeleton(config: Any, kind: Any = None, **keywords: Any) -> Any:
    """Build a model on the meta device, so that its tensors have shapes and no memory. `kind` is its auto class."""
    with torch.device("meta"):
        return (kind or model_class(config)).from_config(copy.deepcopy(config), **keywords)


def layers_of(backbone: nn.Module) -> nn.ModuleList:
    """Return the backbone's list of decoder layers, which is its largest `ModuleList`."""
    return max((module for module in backbone.modules() if isinstance(module, nn.ModuleList)), key=_count_modules)


def _count_modules(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())
