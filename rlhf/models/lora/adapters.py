"""LoRA adapters: choosing the layers to adapt, writing a trained adapter for PEFT, and continuing a stored one."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from rlhf.config.recipe import LoraConfig
from rlhf.models.backbones import layers_of, skeleton
from rlhf.models.experts import expert_weights
from rlhf.models.families import FAMILIES, family_of
from rlhf.models.hub import hub_origin
from rlhf.models.lora.merging import Factors, StartingAdapter, is_within, read_adapter
from rlhf.models.lora.tokens import TrainedTokens, token_ids
from rlhf.models.pretrained import LOCAL_BASE, Pretrained
from rlhf.models.weight_io import default_permissions
from rlhf.runtime.errors import InputError

SCORE = "score"  # a reward model's head, which is trained whole
_PEFT_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # PEFT's name for a module's trained rows

_SCORE_WEIGHT = f"{SCORE}.weight"
_NOT_PLAIN = "it is more than LoRA of one rank and alpha on the same layers of every block"


@dataclass(frozen=True)
class Targets:
    """The linear layers and stacked expert weights that get a LoRA adapter, by their names in the backbone."""

    linear: list[str]
    experts: list[str]

    def peft_config(self, rank: int, alpha: float, task_type: str = "CAUSAL_LM", **settings: Any) -> Any:
        """Return PEFT's `LoraConfig` for these targets, with any further `settings`."""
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
    """Resolve `lora.target_modules` to layers of the backbone. Raise InputError if it matches none."""
    family, in_layers = family_of(backbone.config), set(layers_of(backbone).modules())
    names = {name for role in lora.target_modules for name in (role, *family.projections.get(role, ()))}
    # An unlisted family may call its layers anything, so the default targets mean all of its linear layers.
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
    """A trained LoRA adapter in the form that PEFT stores. Modules are named as in the whole transformers model."""

    factors: Factors
    targets: Targets
    rank: int
    alpha: float
    token_ids: list[int]
    token_rows: dict[str, Tensor]  # the trained rows of `token_ids`, by the module's name
    replaced: dict[str, dict[str, Tensor]]  # the state of each module that is stored whole

    def including(self, start: StartingAdapter, weights: dict[str, Tensor]) -> Self:
        """Return one adapter for the original base that has the effect of `start` followed by this adapter.

        `weights` are the trained model's, and supply the modules that `start` replaced.
        """
        assert start.terms is not None
        whole = list(start.replaced)
        own = {name: (a, b.float() * self.alpha / self.rank) for name, (a, b) in self.factors.items()}
        factors = {name: pair for name, pair in _sum_adapters(*start.terms, own).items() if not is_within(name, whole)}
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
        """Save the adapter's config and weights to `folder` in PEFT's format, with `base_name` as its base model.

        A base from the hub is named as the hub names it, with its commit, even if the run read it from a cache's path.
        """
        origin = hub_origin(base_name)
        config = self.targets.peft_config(
            self.rank,
            self.alpha,
            base_model_name_or_path=origin.name if origin else base_name,
            revision=origin.revision if origin else None,
            task_type="SEQ_CLS" if SCORE in self.replaced else "CAUSAL_LM",
            modules_to_save=[module for module in self.replaced if module != SCORE] or None,
            trainable_token_indices=dict.fromkeys(self.token_rows, self.token_ids) or None,
        )
        config.target_modules = sorted(config.target_modules)  # PEFT's set has another order in each process
        config.save_pretrained(folder)
        if origin and Path(base_name).is_dir():
            (folder / LOCAL_BASE).parent.mkdir(parents=True, exist_ok=True)
            (folder / LOCAL_BASE).write_text(str(Path(base_name).resolve()), encoding="utf-8")
        tensors = {f"{module}.{_PEFT_TOKEN_ROWS}": rows for module, rows in self.token_rows.items()}
        for layer, (a, b) in self.factors.items():
            tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
        for module, state in self.replaced.items():  # copies, as safetensors stores no tied tensors
            tensors |= {f"{module}.{name}": tensor.to("cpu", copy=True) for name, tensor in state.items()}
        with default_permissions(folder / "adapter_model.safetensors") as path:
            save_file(
                {f"base_model.model.{name}": t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"}
            )


def _sum_adapters(*adapters: Factors) -> Factors:
    """Return the factors of the sum of `adapters`, concatenated along the rank and zero-padded to one rank."""
    stacked = {}
    for name in sorted(set().union(*adapters)):
        pairs = [[tensor.float().cpu() for tensor in adapter[name]] for adapter in adapters if name in adapter]
        stacked[name] = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], dim=1)
    rank, pad = max(len(a) for a, _ in stacked.values()), nn.functional.pad
    return {name: (pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))) for name, (a, b) in stacked.items()}


