"""Plug-ins, process rewards and an environment for the tiny models, whose tokens are words."""

import itertools
import re
from pathlib import Path

import torch

import rlhf


def estimator_of_everything(trajectory, group, config):
    advantages = trajectory.token_rewards + 0.1 * (trajectory.token_ids % 3) - 0.2 * trajectory.entropy
    for number, (start, end) in enumerate(trajectory.turns):
        advantages[start:end] += 0.3 * number
    bonus = 0.5 * (trajectory.columns["data_source"] == "near")
    return advantages + bonus + trajectory.length / sum(other.length for other in trajectory.batch)


def objective_of_everything(tokens, config):
    pull = tokens.teacher - tokens.reference + 0.5 * (tokens.sampler - tokens.old)
    losses = -(tokens.advantages + pull) * tokens.ratio + config.options["entropy"] * tokens.entropy.square()
    losses = losses + (tokens.token_ids % 2) * (tokens.top_logprobs[:, 0] - 2 * tokens.top_logprobs[:, 2])
    return losses, False, {"top": tokens.top_logprobs[:, 0], "greedy": tokens.top_tokens[:, 0] == tokens.token_ids}


rlhf.register_algorithm(
    rlhf.AlgorithmSpec(
        name="everything",
        estimator=estimator_of_everything,
        objective=objective_of_everything,
        top_k=3,
        needs_reference=True,
        needs_teacher=True,
        options={"entropy": 0.1},
    )
)

calls = itertools.count(1)


def objective_that_fails(tokens, config):
    """It makes the mistake that the file `options.trap` names, from that call on, and is otherwise PPO's ratio."""
    losses = -tokens.advantages * tokens.ratio
    mistake, first_call = Path(config.options["trap"]).read_text().split()
    if next(calls) < int(first_call):
        return losses, False
    return {
        "mean": lambda: (losses.mean(), False),
        "column": lambda: (losses[:, None], False),
        "alone": lambda: losses,
        "metric": lambda: (losses, False, {"odd": torch.ones(len(losses) + 1)}),
        "detached": lambda: (losses.detach(), False),
        "in_place": lambda: (-tokens.advantages * tokens.ratio.clamp_(max=2), False),
        "option": lambda: config.options["missing"],
        "reference": lambda: (losses - tokens.reference, False),
    }[mistake]()


rlhf.register_algorithm(rlhf.AlgorithmSpec(name="failing", objective=objective_that_fails, norm_mean="running"))


def every_third_word(data_source, solution_str, ground_truth, extra_info):
    """A step ends at each word whose number divides by 3, and earns that number's last digit."""
    words = [match for match in re.finditer(r"w(\d+)", solution_str) if int(match[1]) % 3 == 0]
    return {"score": len(words) / 2, "steps": [[match.end(), int(match[1]) % 10] for match in words]}


class PaysForLowWords:
    """Three turns, each of which earns 1 for each of its words below w20."""

    def reset(self, prompt):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        low = sum(int(number) < 20 for number in re.findall(r"w(\d+)", message))
        return rlhf.Reply("w7 w8", reward=low, done=self.turns == 3)
