"""The reward server that a run starts for verifiers without a URL, and the GPUs of its reward models."""

import contextlib
import functools
import json
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from tenacity import RetryError, Retrying, retry_if_exception_type, wait_fixed

from reward_server.protocol import TOKEN_VARIABLE
from reward_server.secrets import redact
from rlhf.config.rewards import RewardConfig
from rlhf.runtime.errors import InputError
from rlhf.runtime.network import LOOPBACK
from rlhf.runtime.processes import ChildProcess, close_in_forks

_MAX_WORKERS = 16
_MAX_RESTARTS = 3
_EXIT_SECONDS = 3


class EmbeddedServer:
    """A reward server in a child process, which serves each verifier in `entries` under its key.

    Clients need its `url` and `token`. It is restarted a few times if it dies, and cannot outlive this process.
    """

    def __init__(self, entries: dict[str, RewardConfig]) -> None:
        options, self._variables = _assign_gpus(entries)
        self.token = secrets.token_urlsafe()  # other users of this machine can reach the port too
        self.workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        # This process keeps the socket, so that the URL stays valid across a restart.
        self._listener = socket.create_server((LOOPBACK, 0), backlog=1024)
        close_in_forks(self._listener)
        self.url = f"http://{LOOPBACK}:{self._listener.getsockname()[1]}"
        verifiers = ",".join(f"{name}={entry.kind}" for name, entry in entries.items())
        self._command = [sys.executable, "-P", "-m", "reward_server", f"--workers={self.workers}"]
        self._command += [f"--fd={self._listener.fileno()}", f"--verifiers={verifiers}"]
        settings = {f"{name}.{key}": value for name, own in options.items() for key, value in own.items()}
        for number, (key, value) in enumerate(settings.items()):
            variable = f"REWARD_SERVER_OPTION_{number}"  # not an argument, which any user could read
            self._variables[variable] = json.dumps(value)
            self._command.append(f"--option={key}=${{env:{variable}}}")
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._lock = threading.Lock()
        self._closed = False
        self._child = self._spawn()

    def wait_until_ready(self) -> None:
        """Block until the server answers, or raise InputError with its output if it exits first.

        There is no deadline, as a reward model may have to be downloaded.
        """
        retrying = Retrying(
            retry=retry_if_exception_type(httpx.TransportError),
            stop=lambda _: self._child.process.poll() is not None,
            wait=wait_fixed(0.05),
        )
        with httpx.Client(trust_env=False, verify=False, timeout=0.5) as client, contextlib.suppress(RetryError):
            retrying(client.get, f"{self.url}/health")
            threading.Thread(target=self._restart_when_it_dies, daemon=True).start()
            return
        self._log.seek(0)
        raise InputError(f"rewards: the run's reward server did not start.\n{redact(self._log.read())[-2000:].strip()}")

    def close(self) -> None:
        """Stop the server and release its port."""
        with self._lock:
            self._closed = True
            self._child.stop(_EXIT_SECONDS)
        self._listener.close()
        self._log.close()

    def _spawn(self) -> ChildProcess:
        return ChildProcess(
            self._command,
            stdout=self._log,
            stderr=self._log,
            env=os.environ | self._variables | {TOKEN_VARIABLE: self.token},
            pass_fds=[self._listener.fileno()],
        )

    def _restart_when_it_dies(self) -> None:
        for _ in range(_MAX_RESTARTS):
            self._child.process.wait()
            with self._lock:
                if self._closed:
                    return
                self._child.stop()
                self._child = self._spawn()


def is_reward_model(entry: RewardConfig) -> bool:
    """Return whether `entry` is a reward model that the run starts itself, and not one at a URL."""
    return entry.kind == "reward_model" and not entry.url


def _gpu_option(entry: RewardConfig) -> int | None:
    """Return a reward model's `gpu` option, or None if it has none. Raises InputError if the option is invalid."""
    gpu: int | None = entry.options.get("gpu") if is_reward_model(entry) else None
    if gpu is not None and (type(gpu) is not int or gpu < 0):
        raise InputError(f"rewards: the reward model's option gpu={gpu!r} should be a GPU's number, such as 7.")
    if gpu is not None and "device" in entry.options:
        raise InputError("rewards: the reward model has the options gpu and device. Remove one of them.")
    return gpu


def _assign_gpus(entries: dict[str, RewardConfig]) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Return (each entry's options with `gpu` turned into a `device`, the environment variables for the server).

    The launcher hides every GPU but the trainer's, so a spare one is added to the server's CUDA_VISIBLE_DEVICES.
    """
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [gpu.strip() for gpu in (mask or "").split(",") if gpu.strip()]
    options = {name: dict(entry.options) for name, entry in entries.items()}
    variables = {}
    for name, entry in entries.items():
        if is_reward_model(entry):
            options[name].pop("gpu", None)
        if (gpu := _gpu_option(entry)) is not None:
            if mask is not None:
                visible = list(dict.fromkeys([*visible, str(gpu)]))
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
                gpu = visible.index(str(gpu))
            options[name]["device"] = f"cuda:{gpu}"
    return options, variables


@dataclass(frozen=True)
class RewardModelOnGpu:
    """The GPU and the size of a reward model that the run starts, for the memory estimate."""

    options: dict[str, Any]
    gpu: int | None  # the machine's GPU number; if None, the model is on `device`, one of the trainer's GPUs
    device: str

    @property
    def name(self) -> str:
        return str(self.options.get("model"))

    @property
    def size(self) -> float:
        """Return the model's estimated peak memory in bytes. Raises InputError if its config cannot be read."""
        return _peak_bytes(self.options)

    def shares(self, trainer_gpus: int) -> bool:
        """Return whether the model shares a GPU with the trainer, which is assumed to use the first `trainer_gpus`."""
        return self.gpu is None or self.gpu < trainer_gpus

    @property
    def place(self) -> str:
        """Return the model's GPU in words, for messages."""
        if self.gpu is not None:
            return f"GPU {self.gpu}"
        return "the trainer's first GPU" if self.device in ("cuda", "cuda:0") else f"the trainer's {self.device}"


def reward_models_on_gpus(rewards: Iterable[RewardConfig]) -> Iterator[RewardModelOnGpu]:
    """Yield the reward models that the run starts on a GPU."""
    for entry in filter(is_reward_model, rewards):
        gpu, device = _gpu_option(entry), entry.options.get("device", "cuda")
        if device != "cpu":
            yield RewardModelOnGpu(entry.options, gpu, device)


def _peak_bytes(options: dict[str, Any]) -> float:
    from reward_server.verifiers.reward_model import RewardModel

    try:
        settings = RewardModel.model_validate({key: value for key, value in options.items() if key != "gpu"})
        parameters, activations_per_token = _model_sizes(settings.model)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"rewards: the reward model {options.get('model')!r} cannot be sized: {reason}") from None
    layer_activations = max(settings.batch_tokens, settings.max_length or 0) * activations_per_token
    return (parameters + layer_activations) * (4 if settings.dtype == "float32" else 2)


@functools.cache  # a search for settings that fit asks many times, and each might be a request to the hub
def _model_sizes(model: str) -> tuple[int, int]:
    """Return a classifier's parameter count, and the number of activations that one layer holds per token."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification
    from transformers.utils import find_adapter_config_file

    if adapter := find_adapter_config_file(model):
        model = json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path") or model
    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    with torch.device("meta"):
        parameters = AutoModelForSequenceClassification.from_config(config).num_parameters()
    text = config.get_text_config()
    return parameters, 3 * getattr(text, "intermediate_size", 4 * text.hidden_size) + 8 * text.hidden_size
