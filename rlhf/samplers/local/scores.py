"""Attention scores for the local engine, in float32 whatever the model's dtype."""

import functools

import torch
from torch import Tensor

from rlhf.models.heads import soft_capped


def attention_scores(queries: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Compute [batch, key heads, queries, keys] from two tensors of [batch, key heads, tokens, head size].

    Qwen2.5's keys and queries reach 175 and 69, so its scores are in the thousands and differ by units. Bfloat16 can
    hold neither those scores nor the scaled queries closely enough, so the product is float32 and is scaled afterwards.
    """
    if queries.dtype == torch.bfloat16 and _has_mixed_product(queries.device):
        products = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        products = products.unflatten(0, queries.shape[:2])
    else:
        products = queries.float() @ keys.float().mT
    return soft_capped(products.mul_(scale), softcap)


@functools.cache
def _has_mixed_product(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 into float32 with no copy of the keys. cuBLAS does, from Ampere on."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
