"""Inputs and distances for the parts that compare tensors."""

import torch
from torch import Tensor

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def random_tensor(generator: torch.Generator, device: torch.device, *shape: int, scale: float = 1.0) -> Tensor:
    """Its values fit bfloat16, so that every precision starts from the same numbers."""
    return (torch.randn(shape, generator=generator) * scale).bfloat16().to(device)


def enlarge_like_qwen25(query: Tensor, key: Tensor) -> None:
    """Give one dimension the size of Qwen2.5's biases. Scores are then in the thousands, and still differ by units."""
    query[..., -1], key[..., -1] = 69, 175


def relative_distance(actual: Tensor, expected: Tensor) -> float:
    difference = (actual.double() - expected.double()).norm()
    return (difference / expected.double().norm()).item() if difference else 0.0


def worst_row(actual: Tensor, expected: Tensor) -> float:
    """One wrong token among thousands would vanish in a norm over all. A row near 0 is measured by a typical one."""
    actual, expected = (rows.detach().double().flatten(1) for rows in (actual, expected))
    sizes = expected.norm(dim=1)
    return ((actual - expected).norm(dim=1) / sizes.clamp(min=sizes.square().mean().sqrt())).max().item()
