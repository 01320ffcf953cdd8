"""The supported model families, one record each. No other file names a family. Importable without torch.

A listed family mixes tokens only through causal attention and the recurrent layer that its record names, and its logits
are one matrix product, scaled or capped as its record says. Anything else would be silently wrong over a prefix tree.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    """The facts about one transformers `model_type` that training needs and its config does not state."""

    model_type: str

    # The names of the transformers classes that `fused_layers` may replace. Any other class keeps its own code.
    # Name `norm` only if a layer normalizes the inputs of its attention and its MLP, and not their outputs.
    norm: str | None = None
    mlp: str | None = None
    attention: str | None = None
    window: Callable[[Any], int | None] = lambda _: None  # reads the sliding window from an attention module

    logit_divisor: Callable[[Any], float] = lambda _: 1.0  # this and the cap are read from the text model's config
    logit_cap: Callable[[Any], float | None] = lambda _: None

    recurrent: str | None = None  # the class of its Gated DeltaNet
    router: str | None = None  # the class that returns (scores, weights, chosen experts)
    router_activation: Literal["softmax", "sigmoid", "none"] = "softmax"  # turns those scores into probabilities

    # Maps a name in `model.lora.target_modules` to the family's differently named layers that do the same job.
    projections: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    vllm_adapters: bool = False  # vLLM is sent the LoRA adapter, instead of merged weights


_MODULE_WINDOW, _CONFIG_WINDOW = attrgetter("sliding_window"), attrgetter("config.sliding_window")
_FINAL_CAP = attrgetter("final_logit_softcapping")
_QKV = ("q_proj", "k_proj", "v_proj")
_DELTA_NET = dict.fromkeys(_QKV, ("in_proj_qkv", "in_proj_z", "in_proj_qkvz")) | {"o_proj": ("out_proj",)}

LLAMA = Family(model_type="llama", norm="LlamaRMSNorm", mlp="LlamaMLP", attention="LlamaAttention", vllm_adapters=True)
MISTRAL = Family(
    model_type="mistral",
    norm="MistralRMSNorm",
    mlp="MistralMLP",
    attention="MistralAttention",
    window=_CONFIG_WINDOW,
    vllm_adapters=True,
)
QWEN2 = Family(
    model_type="qwen2",
    norm="Qwen2RMSNorm",
    mlp="Qwen2MLP",
    attention="Qwen2Attention",
    window=_MODULE_WINDOW,
    vllm_adapters=True,
)
QWEN3 = Family(
    model_type="qwen3",
    norm="Qwen3RMSNorm",
    mlp="Qwen3MLP",
    attention="Qwen3Attention",
    window=_MODULE_WINDOW,
    vllm_adapters=True,
)
PHI3 = Family(
    model_type="phi3",
    norm="Phi3RMSNorm",
    projections=dict.fromkeys(_QKV, ("qkv_proj",)) | dict.fromkeys(("gate_proj", "up_proj"), ("gate_up_proj",)),
)
OLMO2 = Family(model_type="olmo2", mlp="Olmo2MLP")
OLMO3 = Family(model_type="olmo3", mlp="Olmo3MLP")
SMOLLM3 = Family(model_type="smollm3", norm="SmolLM3RMSNorm", mlp="SmolLM3MLP")
GRANITE = Family(
    model_type="granite",
    norm="GraniteRMSNorm",
    mlp="GraniteMLP",
    attention="GraniteAttention",
    logit_divisor=attrgetter("logits_scaling"),
)
GEMMA2 = Family(model_type="gemma2", logit_cap=_FINAL_CAP)
GEMMA3_TEXT = Family(model_type="gemma3_text", logit_cap=_FINAL_CAP)
GEMMA4_TEXT = Family(
    model_type="gemma4_text", logit_cap=_FINAL_CAP, router="Gemma4TextRouter", router_activation="none"
)
MIXTRAL = Family(
    model_type="mixtral",
    norm="MixtralRMSNorm",
    attention="MixtralAttention",
    window=_CONFIG_WINDOW,
    router="MixtralTopKRouter",
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    norm="Qwen3MoeRMSNorm",
    attention="Qwen3MoeAttention",
    window=_MODULE_WINDOW,
    router="Qwen3MoeTopKRouter",
)
GLM4_MOE = Family(
    model_type="glm4_moe",
    norm="Glm4MoeRMSNorm",
    mlp="Glm4MoeMLP",
    router="Glm4MoeTopkRouter",
    router_activation="sigmoid",
)
GPT_OSS = Family(model_type="gpt_oss", router="GptOssTopKRouter")
DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    norm="DeepseekV3RMSNorm",
    mlp="DeepseekV3MLP",
    router="DeepseekV3TopkRouter",
    router_activation="sigmoid",
    projections={"q_proj": ("q_a_proj", "q_b_proj")} | dict.fromkeys(_QKV[1:], ("kv_a_proj_with_mqa", "kv_b_proj")),
)
QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text", mlp="Qwen3_5MLP", recurrent="Qwen3_5GatedDeltaNet", projections=_DELTA_NET
)
QWEN3_5_MOE_TEXT = Family(
    model_type="qwen3_5_moe_text",
    recurrent="Qwen3_5MoeGatedDeltaNet",
    router="Qwen3_5MoeTopKRouter",
    projections=_DELTA_NET,
)
QWEN3_NEXT = Family(
    model_type="qwen3_next", recurrent="Qwen3NextGatedDeltaNet", router="Qwen3NextTopKRouter", projections=_DELTA_NET
)

# Each of these holds a text model beside a vision tower.
GEMMA3 = Family(model_type="gemma3")  # it ignores its text model's cap
GEMMA4 = replace(GEMMA4_TEXT, model_type="gemma4")
QWEN3_5 = replace(QWEN3_5_TEXT, model_type="qwen3_5")
QWEN3_5_MOE = replace(QWEN3_5_MOE_TEXT, model_type="qwen3_5_moe")

FAMILIES = {family.model_type: family for family in list(globals().values()) if isinstance(family, Family)}


def family_of(config: Any) -> Family:
    """Return the `Family` of a model's config. An unlisted model type gets a record with only the defaults."""
    return FAMILIES.get(config.model_type) or Family(model_type=config.model_type)


def modules_of_class(model: Any, name: str | None) -> list[Any]:
    """Return the submodules of `model` whose class is called `name`, or none if `name` is None."""
    return [module for module in model.modules() if type(module).__name__ == name]
