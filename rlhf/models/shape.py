"""A model's parameter counts and activation sizes, computed from its config without loading weights."""

import importlib.util
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from transformers import AutoConfig

from rlhf.config.recipe import LoraConfig
from rlhf.models.backbones import layers_of, skeleton
from rlhf.models.experts import expert_weights
from rlhf.models.families import Family, family_of, modules_of_class
from rlhf.models.hub import described_in
from rlhf.models.lora.adapters import find_targets
from rlhf.models.pretrained import locate_weights
from rlhf.runtime.errors import InputError, first_line

# The elements that a recurrent layer saves for backward, per element of a token's values: (model's dtype, float32).
_SAVED_BY_FLA, _SAVED_BY_PYTORCH = (16, 3), (7, 14)
_SAVED_PER_HEAD = 10 * 64  # `delta_rule` also saves a float32 row of ten 64 × 64 matrices per token and head


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a text model, for estimates of memory and FLOPs.

    Parameter counts leave out norms and biases. A width is the number of elements per token in one layer, averaged over
    the layers.
    """

    layers: int
    hidden: int
    parameters: int
    backbone_parameters: int  # all but an untied output head
    head_parameters: int
    expert_parameters: int
    largest_layer: int  # in parameters
    layer_parameters: float  # active per token in an average layer, so only the chosen experts count
    query_width: float
    key_width: float
    key_heads: int  # among which tensor parallelism can divide a cache
    kv_cache_width: float  # in vLLM's cache
    saved_width: float  # activations saved for backward in the model's dtype, unless the layer is recomputed
    saved_float32_width: float  # further activations that are saved in float32
    expert_width: int  # activations inside the chosen experts, which are always recomputed
    recurrent_state: float  # elements per sequence in an average layer
    recurrent_layers: int
    backbone: Any = field(compare=False, repr=False)  # on the meta device

    @classmethod
    def of(cls, config: Any) -> "ModelShape":
        """Compute the shape of the model that a transformers config describes."""
        model = skeleton(config)
        backbone, head, family = model.get_decoder(), model.get_output_embeddings().weight, family_of(config)
        text, layers = backbone.config, layers_of(backbone)
        experts = list(expert_weights(layers).values())
        chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
        inactive = sum(weight.numel() - chosen * weight[0].numel() for weight in experts)
        widths = [_attention_widths(layer, text) for layer in layers if not modules_of_class(layer, family.recurrent)]
        recurrent = modules_of_class(layers, family.recurrent)
        key_width = sum(key for _, key in widths) / len(layers)
        saved = [_saved_widths(layer, family, text) for layer in layers]
        latent = getattr(text, "kv_lora_rank", None)  # latent attention caches one compressed key for all heads
        is_tied = head in set(backbone.parameters())
        return cls(
            layers=len(layers),
            hidden=text.hidden_size,
            parameters=_matrix_parameters(backbone) + (0 if is_tied else head.numel()),
            backbone_parameters=_matrix_parameters(backbone),
            head_parameters=head.numel(),
            expert_parameters=sum(weight.numel() for weight in experts),
            largest_layer=max(map(_matrix_parameters, layers)),
            layer_parameters=(_matrix_parameters(layers) - inactive) / len(layers),
            query_width=sum(query for query, _ in widths) / len(layers),
            key_width=key_width,
            key_heads=1 if latent else getattr(text, "num_key_value_heads", None) or _heads(text),
            kv_cache_width=latent + text.qk_rope_head_dim if latent else 2 * key_width,
            saved_width=sum(in_dtype for in_dtype, _ in saved) / len(layers),
            saved_float32_width=sum(in_float32 for _, in_float32 in saved) / len(layers),
            expert_width=chosen * 2 * sum(sum(weight.shape[1:]) for weight in experts[:2]),
            recurrent_state=sum(module.value_dim * module.head_k_dim for module in recurrent) / len(layers),
            recurrent_layers=len(recurrent),
            backbone=backbone,
        )

    @property
    def has_logits(self) -> bool:
        """True if the head scores the whole vocabulary, and False for a reward model's single output."""
        return self.head_parameters > self.hidden

    def as_classifier(self) -> "ModelShape":
        """Return the shape of this model with a one-output head in place of its language-model head."""
        return replace(self, parameters=self.backbone_parameters + self.hidden, head_parameters=self.hidden)

    def adapter_parameters(self, lora: LoraConfig) -> int:
        """Count the parameters that LoRA trains with these settings, including the rows of `train_tokens`."""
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


