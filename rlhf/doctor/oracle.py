"""GRPO's gradient from its formula: plain transformers, float64 on the CPU, one sample at a time.

Nothing here comes from the trainer.
"""

from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

Row = dict[str, Any]  # of rollouts.jsonl


def load(folder: Path) -> Any:
    """Load a model in float64, with transformers' plainest kernels."""
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def logprobs(model: Any, row: Row, temperature: float) -> Tensor:
    """Return the logprob of each token of a row's response."""
    prompt, response = row["prompt_tokens"], row["response_tokens"]
    logits = model(torch.tensor([prompt + response]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(response)), response]


def gradients(model: Any, rows: list[Row], temperature: float) -> dict[str, Tensor]:
    """Return the gradient of GRPO's loss over `rows`, by parameter name.

    On policy every ratio is 1, so the loss is the mean over samples of −advantage × their mean logprob.
    `rows` are rows of rollouts.jsonl, at least two for each group. The gradient is added to the model's `.grad`.
    """
    for row in rows:
        rewards = [other["reward"] for other in rows if other["group"] == row["group"]]
        advantage = (row["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6)
        (-advantage * logprobs(model, row, temperature).mean() / len(rows)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}
