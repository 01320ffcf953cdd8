"""Finds a server whose logprobs are not the trainer's, before any of its samples is trained on."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.rollout.engine import Request
from rlhf.rollout.vllm.server import Offer, Server
from rlhf.samples import Prompt, Sample

# On the mean absolute difference at temperature 1. Rounding alone gives under 1e-4 in float32, and a few
# hundredths in 16 bits; a model of another shape gives whole units.
FULL_PRECISION_TOLERANCE = 2e-3
HALF_PRECISION_TOLERANCE = 0.15


async def draw(server: Server, temperature: float) -> list[Sample]:
    room = server.offer.max_tokens
    tokens = random.Random(0).choices(range(8), k=min(48, room // 2))  # ids that any vocabulary has
    request = Request(
        group=server.url,
        tokens=tokens,
        count=4,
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
        for completion in await server.complete(request)
    ]


def logprob_mode_fault(offer: Offer, temperature: float) -> str | None:
    if offer.logprobs_mode == "processed_logprobs" or (offer.logprobs_mode == "raw_logprobs" and temperature == 1):
        return None
    return (
        f"it reports {offer.logprobs_mode}, not logprobs at rollout.temperature={temperature}. "
        "Start it with --logprobs-mode processed_logprobs"
    )


def mismatch(
    offer: Offer, samples: Sequence[Sample], predicted: Sequence[Tensor], temperature: float, trainer_dtype: str
) -> str | None:
    served = torch.tensor([sample.sampler_logprobs for sample in samples])
    gap = (served - torch.stack(list(predicted)).float().cpu()).abs().mean().item()
    full_precision = offer.dtype == trainer_dtype == "float32"
    tolerance = (FULL_PRECISION_TOLERANCE if full_precision else HALF_PRECISION_TOLERANCE) / min(temperature, 1)
    if gap <= tolerance:
        return None
    cause = logprob_mode_fault(offer, temperature) or "start it on the same model as model.name, without quantization"
    return (
        f"with the same weights, its logprobs differ from the trainer's by {gap:.3g} (limit {tolerance:.3g}): {cause}"
    )
