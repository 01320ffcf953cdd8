"""Trains on the adapter that a model folder holds, in place of a new one."""

import math
import re
from typing import Any

from torch import Tensor, nn

from rlhf.config.recipe import LoraConfig
from rlhf.models.adapters import find_targets
from rlhf.models.backbones import skeleton
from rlhf.models.pretrained import Pretrained
from rlhf.runtime.errors import InputError, first_line

_HEAD = "score.weight"  # a reward model's, which is trained whole
_NOT_PLAIN = "it is more than LoRA of one rank and alpha on the same layers of every block"


def settings_to_train_on(source: Pretrained, asked: LoraConfig) -> LoraConfig | str:
    """The adapter's own settings, or why it cannot be continued. Keys that the recipe sets must agree with them."""
    from peft import inject_adapter_in_model

    config, stored = _read(source.name)
    is_plain = config.peft_type == "LORA" and config.init_lora_weights in (True, False, "gaussian")
    if not is_plain or config.alpha_pattern or config.alora_invocation_tokens:
        return _NOT_PLAIN
    layers = {name.partition(".lora_")[0].rpartition(".")[2] for name in stored}
    roles = [
        role for role in LoraConfig().target_modules if layers & {role, *source.family.projections.get(role, ())}
    ] + ["experts"] * bool(config.target_parameters)
    if not roles:
        return _NOT_PLAIN
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
    own = LoraConfig.model_validate({"rank": config.r, "alpha": alpha, "target_modules": roles, "reuse": True})
    backbone = skeleton(source.config).get_decoder()
    targets = find_targets(backbone, own)
    for key, value in asked.model_dump(exclude_unset=True, exclude_none=True, exclude={"reuse"}).items():
        if find_targets(backbone, asked) != targets if key == "target_modules" else value != getattr(own, key):
            return f"model.lora.{key} is {value}, and its own is {getattr(own, key)}"
    if "target_modules" in asked.model_fields_set:  # as they were written, which a resume compares
        own.target_modules = asked.target_modules
    inject_adapter_in_model(targets.peft_config(own.rank, alpha), backbone, low_cpu_mem_usage=True)
    shapes = [(_in_block(name), tensor.shape) for name, tensor in stored.items() if not name.endswith(_HEAD)]
    fits = sorted(shapes) == sorted((name, factor.shape) for name, factor in _factors(backbone).items())
    return own if fits else _NOT_PLAIN


def load_stored_adapter(name: str, backbone: nn.Module, head: Any) -> None:
    """`backbone` has new adapters with the settings that `settings_to_train_on` gave."""
    stored = {_HEAD if key.endswith(_HEAD) else _in_block(key): tensor for key, tensor in _read(name)[1].items()}
    trained = _factors(backbone) | ({_HEAD: head.weight} if head.weight.requires_grad and _HEAD in stored else {})
    for key, parameter in trained.items():
        if key not in stored or stored[key].shape != parameter.shape:
            raise InputError(f"{name} no longer holds the adapter that the run began with: its {key} differs.")
        parameter.data.copy_(stored[key])


def _read(name: str) -> tuple[Any, dict[str, Tensor]]:
    from peft import PeftConfig
    from peft.utils import load_peft_weights
    from safetensors import SafetensorError

    try:
        return PeftConfig.from_pretrained(name), load_peft_weights(name, "cpu")
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise InputError(f"the adapter in {name} cannot be read: {first_line(error):.300}") from None


def _factors(backbone: nn.Module) -> dict[str, nn.Parameter]:
    return {_in_block(n.replace(".default.", ".")): p for n, p in backbone.named_parameters() if ".lora_" in n}


def _in_block(name: str) -> str:
    """What leads to the blocks differs between a text model, one with a vision tower and a classifier."""
    return re.sub(r"^.*?\b(?=\d+\.)", "", name)
