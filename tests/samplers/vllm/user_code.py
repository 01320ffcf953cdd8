"""A reward and an environment, as a user would write them for the end-to-end runs."""

from rlhf.episodes.environment import Reply


def even_tokens(completion_ids, **columns):
    return [sum(token % 2 == 0 for token in tokens) / max(len(tokens), 1) for tokens in completion_ids]


class ThreeTurns:
    def reset(self, prompt):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        return Reply("7 8 9", done=self.turns == 3, reward=len(message) % 3)


class Talkative:
    """Never ends, and its replies soon fill a context. Half its openings do so at once."""

    def reset(self, prompt):
        return "7 " * 600 if len(prompt.token_ids) % 2 else None

    def step(self, message):
        return Reply("7 " * 150, reward=len(message) % 3)
