"""Samples, trajectories and settings in a line each."""

import numpy as np
import torch

import rlhf
from rlhf.algorithms.trajectory import Trajectory
from rlhf.types import SAMPLER_LOGPROBS, Prompt, Sample, TokenSequence
from tests.support.runs import merge


def recipe(**sections):
    return rlhf.load_recipe(merge({"model": {"name": "m"}, "data": {"train": "t"}}, sections))


def algorithm(name="grpo", **keys):
    return recipe(algorithm={"name": name, **keys}).algorithm


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def sequence(prompt=(5, 6), response_tokens=(7,), sampler_logprobs=None, action_mask=None, turns=()):
    """`sampler_logprobs` has an entry for each sampled token, or for each response token as in rollouts.jsonl."""
    mask = None if action_mask is None else np.array(action_mask, bool)
    columns = {}
    if sampler_logprobs is not None:
        logprobs = np.array(sampler_logprobs, np.float32)
        columns[SAMPLER_LOGPROBS] = logprobs[mask] if mask is not None and len(logprobs) == len(mask) else logprobs
    return TokenSequence(np.asarray(prompt, np.int32), np.array(response_tokens, np.int32), mask, columns, turns or ())


def sample(reward=0.0, length=1, group=0, prompt=(5, 6), **fields):
    """A sample of one sequence, made from the keywords of `sequence`, unless `sequences` is given."""
    names = ("response_tokens", "sampler_logprobs", "action_mask", "turns")
    tokens = {"response_tokens": [7] * length} | {name: fields.pop(name) for name in names if name in fields}
    prompt = Prompt(content="", token_ids=np.asarray(prompt, np.int32))
    fields = {"sequences": [sequence(prompt.token_ids, **tokens)], "finish_reason": "stop"} | fields
    return Sample(group=group, prompt=prompt, reward=reward, **fields)


def trajectory(reward=0.0, length=1, group=0, **fields):
    own = {name: fields.pop(name) for name in list(fields) if name in Trajectory.__dataclass_fields__}
    return Trajectory(sample(reward, length, group, **fields), reward, **own)
