"""Configs with the sizes of published models, whose own config.json no test can download."""

from transformers import AutoConfig


def _sizes(layers, hidden, intermediate, heads, key_heads):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


_TIED = {"tie_word_embeddings": True}
_QWEN3 = {"head_dim": 128, "max_position_embeddings": 40_960}
_QWEN2_5_SMALL = _sizes(28, 1536, 8960, 12, 2) | _TIED
_SMOL = _TIED | {"vocab_size": 49_152, "max_position_embeddings": 8192}
_GEMMA3 = {"vocab_size": 262_208, "sliding_window": 1024}

# Each model's type, its sizes, and the billions of parameters that are published for its text model.
PUBLISHED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", _sizes(30, 576, 1536, 9, 3) | _SMOL, 0.135),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", _QWEN2_5_SMALL, 1.54),
    "Qwen/Qwen2.5-Math-1.5B": ("qwen2", _QWEN2_5_SMALL | {"max_position_embeddings": 4096}, 1.54),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", _sizes(28, 3584, 18_944, 28, 4) | {"vocab_size": 152_064}, 7.61),
    "Qwen/Qwen3-0.6B": ("qwen3", _sizes(28, 1024, 3072, 16, 8) | _QWEN3 | _TIED, 0.6),
    "Qwen/Qwen3-4B": ("qwen3", _sizes(36, 2560, 9728, 32, 8) | _QWEN3 | _TIED, 4.0),
    "Qwen/Qwen3-32B": ("qwen3", _sizes(64, 5120, 25_600, 64, 8) | _QWEN3, 32.8),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", _sizes(48, 2048, 6144, 32, 4) | _QWEN3 | {"num_experts": 128}, 30.5),
    "Qwen/Qwen3.5-4B": ("qwen3_5_text", _sizes(32, 2560, 9216, 16, 4) | _TIED, 4.2),
    "google/gemma-3-4b-it": ("gemma3_text", _sizes(34, 2560, 10_240, 8, 4) | _GEMMA3, 3.88),
    "gpt-oss-20b-bf16": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, 20.9),
}


def published_config(name):
    kind, sizes, _ = PUBLISHED[name]
    return AutoConfig.for_model(kind, **sizes)
