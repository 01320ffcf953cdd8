"""Merging a stored PEFT adapter into its base model, so that the result computes what the unmerged model does."""

import functools
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor, nn

from rlhf.models.precision import cast_trained, rounding_key
from rlhf.runtime.errors import InputError, first_line
from rlhf.runtime.fingerprints import checksum

Factors = dict[str, tuple[Tensor, Tensor]]  # (A, B) by the layer's name

# Values of `init_lora_weights`. Loading an adapter of the second kind subtracts its initial factors from the base.
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "nora", "lora_ga")
_SUBTRACT_FROM_THE_BASE = ("pissa", "olora")
_WHOLE_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer|\.original_module)?\.weight$")


@dataclass(frozen=True)
class StartingAdapter:
    """The changes that an adapter made to its base when it was merged at loading, kept for exporting a new adapter.

    Modules are named as in the whole transformers model.
    """

    terms: list[Factors] | None  # their products B @ A were added to linear layers. None if LoRA cannot express it
    replaced: dict[str, dict[str, Tensor]]  # the state of each module that it changed in any other way
    reshapes: bool  # it resized the vocabulary, or untied the head from the embedding


def read_adapter(name: str) -> tuple[Any, dict[str, Tensor]]:
    """Return the PEFT config and the tensors in a folder or hub repository."""
    from peft import PeftConfig
    from peft.utils import load_peft_weights

    try:
        return PeftConfig.from_pretrained(name), load_peft_weights(name, "cpu")
    except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
        raise InputError(f"the adapter in {name} cannot be read: {first_line(error):.300}") from None


def stored_vocabulary(stored: dict[str, Tensor]) -> int | None:
    """Return the rows of the embedding that PEFT stores in an adapter with added tokens, or None if there is none."""
    return next((len(tensor) for key, tensor in stored.items() if _WHOLE_EMBEDDING.search(key)), None)


def merge_stored_adapter(model: Any, name: str, dtype: torch.dtype) -> tuple[Any, StartingAdapter]:
    """Merge the adapter in the folder or hub repository `name` into `model`, which will compute in `dtype`.

    Returns the merged model and a record of what changed. Raises InputError if the adapter cannot be merged.
    """
    config, stored = read_adapter(name)
    try:
        _refuse_unrepeatable(config)
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*tie_word_embeddings"
            )  # `_merge` already unties the head, as PEFT advises
            return _merge(model, name, config, stored, dtype)
    except (OSError, ValueError, RuntimeError, LookupError, TypeError, AttributeError, ImportError) as error:
        raise InputError(f"the adapter in {name} cannot be merged into its model: {first_line(error):.300}") from None


def _refuse_unrepeatable(config: Any) -> None:
    """Raise ValueError for an adapter that loads differently each time, or that adds virtual tokens or layers."""
    if _initialization(config).startswith("pissa_niter"):
        raise ValueError(
            f"{config.init_lora_weights} changes the base by a random SVD, which differs at each load. Save it as "
            "plain LoRA, with PEFT's path_initial_model_for_weight_conversion."
        )
    if config.is_prompt_learning or getattr(config, "layer_replication", None):
        raise ValueError("it adds virtual tokens or layers, for which the model has no weights.")


