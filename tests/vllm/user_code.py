"""A reward and an environment, as a user would write them for the end-to-end runs."""

from rlhf.rollout.environment import Reply


def even_tokens(completion_ids, **columns):
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]


class ThreeTurns:
    def reset(self, prompt):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        return Reply("7 8 9", done=self.turns == 3, reward=len(message) % 3)
