"""Which dtype a model's weights have, and how they travel: a bucket at a time, and into files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rlhf.config.offline import AnyRecipe
from rlhf.config.refusals import BFLOAT16_NEEDS_ZERO
from rlhf.runtime.errors import InputError


def compute_dtype(recipe: AnyRecipe, device: torch.device) -> torch.dtype:
    bfloat16 = recipe.model.dtype == "bfloat16" or (recipe.model.dtype == "auto" and device.type == "cuda")
    if bfloat16 and recipe.train.zero_stage == 0:
        raise InputError(BFLOAT16_NEEDS_ZERO.format(recipe.model.dtype))
    return torch.bfloat16 if bfloat16 else torch.float32


def buckets(named: Iterable[tuple[str, Any]], limit: int) -> Iterator[list[tuple[str, Any]]]:
    """Runs of tensors, or of partitioned parameters, each closed once its whole size reaches `limit` bytes."""
    bucket, size = [], 0
    for name, tensor in named:
        bucket.append((name, tensor))
        size += getattr(tensor, "ds_numel", tensor.numel()) * tensor.element_size()
        if size >= limit:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


@contextmanager
def usual_permissions(path: Path) -> Iterator[Path]:
    """Give the file written to `path` the mode of any new file. safetensors makes its own for their owner alone."""
    path.touch()
    mode = path.stat().st_mode
    yield path
    if path.stat().st_mode != mode:  # a file system without modes may refuse the call
        path.chmod(mode)
