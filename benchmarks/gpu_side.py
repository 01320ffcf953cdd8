"""Times one side of one of `gpu.py`'s rows: rlhf, the plain transformers loop, or TRL. `gpu.py` starts this script."""

import functools
import gc
import importlib
import os
import random
import resource
import shutil
import sys
import time
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import torch
import transformers
from gpu_rows import ROWS, Row, model_settings
from runner import received_jobs, report
from transformers import AutoModelForCausalLM
from trl_steps import ON_GPU, train_with_grpo, wait_for_device
from workloads import parity, random_model, rollouts, word_prompts, write_rows

import rlhf

DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
# Both sides' vLLM replays CUDA graphs but skips torch.compile, which is slow to start and needs vLLM's own torch.
VLLM_COMPILATION = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}

Step = dict[str, float]  # `tokens` and `seconds`, and any of `generate`, `train`, `sync` and `mfu`


class Finished(BaseException):
    """Leaves `rlhf.train` after the last step. It is no `Exception`, so that no checkpoint of gigabytes is saved."""


def make_weights(folder: Path, settings: dict) -> None:
    """Save a random model in `folder`, unless an earlier side has. It is initialized on the device."""
    if folder.exists():
        return
    draft = folder.with_name(f"{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    random_model(draft, transformers.AutoConfig.for_model(**settings, eos_token_id=1, dtype=DTYPE), DEVICE)
    draft.rename(folder)
    release_memory()


def release_memory() -> None:
    """Free the GPU's memory of models that are gone, and start a new peak."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def make_samples(row: Row, steps: int) -> list[list[dict]]:
    """Make each step's rollout rows. Lengths vary between groups but not within one, so the plain loop pads nothing."""
    samples = rollouts(steps, row.groups, row.group_size, row.prompt, row.response)
    for sample in samples:
        cut = random.Random(f"{sample['step']} {sample['group']}").randint(0, row.response // 32)
        del sample["response_tokens"][row.response - cut :]
    return [list(step) for _, step in groupby(samples, itemgetter("step"))]


def count_tokens(samples: list[dict]) -> int:
    return sum(len(sample["prompt_tokens"]) + len(sample["response_tokens"]) for sample in samples)


def time_plain_loop(row: Row, folder: Path, steps: int, recomputes: bool) -> list[Step]:
    """Time GRPO's update as a plain loop over transformers' model: forward, backward, clipping and AdamW."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE).train()
    if recomputes:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def backward(group: list[dict]) -> None:
        tokens = torch.tensor([sample["prompt_tokens"] + sample["response_tokens"] for sample in group], device=DEVICE)
        rewards = torch.tensor([float(sample["reward"]) for sample in group], device=DEVICE)
        length, size = len(group[0]["response_tokens"]), max(1, row.baseline_tokens // tokens.shape[1])
        for batch, advantages in zip(tokens.split(size), (rewards - rewards.mean()).split(size), strict=True):
            logits = model(batch[:, :-1], use_cache=False, logits_to_keep=length).logits.flatten(0, 1)
            losses = torch.nn.functional.cross_entropy(logits.float(), batch[:, -length:].flatten(), reduction="none")
            del logits
            (losses.view(len(batch), length).mean(1) * advantages).sum().backward()

    timed = []
    for samples in make_samples(row, steps):
        started = time.perf_counter()
        optimizer.zero_grad()
        for _, group in groupby(samples, itemgetter("group")):
            backward(list(group))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        wait_for_device()
        timed.append({"tokens": count_tokens(samples), "seconds": time.perf_counter() - started})
    return timed


def measure_plain(row: Row, folder: Path, steps: int) -> dict:
    """Time the plain loop, with activation checkpointing only if it does not fit without."""
    with suppress(torch.OutOfMemoryError):
        return {"steps": time_plain_loop(row, folder, steps, recomputes=False)}
    release_memory()
    return {"steps": time_plain_loop(row, folder, steps, recomputes=True), "note": "recomputes every layer"}


def write_prompts(row: Row, work: Path, steps: int) -> str:
    """Write the prompts of a whole step's row, in words that are one token each."""
    return word_prompts(work / "prompts.jsonl", row.groups * steps, row.prompt, range(200, 1000))


def vllm_context(row: Row) -> int:
    return row.prompt + row.response + 16


def measure_trl(row: Row, folder: Path, work: Path, steps: int) -> dict:
    """Time TRL's whole step, with one group in a micro-batch. Its time to generate includes its weight sync."""
    transformers.PreTrainedModel.set_use_kernels = lambda *_, **__: None  # they would be downloaded
    if row.engine == "vllm":
        if not ON_GPU:
            return {"skipped": "TRL's vLLM needs a GPU"}
        import vllm

        vllm.LLM.__init__ = functools.partialmethod(vllm.LLM.__init__, compilation_config=VLLM_COMPILATION)
    settings = {
        "max_steps": steps, "use_vllm": row.engine == "vllm", "vllm_gpu_memory_utilization": 0.33,
        "vllm_max_model_length": vllm_context(row), "num_generations": row.group_size,
        "max_completion_length": row.response, "per_device_train_batch_size": row.group_size,
        "gradient_accumulation_steps": row.groups,
    }  # fmt: skip
    rows = train_with_grpo(str(folder), write_prompts(row, work, steps), work / "trl", settings)
    return {"steps": list(map(whole_step, rows))}


def whole_step(metrics: dict[str, float]) -> Step:
    phases = {phase: metrics[f"time/{phase}"] for phase in ("generate", "train", "sync") if f"time/{phase}" in metrics}
    return {"tokens": metrics["tokens/response"], "seconds": metrics["time/step"], **phases}


def make_recipe(row: Row, folder: Path, work: Path, steps: int) -> dict:
    """Write the row's data, and return a recipe that sets only what defines the row."""
    rollout = {
        "engine": row.engine,
        "prompts_per_step": row.groups,
        "samples_per_prompt": row.group_size,
        "max_new_tokens": row.response,
    }
    recipe = {
        "output_dir": str(work / "run"),
        "model": {"name": str(folder), "lora": {"rank": row.lora_rank} if row.lora_rank else None},
        "rollout": rollout,
        "train": {"steps": steps},
    }
    if row.engine == "replay":
        samples = [sample for step in make_samples(row, steps) for sample in step]
        rollout["replay_path"] = write_rows(work / "samples.jsonl", samples)
        return recipe
    if row.engine == "vllm":
        compilation = [f"-cc.{key}={value}" for key, value in VLLM_COMPILATION.items()] if ON_GPU else []
        rollout["vllm"] = {"args": [f"--max-model-len={vllm_context(row)}", *compilation]}
    data = {"train": write_prompts(row, work, steps), "shuffle": False}
    return recipe | {"data": data, "algorithm": {"name": "dr_grpo"}}


def measure_rlhf(row: Row, folder: Path, work: Path, steps: int, overrides: list[str], profiles: bool) -> dict:
    """Time `rlhf.train`. If it `profiles`, one more step runs under the profiler, and is not timed."""
    last_step, timed, profiler = steps + profiles, [], torch.profiler.profile()
    replayed = list(map(count_tokens, make_samples(row, steps))) if row.engine == "replay" else None

    def record(event: rlhf.Event) -> None:
        started = time.perf_counter()
        wait_for_device()
        unfinished, metrics = time.perf_counter() - started, event.metrics  # the optimizer may still have been running
        if not metrics["grad_norm"] > 0:
            sys.exit(f"Step {event.step} has grad_norm={metrics['grad_norm']}, so its time means nothing.")
        if event.step <= steps:
            step = whole_step(metrics)
            if replayed:
                step = {"tokens": replayed[event.step - 1], "seconds": metrics["time/train"]}
            timed.append(step | {"seconds": step["seconds"] + unfinished, "mfu": metrics["perf/mfu"]})
        if event.step == last_step:
            raise Finished
        if event.step == steps:
            profiler.start()

    recipe = rlhf.load_recipe(make_recipe(row, folder, work, last_step), overrides)
    with suppress(Finished):
        rlhf.train(recipe, None if replayed else [parity], callbacks=[record])
    if not profiles:
        return {"steps": timed}
    profiler.stop()
    order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    table = profiler.key_averages().table(sort_by=order, row_limit=40, max_name_column_width=70)
    return {"steps": timed, "profile": table}


def measure(job: dict, work: Path) -> dict:
    """Return the side's steps, of which the first warms up, and this process's peak memory."""
    row, steps = ROWS[job["row"]].shrunk() if job["small"] else ROWS[job["row"]], 1 + job["timed_steps"]
    folder = work.parent / row.model
    make_weights(folder, model_settings(row.model, job["small"]))
    if job["side"] == "plain":
        result = measure_plain(row, folder, steps)
    elif job["side"] == "trl":
        result = measure_trl(row, folder, work, steps)
    else:
        result = measure_rlhf(row, folder, work, steps, job["overrides"], job["profiles"])
    peak = torch.cuda.max_memory_allocated() if ON_GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result | {"peak_gib": peak / 2**30}


if __name__ == "__main__":
    importlib.import_module("rlhf.policy" if sys.argv[1] == "rlhf" else "transformers.modeling_utils")
    for job, work in received_jobs():  # it comes once the side before this one has left the device
        report(work, measure(job, work))
        os._exit(0)  # a process with NCCL or vLLM in it can hang as Python shuts down
