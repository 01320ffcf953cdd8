"""Trains on the adapter that a model folder holds, in place of a new one."""

import math
import re
from typing import Any

from torch import Tensor, nn

from rlhf.config.recipe import LoraConfig
from rlhf.models.adapters import TOKEN_ROWS, find_targets
from rlhf.models.backbones import skeleton
from rlhf.models.merged_adapter import read_adapter
from rlhf.models.pretrained import Pretrained
from rlhf.models.trained_tokens import TrainedTokens, token_ids
from rlhf.runtime.errors import InputError

_HEAD = "score.weight"  # a reward model's, which is trained whole
_NOT_PLAIN = "it is more than LoRA of one rank and alpha on the same layers of every block"


def settings_to_train_on(source: Pretrained, asked: LoraConfig) -> LoraConfig | str:
    """The adapter's own settings, or why it cannot be continued. Keys that the recipe sets must agree with them."""
    from peft import inject_adapter_in_model

    config, stored = read_adapter(source.name)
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
    for key, value in asked.model_dump(
        exclude_unset=True, exclude_none=True, exclude={"reuse", "train_tokens"}
    ).items():
        if find_targets(backbone, asked) != targets if key == "target_modules" else value != getattr(own, key):
            return f"model.lora.{key} is {value}, and its own is {getattr(own, key)}"
    if "target_modules" in asked.model_fields_set:  # as they were written, which a resume compares
        own.target_modules = asked.target_modules
    own.train_tokens = asked.train_tokens
    if rows := _token_rows(config, stored):
        ids = sorted(next(iter(rows.values())))
        has_own_head = "head" in rows and getattr(source.config, "tie_word_embeddings", False)
        tokens = source.tokenizer.convert_ids_to_tokens(ids)
        if has_own_head or None in tokens or any(sorted(each) != ids for each in rows.values()):
            return _NOT_PLAIN
        if asked.train_tokens is None:
            own.train_tokens = tokens
        elif not set(ids) <= set(token_ids(source.tokenizer, asked.train_tokens, source.vocabulary)):
            return f"model.lora.train_tokens is {asked.train_tokens}, and its own is {tokens}"
    inject_adapter_in_model(targets.peft_config(own.rank, alpha), backbone, low_cpu_mem_usage=True)
    shapes = [
        (_in_block(name), tensor.shape) for name, tensor in stored.items() if not name.endswith((_HEAD, TOKEN_ROWS))
    ]
    fits = sorted(shapes) == sorted((name, factor.shape) for name, factor in _factors(backbone).items())
    return own if fits else _NOT_PLAIN


def load_stored_adapter(name: str, backbone: Any, head: Any, tokens: TrainedTokens | None) -> None:
    """`backbone` has new adapters with the settings that `settings_to_train_on` gave."""
    config, tensors = read_adapter(name)
    stored = {_HEAD if key.endswith(_HEAD) else _in_block(key): tensor for key, tensor in tensors.items()}
    trained = _factors(backbone) | ({_HEAD: head.weight} if head.weight.requires_grad and _HEAD in stored else {})
    for key, parameter in trained.items():
        if key not in stored or stored[key].shape != parameter.shape:
            raise InputError(f"{name} no longer holds the adapter that the run began with: its {key} differs.")
        parameter.data.copy_(stored[key])
    for place, rows in _token_rows(config, tensors).items():
        if not tokens or not rows.keys() <= set(tokens.ids):
            raise InputError(f"{name} no longer holds the adapter that the run began with: it trains other tokens.")
        module = head if place == "head" else backbone.get_input_embeddings()
        if hasattr(module, "token_rows"):  # a reward model has no head over the vocabulary
            for token, row in rows.items():
                module.token_rows.data[tokens.ids.index(token)] = row


def _token_rows(config: Any, stored: dict[str, Tensor]) -> dict[str, dict[int, Tensor]]:
    """Return the adapter's trained rows by token id, for the "embedding" and the "head"."""
    rows = {}
    for key in (key for key in stored if key.endswith(TOKEN_ROWS)):
        module, ids = key.removesuffix(f".{TOKEN_ROWS}"), config.trainable_token_indices or []
        if isinstance(ids, dict):
            ids = next((each for layer, each in ids.items() if module.endswith(layer)), [])
        rows["head" if module.endswith("lm_head") else "embedding"] = dict(zip(ids, stored[key], strict=False))
    return rows


def _factors(backbone: nn.Module) -> dict[str, nn.Parameter]:
    return {_in_block(n.replace(".default.", ".")): p for n, p in backbone.named_parameters() if ".lora_" in n}


def _in_block(name: str) -> str:
    """What leads to the blocks differs between a text model, one with a vision tower and a classifier."""
    return re.sub(r"^.*?\b(?=\d+\.)", "", name)
