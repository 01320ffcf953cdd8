"""LoRA: which of a family's layers get an adapter, and how a trained adapter is written for PEFT."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from rlhf.config.recipe import LoraConfig
from rlhf.models.backbones import layers_of
from rlhf.models.experts import expert_weights
from rlhf.models.families import FAMILIES, family_of
from rlhf.models.merged_adapter import Factors, StartingAdapter, is_within
from rlhf.models.tensors import usual_permissions
from rlhf.runtime.errors import InputError

SCORE = "score"  # a reward model's head, which is trained whole
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # PEFT's name for a module's trained rows


@dataclass(frozen=True)
class Targets:
    """By their names in the backbone."""

    linear: list[str]
    experts: list[str]

    def peft_config(self, rank: int, alpha: float, task_type: str = "CAUSAL_LM", **settings: Any) -> Any:
        from peft import LoraConfig as PeftConfig

        return PeftConfig(
            r=rank,
            lora_alpha=alpha,  # type: ignore[arg-type]
            target_modules=self.linear,
            target_parameters=self.experts or None,
            task_type=task_type,
            **settings,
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
class Adapter:
    """A trained adapter as PEFT stores it. Names are the whole model's."""

    factors: Factors
    targets: Targets
    rank: int
    alpha: float
    token_ids: list[int]
    token_rows: dict[str, Tensor]  # of `token_ids`, by the module's name
    replaced: dict[str, dict[str, Tensor]]  # the state of each module that is stored whole

    def including(self, start: StartingAdapter, weights: dict[str, Tensor]) -> Self:
        """Return one adapter for the bare base that does what `start` and then this one do.

        `weights` are the trained model's, for the modules that `start` replaced.
        """
        assert start.terms is not None
        whole = list(start.replaced)
        own = {name: (a, b.float() * self.alpha / self.rank) for name, (a, b) in self.factors.items()}
        factors = {name: pair for name, pair in _joined(*start.terms, own).items() if not is_within(name, whole)}
        rank = max(len(a) for a, _ in factors.values())
        replaced = {
            module: {name: weights.get(f"{module}.{name}", tensor) for name, tensor in state.items()}
            for module, state in start.replaced.items()
        }
        return replace(
            self,
            factors=factors,
            targets=Targets(list(factors), []),
            rank=rank,
            alpha=rank,
            token_rows={module: rows for module, rows in self.token_rows.items() if module not in whole},
            replaced=replaced | self.replaced,
        )

    def write(self, folder: Path, base_name: str) -> None:
        config = self.targets.peft_config(
            self.rank,
            self.alpha,
            base_model_name_or_path=base_name,
            task_type="SEQ_CLS" if SCORE in self.replaced else "CAUSAL_LM",
            modules_to_save=[module for module in self.replaced if module != SCORE] or None,
            trainable_token_indices=dict.fromkeys(self.token_rows, self.token_ids) or None,
        )
        config.target_modules = sorted(config.target_modules)  # PEFT's set has another order in each process
        config.save_pretrained(folder)
        tensors = {f"{module}.{TOKEN_ROWS}": rows for module, rows in self.token_rows.items()}
        for layer, (a, b) in self.factors.items():
            tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
        for module, state in self.replaced.items():  # copies, as safetensors stores no tied tensors
            tensors |= {f"{module}.{name}": tensor.to("cpu", copy=True) for name, tensor in state.items()}
        with usual_permissions(folder / "adapter_model.safetensors") as path:
            save_file(
                {f"base_model.model.{name}": t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"}
            )


def _joined(*adapters: Factors) -> Factors:
    """Their sum as one adapter, padded to the same rank in every layer."""
    stacked = {}
    for name in sorted(set().union(*adapters)):
        pairs = [[tensor.float().cpu() for tensor in adapter[name]] for adapter in adapters if name in adapter]
        stacked[name] = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], dim=1)
    rank, pad = max(len(a) for a, _ in stacked.values()), nn.functional.pad
    return {name: (pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))) for name, (a, b) in stacked.items()}
