"""GRPO (Shao et al. 2024) as a loop of your own: `python grpo.py quickstart [key=value ...]`."""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean, stdev

import rlhf


def policy_gradient(sequence, outputs):
    # Each batch is trained once, at the weights that sampled it, so PPO's ratio is 1 and nothing is clipped.
    return -sequence.data * outputs.logprobs.sum()


def train_step(policy, rows):
    groups = policy.sample(rows, n=policy.recipe.rollout.samples_per_prompt)
    scored = [[(e, r) for e, r in zip(group, policy.score(group), strict=True) if r is not None] for group in groups]
    count, items = sum(map(len, scored)), []
    for group in scored:
        rewards = [reward for _, reward in group]
        for episode, reward in group if len(set(rewards)) > 1 else ():  # a flat group has no gradient
            advantage = (reward - fmean(rewards)) / (stdev(rewards) + 1e-6)
            weight = advantage / (count * sum(sum(sequence.mask) for sequence in episode.sequences))
            items += [rlhf.Sequence(s.prompt_tokens, s.response_tokens, s.mask, data=weight) for s in episode.sequences]
    policy.forward_backward(items, policy_gradient)
    policy.optim_step()
    return fmean(reward for group in scored for _, reward in group)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank")  # the deepspeed launcher adds it
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with rlhf.Policy(arguments.recipe, arguments.overrides) as policy:
        recipe = policy.recipe
        rows = [json.loads(line) for line in Path(recipe.data.train[0].path).read_text().splitlines()]
        rng = random.Random(recipe.seed)
        for step in range(1, recipe.train.steps + 1):
            print(f"step {step}: reward {train_step(policy, rng.sample(rows, recipe.rollout.prompts_per_step)):.3f}")
        print("The model is in", policy.export(Path(recipe.output_dir, "model")))
