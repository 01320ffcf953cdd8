"""An environment of your own: the model guesses the row's answer, and is told whether to go higher or lower."""

import re

import rlhf


class Guessing:
    def reset(self, prompt):
        self.secret = int(prompt.reference)
        return "I am thinking of a number. Guess it."

    def step(self, message):
        numbers = re.findall(r"\d+", message)
        if not numbers:
            return rlhf.Reply("Say a number.", reward=-0.1)
        if int(numbers[-1]) == self.secret:
            return rlhf.Reply(done=True, reward=1.0)
        return rlhf.Reply("Higher." if int(numbers[-1]) < self.secret else "Lower.")
