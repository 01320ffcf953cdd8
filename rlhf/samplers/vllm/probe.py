"""Finds a server whose logprobs are not the trainer's, before any of its samples is trained on."""

import random

import numpy as np

from rlhf.runtime.errors import RunError
from rlhf.samplers.interface import Request
from rlhf.samplers.vllm.pool import Pool, on_each
from rlhf.samplers.vllm.server import Server, ServerFault, ServerInfo
from rlhf.types import SAMPLER_LOGPROBS, TokenSequence

# On the mean absolute difference at temperature 1. Rounding alone gives under 1e-4 in float32, and gave 0.06 for
# SmolLM2 in bfloat16.
FULL_PRECISION_TOLERANCE = 2e-3
HALF_PRECISION_TOLERANCE = 0.3


Probes = dict[Server, list[TokenSequence]]  # what each server sampled, with its logprobs


async def probe_new_servers(pool: Pool, temperature: float) -> Probes:
    """Sample a few sequences from each server that has not been admitted yet."""
    probes: Probes = {}

    async def probe(server: Server) -> None:
        try:
            probes[server] = await _sample(server, temperature)
        except RunError as error:
            raise ServerFault(str(error)) from None

    await on_each([server for server in pool.alive if not server.ready], probe)
    return probes


async def _sample(server: Server, temperature: float) -> list[TokenSequence]:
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
    completions = await server.complete(request, 4)
    return [TokenSequence(request.tokens, one.tokens, columns={SAMPLER_LOGPROBS: one.logprobs}) for one in completions]


def logprob_mode_fault(info: ServerInfo, temperature: float) -> str | None:
    if info.logprobs_mode == "processed_logprobs" or (info.logprobs_mode == "raw_logprobs" and temperature == 1):
        return None
    return (
        f"it reports {info.logprobs_mode}, not logprobs at rollout.temperature={temperature}. "
        "Start it with --logprobs-mode processed_logprobs"
    )


def admit_matches(pool: Pool, gaps: dict[Server, float], temperature: float, trainer_dtype: str) -> None:
    """Admit each probed server whose mean logprob gap from the trainer is within rounding, and drop the others."""
    for server in [server for server in pool.alive if server in gaps]:
        gap = gaps[server]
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
