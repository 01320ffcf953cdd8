"""Helpers for the trainer's benchmarks: synthetic models and data of a chosen size, and ways to run them."""

import json
import os
import platform
import random
import socket
import subprocess
import sys
import zlib
from pathlib import Path
from statistics import median

import yaml

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAMS = Path(sys.executable).parent


def hardware() -> str:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {len(os.sched_getaffinity(0))} cores, {torch.backends.cpu.get_cpu_capability()}"


def parity(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Score 0 or 1 by a hash of the tokens. Nearly every group then has advantages, so no trainer gains by skipping."""
    return [float(zlib.crc32(str(tokens).encode()) % 2) for tokens in completion_ids]


def write_rows(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def typical(run: Path, metric: str) -> float:
    """Return a metric's median over all of a run's steps but the first, which warms up."""
    return median(row[metric] for row in read_rows(run / "metrics.jsonl")[1:])


def small_model(folder: Path, hidden: int, layers: int, vocabulary: int = 2048) -> str:
    """Save a random Llama with heads of size 32. It seldom stops early."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocabulary, hidden_size=hidden, intermediate_size=3 * hidden, num_hidden_layers=layers,
        num_attention_heads=hidden // 32, num_key_value_heads=4, max_position_embeddings=40_000, eos_token_id=1,
    )  # fmt: skip
    return random_model(folder, config)


def random_model(folder: Path, config: object, device: str = "cpu") -> str:
    """Save a model of `config` with random weights, and a tokenizer whose words are w0, w1 and so on."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
    return str(folder)


def word_prompts(path: Path, count: int, length: int, words: range = range(2, 2000)) -> str:
    """Write prompts of `length` random words. A word that starts with w1, the end-of-text token, takes two tokens."""
    rng = random.Random(0)
    return write_rows(
        path, [{"prompt": " ".join(f"w{rng.choice(words)}" for _ in range(length))} for _ in range(count)]
    )


def rollouts(steps: int, groups: int, group_size: int, prompt: int, response: int, flat_groups: int = 0) -> list[dict]:
    """Make rows of a rollout log, of random tokens. In each step's first `flat_groups` groups all rewards are 0."""
    rng = random.Random(0)
    return [
        {
            "step": step, "group": group, "prompt_tokens": prompt_tokens, "finish_reason": "length",
            "response_tokens": rng.choices(range(2, 2000), k=response),
            "reward": 0 if group < flat_groups else member % 2,
        }
        for step in range(1, steps + 1)
        for group in range(groups)
        for prompt_tokens in [rng.choices(range(2, 2000), k=prompt)]
        for member in range(group_size)
    ]  # fmt: skip


def launch(ranks: int, target: list[str], threads: int | None = None) -> None:
    """Run a script and its arguments on this many ranks, under the `deepspeed` launcher."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master_addr", "127.0.0.1", "--master_port", str(probe.getsockname()[1])]
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [str(PROGRAMS / "deepspeed"), "--num_gpus", str(ranks), *address, *target]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout[-3000:] + result.stderr[-3000:])


def run_alone(command: list[str], **options: object) -> float:
    """Run a command, and return its peak resident memory in GB."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss / 2**20


def train(recipe: dict, **options: object) -> float:
    """Run `rlhf train`, and return its peak resident memory in GB."""
    path = Path(recipe["output_dir"]).with_suffix(".yaml")
    path.write_text(yaml.safe_dump(recipe))
    return run_alone([str(PROGRAMS / "rlhf"), "train", str(path)], **options)
