"""Finds a server whose logprobs are not the trainer's, before any of its samples is trained on."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf.runtime.errors import RunError
from rlhf.samplers.interface import Request
from rlhf.samplers.vllm.pool import Pool, on_each
from rlhf.samplers.vllm.server import Server, ServerFault, ServerInfo
from rlhf.types import Prompt, Sample

# On the mean absolute difference at temperature 1. Rounding alone gives under 1e-4 in float32, and gave 0.06 for
# SmolLM2 in bfloat16.
FULL_PRECISION_TOLERANCE = 2e-3
HALF_PRECISION_TOLERANCE = 0.3


async def draw_from_newcomers(pool: Pool, temperature: float) -> list[Sample]:
    """Each sample's group is its server's URL."""
    samples: list[Sample] = []

    async def draw(server: Server) -> None:
        try:
            samples.extend(await _draw(server, temperature))
        except RunError as error:
            raise ServerFault(str(error)) from None

    await on_each([server for server in pool.alive if not server.ready], draw)
    return samples


async def _draw(server: Server, temperature: float) -> list[Sample]:
    room = server.info.max_tokens
    tokens = random.Random(0).choices(range(8), k=min(48, room // 2))  # ids that any vocabulary has
    request = Request(
        group=server.url,
        tokens=np.array(tokens, np.int32),
        max_tokens=min(16, room // 4),
        temperature=temperature,
        seed=0,
        stop_tokens=frozenset(),
    )
    prompt = Prompt(content="", tokens=tokens)
    return [
        Sample(
            group=request.group,
            prompt=prompt,
            response_tokens=completion.tokens,
            finish_reason=completion.finish_reason,
            sampler_logprobs=completion.logprobs,
        )
        for completion in await server.complete(request, 4)
    ]


def logprob_mode_fault(info: ServerInfo, temperature: float) -> str | None:
    if info.logprobs_mode == "processed_logprobs" or (info.logprobs_mode == "raw_logprobs" and temperature == 1):
        return None
    return (
        f"it reports {info.logprobs_mode}, not logprobs at rollout.temperature={temperature}. "
        "Start it with --logprobs-mode processed_logprobs"
    )


def admit_matches(
    pool: Pool, samples: Sequence[Sample], predicted: Sequence[Tensor], temperature: float, trainer_dtype: str
) -> None:
    for server in [server for server in pool.alive if not server.ready]:
        differences = [
            torch.tensor(sample.sampler_logprobs) - expected.cpu()
            for sample, expected in zip(samples, predicted, strict=True)
            if sample.group == server.url
        ]
        gap = torch.cat(differences).abs().mean().item()
        full_precision = server.info.dtype == trainer_dtype == "float32"
        limit = (FULL_PRECISION_TOLERANCE if full_precision else HALF_PRECISION_TOLERANCE) / min(temperature, 1)
        if gap <= limit:
            server.admit()
            continue
        cure = logprob_mode_fault(server.info, temperature) or (
            "start it on model.name's model, without quantization. If it is, vLLM skipped some of the weights that it "
            "was sent: start it with --weight-transfer-config, and without --enable-lora"
        )
        server.drop(f"its logprobs differ from the trainer's by {gap:.3g}, over the limit of {limit:.3g}: {cure}")
