"""Checks of a vLLM set-up: its settings before any model loads, and each server's logprobs before it is used."""

import os
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing

import numpy as np
import torch

from rlhf.config.recipe import Recipe
from rlhf.runtime.accelerator import ON_GPU
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop
from rlhf.runtime.network import is_http
from rlhf.samplers.interface import Request
from rlhf.samplers.vllm.http_client import Server, ServerFault, ServerInfo, open_session
from rlhf.samplers.vllm.launch import place
from rlhf.samplers.vllm.router import Router, on_each
from rlhf.samplers.vllm.serve_command import find_program, keys_of_config_file
from rlhf.samplers.vllm.weight_update import can_stream, why_no_stream
from rlhf.types import SAMPLER_LOGPROBS, TokenSequence

# On the mean absolute difference of logprobs at temperature 1. Rounding alone gives under 1e-4 in float32, and gave
# 0.06 for SmolLM2 in bfloat16.
FULL_PRECISION_TOLERANCE = 2e-3
HALF_PRECISION_TOLERANCE = 0.3

Probes = dict[Server, list[TokenSequence]]  # what each server sampled, with its logprobs
Predict = Callable[[Sequence[TokenSequence]], list[torch.Tensor]]  # returns the trainer's logprobs


def preflight(recipe: Recipe) -> None:
    """Raise InputError if the recipe's servers could not be started or trained against. No server is changed."""
    if recipe.rollout.urls:
        with closing(EventLoop("vllm-preflight")) as loop:
            loop.call(_require_trainable, recipe)
        return
    config = recipe.rollout.vllm
    find_program(config.program)
    keys_of_config_file(config.args)
    if config.gpus and not ON_GPU:
        raise InputError(f"rollout.vllm.gpus={config.gpus}, but the trainer has no GPU. Remove the key.")
    if ON_GPU and not config.gpus:  # the trainer has at most these; the engine checks again with the true ones
        place(recipe, [str(index) for index in range(torch.cuda.device_count())])


async def require_usable(servers: Sequence[Server], check: Callable[[Server], Awaitable[None]]) -> None:
    """Connect to all `servers` at once, and run `check` on each. Raise one InputError that lists every ServerFault."""

    async def connect(server: Server) -> None:
        if not is_http(server.url):
            raise ServerFault("write it as http://host:port")
        if [other.url for other in servers].count(server.url) > 1:
            raise ServerFault("it is listed twice")
        await server.handshake()
        await check(server)

    await on_each(servers, connect)
    if problems := dict.fromkeys(f"rollout.urls: {server.name}: {server.fault}." for server in servers if server.fault):
        raise InputError("\n".join(problems))


def require_context(server: Server, key: str, new_tokens: int) -> None:
    """Raise ServerFault unless the server's context is longer than `new_tokens`. `key` names that setting for it."""
    if server.max_tokens <= new_tokens:
        raise ServerFault(
            f"its --max-model-len, {server.max_tokens}, leaves no room for a prompt and {key}={new_tokens}"
        )


async def _require_trainable(recipe: Recipe) -> None:
    rollout = recipe.rollout

    async def check(server: Server) -> None:
        await server.get("/v1/models")  # the first route that needs VLLM_API_KEY
        info = server.info
        if fault := _logprob_mode_fault(info, rollout.temperature):
            raise ServerFault(fault)
        if rollout.weight_sync == "stream" and not can_stream(info.backend, ON_GPU):
            raise ServerFault(why_no_stream(info.backend))
        require_context(server, *recipe.largest_response_limit(recipe.data.train_keys))

    async with open_session(rollout.vllm.timeout) as client:
        await require_usable([Server(url, client, os.environ.get("VLLM_API_KEY")) for url in rollout.urls], check)


async def probe_new_servers(router: Router, temperature: float) -> Probes:
    """Sample four short sequences, with logprobs, from each live server whose weights have not been verified yet.

    `logprob_gaps` compares them with the trainer's. A server that fails is dropped.
    """
    probes: Probes = {}

    async def probe(server: Server) -> None:
        try:
            probes[server] = await _sample_probe(server, temperature)
        except RunError as error:
            raise ServerFault(str(error)) from None

    await on_each([server for server in router.alive if not server.ready], probe)
    return probes


async def _sample_probe(server: Server, temperature: float) -> list[TokenSequence]:
    context = server.info.max_tokens
    tokens = random.Random(0).choices(range(8), k=min(48, context // 2))  # ids that any vocabulary has
    request = Request(
        group=server.url,
        tokens=np.array(tokens, np.int32),
        max_tokens=min(16, context // 4),
        temperature=temperature,
        seed=0,
        stop_tokens=frozenset(),
    )
    completions = await server.complete(request, 4)
    return [TokenSequence(request.tokens, one.tokens, columns={SAMPLER_LOGPROBS: one.logprobs}) for one in completions]


def _logprob_mode_fault(info: ServerInfo, temperature: float) -> str | None:
    """Return what is wrong if the server reports logprobs of another temperature, and otherwise None."""
    if info.logprobs_mode == "processed_logprobs" or (info.logprobs_mode == "raw_logprobs" and temperature == 1):
        return None
    return (
        f"it reports {info.logprobs_mode}, not logprobs at rollout.temperature={temperature}. "
        "Start it with --logprobs-mode processed_logprobs"
    )


def logprob_gaps(probes: Probes, predict: Predict) -> dict[Server, float]:
    """Return each server's mean absolute logprob difference from the trainer, which makes one pass for all of them."""
    predicted = iter(predict([sequence for sequences in probes.values() for sequence in sequences]))
    gaps = {}
    for server, sequences in probes.items():
        differences = [torch.tensor(one.columns[SAMPLER_LOGPROBS]) - next(predicted) for one in sequences]
        gaps[server] = torch.cat(differences).abs().mean().item()
    return gaps


def admit_matches(router: Router, gaps: dict[Server, float], temperature: float, trainer_dtype: str) -> None:
    """Let each server in `gaps` take prompts if its mean logprob gap from the trainer is within rounding.

    The other servers in `gaps` are dropped, and nothing is raised.
    """
    for server in [server for server in router.alive if server in gaps]:
        gap = gaps[server]
        full_precision = server.info.dtype == trainer_dtype == "float32"
        limit = (FULL_PRECISION_TOLERANCE if full_precision else HALF_PRECISION_TOLERANCE) / min(temperature, 1)
        if gap <= limit:
            server.admit()
            continue
        advice = _logprob_mode_fault(server.info, temperature) or (
            "start it on model.name's model, without quantization. If it is, vLLM skipped some of the weights that it "
            "was sent: start it with --weight-transfer-config, and without --enable-lora"
        )
        server.drop(f"its logprobs differ from the trainer's by {gap:.3g}, over the limit of {limit:.3g}: {advice}")
