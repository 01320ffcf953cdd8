"""The rows of `table.py`. To add one, write a function for each side that takes a `Case`, and list them in `ROWS`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import table_overheads as overheads
import table_training as training
import table_verifiers as verifiers
from table_inputs import GROUP, TURNS, Case, Size

Side = Callable[..., dict]  # from a `Case` and the row's options to `seconds` and `peak_gib`, or why it is `skipped`


@dataclass(frozen=True)
class Row:
    """One feature, what it is compared with, and its two inputs."""

    title: str
    rlhf: Side
    peer_name: str
    peer: Side
    input: str  # describes a size, from its fields and the `megabytes` of the model's weights
    small: Size
    large: Size
    options: dict = field(default_factory=dict)  # keyword arguments for both sides
    model: str = "policy"  # a kind that `make_model` knows
    needs_vllm: bool = False

    def measure(self, side: str, case: Case) -> dict:
        return (self.rlhf if side == "rlhf" else self.peer)(case, **self.options)


SAMPLES = f"{{count}} × {GROUP} samples of {{prompt}} + {{response}} tokens"
SHORT_PROMPTS = Size(2, 64, 32), Size(4, 96, 64)
LONG_PROMPTS = Size(2, 256, 32), Size(2, 512, 64)
MODELS = Size(), Size(scale=10)


def rl_row(title: str, sizes: tuple[Size, Size] = SHORT_PROMPTS, **options: object) -> Row:
    return Row(f"RL step, {title}", training.rl_step, "TRL", training.trl_rl_step, SAMPLES, *sizes, options)


def vllm_row(title: str, rlhf: Side, trainer: str) -> Row:
    peer = f"TRL's {trainer}", training.trl_vllm_step
    return Row(f"RL step on vLLM, {title}", rlhf, *peer, SAMPLES, *SHORT_PROMPTS, needs_vllm=True)


def offline_row(title: str, method: str, unit: str) -> Row:
    sides = training.offline_step, "TRL", training.trl_offline_step
    words = f"{{count}} {unit} of {{prompt}} + {{response}} tokens"
    return Row(f"{title} step", *sides, words, Size(8, 64, 64), Size(8, 220, 100), {"method": method})


def floor_row(title: str, rlhf: Side, floor_name: str, floor: Side, needs_vllm: bool = False) -> Row:
    return Row(title, rlhf, f"Floor: {floor_name}", floor, "{megabytes} MB of weights", *MODELS, needs_vllm=needs_vllm)


def verifier_row(verifier: str, peer_name: str, scorer: str, small: int = 128, large: int = 1024) -> Row:
    sides = verifiers.reward_server, peer_name, partial(verifiers.plain_route, scorer=scorer)
    sizes = Size(small, 64, 128), Size(large, 64, 128)
    return Row(f"Verifier `{verifier}`", *sides, "{count:,} items", *sizes, {"verifier": verifier}, "classifier")


# Rows that need vLLM are neighbours, so that they share a server.
ROWS = {
    "rl-short": rl_row("short prompts"),
    "rl-long": rl_row("long prompts", LONG_PROMPTS),
    "rl-lora": rl_row("LoRA", lora_rank=16),
    "rl-kl": rl_row("KL term", kl_coef=0.04),
    # These inputs are smaller, since a CPU without bfloat16 instructions is many times slower.
    "rl-bfloat16": rl_row("bfloat16", (Size(1, 32, 16), SHORT_PROMPTS[0]), dtype="bfloat16"),
    "rl-plugin": Row(
        "RL step, plug-in", training.plugin_step, "TRL", training.trl_plugin_step, SAMPLES, *SHORT_PROMPTS
    ),
    "tools": Row(
        "RL step, tool use", training.tool_step, "TRL", training.trl_tool_step,
        f"{{count}} × {GROUP} episodes of {TURNS} turns, from {{prompt}} tokens", Size(1, 64), Size(2, 128),
        model="tool_caller",
    ),
    "vllm": vllm_row("in step", training.vllm_step, "GRPOTrainer"),
    "vllm-async": vllm_row("asynchronous", training.asynchronous_vllm_step, "AsyncGRPOTrainer"),
    "sync": floor_row("Weight sync", overheads.weight_sync, "a socket", overheads.socket_transfer, needs_vllm=True),
    "sft": offline_row("SFT", "sft", "rows"),
    "reward-model": offline_row("Reward model", "reward_model", "pairs"),
    "dpo": offline_row("DPO", "dpo", "pairs"),
    "eval": Row(
        "Evaluation", partial(training.time_evaluation, training.evaluate_with_rlhf),
        "transformers", partial(training.time_evaluation, training.evaluate_with_generate),
        "{count} prompts of {prompt} + {response} tokens", Size(8, 64, 32), Size(32, 96, 96),
    ),
    "start-up": floor_row("Start-up", overheads.start_up, "the imports", overheads.imports),
    "checkpoint": floor_row(
        "Checkpoint, until written", partial(overheads.checkpoint, until_written=True), "the disk", overheads.disk_write
    ),
    "checkpoint-pause": floor_row(
        "Checkpoint, training's pause", partial(overheads.checkpoint, until_written=False),
        "a copy in memory", overheads.memory_copy,
    ),
    "export": floor_row("Export", overheads.export, "a file copy", overheads.file_copy),
    "verify-math": verifier_row("math", "math-verify", "math", 128, 512),
    "verify-code": verifier_row("code", "Python, no sandbox", "code", 32, 128),
    "verify-gym": verifier_row("reasoning_gym", "reasoning-gym, no sandbox", "reasoning_gym", 16, 64),
    "verify-judge": verifier_row("judge", "httpx", "judge", 128, 512),
    "verify-reward-model": verifier_row("reward_model", "transformers", "reward_model", 8, 32),
    "verify-instructions": verifier_row("instructions", "Floor: an empty route", "empty"),
    "verify-format": verifier_row("format", "Floor: an empty route", "empty"),
}  # fmt: skip
