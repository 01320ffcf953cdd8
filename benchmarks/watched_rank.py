"""A rank that trains each one-step recipe of a JSON list, and writes its measurements to the run's `rank-N.json`.

It watches from outside, through DeepSpeed's engine, the reward function and /proc, so it can run any commit. The
model's own work is left out: the layers are skipped, and the head computes one row and repeats it, which is exact for
a zero head.
"""

import ctypes
import functools
import gc
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import rlhf  # first, as a user's program would have it

# isort: split
import deepspeed
import torch
import transformers
from deepspeed import DeepSpeedEngine

measured: dict = {}


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def other_threads_cpu() -> float:
    """Return the CPU seconds of all Python threads but this one, including those that have ended."""
    # On Linux, `~id << 3 | 6` is the id of a thread's CPU clock.
    native = sum(time.clock_gettime(~thread << 3 | 6) for thread in measured["native_threads"])
    return time.process_time() - time.thread_time() - native


def watch(method: str) -> Callable:
    """Return a decorator that replaces a DeepSpeedEngine method. The function gets the engine and the original call."""
    original = getattr(DeepSpeedEngine, method)

    def install(watcher: Callable) -> None:
        def watched(engine: DeepSpeedEngine, *arguments: object, **options: object) -> object:
            return watcher(engine, functools.partial(original, engine, *arguments, **options))

        setattr(DeepSpeedEngine, method, watched)

    return install


@watch("__init__")
def start_measuring(engine: DeepSpeedEngine, call: Callable) -> None:
    """Build the engine, cut its head down to one row, and note the threads and the memory at this point."""
    call()
    head = engine.module.lm_head.forward

    def one_row(hidden: torch.Tensor, targets: torch.Tensor, *options: object) -> torch.Tensor:
        if torch.is_grad_enabled():
            measured["trained_tokens"] += len(hidden)
        return head(hidden[:1], targets[:1], *options).repeat(len(hidden), 1)

    engine.module.lm_head.forward = one_row
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    threads = {int(task.name) for task in Path("/proc/self/task").iterdir()}
    native = threads - {thread.native_id for thread in threading.enumerate()}
    measured.update(native_threads=list(native), memory_before=resident_bytes("VmRSS"), trained_tokens=0, passes=[])


def open_pass(engine: DeepSpeedEngine, call: Callable) -> object:
    measured["passes"].append({"start": time.monotonic(), "others_cpu": [other_threads_cpu(), None]})
    return extend_pass(engine, call)


def extend_pass(_: DeepSpeedEngine, call: Callable) -> object:
    result, current = call(), measured["passes"][-1]
    current["others_cpu"][1] = other_threads_cpu()
    current.update(cpu=time.process_time(), end=time.monotonic())
    return result


watch("forward")(open_pass)
watch("backward")(extend_pass)
watch("step")(open_pass)


def stop_measuring(parameter: torch.Tensor, read: Callable = deepspeed.utils.safe_get_full_fp32_param) -> torch.Tensor:
    """Note the time and the peak memory at the first read of the master weights, which begins the checkpoint."""
    if "ended" not in measured:
        measured.update(ended=time.monotonic(), memory=resident_bytes("VmHWM") - measured["memory_before"])
    return read(parameter)


deepspeed.utils.safe_get_full_fp32_param = stop_measuring


def alternating_reward(completions: list, **_: object) -> list[float]:
    """Score 0 and 1 in turn, so that every sample has an advantage, and note the time since the servers' probe."""
    probe = measured["passes"][-1]
    measured.update(scored=time.monotonic(), receiving_cpu=time.process_time() - probe["cpu"])
    measured["receiving"] = measured["scored"] - probe["end"]
    return [float(index % 2) for index in range(len(completions))]


def skip_layers(model: transformers.LlamaModel, input_ids: torch.Tensor, **_: object) -> object:
    return transformers.modeling_outputs.BaseModelOutputWithPast(last_hidden_state=model.embed_tokens(input_ids))


if __name__ == "__main__":
    transformers.LlamaModel.forward = skip_layers
    for settings in json.loads(Path(sys.argv[-1]).read_text()):
        run = rlhf.train(rlhf.load_recipe(settings), [alternating_reward])
        (run / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(measured | {"package": rlhf.__file__}))
        measured.clear()
