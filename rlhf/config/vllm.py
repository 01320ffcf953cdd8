"""The `rollout.vllm` section."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeInt

from reward_server.secrets import masked
from rlhf.config.section import Section

if TYPE_CHECKING:
    from rlhf.config.recipe import Recipe


class VllmConfig(Section):
    servers: int | None = Field(default=None, ge=1)
    """Servers to start on each node. If null, as many as fit on the GPUs, and one on a CPU."""
    tensor_parallel: int = Field(default=1, ge=1)
    """GPUs for each server."""
    gpus: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """The servers' GPUs on each node, as CUDA_VISIBLE_DEVICES numbers them. If null, the trainer's own."""
    program: str = Field(default="vllm", min_length=1)
    """The `vllm` program, which may belong to another Python environment."""
    args: list[str] = Field(default_factory=list)
    """More arguments for `vllm serve`, such as `--max-model-len=8192`."""
    start_timeout: float = Field(default=1200.0, gt=0)
    """Seconds that the servers may take to start."""
    timeout: float = Field(default=300.0, gt=0)
    """Seconds of silence after which any server counts as dead. It does not limit how long a sample may take."""


# The trainer relies on the values that it gives these.
_FIXED_FLAGS = ("--host", "--port", "--uds", "--model", "--tensor-parallel-size", "-tp", "--weight-transfer-config")
_CREDENTIALS = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}


def split_credentials(args: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that stand for the keys among `args`, and the other arguments.

    Any user of the machine can read a process's arguments, and vLLM copies them to its log.
    """
    variables: dict[str, str] = {}
    others, variable = [], None
    for word in args:
        value = word
        if word.startswith("--") or re.fullmatch(r"-[a-zA-Z]{1,3}(=.*)?", word):
            flag, _, value = word.partition("=")
            variable = _CREDENTIALS.get(flag.replace("_", "-"))
        if not variable:
            others.append(word)
        elif value:
            variables.setdefault(variable, value)
    return variables, others


def vllm_refusals(recipe: "Recipe") -> Iterator[str]:
    rollout, config = recipe.rollout, recipe.rollout.vllm
    if rollout.engine not in ("auto", "vllm"):
        return
    for key, field in VllmConfig.model_fields.items() if rollout.urls else ():
        if key != "timeout" and getattr(config, key) != field.get_default(call_default_factory=True):
            yield f"rollout.vllm.{key} has no effect with rollout.urls, whose servers already run. Remove one of them."
    if config.gpus:
        servers = config.servers or len(config.gpus) // config.tensor_parallel
        if len(set(config.gpus)) < len(config.gpus):
            yield f"rollout.vllm.gpus={config.gpus} names a GPU twice."
        elif servers * config.tensor_parallel != len(config.gpus):
            yield (
                f"rollout.vllm.gpus={config.gpus} must name rollout.vllm.servers × rollout.vllm.tensor_parallel GPUs, "
                f"which is {max(servers, 1)} × {config.tensor_parallel}."
            )
    others = split_credentials(config.args)[1]
    if masked(others) != others:
        yield (
            f"rollout.vllm.args holds a secret, which the server's arguments and its log would show: {masked(others)}. "
            "Give it to vLLM in an environment variable."
        )
    for argument in config.args:
        if (flag := argument.partition("=")[0].replace("_", "-")) in _FIXED_FLAGS:
            yield f"rollout.vllm.args: the run sets {flag} itself. Remove it, or give your own rollout.urls."
        elif flag in ("--grpc", "--grpc-port"):
            yield f"rollout.vllm.args: {flag} would open a port that the run's key does not guard. Remove it."
