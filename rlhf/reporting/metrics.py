"""A step's metrics that the trainer does not compute: statistics of the generated samples, and throughput."""

import time
from collections.abc import Sequence
from statistics import fmean

import torch

from rlhf.algorithms.advantages import is_flat
from rlhf.models.kernels.linear import product
from rlhf.models.shape import ModelShape
from rlhf.types import Sample, by_group


def sample_metrics(step: int, samples: Sequence[Sample], has_rewards: bool) -> dict[str, float]:
    """Return the mean raw reward, accuracy, length, staleness and so on of all the samples that a step generated.

    A mean over no samples is left out.
    """
    scored = [sample for sample in samples if has_rewards and sample.reward is not None]
    staleness = [step - 1 - sample.weights_version for sample in samples if sample.weights_version is not None]
    populations: dict[str, Sequence[float]] = {
        "response_len/Correct/mean": [sample.length for sample in scored if sample.is_right],
        "response_len/Incorrect/mean": [sample.length for sample in scored if not sample.is_right],
        "staleness/mean": staleness,
    }
    metrics = _outcomes(samples, has_rewards) | _means(populations)
    metrics["tokens/response"] = sum(sample.length for sample in samples)
    metrics["num_response_failures"] = sum(sample.failure == "response" for sample in samples)
    metrics |= _episode_metrics(samples) | _source_metrics(samples, has_rewards)
    if staleness:
        metrics["staleness/max"] = max(staleness)
    return metrics


def _outcomes(samples: Sequence[Sample], has_rewards: bool) -> dict[str, float]:
    """Return the means that are logged both for a whole step and for each data source."""
    rewarded = samples if has_rewards else []
    judged = [sample for sample in rewarded if sample.reward is not None or sample.correct is False]
    groups = [[s.reward for s in group if s.reward is not None] for group in by_group(rewarded) if len(group) > 1]
    populations: dict[str, Sequence[float]] = {
        "reward/mean": [sample.reward for sample in rewarded if sample.reward is not None],
        "accuracy": [sample.is_right for sample in judged],
        "response_len/mean": [sample.length for sample in samples],
        "truncated_fraction": [sample.truncated for sample in samples],
        "flat_group_fraction": [is_flat(rewards) for rewards in groups if rewards],
    }
    return _means(populations)


def _means(populations: dict[str, Sequence[float]]) -> dict[str, float]:
    return {name: fmean(values) for name, values in populations.items() if values}


def _source_metrics(samples: Sequence[Sample], has_rewards: bool) -> dict[str, float]:
    """Return each data source's outcomes, and the number and share of its samples, under `source/DATA_SOURCE/`."""
    by_source: dict[str, list[Sample]] = {}
    for sample in samples:
        if (source := sample.prompt.data_source) is not None:
            by_source.setdefault(source, []).append(sample)
    metrics: dict[str, float] = {}
    for source, own in sorted(by_source.items()):
        values = _outcomes(own, has_rewards) | {"samples": len(own), "share": len(own) / len(samples)}
        metrics |= {f"source/{source}/{name}": value for name, value in values.items()}
    return metrics


def _episode_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    """Return the metrics of multi-turn episodes: turns, tool calls and errors, and the wait for the environment."""
    metrics: dict[str, float] = {}
    if dialogues := [sample for sample in samples if sample.messages]:
        turns, sequences = [len(each.turns) for each in dialogues], [len(each.sequences) for each in dialogues]
        metrics |= {"turns/mean": fmean(turns), "turns/max": max(turns), "sequences/mean": fmean(sequences)}
    if activities := [sample.activity for sample in samples if sample.activity]:
        calls, errors = sum(each.tool_calls for each in activities), sum(each.tool_errors for each in activities)
        waits = [each.waited for each in activities]
        metrics |= {"tools/calls": calls, "tools/errors": errors}
        if calls:
            metrics["tools/error_rate"] = errors / calls
        metrics |= {"time/environment_wait/mean": fmean(waits), "time/environment_wait/max": max(waits)}
        metrics["environment/failures"] = sum("environment" in sample.details for sample in samples)
    return metrics


class Throughput:
    """Computes a step's `perf/` metrics. Constructing it measures the device's peak FLOP/s."""

    def __init__(self, shape: ModelShape, lora: bool, dtype: torch.dtype, device: torch.device, ranks: int) -> None:
        products = 2 if lora else 3  # forward, input gradient and, unless the weights are frozen, weight gradient
        self._token_flops = 2 * products * shape.layer_parameters * shape.layers
        self._logit_flops = 2 * products * shape.head_parameters
        # Attention takes two products for each query-key pair, and four more in the backward pass, even with LoRA.
        self._pair_flops = 2 * 6 * shape.query_width * shape.layers
        self._peak = measure_peak(dtype, device) * ranks

    def metrics(self, row: dict[str, float]) -> dict[str, float]:
        """Return tokens per second, MFU and the share saved by prompt sharing, from a step's token counts and times."""
        metrics = {"perf/tokens_per_second": row["tokens/response"] / row["time/step"]}
        if row["tokens/computed"]:
            flops = row["tokens/computed"] * self._token_flops + row["tokens/predicted"] * self._logit_flops
            flops += row["tokens/attention_pairs"] * self._pair_flops
            metrics["perf/mfu"] = flops / row["time/train"] / self._peak
            metrics["perf/prompt_sharing_saved"] = 1 - row["tokens/computed"] / row["tokens/unshared"]
        return metrics


def measure_peak(dtype: torch.dtype, device: torch.device, repeats: int = 5) -> float:
    """Time a large matrix product on `device` several times, and return its best rate in FLOP/s."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()  # reading a value waits for the device
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
