"""The mistakes in a vLLM set-up that can be found before a model is loaded."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing

import torch

from rlhf.config.recipe import Recipe
from rlhf.runtime.accelerator import ON_GPU
from rlhf.runtime.errors import InputError
from rlhf.runtime.event_loop import EventLoop
from rlhf.runtime.urls import is_http
from rlhf.samplers.vllm.fleet import find_program, keys_of_config_file
from rlhf.samplers.vllm.placement import place
from rlhf.samplers.vllm.pool import on_each
from rlhf.samplers.vllm.probe import logprob_mode_fault
from rlhf.samplers.vllm.server import Server, ServerFault, http_client
from rlhf.samplers.vllm.update import can_stream, why_no_stream


def preflight(recipe: Recipe) -> None:
    """Raises InputError. Changes nothing on any server."""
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
    """Greets each of `rollout.urls` and gives it to `check`. Raises InputError with all their faults."""

    async def greet(server: Server) -> None:
        if not is_http(server.url):
            raise ServerFault("write it as http://host:port")
        if [other.url for other in servers].count(server.url) > 1:
            raise ServerFault("it is listed twice")
        await server.handshake()
        await check(server)

    await on_each(servers, greet)
    if problems := dict.fromkeys(f"rollout.urls: {server.name}: {server.fault}." for server in servers if server.fault):
        raise InputError("\n".join(problems))


def require_room(server: Server, key: str, new_tokens: int) -> None:
    if server.max_tokens <= new_tokens:
        raise ServerFault(
            f"its --max-model-len, {server.max_tokens}, leaves no room for a prompt and {key}={new_tokens}"
        )


async def _require_trainable(recipe: Recipe) -> None:
    rollout = recipe.rollout

    async def check(server: Server) -> None:
        await server.get("/v1/models")  # the first route that needs VLLM_API_KEY
        info = server.info
        if fault := logprob_mode_fault(info, rollout.temperature):
            raise ServerFault(fault)
        if rollout.weight_sync == "stream" and not can_stream(info.backend, ON_GPU):
            raise ServerFault(why_no_stream(info.backend))
        require_room(server, "rollout.max_new_tokens", rollout.max_new_tokens)

    async with http_client(rollout.vllm.timeout) as client:
        await require_usable([Server(url, client, os.environ.get("VLLM_API_KEY")) for url in rollout.urls], check)
