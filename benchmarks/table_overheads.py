"""The sides of the table's rows on start-up, checkpoints, weight sync and export, and the floor of each."""

import os
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
from table_inputs import Case
from table_processes import Fork, has_logged, peak_gib, rlhf_command, write_recipe
from table_training import metrics_of, offline_recipe, rl_recipe, train_on_vllm
from workloads import PROGRAMS

from rlhf.runs.folder import RunFolder, saved_steps

CHECKPOINT_COPIES = 3  # of the weights' bytes: the weights, and AdamW's two moments
IMPORTS = """
import gc, pathlib, signal, sys
gc.disable()
import deepspeed, torch, transformers.models.llama.modeling_llama
pathlib.Path(sys.argv[1]).touch()
signal.pause()
"""


def time_program(command: list[str], is_ready: Callable[[], bool]) -> dict:
    """Start a program afresh, and return the seconds until it is ready and its peak memory by then."""
    started, program = time.perf_counter(), Fork(os.execv, command[0], command)
    result = {"seconds": program.wait_until(is_ready, interval=0.02) - started, "peak_gib": program.peak_gib()}
    program.kill()
    return result


def start_up(case: Case) -> dict:
    """Time `rlhf train` from its launch until its first step begins."""
    recipe = rl_recipe(case, 2)
    result = time_program([str(PROGRAMS / "rlhf"), "train", write_recipe(recipe)], has_logged(recipe, 1))
    return result | {"seconds": result["seconds"] - metrics_of(recipe)[0]["time/step"]}


def imports(case: Case) -> dict:
    flag = case.work / "imported"
    return time_program([sys.executable, "-c", IMPORTS, str(flag)], flag.exists)


def checkpoint(case: Case, until_written: bool) -> dict:
    """Time the checkpoint after step 2 of `rlhf train`, until it is whole on the disk or else until step 3 begins."""
    recipe = offline_recipe(case, "sft", 3)
    recipe["train"]["checkpoint_every"] = 2
    run, checkpoints = Fork(rlhf_command, "train", write_recipe(recipe)), RunFolder(recipe["output_dir"]).checkpoints
    started = run.wait_until(has_logged(recipe, 2))
    if until_written:
        seconds = run.wait_until(lambda: bool(saved_steps(checkpoints))) - started
    else:
        seconds = run.wait_until(has_logged(recipe, 3)) - started - metrics_of(recipe)[2]["time/step"]
    result = {"seconds": seconds, "peak_gib": run.peak_gib()}
    run.kill()
    return result


def time_rounds(case: Case, action: Callable[[int], None]) -> dict:
    """Time `action`, which is given its round's number, as many times as other rows take steps."""
    seconds = []
    for number in range(case.steps):
        started = time.perf_counter()
        action(number)
        seconds.append(time.perf_counter() - started)
    return {"seconds": fmean(seconds[1:])}


def disk_write(case: Case) -> dict:
    weights = case.model_file.read_bytes()

    def write(number: int) -> None:
        with (case.work / f"copy-{number}").open("wb") as file:
            file.writelines([weights] * CHECKPOINT_COPIES)
            file.flush()
            os.fsync(file.fileno())

    return time_rounds(case, write)


def memory_copy(case: Case) -> dict:
    weights = np.fromfile(case.model_file, np.uint8)
    copies = np.empty((CHECKPOINT_COPIES, len(weights)), np.uint8)
    return time_rounds(case, lambda _: np.copyto(copies, weights))


def weight_sync(case: Case) -> dict:
    rows, peak = train_on_vllm(case, case.steps)
    return {"seconds": fmean(row["time/sync"] for row in rows[1:]), "peak_gib": peak}


def socket_transfer(case: Case) -> dict:
    """Time the weights' bytes over a TCP connection on loopback."""
    weights = case.model_file.read_bytes()
    received = bytearray(len(weights))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
        receiver.makefile("rb") as stream,
    ):

        def transfer(_: int) -> None:
            sending = threading.Thread(target=sender.sendall, args=[weights])
            sending.start()
            stream.readinto(received)
            sending.join()

        return time_rounds(case, transfer)


def export(case: Case) -> dict:
    recipe = offline_recipe(case, "sft", 1)
    Fork(rlhf_command, "train", write_recipe(recipe)).finish()
    result = time_rounds(case, lambda number: rlhf_command("export", recipe["output_dir"], case.work / f"out-{number}"))
    return result | {"peak_gib": peak_gib()}


def file_copy(case: Case) -> dict:
    def copy(number: int) -> None:
        with Path(shutil.copyfile(case.model_file, case.work / f"copy-{number}")).open("rb") as file:
            os.fsync(file.fileno())

    return time_rounds(case, copy)
