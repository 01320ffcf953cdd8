"""Loads a reward model: a Hugging Face sequence classifier, a PEFT adapter of one, or a model saved by OpenRLHF."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer, utils
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.modeling_utils import load_state_dict

_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_WEIGHT_FILES = {utils.SAFE_WEIGHTS_NAME: utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME: utils.WEIGHTS_INDEX_NAME}


class ValueHeadModel(nn.Module):
    """OpenRLHF's reward model: a linear head on the last token, even where that is also the pad token."""

    def __init__(self, backbone: Any, weight: Tensor, mean: float, std: float) -> None:
        super().__init__()
        self.backbone, self.config = backbone, backbone.config
        self.weight = nn.Parameter(weight.float())
        self.mean, self.std = mean, std

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> SequenceClassifierOutput:
        hidden = self.backbone(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        last = hidden[torch.arange(len(hidden)), attention_mask.sum(1) - 1]  # padding is on the right
        return SequenceClassifierOutput(logits=(last.float() @ self.weight.T - self.mean) / self.std)


def load_classifier(name: str, dtype: str, normalize: bool | None) -> tuple[Any, Any]:
    """Load a folder or hub repository's model and tokenizer. Raises ValueError if the model would score wrongly."""
    if utils.find_adapter_config_file(name):
        classifier, tokenizer = _load_adapter(name, dtype)
    else:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        classifier = _load_value_head(name, config, dtype, normalize)
        if classifier is None:
            classifier = _load_weights(AutoModelForSequenceClassification, name, config, dtype)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if normalize and not isinstance(classifier, ValueHeadModel):
        raise ValueError("the option `normalize` is for OpenRLHF's models, which store a mean and a deviation")
    return classifier, tokenizer


def _load_weights(kind: Any, name: str, config: Any, dtype: str, supplied: Collection[str] = ()) -> Any:
    """Load a model, and refuse it if a weight is neither in its files nor among those `supplied` by an adapter."""
    model, report = kind.from_pretrained(
        name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(set(report["missing_keys"]) - set(supplied)):
        raise ValueError(f"it has no trained weights for {', '.join(missing)}, so it would score at random")
    return model


def _load_value_head(name: str, config: Any, dtype: str, normalize: bool | None) -> ValueHeadModel | None:
    """Load OpenRLHF's layout. Returns None for any other."""
    is_marked = hasattr(config, "value_head_prefix") or hasattr(config, "normalize_reward")
    if not is_marked and any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        return None
    prefixes = [config.value_head_prefix] if hasattr(config, "value_head_prefix") else []
    heads = [f"{prefix}.weight" for prefix in (*prefixes, "score", "value_head")]
    biases = [head.removesuffix("weight") + "bias" for head in heads]
    stored = _read_tensors(name, [*heads, *biases, "mean", "std"])
    weight = next((stored[head] for head in heads if head in stored), None)
    if weight is None or len(weight) != 1 or stored.keys() & biases:
        return None
    mean, std = 0.0, 1.0
    if normalize is None:
        normalize = getattr(config, "normalize_reward", False)
    if normalize:  # early versions kept the two among the weights
        mean = float(stored.get("mean", getattr(config, "mean", mean)))
        std = float(stored.get("std", getattr(config, "std", std)))
    config.num_labels = 1  # OpenRLHF leaves transformers' default of 2
    return ValueHeadModel(_load_weights(AutoModel, name, config, dtype), weight, mean, std)


def _load_adapter(name: str, dtype: str) -> tuple[Any, Any]:
    """The adapter is not merged, because bfloat16 would round a small one away."""
    from peft import PeftConfig, PeftModel, load_peft_weights

    adapter = PeftConfig.from_pretrained(name)
    if not (base := adapter.base_model_name_or_path):
        raise ValueError("its adapter_config.json names no base model")
    stored = {key.removeprefix("base_model.model."): value for key, value in load_peft_weights(name, "cpu").items()}
    has_config, has_tokenizer = (_find(name, file) for file in (utils.CONFIG_NAME, "tokenizer_config.json"))
    config = AutoConfig.from_pretrained(name if has_config else base, trust_remote_code=False)
    if head := next((key for key in _HEADS if key in stored), None):
        config.num_labels = len(stored[head])
    tokenizer = AutoTokenizer.from_pretrained(name if has_tokenizer else base, trust_remote_code=False)
    classifier = _load_weights(AutoModelForSequenceClassification, base, config, dtype, supplied=stored)
    if has_tokenizer and not has_config:
        # The pad token decides which token is read. Trainers take it from the tokenizer, not from the base's config.
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        classifier.config.get_text_config().pad_token_id = pad
    if not head:  # the base has a trained head, and PEFT would insist on a copy of it
        adapter.task_type = None
    adapted = PeftModel.from_pretrained(
        classifier, name, config=adapter, torch_device="cpu", strict_adapter_check="error"
    )
    return adapted, tokenizer


def _read_tensors(name: str, keys: list[str]) -> dict[str, Tensor]:
    """Return those of `keys` that the model's weight files hold."""
    for single, index in _WEIGHT_FILES.items():
        if listing := _find(name, index):
            weight_map = json.loads(Path(listing).read_bytes())["weight_map"]
            files = {weight_map[key] for key in keys if key in weight_map}
        elif _find(name, single):
            files = {single}
        else:
            continue
        shards = (load_state_dict(str(utils.cached_file(name, file))) for file in files)
        return {key: shard[key].clone() for shard in shards for key in keys if key in shard}
    return {}


def _find(name: str, file: str) -> str | None:
    try:
        return utils.cached_file(name, file)
    except OSError:
        return None
