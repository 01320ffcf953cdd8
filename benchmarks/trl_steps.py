"""Times the steps of TRL's trainers, for `table.py` and `gpu.py`."""

import time
from pathlib import Path

import torch
from transformers import TrainerCallback
from workloads import parity, read_rows

ON_GPU = torch.cuda.is_available()


def wait_for_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


class StepClock(TrainerCallback):
    """Keeps a row of metrics for each step, under rlhf's names."""

    def __init__(self) -> None:
        self.rows: list[dict] = []

    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._began = time.perf_counter()
        self.rows.append({})

    def on_step_end(self, *_: object, **__: object) -> None:
        wait_for_device()
        self.rows[-1]["time/step"] = self.elapsed()


def common_settings(output: Path) -> dict:
    """Return what every trainer's config gets: float32 weights, no activation checkpointing, no logs and no saving."""
    return {
        "output_dir": str(output), "use_cpu": not ON_GPU, "bf16": ON_GPU, "model_init_kwargs": {"dtype": "float32"},
        "activation_checkpointing": False, "report_to": "none", "logging_strategy": "no", "save_strategy": "no",
        "disable_tqdm": True,
    }  # fmt: skip


def train_with_grpo(model: str, prompts: str, output: Path, settings: dict, **arguments: object) -> list[dict]:
    """Run TRL's Dr. GRPO, and return each step's metrics. `settings` go to its config, `arguments` to its trainer."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    clock = StepClock()

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        clock.rows[-1] |= {"tokens/response": sum(map(len, completion_ids)), "time/generate": clock.elapsed()}
        return parity(completion_ids)

    dr_grpo = {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.0, "shuffle_dataset": False}
    config = GRPOConfig(**common_settings(output) | dr_grpo | settings)
    dataset = Dataset.from_list(read_rows(Path(prompts)))
    GRPOTrainer(model, reward, config, dataset, callbacks=[clock], **arguments).train()
    return [row | {"time/train": row["time/step"] - row["time/generate"]} for row in clock.rows]
