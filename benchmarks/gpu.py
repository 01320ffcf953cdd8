"""The trainer on one device, beside a plain transformers loop, with random weights of Qwen3-0.6B's shape.

A step is GRPO's update on given samples: forward, backward, clipping and AdamW. Tokens count every sample's prompt, as
the plain loop computes them. MFU counts the products that a step needs, attention too and recomputation not, against
the rate of a large matrix product on this device.
"""

import argparse
import functools
import gc
import random
import tempfile
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from statistics import median

import torch
import transformers
from workloads import hardware, random_model

import rlhf
from rlhf.methods.rl.learner import RLLearner
from rlhf.models.planning import plan_micro_batches
from rlhf.models.shape import ModelShape
from rlhf.reporting.console import silenced_libraries
from rlhf.reporting.metrics import measure_peak
from rlhf.runs.rollout_log import RolloutRow
from rlhf.runs.state import LearnerState
from rlhf.runtime.ranks import Ranks, run_job
from rlhf.trainer.recipe_models import load_models, open_sources
from rlhf.types import Sample, by_group

QWEN3_06B = {
    "vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip
SMALL = QWEN3_06B | {
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "head_dim": 16,
}
# Groups, samples of each, and the tokens of a prompt and of a response.
WORKLOADS = {"long samples": (4, 2, 128, 16_256), "shared prompts": (16, 8, 1024, 896)}
MICRO_BATCH = 16_384

Group = list[Sample]


def make_step(rng: random.Random, groups: int, size: int, prompt: int, response: int) -> list[Group]:
    """Make a step's random samples. Lengths vary between groups but not within one, so the plain loop pads nothing."""
    step = []
    for group in range(groups):
        shared, length = rng.choices(range(2, 2000), k=prompt), response - rng.randrange(response // 32 + 1)
        rows = [
            RolloutRow(step=1, group=group, prompt_tokens=shared, response_tokens=rng.choices(range(2, 2000), k=length),
                       finish_reason="length", reward=member % 2)
            for member in range(size)
        ]  # fmt: skip
        step.append([row.to_sample("") for row in rows])
    return step


def plain_loop(folder: str, dtype: torch.dtype, device: torch.device, budget: int) -> tuple[Callable, torch.nn.Module]:
    """Load the model with transformers, and return a function that takes one GRPO step on it, and the model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step(groups: list[Group]) -> None:
        optimizer.zero_grad()
        for group in groups:
            sequences = [sample.sequences[0] for sample in group]
            tokens = torch.tensor([one.prompt.tolist() + one.response.tolist() for one in sequences], device=device)
            rewards, length = torch.tensor([s.reward for s in group], device=device), group[0].length
            rows = max(1, budget // tokens.shape[1])
            for batch, advantages in zip(tokens.split(rows), (rewards - rewards.mean()).split(rows), strict=True):
                logits = model(batch[:, :-1], use_cache=False, logits_to_keep=length).logits.flatten(0, 1)
                losses = torch.nn.functional.cross_entropy(
                    logits.float(), batch[:, -length:].flatten(), reduction="none"
                )
                del logits
                (losses.view(len(batch), length).mean(1) * advantages).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()

    return step, model


def needed_flops(shape: ModelShape, pieces: list[Group]) -> float:
    """Count the FLOPs of a forward and backward pass, if the samples of each piece compute their prompt once."""
    tokens = predicted = pairs = 0.0
    for piece in pieces:
        prompt, lengths = len(piece[0].prompt.token_ids) - 1, [sample.length for sample in piece]
        tokens, predicted = tokens + prompt + sum(lengths), predicted + sum(lengths)
        pairs += prompt**2 / 2 + sum(length * (prompt + length / 2) for length in lengths)
    layer = tokens * shape.layer_parameters + 2 * pairs * shape.query_width
    return 6 * (shape.layers * layer + predicted * shape.head_parameters)


def measure(step: Callable, steps: list[list[Group]], device: torch.device) -> tuple[list[float], float]:
    """Run the steps, and return the seconds of each and the peak memory in GiB."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds = []
    for groups in steps:
        started = time.perf_counter()
        step(groups)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds, torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else float("nan")


def load_learner(ranks: Ranks, recipe: rlhf.Recipe) -> RLLearner:
    """Load the recipe's models, and return a learner that takes samples as they are."""
    models = load_models(ranks, recipe, open_sources(recipe, ranks))
    return RLLearner(recipe, models, LearnerState(), lambda _: recipe.train.steps)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and a 32nd of the tokens, for a CPU")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that warms up")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels of a quarter step")
    parser.add_argument("--no-plain", action="store_true", help="leave out the plain loop")
    parser.add_argument("overrides", nargs="*", help="recipe keys, such as train.compile=false")
    return parser.parse_args()


@silenced_libraries()
def compare(options: argparse.Namespace, ranks: Ranks) -> None:
    device, shrink = ranks.topology.device, 32 if options.small else 1
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    config = transformers.Qwen3Config(**SMALL if options.small else QWEN3_06B, eos_token_id=1, dtype=dtype)
    shape, rng, peak = ModelShape.of(config), random.Random(0), measure_peak(dtype, device)
    workloads = {
        name: [make_step(rng, groups, size, prompt // shrink, response // shrink) for _ in range(options.steps + 1)]
        for name, (groups, size, prompt, response) in WORKLOADS.items()
    }
    print(f"{hardware()}, torch {torch.__version__}; a large matrix product runs at {peak / 1e12:.3g} TFLOP/s")
    print(f"{'':16}{'':34}{'tokens/s':>10}{'MFU':>6}{'peak GiB':>10}{'first step':>12}")
    speeds: dict[str, list[float]] = {name: [] for name in workloads}

    def report(name: str, side: str, pieces: Callable, seconds: list[float], memory: float) -> None:
        timed = list(zip(workloads[name], seconds, strict=True))[1:]
        speed = median(sum(len(s.prompt.token_ids) + s.length for g in step for s in g) / took for step, took in timed)
        mfu = median(needed_flops(shape, pieces([*chain(*step)])) / took for step, took in timed) / peak
        speeds[name].append(speed)
        print(f"{name:16}{side:34}{speed:10,.0f}{mfu:6.0%}{memory:10.1f}{seconds[0]:10.1f} s", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder, budget = random_model(Path(scratch), config, device.type), MICRO_BATCH // shrink
        for name, steps in workloads.items() if not options.no_plain else ():
            step, model = plain_loop(folder, dtype, device, budget)
            try:
                side, result = "transformers", measure(step, steps, device)
            except torch.OutOfMemoryError:
                side, result = "transformers, recomputing", None
            if result is None:  # outside the handler, whose traceback holds the failed pass
                model.gradient_checkpointing_enable()
                result = measure(step, steps, device)
            report(name, side, lambda samples: [[sample] for sample in samples], *result)
            del step, model

        recipe = rlhf.load_recipe(
            {"model": {"name": folder}, "data": {"train": "unused"}, "train": {"micro_batch_tokens": budget}},
            options.overrides,
        )
        learner = load_learner(ranks, recipe)

        def learn(groups: list[Group]) -> None:
            assert learner.learn(1, [*chain(*groups)])["grad_norm"] > 0

        def pieces(samples: list[Sample]) -> list[Group]:
            sequences = [sample.sequences[0] for sample in samples]
            batches = plan_micro_batches(sequences, recipe.train.micro_batch_budget, 1)
            return [piece for batch in batches for piece in by_group(samples[index] for index in batch)]

        for name, steps in workloads.items():
            result = measure(learn, steps, device)
            recomputed = learner.models.policy.shard.recomputation.layers
            report(name, f"rlhf, recomputing {recomputed} layers", pieces, *result)
            if options.profile:
                with torch.profiler.profile() as profile:
                    measure(learn, [steps[-1][: len(steps[-1]) // 4]], device)
                order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
                print(profile.key_averages().table(sort_by=order, row_limit=60, max_name_column_width=70))
    for name, (plain, ours) in speeds.items() if not options.no_plain else ():
        print(f"{name}: {ours / plain:.2f}x the plain loop")


if __name__ == "__main__":
    run_job(functools.partial(compare, parse_options()))