def stored_adapter_settings(source: Pretrained, asked: LoraConfig) -> LoraConfig | str:
    """Return the LoRA settings that continue training the adapter in `source`, or a text that says why none can.

    Any setting that the recipe gives in `asked` must agree with the stored adapter.
    """
    from peft import inject_adapter_in_model

    config, stored = read_adapter(source.name)
    is_plain = config.peft_type == "LORA" and config.init_lora_weights in (True, False, "gaussian")
    if not is_plain or config.alpha_pattern or config.alora_invocation_tokens:
        return _NOT_PLAIN
    layers = {name.partition(".lora_")[0].rpartition(".")[2] for name in stored}
    roles = [role for role in LoraConfig().target_modules if layers & {role, *source.family.projections.get(role, ())}]
    if config.target_parameters:
        roles.append("experts")
    if not roles:
        return _NOT_PLAIN
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
    own = LoraConfig.model_validate({"rank": config.r, "alpha": alpha, "target_modules": roles, "reuse": True})
    backbone = skeleton(source.config).get_decoder()
    targets = find_targets(backbone, own)
    requested = asked.model_dump(exclude_unset=True, exclude_none=True, exclude={"reuse", "train_tokens"})
    for key, value in requested.items():
        # Different names can select the same layers.
        agrees = find_targets(backbone, asked) == targets if key == "target_modules" else value == getattr(own, key)
        if not agrees:
            return f"model.lora.{key} is {value}, and its own is {getattr(own, key)}"
    if "target_modules" in asked.model_fields_set:  # keep the recipe's spelling, which a resume compares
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
        (_name_from_layer_index(name), tensor.shape)
        for name, tensor in stored.items()
        if not name.endswith((_SCORE_WEIGHT, _PEFT_TOKEN_ROWS))
    ]
    fits = sorted(shapes) == sorted((name, factor.shape) for name, factor in _lora_parameters(backbone).items())
    return own if fits else _NOT_PLAIN


def load_stored_adapter(name: str, backbone: Any, head: Any, tokens: TrainedTokens | None) -> None:
    """Copy the adapter stored in `name` into the backbone's LoRA layers, the head and the trained token rows.

    The backbone must already have adapters with the settings that `stored_adapter_settings` returned.
    """
    config, tensors = read_adapter(name)
    stored = {
        _SCORE_WEIGHT if key.endswith(_SCORE_WEIGHT) else _name_from_layer_index(key): tensor
        for key, tensor in tensors.items()
    }
    trained = _lora_parameters(backbone)
    if head.weight.requires_grad and _SCORE_WEIGHT in stored:
        trained[_SCORE_WEIGHT] = head.weight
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
    for key in (key for key in stored if key.endswith(_PEFT_TOKEN_ROWS)):
        module, ids = key.removesuffix(f".{_PEFT_TOKEN_ROWS}"), config.trainable_token_indices or []
        if isinstance(ids, dict):
            ids = next((each for layer, each in ids.items() if module.endswith(layer)), [])
        rows["head" if module.endswith("lm_head") else "embedding"] = dict(zip(ids, stored[key], strict=False))
    return rows


def _lora_parameters(backbone: nn.Module) -> dict[str, nn.Parameter]:
    return {
        _name_from_layer_index(n.replace(".default.", ".")): p for n, p in backbone.named_parameters() if ".lora_" in n
    }


def _name_from_layer_index(name: str) -> str:
    """Strip everything before the layer index from a parameter's name.

    That prefix differs between a text model, a model with a vision tower and a classifier.
    """
    return re.sub(r"^.*?\b(?=\d+\.)", "", name)
