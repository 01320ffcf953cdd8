"""Rewards for steps and tokens, as users write them."""

import re

import rlhf


def marks(text):
    """Each `+` ends a step worth 1, and each `-` one worth -0.25."""
    return [[mark.end(), 1.0 if mark[0] == "+" else -0.25] for mark in re.finditer("[+-]", text)]


def verifier(response, reference):
    return reference or {"score": 0.5, "steps": marks(response)}


def words(completions, completion_ids, trainer_state, bad_at=None):
    """Pay for each word by its number, and for each token by its id. At the step `bad_at`, the list is too long."""
    extra = [0.0] * (trainer_state.global_step + 1 == bad_at)
    return [
        {
            "score": 1.0,
            "steps": [[word.end(), int(word[1]) / 40] for word in re.finditer(r"w(\d+)", text)],
            "tokens": [token % 3 / 10 for token in ids] + extra,
        }
        for text, ids in zip(completions, completion_ids, strict=True)
    ]


def halves(completions, completion_ids):
    pairs = zip(completions, completion_ids, strict=True)
    return [{"score": 1, "steps": [[len(text), 2]], "tokens": [0.5] * len(ids)} for text, ids in pairs]


class Scripted:
    """An environment that gives the rewards in the row's reference, one for each turn."""

    def reset(self, prompt):
        self.rewards = list(prompt.reference)

    def step(self, text):
        return rlhf.Reply("+ go on -", reward=self.rewards.pop(0), done=not self.rewards)
