"""Which GPU a reward model that the run starts is on, and how much of it the model takes."""

import functools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.config.rewards import RewardConfig
from rlhf.runtime.errors import InputError


def is_reward_model(entry: RewardConfig) -> bool:
    return entry.kind == "reward_model" and not entry.url


def _own_gpu(entry: RewardConfig) -> int | None:
    gpu: int | None = entry.options.get("gpu") if is_reward_model(entry) else None
    if gpu is not None and (type(gpu) is not int or gpu < 0):
        raise InputError(f"rewards: the reward model's option gpu={gpu!r} should be a GPU's number, such as 7.")
    if gpu is not None and "device" in entry.options:
        raise InputError("rewards: the reward model has the options gpu and device. Remove one of them.")
    return gpu


def assign_gpus(entries: dict[str, RewardConfig]) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Each entry's options as the server takes them, and the variables that it needs for them.

    The launcher hides every GPU but the trainer's, so `device` cannot name a spare one. `gpu` brings one into sight.
    """
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [gpu.strip() for gpu in (mask or "").split(",") if gpu.strip()]
    options = {name: dict(entry.options) for name, entry in entries.items()}
    variables = {}
    for name, entry in entries.items():
        if is_reward_model(entry):
            options[name].pop("gpu", None)
        if (gpu := _own_gpu(entry)) is not None:
            if mask is not None:
                visible = list(dict.fromkeys([*visible, str(gpu)]))
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
                gpu = visible.index(str(gpu))
            options[name]["device"] = f"cuda:{gpu}"
    return options, variables


@dataclass(frozen=True)
class RewardModelOnGpu:
    options: dict[str, Any]
    gpu: int | None  # its own option; without one it is on `device`, among the trainer's
    device: str

    @property
    def name(self) -> str:
        return str(self.options.get("model"))

    @property
    def size(self) -> float:
        """An estimate of its bytes. InputError if its config cannot be read here."""
        return _peak_bytes(self.options)

    def shares(self, trainer_gpus: int) -> bool:
        """True if it is on a GPU of the trainer, which is taken to have the first ones."""
        return self.gpu is None or self.gpu < trainer_gpus

    @property
    def place(self) -> str:
        if self.gpu is not None:
            return f"GPU {self.gpu}"
        return "the trainer's first GPU" if self.device in ("cuda", "cuda:0") else f"the trainer's {self.device}"


def reward_models_on_gpus(rewards: Iterable[RewardConfig]) -> Iterator[RewardModelOnGpu]:
    for entry in filter(is_reward_model, rewards):
        gpu, device = _own_gpu(entry), entry.options.get("device", "cuda")
        if device != "cpu":
            yield RewardModelOnGpu(entry.options, gpu, device)


def _peak_bytes(options: dict[str, Any]) -> float:
    from reward_server.verifiers.reward_model import RewardModel

    try:
        settings = RewardModel.model_validate({key: value for key, value in options.items() if key != "gpu"})
        parameters, numbers_a_token = _sizes(settings.model)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"rewards: the reward model {options.get('model')!r} cannot be sized: {reason}") from None
    one_layer = max(settings.batch_tokens, settings.max_length or 0) * numbers_a_token
    return (parameters + one_layer) * (4 if settings.dtype == "float32" else 2)


@functools.cache  # a search for settings that fit asks many times, and each might be a request to the hub
def _sizes(model: str) -> tuple[int, int]:
    """Return a classifier's parameters, and the numbers that a layer holds for each token."""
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
