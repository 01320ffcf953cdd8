"""Builds transformers' own models, with this trainer's attention."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rlhf.models.attention import IMPLEMENTATION
from rlhf.models.grouped_experts import GROUPED_EXPERTS


def is_wrapper(config: Any) -> bool:
    """Whether the text model stands beside others, such as a vision tower."""
    return config.get_text_config() is not config


def model_class(config: Any) -> Any:
    """The class that keeps everything that the checkpoint holds."""
    return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM


def kernels(on_gpu: bool) -> dict[str, Any]:
    """Return the keywords that make transformers use this trainer's attention and experts."""
    return {"attn_implementation": IMPLEMENTATION, "experts_implementation": GROUPED_EXPERTS if on_gpu else "eager"}


def skeleton(config: Any, kind: Any = None, **keywords: Any) -> Any:
    """A model whose tensors have shapes and no memory."""
    with torch.device("meta"):
        return (kind or model_class(config)).from_config(copy.deepcopy(config), **keywords)


def layers_of(backbone: nn.Module) -> nn.ModuleList:
    return max((module for module in backbone.modules() if isinstance(module, nn.ModuleList)), key=_size)


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())