def _matrix_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for name, weight in module.named_parameters() if weight.dim() > 1 and "bias" not in name)


def _heads(config: Any) -> int:
    return getattr(config, "num_attention_heads", 1)


def _attention_widths(layer: Any, config: Any) -> tuple[int, int]:
    """Return the total size of a layer's query heads, and that of its key heads."""
    attention, heads = getattr(layer, "self_attn", None), _heads(config)
    size = getattr(attention, "qk_head_dim", None) or getattr(attention, "head_dim", config.hidden_size // heads)
    return heads * size, heads * size // getattr(attention, "num_key_value_groups", 1)


def _saved_widths(layer: Any, family: Family, config: Any) -> tuple[float, float]:
    """Count the elements per token that a layer saves for backward: (in the model's dtype, in float32)."""
    query, key = _attention_widths(layer, config)
    # Each of the two blocks keeps its input. With fused norms, that is the norm's input.
    saved, saved_float32 = 2.0 * config.hidden_size, 0.0
    if recurrent := modules_of_class(layer, family.recurrent):
        has_fla = importlib.util.find_spec("fla") is not None
        in_dtype, in_float32 = _SAVED_BY_FLA if has_fla else _SAVED_BY_PYTORCH
        saved += in_dtype * recurrent[0].value_dim
        saved_float32 += in_float32 * recurrent[0].value_dim
        if not has_fla:
            saved_float32 += _SAVED_PER_HEAD * recurrent[0].num_v_heads
    else:
        saved += 2 * (query + key)  # queries, keys, values and the output
    for name, module in layer.named_modules():
        parent, _, last = name.rpartition(".")
        kind = type(module).__name__
        if "Norm" in kind and not (recurrent and parent):  # a recurrent layer's own norm is counted above
            width = {"q_norm": query, "k_norm": key, "v_norm": key}.get(last, config.hidden_size)
            if kind != family.norm:
                saved_float32 += 2 * width  # transformers' norms keep their input and their output
            elif parent:
                saved += width
        elif kind == family.router and family.router_activation == "sigmoid":  # these score in float32
            saved_float32 += config.hidden_size
        elif hasattr(module, "sinks"):  # FlexAttention's output is scaled afterwards
            saved += query
        elif last == "experts" and family.norm:  # recomputed from their input, which a fused norm would have dropped
            saved += config.hidden_size
        elif _is_matrix(module) and "attn" not in parent and "attention" not in parent:
            saved += _saved_by_mlp(last, module, type(layer.get_submodule(parent)).__name__ == family.mlp, config)
        elif _is_matrix(module) and last in ("q_proj", "qkv_proj"):  # a gate for the output, or views of one product
            saved += 2 * min(query, max(0, len(module.weight) - query))
    return saved, saved_float32


def _saved_by_mlp(name: str, linear: Any, is_fused: bool, config: Any) -> int:
    """Count the elements per token that are saved for backward on account of the MLP projection `name`.

    A fused MLP saves the outputs of its gate and up projections. Any other also saves the activated gate and the
    product.
    """
    if name == "down_proj":
        return 0
    if is_fused:
        return len(linear.weight)
    return 2 * (linear.weight.numel() // config.hidden_size)


def _is_matrix(module: nn.Module) -> bool:
    return isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.dim() == 2
