"""A model's sizes, from its config alone."""

import importlib.util
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from transformers import AutoConfig

from rlhf.config.recipe import LoraConfig
from rlhf.models.adapters import find_targets
from rlhf.models.backbones import layers_of, skeleton
from rlhf.models.experts import expert_weights
from rlhf.models.families import Family, family_of, modules_of_class
from rlhf.models.hub import described_in
from rlhf.models.pretrained import locate_weights
from rlhf.runtime.errors import InputError, first_line

# What a recurrent layer keeps for each number of a token's values: numbers in the model's dtype, and in float32.
_KEPT_BY_FLA, _KEPT_BY_PYTORCH = (16, 3), (7, 17)
_KEPT_FOR_A_HEAD = 5 * 64  # by PyTorch's, in float32: a token's rows of five matrices over a chunk of 64


@dataclass(frozen=True)
class ModelShape:
    """Of the text model, less norms and biases. What differs between layers is their mean."""

    layers: int
    hidden: int
    parameters: int
    backbone_parameters: int  # all but a head of its own
    head_parameters: int
    expert_parameters: int
    largest_layer: int
    layer_parameters: float  # those that a token meets, so only its chosen experts'
    query_width: float
    key_width: float
    key_heads: int  # among which tensor parallelism can divide a cache
    cached: float  # the numbers that vLLM caches for each token in a layer
    kept: float  # the numbers in the model's dtype that a layer keeps for each token, unless it is recomputed
    kept_float32: float  # those that it keeps in float32 besides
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
        key_width = sum(key for _, key in widths) / len(layers)
        kept = [_kept(layer, family, text) for layer in layers]
        latent = getattr(text, "kv_lora_rank", None)  # latent attention caches one compressed key for all heads
        return cls(
            layers=len(layers),
            hidden=text.hidden_size,
            parameters=_matrices(backbone) + head.numel() * (head not in set(backbone.parameters())),
            backbone_parameters=_matrices(backbone),
            head_parameters=head.numel(),
            expert_parameters=sum(weight.numel() for weight in experts),
            largest_layer=max(map(_matrices, layers)),
            layer_parameters=(_matrices(layers) - idle) / len(layers),
            query_width=sum(query for query, _ in widths) / len(layers),
            key_width=key_width,
            key_heads=1 if latent else getattr(text, "num_key_value_heads", None) or _heads(text),
            cached=latent + text.qk_rope_head_dim if latent else 2 * key_width,
            kept=sum(own for own, _ in kept) / len(layers),
            kept_float32=sum(wide for _, wide in kept) / len(layers),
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
        factors = lora.rank * (linear + sum(count * (rows + columns) for count, rows, columns in stacks))
        matrices = 2 if self.parameters > self.backbone_parameters and self.has_logits else 1  # an untied head's too
        return factors + len(lora.train_tokens or ()) * self.hidden * matrices


def read_shape(name: str, key: str) -> ModelShape:
    """Read the shape of a hub model, a folder or a checkpoint. `key` is the recipe key that names it."""
    try:
        return ModelShape.of(AutoConfig.from_pretrained(locate_weights(described_in(name)), trust_remote_code=False))
    except Exception as error:
        raise InputError(f"{key}={name}: its config.json cannot be read: {first_line(error)}") from None


def _matrices(module: nn.Module) -> int:
    return sum(weight.numel() for name, weight in module.named_parameters() if weight.dim() > 1 and "bias" not in name)


def _heads(config: Any) -> int:
    return getattr(config, "num_attention_heads", 1)


def _attention_widths(layer: Any, config: Any) -> tuple[int, int]:
    """Of all query heads, and of all key heads."""
    attention, heads = getattr(layer, "self_attn", None), _heads(config)
    size = getattr(attention, "qk_head_dim", None) or getattr(attention, "head_dim", config.hidden_size // heads)
    return heads * size, heads * size // getattr(attention, "num_key_value_groups", 1)


def _kept(layer: Any, family: Family, config: Any) -> tuple[float, float]:
    """Count what a layer keeps for each token: the numbers in the model's dtype, and those in float32."""
    query, key = _attention_widths(layer, config)
    # Each of the two blocks keeps its input. With fused norms, that is the norm's input.
    kept, kept_float32 = 2.0 * config.hidden_size, 0.0
    if recurrent := modules_of_class(layer, family.recurrent):
        has_fla = importlib.util.find_spec("fla") is not None
        own, wide = _KEPT_BY_FLA if has_fla else _KEPT_BY_PYTORCH
        kept += own * recurrent[0].value_dim
        kept_float32 += wide * recurrent[0].value_dim + (0 if has_fla else _KEPT_FOR_A_HEAD * recurrent[0].num_v_heads)
    else:
        kept += 2 * (query + key)  # queries, keys, values and the output
    for name, module in layer.named_modules():
        parent, _, last = name.rpartition(".")
        kind = type(module).__name__
        if "Norm" in kind and not (recurrent and parent):  # a recurrent layer's own norm is counted above
            width = {"q_norm": query, "k_norm": key, "v_norm": key}.get(last, config.hidden_size)
            if kind != family.norm:
                kept_float32 += 2 * width  # transformers' norms keep their input and their output
            elif parent:
                kept += width
        elif kind == family.router and family.router_activation == "sigmoid":  # these score in float32
            kept_float32 += config.hidden_size
        elif hasattr(module, "sinks"):  # FlexAttention's output is scaled afterwards
            kept += query
        elif last == "experts" and family.norm:  # recomputed from their input, which a fused norm would have dropped
            kept += config.hidden_size
        elif _is_matrix(module) and "attn" not in parent and "attention" not in parent:
            kept += _kept_by_mlp(last, module, type(layer.get_submodule(parent)).__name__ == family.mlp, config)
        elif _is_matrix(module) and last in ("q_proj", "qkv_proj"):  # a gate for the output, or views of one product
            kept += 2 * min(query, max(0, len(module.weight) - query))
    return kept, kept_float32


def _kept_by_mlp(name: str, linear: Any, is_fused: bool, config: Any) -> int:
    """A fused MLP keeps its gate and its values. Any other keeps the activated gate and their product too."""
    if is_fused:
        return len(linear.weight) if name != "down_proj" else 0
    return 2 * (linear.weight.numel() // config.hidden_size) if name != "down_proj" else 0


def _is_matrix(module: nn.Module) -> bool:
    return isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.dim() == 2
