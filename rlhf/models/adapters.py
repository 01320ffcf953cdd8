"""LoRA: which of a family's layers get an adapter, and the adapter that a model folder may already hold."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save, save_file
from torch import Tensor, nn

from rlhf.config.recipe import LoraConfig
from rlhf.models.backbones import layers_of
from rlhf.models.experts import expert_weights
from rlhf.models.families import FAMILIES, family_of
from rlhf.models.rounding import cast_trained, rounding_key
from rlhf.runtime.checksums import checksum
from rlhf.runtime.errors import InputError, first_line

log = logging.getLogger(__name__)

Factors = dict[str, tuple[Tensor, Tensor]]  # (A, B) by the layer's name


@dataclass(frozen=True)
class Targets:
    """By their names in the backbone."""

    linear: list[str]
    experts: list[str]

    def peft_config(self, rank: int, alpha: float, base_name: str | None = None, scores: bool = False) -> Any:
        from peft import LoraConfig as PeftConfig

        return PeftConfig(
            r=rank,
            lora_alpha=alpha,  # type: ignore[arg-type]
            target_modules=self.linear,
            target_parameters=self.experts or None,
            task_type="SEQ_CLS" if scores else "CAUSAL_LM",
            base_model_name_or_path=base_name,
        )


def find_targets(backbone: Any, lora: LoraConfig) -> Targets:
    family, in_layers = family_of(backbone.config), set(layers_of(backbone).modules())
    names = {name for role in lora.target_modules for name in (role, *family.projections.get(role, ()))}
    # Nothing says what an unlisted family calls its layers.
    every = family.model_type not in FAMILIES and set(LoraConfig().target_modules) <= names
    linear = [
        name
        for name, module in backbone.named_modules()
        if isinstance(module, nn.Linear) and module in in_layers and (every or name.rpartition(".")[2] in names)
    ]
    experts = list(expert_weights(backbone)) if "experts" in names else []
    if "experts" in names and not experts:
        raise InputError(f"model.lora.target_modules has experts, and this {family.model_type} model has none.")
    if not linear and not experts:
        advice = "Its experts are named by `experts`" if expert_weights(backbone) else "Train it without model.lora"
        raise InputError(
            f"model.lora.target_modules=[{', '.join(lora.target_modules)}] names no linear layer of this "
            f"{family.model_type} model. {advice}."
        )
    return Targets(linear, experts)


@dataclass(frozen=True)
class StartingAdapter:
    """One that was merged into the weights as they were loaded."""

    factors: Factors | None  # B is scaled. None if it is more than plain LoRA on linear layers.


def merge_stored_adapter(model: Any, name: str, dtype: torch.dtype) -> tuple[Any, StartingAdapter]:
    """Merge the PEFT adapter in the folder or hub repository `name` into a model that will compute in `dtype`."""
    from peft import PeftConfig, PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import load_peft_weights

    try:
        config = PeftConfig.from_pretrained(name)
        if config.task_type == "CAUSAL_LM":  # `model` may be a classifier that starts from it
            config.task_type = None
        adapted = PeftModel.from_pretrained(
            model, name, config=config, torch_device="cpu", strict_adapter_check="error"
        )
        stored = load_peft_weights(name, "cpu")
        factors = {
            path: (layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data * layer.scaling["default"])
            for path, layer in model.named_modules()
            if "default" in getattr(layer, "lora_A", ()) and isinstance(layer.base_layer, nn.Linear)
        }
        if dtype == torch.bfloat16:
            # The key is the adapter's own, so the policy, the reference and an export all get the same weights.
            key = rounding_key([checksum(save({part: stored[part].contiguous()})) for part in sorted(stored)])
            for path, layer in model.named_modules():
                if isinstance(layer, BaseTunerLayer):
                    merge = functools.partial(_merge_in_float32, layer.merge, layer.get_base_layer(), key, path)
                    layer.merge = merge  # type: ignore[method-assign]
        merged = adapted.merge_and_unload()
    except (OSError, ValueError, RuntimeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the adapter in {name} cannot be merged into its model: {first_line(error):.300}") from None
    return merged.requires_grad_(True), StartingAdapter(factors if len(stored) == 2 * len(factors) else None)


def _merge_in_float32(merge: Callable[..., None], base: nn.Module, key: str, path: str, **options: Any) -> None:
    """Run PEFT's `merge` of one layer on float32 copies of its weights, and round them to bfloat16 without bias."""
    for parameter in base.parameters():
        parameter.data = parameter.data.bfloat16().float()
    merge(**options)
    for name, parameter in base.named_parameters():
        parameter.data = cast_trained(parameter.data, torch.bfloat16, key, f"{path}.{name}")


def write_adapter(
    folder: Path,
    factors: Factors,
    targets: Targets,
    lora: LoraConfig,
    base_name: str,
    start: StartingAdapter | None,
    score: Tensor | None = None,
) -> None:
    """Names are the whole model's. The folder applies to the bare base model, so it includes `start`.

    `score` is a reward model's head, which is trained whole.
    """
    rank, alpha = lora.rank, lora.effective_alpha
    if start:
        if start.factors is None or targets.experts:
            log.warning(
                "No adapter is written, as it cannot be joined to the one in %s. Use the merged model.", base_name
            )
            return
        factors = _joined(start.factors, {name: (a, b.float() * alpha / rank) for name, (a, b) in factors.items()})
        alpha = rank = len(next(iter(factors.values()))[0])
        targets = Targets(list(factors), [])
    targets.peft_config(rank, alpha, base_name, score is not None).save_pretrained(folder)
    tensors = {
        f"base_model.model.{name}.lora_{half}.weight": tensor.contiguous()
        for name, pair in factors.items()
        for half, tensor in zip("AB", pair, strict=True)
    }
    if score is not None:
        tensors["base_model.model.score.weight"] = score
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _joined(*adapters: Factors) -> Factors:
    """Their sum as one adapter, padded to the same rank in every layer."""
    stacked = {}
    for name in sorted(set().union(*adapters)):
        pairs = [[tensor.float().cpu() for tensor in adapter[name]] for adapter in adapters if name in adapter]
        stacked[name] = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], dim=1)
    rank, pad = max(len(a) for a, _ in stacked.values()), nn.functional.pad
    return {name: (pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))) for name, (a, b) in stacked.items()}
