"""GRPO (Shao et al. 2024) as a loop of your own: `python grpo.py quickstart [key=value ...]`."""

import json
import random
import sys
from pathlib import Path
from statistics import fmean, stdev

import rlhf


def policy_gradient(sequence, outputs):
    # A batch is trained once, at the weights that sampled it, so PPO's ratio is 1 and nothing is clipped.
    return -sequence.data * outputs.logprobs.sum()


def train_step(policy, rows):
    groups = policy.sample(rows, n=policy.recipe.rollout.samples_per_prompt)
    policy.score([episode for group in groups for episode in group])  # all at once; each reward is remembered
    scored = [{e: r for e, r in zip(group, policy.score(group), strict=True) if r is not None} for group in groups]
    count, items = sum(map(len, scored)), []
    for rewards in scored:
        if len(set(rewards.values())) < 2:
            continue  # equal rewards give no gradient
        mean, std = fmean(rewards.values()), stdev(rewards.values())
        for episode, reward in rewards.items():
            tokens = sum(sum(sequence.mask) for sequence in episode.sequences)
            weight = (reward - mean) / (std + 1e-6) / (count * tokens)
            items += [rlhf.Sequence(s.prompt_tokens, s.response_tokens, s.mask, data=weight) for s in episode.sequences]
    policy.forward_backward(items, policy_gradient)
    policy.optim_step()
    return sum(sum(rewards.values()) for rewards in scored) / max(count, 1)


if __name__ == "__main__":
    name, *overrides = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]  # deepspeed adds that
    with rlhf.Policy(name, overrides) as policy:
        recipe, rng = policy.recipe, random.Random(policy.recipe.seed)
        rows = [json.loads(line) for line in Path(recipe.data.train[0].path).read_bytes().splitlines()]
        for step in range(1, recipe.train.steps + 1):
            print(f"step {step}: reward {train_step(policy, rng.sample(rows, recipe.rollout.prompts_per_step)):.3f}")
        print("The model is in", policy.export(Path(recipe.output_dir, "model")))