def _initialization(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", None)).lower()


def _merge(
    model: Any, name: str, config: Any, stored: dict[str, Tensor], dtype: torch.dtype
) -> tuple[Any, StartingAdapter]:
    from peft.utils.other import AuxiliaryTrainingWrapper

    resized = _resize(model, stored_vocabulary(stored))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head is not None and head.weight is embedding.weight
    embedding_paths = [path for path, module in model.named_modules() if module in (embedding, head)]
    changes_embeddings = any(f".{path.rpartition('.')[2]}." in key for path in embedding_paths for key in stored)

    adapted, subtracted = _load(model, name, config)
    wrapped = [path for path, module in model.named_modules() if isinstance(module, AuxiliaryTrainingWrapper)]
    replaced = sorted({*wrapped, *embedding_paths} if changes_embeddings else wrapped)
    terms = [_scaled_factors(model, replaced), subtracted] if _is_low_rank(model, config, replaced) else None
    if is_tied and changes_embeddings:  # untie them, or merging into one would change the other
        head.weight = nn.Parameter(head.weight.data.clone())
    if dtype == torch.bfloat16:
        _round_merges_without_bias(model, stored)
    model = adapted.merge_and_unload().requires_grad_(True)

    if any(model.get_parameter(path).isnan().any() for path in resized):
        raise ValueError(f"it adds tokens, and does not store their rows in all of {', '.join(resized)}.")
    is_untied = is_tied and changes_embeddings and not _tie_if_equal(model)
    states = {path: model.get_submodule(path).state_dict() for path in replaced}
    return model, StartingAdapter(terms, states, bool(resized) or is_untied)


def _resize(model: Any, vocabulary: int | None) -> list[str]:
    """Resize the embeddings to `vocabulary` rows, and return the names of the parameters that changed.

    New rows are NaN, so that the caller can detect those that the adapter does not fill.
    """
    if vocabulary in (None, len(model.get_input_embeddings().weight)):
        return []
    before = {path: parameter.shape for path, parameter in model.named_parameters()}
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    resized = [path for path, shape in before.items() if model.get_parameter(path).shape != shape]
    for path in resized:
        model.get_parameter(path).data[before[path][0] :] = math.nan
    return resized


def _load(model: Any, name: str, config: Any) -> tuple[Any, Factors]:
    """Wrap `model` with the stored adapter. Return the PEFT model, and the factors that loading added to the base.

    Those factors are empty unless the adapter was initialized by PiSSA or OLoRA.
    """
    from peft import PeftModel

    added: Factors = {}

    def record_initial_factors(*_: Any) -> None:
        if _initialization(config) in _SUBTRACT_FROM_THE_BASE:
            added.update({path: (a.clone(), -b) for path, (a, b) in _scaled_factors(model, []).items()})

    def ignore_duplicate_embeddings(_: Any, keys: Any) -> None:
        """Drop the unexpected keys under which PEFT stores a second, unused copy of a resized embedding."""
        keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not key.endswith(".modules_to_save.weight")]

    if config.task_type == "CAUSAL_LM":  # `model` may be a classifier that starts from it
        config.task_type = None
    with (
        model.register_load_state_dict_pre_hook(record_initial_factors),  # before the stored factors overwrite them
        model.register_load_state_dict_post_hook(ignore_duplicate_embeddings),
    ):
        adapted = PeftModel.from_pretrained(
            model, name, config=config, torch_device="cpu", strict_adapter_check="error"
        )
    return adapted, added


def is_within(path: str, modules: list[str]) -> bool:
    """Return True if the dotted `path` names one of `modules`, or something inside one."""
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def _tuned_layers(model: Any, excluded: list[str]) -> dict[str, Any]:
    """Return PEFT's adapted layers by name, except those inside the `excluded` modules."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, BaseTunerLayer))
    return {path: layer for path, layer in layers if not is_within(path, excluded)}


def _is_low_rank(model: Any, config: Any, replaced: list[str]) -> bool:
    """Return True if, outside the `replaced` modules, the adapter only adds B @ A to linear layers."""
    if config.peft_type != "LORA" or _initialization(config) not in (*_KEEP_THE_BASE, *_SUBTRACT_FROM_THE_BASE):
        return False
    layers = _tuned_layers(model, replaced).values()
    is_plain = all(isinstance(layer.base_layer, nn.Linear) and not layer.lora_variant for layer in layers)
    return is_plain and config.bias == "none" and not config.lora_bias


def _scaled_factors(model: Any, excluded: list[str]) -> Factors:
    """Return the LoRA factors (A, B × scaling) of each adapted layer outside the `excluded` modules."""
    return {
        path: (layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data * layer.scaling["default"])
        for path, layer in _tuned_layers(model, excluded).items()
        if "default" in getattr(layer, "lora_A", ())
    }


def _round_merges_without_bias(model: Any, stored: dict[str, Tensor]) -> None:
    """Patch each adapted layer so that a later `merge` runs in float32 and rounds stochastically to bfloat16."""
    # The key is the adapter's own, so the policy, the reference and an export all get the same weights.
    key = rounding_key([checksum(save({part: stored[part].contiguous()})) for part in sorted(stored)])
    for path, layer in _tuned_layers(model, []).items():
        # A tied head has the embedding's rows of trained tokens, and must round them alike to stay tied.
        name = "token rows" if hasattr(layer, "token_indices") else path
        layer.merge = functools.partial(_merge_in_float32, layer.merge, layer.get_base_layer(), key, name)


def _merge_in_float32(merge: Callable[..., None], base: nn.Module, key: str, path: str, **options: Any) -> None:
    """Run PEFT's `merge` of one layer on float32 copies of its weights, and round them to bfloat16 without bias."""
    for parameter in base.parameters():
        parameter.data = parameter.data.bfloat16().float()
    merge(**options)
    for name, parameter in base.named_parameters():
        parameter.data = cast_trained(parameter.data, torch.bfloat16, key, f"{path}.{name}")


def _tie_if_equal(model: Any) -> bool:
    """Tie the output head to the embedding if their weights are equal, and return whether they are now tied."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight.dtype == embedding.weight.dtype and head.weight.equal(embedding.weight):
        head.weight = embedding.weight
    return head.weight is embedding.weight
