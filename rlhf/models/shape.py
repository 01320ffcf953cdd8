"""A model's sizes, from its config alone."""

import importlib.util
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from rlhf.config.recipe import LoraConfig
from rlhf.models.adapters import find_targets
from rlhf.models.backbones import layers_of, skeleton
from rlhf.models.experts import expert_weights
from rlhf.models.families import Family, family_of, modules_of_class

# Numbers that a delta rule keeps for each number of a token's values. PyTorch's is float32, and keeps every stage.
_KEPT_BY_FLA, _KEPT_BY_PYTORCH = 16, 56


@dataclass(frozen=True)
class ModelShape:
    """Of the text model, less norms and biases. What differs between layers is their mean."""

    layers: int
    hidden: int
    parameters: int
    backbone_parameters: int  # all but a head of its own
    head_parameters: int
    largest_layer: int
    layer_parameters: float  # those that a token meets, so only its chosen experts'
    query_width: float
    key_width: float
    kept: float  # the numbers that a layer keeps for each token, unless it is recomputed
    routed: int  # those that a token has inside a layer's experts, which are always recomputed
    state: float  # the numbers of a sequence's recurrent state in a layer
    backbone: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, config: Any) -> "ModelShape":
        model = skeleton(config)
        backbone, head, family = model.get_decoder(), model.get_output_embeddings().weight, family_of(config)
        text, layers = backbone.config, layers_of(backbone)
        experts = list(expert_weights(layers).values())
        chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
        idle = sum(weight.numel() - chosen * weight[0].numel() for weight in experts)
        widths = [_attention_widths(layer, text) for layer in layers if not modules_of_class(layer, family.recurrent)]
        recurrent = modules_of_class(layers, family.recurrent)
        return cls(
            layers=len(layers),
            hidden=text.hidden_size,
            parameters=_matrices(backbone) + head.numel() * (head not in set(backbone.parameters())),
            backbone_parameters=_matrices(backbone),
            head_parameters=head.numel(),
            largest_layer=max(map(_matrices, layers)),
            layer_parameters=(_matrices(layers) - idle) / len(layers),
            query_width=sum(query for query, _ in widths) / len(layers),
            key_width=sum(key for _, key in widths) / len(layers),
            kept=sum(_kept(layer, family, text) for layer in layers) / len(layers),
            routed=chosen * 2 * sum(sum(weight.shape[1:]) for weight in experts[:2]),
            state=sum(module.value_dim * module.head_k_dim for module in recurrent) / len(layers),
            backbone=backbone,
        )

    @property
    def has_logits(self) -> bool:
        return self.head_parameters > self.hidden

    def as_classifier(self) -> "ModelShape":
        return replace(self, parameters=self.backbone_parameters + self.hidden, head_parameters=self.hidden)

    def adapter_parameters(self, lora: LoraConfig) -> int:
        targets = find_targets(self.backbone, lora)
        linear = sum(sum(self.backbone.get_submodule(name).weight.shape) for name in targets.linear)
        stacks = (self.backbone.get_parameter(name).shape for name in targets.experts)
        return lora.rank * (linear + sum(count * (rows + columns) for count, rows, columns in stacks))


def _matrices(module: nn.Module) -> int:
    return sum(weight.numel() for name, weight in module.named_parameters() if weight.dim() > 1 and "bias" not in name)


def _attention_widths(layer: Any, config: Any) -> tuple[int, int]:
    """Of all query heads, and of all key heads."""
    attention, heads = getattr(layer, "self_attn", None), getattr(config, "num_attention_heads", 1)
    size = getattr(attention, "qk_head_dim", None) or getattr(attention, "head_dim", config.hidden_size // heads)
    return heads * size, heads * size // getattr(attention, "num_key_value_groups", 1)


def _kept(layer: Any, family: Family, config: Any) -> float:
    """Exact for a layer that is lean throughout. For the others it errs on the large side."""
    query, key = _attention_widths(layer, config)
    if family.norm and family.attention and (mlps := modules_of_class(layer, family.mlp)):
        return 2 * (config.hidden_size + mlps[0].up_proj.out_features) + (2 + family.normed_heads) * (query + key)
    kept = sum(1.5 * sum(module.weight.shape) for module in layer.modules() if _is_matrix(module))
    for name, module in layer.named_modules():
        if "Norm" in type(module).__name__:  # transformers' own keep two float32 copies
            width = {"q_norm": query, "k_norm": key, "v_norm": key}.get(name.rpartition(".")[2], config.hidden_size)
            kept += width * (1 if type(module).__name__ == family.norm else 4)
    per_value = _KEPT_BY_FLA if importlib.util.find_spec("fla") else _KEPT_BY_PYTORCH
    return kept + per_value * sum(module.value_dim for module in modules_of_class(layer, family.recurrent))


def _is_matrix(module: nn.Module) -> bool:
    return isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.dim() == 2
