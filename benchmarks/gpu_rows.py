"""What `gpu.py` times: the models' shapes, each row's samples, and its goal on an H100."""

import dataclasses
from dataclasses import dataclass


def _sizes(hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict:
    return {
        "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": True,
    }  # fmt: skip


_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# Keys that are left out have transformers' defaults, which are the published ones.
MODELS = {
    "qwen3-0.6b": _QWEN3 | _sizes(1024, 3072, 28, 16, 8),
    "qwen3-4b": _QWEN3 | _sizes(2560, 9728, 36, 32, 8),
    "qwen3-30b-a3b-3-layers": _QWEN3 | _sizes(2048, 6144, 3, 32, 4) | _EXPERTS,
    "qwen3.5-4b-8-layers": {"model_type": "qwen3_5_text"} | _sizes(2560, 9216, 8, 16, 4),
    "gpt-oss-20b-2-layers": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
}
_SMALL = _sizes(64, 128, 2, 2, 1) | {"vocab_size": 2048, "head_dim": 32}
_SMALL_BY_TYPE = {
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 32},
    "qwen3_5_text": {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "gpt_oss": {"num_local_experts": 8},
}


def model_settings(name: str, small: bool) -> dict:
    """Return the keys of a model's config, or of a tiny model of its family."""
    settings = MODELS[name]
    return settings | _SMALL | _SMALL_BY_TYPE.get(settings["model_type"], {}) if small else settings


@dataclass(frozen=True)
class Row:
    """A model and the samples of one step, which rlhf and a baseline both train on."""

    model: str
    groups: int
    group_size: int
    prompt: int  # tokens
    response: int
    engine: str = "replay"  # `replay` times the trainer alone, and `vllm` or `local` a whole step
    baseline: str | None = "plain"  # or `trl`
    baseline_tokens: int = 8192  # in one of the plain loop's micro-batches
    goal: float | None = None  # times the baseline's speed, or tokens per second if there is no baseline
    lora_rank: int | None = None

    @property
    def sides(self) -> list[str]:
        return [self.baseline, "rlhf"] if self.baseline else ["rlhf"]

    def shrunk(self) -> "Row":
        """Return the row with 2 groups and a 32nd of the tokens."""
        lengths = {name: getattr(self, name) // 32 for name in ("prompt", "response", "baseline_tokens")}
        return dataclasses.replace(self, groups=2, **lengths)


# Rows with a goal come first, in case the GPU's time runs out.
ROWS = {
    "long": Row("qwen3-0.6b", 4, 2, 128, 16_256, baseline_tokens=16_384, goal=1.7),
    "shared": Row("qwen3-0.6b", 16, 8, 1024, 896, baseline_tokens=16_384, goal=3.3),
    "step-vllm": Row("qwen3-0.6b", 32, 8, 800, 300, engine="vllm", baseline="trl", goal=3),
    "step-local": Row("qwen3-0.6b", 16, 8, 400, 128, engine="local", baseline="trl", goal=6),
    "lora": Row("qwen3-4b", 2, 2, 128, 16_256, baseline=None, goal=14_500, lora_rank=16),
    "qwen3.5": Row("qwen3.5-4b-8-layers", 4, 8, 512, 1984, goal=2),
    "medium": Row("qwen3-0.6b", 4, 8, 512, 1984),
    "experts": Row("qwen3-30b-a3b-3-layers", 4, 8, 512, 1984),
    "gpt-oss": Row("gpt-oss-20b-2-layers", 4, 8, 512, 1984, baseline=None),
}
