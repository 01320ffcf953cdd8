"""A plug-in, a reward and an environment as the manual shows them. Each checks the arguments that it gets."""

import torch

import rlhf


def estimator(trajectory, group, config):
    assert (type(trajectory.reward), type(trajectory.normalized_reward), type(trajectory.length)) == (float, float, int)
    for per_token in (trajectory.old, trajectory.reference, trajectory.values):
        assert type(per_token) is torch.Tensor
        assert per_token.is_floating_point() and per_token.shape == (trajectory.length,)
    assert trajectory in group and len(group) == 4 and config.name == "released"
    return trajectory.normalized_reward + 0.1 * (trajectory.reference - trajectory.old) - trajectory.values


def objective(tokens, config):
    fields = (tokens.logprobs, tokens.ratio, tokens.advantages, tokens.sample_index)
    assert {(type(field), field.shape) for field in fields} == {(torch.Tensor, tokens.logprobs.shape)}
    assert [field.dtype for field in fields] == [torch.float32] * 3 + [torch.int64]
    assert tokens.sample_index[0] == 0 and set(tokens.sample_index.diff().tolist()) <= {0, 1}
    assert tokens.band == (1 - config.clip_low, 1 + config.clip_high)
    return -tokens.advantages * tokens.ratio, tokens.ratio > tokens.band[1]


def reward(prompts, completions, completion_ids, answer, trainer_state, **_):
    assert {type(column) for column in (prompts, completions, completion_ids, answer, *completion_ids)} == {list}
    assert {type(token) for tokens in completion_ids for token in tokens} == {int}
    assert {type(message["content"]) for messages in completions for message in messages} == {str}
    assert type(trainer_state.global_step) is int
    return [sum(tokens) % 5 / 4 for tokens in completion_ids]


class TwoTurns:
    def reset(self, prompt):
        assert (type(prompt.content), type(prompt.reference), type(prompt.metadata)) == (str, str, dict)
        self.turns = 0

    def step(self, message):
        assert type(message) is str
        self.turns += 1
        return rlhf.Reply("w7", done=self.turns == 2, reward=0.25)


rlhf.register_algorithm(
    rlhf.AlgorithmSpec(name="released", estimator=estimator, objective=objective, needs_critic=True)
)
