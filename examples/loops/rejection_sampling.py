"""Rejection sampling, or SFT on the best samples: `python rejection_sampling.py RECIPE [key=value ...]`."""

import json
import random
import sys
from pathlib import Path

import rlhf


def train_step(policy, rows):
    """Train on the best response of each group, if its reward is above 0, and return how many that made."""
    accepted = []
    for group in policy.sample(rows, n=policy.recipe.rollout.samples_per_prompt):
        rewards = {e: r for e, r in zip(group, policy.score(group), strict=True) if r is not None and r > 0}
        if rewards:
            accepted.append(max(rewards, key=rewards.get))
    sequences = [sequence for episode in accepted for sequence in episode.sequences]
    tokens = sum(sum(sequence.mask) for sequence in sequences)
    policy.forward_backward(sequences, lambda sequence, outputs: -outputs.logprobs.sum() / tokens)
    policy.optim_step()
    return len(accepted)


if __name__ == "__main__":
    name, *overrides = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]  # deepspeed adds that
    with rlhf.Policy(name, overrides) as policy:
        recipe, rng = policy.recipe, random.Random(policy.recipe.seed)
        rows = [json.loads(line) for line in Path(recipe.data.train[0].path).read_bytes().splitlines()]
        for step in range(1, recipe.train.steps + 1):
            print(f"step {step}: {train_step(policy, rng.sample(rows, recipe.rollout.prompts_per_step))} accepted")
        print("The model is in", policy.export(Path(recipe.output_dir, "model")))
