"""The dtype that a run computes in, and unbiased rounding of trained float32 weights to bfloat16.

An RL update is far smaller than the gap between two bfloat16 numbers, so rounding to the nearest would discard most of
it. Here each element has a random threshold, fixed for the run, and rounds away from zero once it passes that. The
update survives in expectation, and a value that bfloat16 holds exactly never changes.
"""

import functools
import hashlib
import json
import math

import torch
from torch import Tensor

from rlhf.config.recipe import AnyRecipe

_BLOCK = 2**16  # elements that share one multiplier of the hash
_CHUNK = {"cpu": 2**18, "cuda": 2**24}  # elements at a time: few enough for a CPU's cache, enough to fill a GPU


def compute_dtype(recipe: AnyRecipe, device: torch.device) -> torch.dtype:
    """Resolve `model.dtype` for `device`."""
    bfloat16 = recipe.model.dtype == "bfloat16" or (recipe.model.dtype == "auto" and device.type == "cuda")
    return torch.bfloat16 if bfloat16 else torch.float32


def rounding_key(*origin: object) -> str:
    """Return the seed of a run's rounding thresholds: a hash of `origin`, such as its seed and starting weights."""
    return hashlib.sha256(json.dumps(origin).encode()).hexdigest()[:16]


def cast_trained(weight: Tensor, dtype: torch.dtype, key: str, name: str) -> Tensor:
    """Return `weight` in `dtype`, with stochastic rounding if that narrows it to bfloat16.

    The run's `key` and the tensor's `name` seed the rounding. `weight` must be the whole tensor, and not a shard.
    """
    if dtype != torch.bfloat16 or weight.dtype == dtype:
        return weight.to(dtype)
    rounded = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    round_into(rounded.view(-1), weight.flatten(), key, name)
    return rounded


@torch.no_grad()
def round_into(out: Tensor, values: Tensor, key: str, name: str, start: int = 0) -> None:
    """Round the flat float32 `values` stochastically to bfloat16, and write them into the flat `out`.

    `values` begins at row-major index `start` of the tensor `name`. An element's threshold depends only on `key`,
    `name` and that index, so the result is the same however the tensor is sharded.
    """
    end, device = start + len(values), out.device
    # A multiply-shift hash: the top 16 bits of a random word for the place in a block, times one for the block.
    places = _position_words(key, device)
    multipliers = (_random_words(f"{key}/{name}", math.ceil(end / _BLOCK)) | 1).to(device, non_blocking=True)
    for first in range(start, end, _CHUNK[device.type]):
        last = min(first + _CHUNK[device.type], end)
        hashes = multipliers[first // _BLOCK : math.ceil(last / _BLOCK), None] * places
        thresholds = hashes.view(-1)[first % _BLOCK :][: last - first].bitwise_right_shift_(16).bitwise_and_(0xFFFF)
        # Some NaNs would turn into numbers under the addition. The usual one does not.
        chunk = values[first - start : last - start].to(device, torch.float32).nan_to_num(math.nan, math.inf, -math.inf)
        # bfloat16 is the upper half of float32, so a carry out of the lower half rounds away from zero.
        upper_halves = thresholds.add_(chunk.view(torch.int32)).bitwise_right_shift_(16).to(torch.int16)
        out[first - start : last - start] = upper_halves.view(torch.bfloat16)


@functools.lru_cache(maxsize=4)
def _position_words(key: str, device: torch.device) -> Tensor:
    return _random_words(key, _BLOCK).to(device)


def _random_words(seed: str, count: int) -> Tensor:
    """Return `count` int32 words. SHAKE gives the same ones on every device and version, as torch's RNG does not."""
    return torch.frombuffer(bytearray(hashlib.shake_128(seed.encode()).digest(4 * count + 4)), dtype=torch.int32)[:-1]
