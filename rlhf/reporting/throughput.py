"""How fast a step was, beside what the hardware can do."""

import time

import torch

from rlhf.models.cpu.linear import product
from rlhf.models.shape import ModelShape


class Throughput:
    def __init__(self, shape: ModelShape, lora: bool, dtype: torch.dtype, device: torch.device, ranks: int) -> None:
        products = 2 if lora else 3  # frozen weights get no gradient
        self._token_flops, self._logit_flops = (
            2 * products * shape.layer_parameters * shape.layers,
            2 * products * shape.head_parameters,
        )
        # Two products for each pair, and four more in the backward pass, with or without adapters.
        self._pair_flops = 2 * 6 * shape.query_width * shape.layers
        self._peak = measure_peak(dtype, device) * ranks

    def metrics(self, row: dict[str, float]) -> dict[str, float]:
        metrics = {"perf/tokens_per_second": row["tokens/response"] / row["time/step"]}
        if row["tokens/computed"]:
            flops = row["tokens/computed"] * self._token_flops + row["tokens/predicted"] * self._logit_flops
            flops += row["tokens/attention_pairs"] * self._pair_flops
            metrics["perf/mfu"] = flops / row["time/train"] / self._peak
            metrics["perf/prompt_sharing_saved"] = 1 - row["tokens/computed"] / row["tokens/unshared"]
        return metrics


def measure_peak(dtype: torch.dtype, device: torch.device, repeats: int = 5) -> float:
    """The best rate of a large matrix product on this rank, in FLOP/s."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()  # reading a value waits for the device
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
