"""Writes the inputs of a tiny training run, with no download: a random model, its data and its recipe."""

import json
import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlhf.config import load_recipe
from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.doctor.oracle import Row
from rlhf.doctor.parts import PartContext
from rlhf.models.families import QWEN3

VOCABULARY, END = 509, 1
WINDOW = 32  # shorter than the samples
EXPERTS = 4
TEMPERATURE, MICRO_BATCH_TOKENS = 0.8, 256
# A prompt's length, then its responses'. The first group does not fit one micro-batch.
_GROUPS = ((70, 127, 33, 64), (1, 5, 33, 1), (34, 2, 17, 40))
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "top_k_experts")
_AT_MOST = {
    "sliding_window": WINDOW, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1, "num_kv_shared_layers": 0, "vocab_size_per_layer_input": VOCABULARY,
    "linear_num_key_heads": 4, "linear_num_value_heads": 8,
}  # fmt: skip
_SPECIAL = ["<unk>", "<end>", "<system>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": END, "pad_token_id": None}


def tiny_config(architecture: str = QWEN3.model_type, **changes: Any) -> Any:
    """Return the config of a two-layer model whose largest weights are just big enough for ZeRO-3 to release."""
    shape = {
        "hidden_size": 256, "intermediate_size": 448, "num_hidden_layers": 2, "head_dim": 64, "num_attention_heads": 4,
        "num_key_value_heads": 2, "max_position_embeddings": 1024, "tie_word_embeddings": True,
        "initializer_range": 256**-0.5,
    }  # fmt: skip
    return AutoConfig.for_model(architecture, **shape | _TOKENS | changes)


def shrink(config: Any, tensor_parallel: int = 1) -> Any:
    """Return a two-layer copy of a model's config, without any vision tower.

    It keeps what decides which code runs: head size and ratio, biases, RoPE, tied embeddings and the kinds of layer.
    """
    config = config.get_text_config()
    settings, real_heads, depth = config.to_dict(), config.num_attention_heads, config.num_hidden_layers
    real_key_heads = settings.get("num_key_value_heads") or real_heads
    head_size = settings.get("head_dim") or config.hidden_size // real_heads
    key_heads = min(real_key_heads, max(2, tensor_parallel))
    heads = key_heads * real_heads // real_key_heads
    settings |= {key: min(value, settings[key]) for key, value in _AT_MOST.items() if settings.get(key)}
    settings |= _TOKENS | {
        "hidden_size": heads * head_size, "intermediate_size": heads * 96, "num_hidden_layers": 2,
        "head_dim": head_size, "num_attention_heads": heads, "num_key_value_heads": key_heads,
        "initializer_range": (heads * head_size) ** -0.5,
    }  # fmt: skip
    # Every token is routed to every expert, or rounding could choose other experts than the oracle does.
    settings |= {key: EXPERTS for key in _EXPERT_COUNTS if settings.get(key)}
    kinds = settings.get("layer_types") or [None] * depth
    kept = [0, next((index for index, kind in enumerate(kinds) if kind != kinds[0]), depth - 1)]
    for key in (key for key in ("layer_types", "no_rope_layers", "mlp_layer_types") if settings.get(key)):
        settings[key] = [settings[key][index] for index in kept]
    if own := {int(index): value for index, value in (settings.get("per_layer_config") or {}).items()}:
        settings["per_layer_config"] = {new: own[old] for new, old in enumerate(kept) if old in own}
        for value in settings["per_layer_config"].values():
            value.pop("num_key_value_heads", None)
    if "max_window_layers" in settings and "layer_types" in settings:
        settings["max_window_layers"] = settings["layer_types"].count("full_attention")
    return type(config).from_dict(settings)


def write_model(folder: Path, config: Any, seed: int = 0) -> Path:
    """Save a model of `config` with random weights, and a tokenizer whose token i is the word `w{i}`.

    The weights are stored in bfloat16, so that every dtype loads the same values.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # at their constant initial values, a mix-up of norms or biases would not show
                parameter.data += 0.1 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    words = [*_SPECIAL, *(f"w{token}" for token in range(len(_SPECIAL), config.vocab_size))]
    vocabulary = Tokenizer(WordLevel({word: token for token, word in enumerate(words)}, unk_token="<unk>"))
    vocabulary.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, unk_token="<unk>", eos_token="<end>", pad_token="<end>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    return folder


def write_rollouts(folder: Path, steps: int, ranks: int) -> list[Row]:
    """Write random scored samples for `steps` steps to `folder/rollouts.jsonl`, enough for `ranks`, and return them."""
    rng, rows = random.Random(0), []
    for step in range(1, steps + 1):
        for group in range(max(len(_GROUPS), math.ceil(ranks / 2))):
            prompt_length, *lengths = _GROUPS[group % len(_GROUPS)]
            prompt = rng.choices(range(VOCABULARY), k=prompt_length)
            rows += [
                {
                    "step": step, "group": group, "prompt_tokens": prompt, "finish_reason": "stop",
                    "response_tokens": [*rng.choices(range(END + 1, VOCABULARY), k=length - 1), END],
                    "reward": rng.random(),
                }
                for length in lengths
            ]  # fmt: skip
    _write_rows(folder / "rollouts.jsonl", rows)
    return rows


def write_prompts(folder: Path, word_counts: Iterable[int]) -> str:
    """Write a prompt of each length to the folder's `prompts.jsonl`, and return that file's path."""
    rows = [{"prompt": " ".join(f"w{100 + word}" for word in range(count))} for count in word_counts]
    return _write_rows(folder / "prompts.jsonl", rows)


def _write_rows(path: Path, rows: list[Row]) -> str:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tiny_recipe(context: PartContext, name: str, **sections: dict[str, Any]) -> Recipe:
    """Return a recipe that trains `model` for one step on `rollouts.jsonl`, both in `context.folder`.

    Its `output_dir` is `context.folder / name`. Each of `sections` overrides keys of the recipe's section of that name.
    """
    folder = context.folder
    settings: dict[str, Any] = {
        "model": {"name": str(folder / "model")},
        "rollout": {"engine": "replay", "replay_path": str(folder / "rollouts.jsonl"), "temperature": TEMPERATURE},
        "train": {"steps": 1, "checkpoint_every": 1, "micro_batch_tokens": MICRO_BATCH_TOKENS},
    }
    if context.recipe:
        settings["train"]["compile"] = context.recipe.train.compile
    for section, keys in sections.items():
        settings[section] = settings.get(section, {}) | keys
    return load_recipe(settings | {"output_dir": str(folder / name)})


def copied_sections(recipe: AnyRecipe) -> dict[str, dict[str, Any]]:
    """Return the `model` and `train` settings that make a tiny run take the same code paths as `recipe`."""
    model = recipe.model.model_dump(exclude={"name"})
    if model["lora"]:
        model["lora"]["train_tokens"] = []  # the tiny tokenizer lacks the user's tokens
    train = recipe.train.model_dump(include={"zero_stage", "sequence_parallel", "activation_checkpointing", "offload"})
    return {"model": model, "train": train}
