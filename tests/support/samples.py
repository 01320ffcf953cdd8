"""Samples, trajectories and settings in a line each."""

import numpy as np
import torch

import rlhf
from rlhf.algorithms.trajectory import Trajectory
from rlhf.types import Prompt, Sample
from tests.support.runs import merge


def recipe(**sections):
    return rlhf.load_recipe(merge({"model": {"name": "m"}, "data": {"train": "t"}}, sections))


def algorithm(name="grpo", **keys):
    return recipe(algorithm={"name": name, **keys}).algorithm


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def sample(reward=0.0, length=1, group=0, prompt=(5, 6), **fields):
    fields = {"response_tokens": [7] * length, "finish_reason": "stop"} | fields
    for name, dtype in {"response_tokens": np.int32, "sampler_logprobs": np.float32, "action_mask": bool}.items():
        if fields.get(name) is not None:
            fields[name] = np.array(fields[name], dtype)
    return Sample(group=group, prompt=Prompt(content="", tokens=list(prompt)), reward=reward, **fields)


def trajectory(reward=0.0, length=1, group=0, **fields):
    own = {name: fields.pop(name) for name in list(fields) if name in Trajectory.__dataclass_fields__}
    return Trajectory(sample(reward, length, group, **fields), reward, **own)
