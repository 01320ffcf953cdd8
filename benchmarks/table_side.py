"""Measures one side of `table.py`'s rows, rlhf's or the peers'. `table.py` starts this script.

It imports that side's libraries once, and forks for each job.
"""

# ruff: noqa: E402
import importlib
import os
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path

from rlhf import cli

# This comes before any other import of PyTorch, which reads variables that the `rlhf` command sets.
if sys.argv[1] == "rlhf":
    cli._import_heavy("rlhf.jobs")
else:
    with suppress(ImportError):  # only the rows that need TRL then fail
        for trainer in ("grpo", "sft", "reward", "dpo"):
            importlib.import_module(f"trl.trainer.{trainer}_trainer")
importlib.import_module("transformers.models.llama.modeling_llama")

# isort: split
import httpx
from runner import received_jobs, report
from table_inputs import Case, Size, llama_settings, make_model
from table_processes import Fork, split_cores, write_recipe
from table_rows import ROWS
from workloads import PROGRAMS, read_rows, write_rows

from rlhf.runtime.network import free_ports
from rlhf.runtime.processes import ChildProcess


class VllmServer:
    """One `rlhf vllm` at a time, which stays up while consecutive jobs need it for the same model."""

    def __init__(self) -> None:
        self._model, self._url, self._child = None, None, None

    def url_for(self, model: Path, work: Path) -> str:
        if model != self._model:
            self.stop()
            self._start(model, work)
        return self._url

    def _start(self, model: Path, work: Path) -> None:
        os.environ["VLLM_API_KEY"] = secrets.token_urlsafe()
        vllm = {"program": os.environ["RLHF_VLLM"], "args": ["--max-model-len=2048"]}
        recipe = {"output_dir": str(work / "server"), "model": {"name": str(model)}, "rollout": {"vllm": vllm}}
        [port], cores = free_ports(1), split_cores()[1]
        self._model, self._url = model, f"http://127.0.0.1:{port}"
        self._child = ChildProcess(
            [str(PROGRAMS / "rlhf"), "vllm", write_recipe(recipe), "--port", str(port)],
            env=os.environ | {"OMP_NUM_THREADS": str(len(cores))},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        while self._child.process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self._url}/health", trust_env=False, verify=False).is_success:
                    return
            time.sleep(0.5)
        sys.exit(self._child.process.returncode)

    def stop(self) -> None:
        if self._child:
            self._child.stop(grace_seconds=10)
        self._model = self._child = None


def measure(job: dict, case: Case) -> None:
    write_rows(case.work / "measured.json", [ROWS[job["row"]].measure(job["side"], case)])


def main() -> None:
    server = VllmServer()
    for job, work in received_jobs():
        row, size = ROWS[job["row"]], Size(**job["input"])
        layers = job["layers"] * size.scale
        model = work.parent / f"{row.model}-{layers}"
        if not model.exists():
            Fork(make_model, model, row.model, llama_settings(layers, job["tiny"]), job["seed"]).finish()
        url = None
        if row.needs_vllm and job["side"] == "rlhf":
            url = server.url_for(model, work)
        else:
            server.stop()
        Fork(measure, job, Case(size, str(model), work, job["seed"], 1 + job["timed_steps"], url)).finish()
        report(work, read_rows(work / "measured.json")[0])


if __name__ == "__main__":
    main()
