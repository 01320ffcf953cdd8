"""Episodes whose turns are given as text, on a tokenizer of bytes and any chat template."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import numpy as np

from rlhf.episodes.rollouts import EpisodeRunner
from rlhf.runtime.user_code import passing
from rlhf.samplers.interface import Completion
from rlhf.types import Prompt, Task
from tests.support.runs import live_settings, read_rows, train
from tests.support.samples import recipe
from tests.support.templates import TEMPLATES, tokenizer_for

QWEN = TEMPLATES["qwen2_5"]


class Stage:
    """`stops` are the model's own end tokens. `objects` are named in the recipe by their keys."""

    def __init__(self, template=QWEN, stops=("<|im_end|>",), context=10**5, tokenizer=None, objects=None, **sections):
        self.tokenizer = tokenizer = tokenizer or tokenizer_for(template)
        ids = frozenset(map(tokenizer.convert_tokens_to_ids, stops))
        policy = SimpleNamespace(name="m", tokenizer=tokenizer, vocabulary=None, context=context, stop_tokens=ids)
        policy.stop_at = lambda end: setattr(policy, "stop_tokens", ids | {tokenizer.convert_tokens_to_ids(end)})
        self.recipe = recipe(**sections)
        with passing(objects or {}):
            self.runner = EpisodeRunner(self.recipe, policy)

    def run(self, *turns, content="Hi", max_tokens=10**4, **prompt):
        """A turn is text, or a list of texts that are tokenized apart, or an exception."""
        self.turns, self.contexts = list(turns), []
        token_ids = np.int32(self.runner.chat.encode(content, tools=prompt.get("tools")))
        prompt = Prompt(content=content, token_ids=token_ids, **prompt)
        task = Task(group=0, member=0, prompt=prompt, temperature=0.7, max_tokens=max_tokens)
        with closing(self.runner):
            return self.runner.play(self, [task], lambda _: None)()[0]

    def play(self, episodes):
        return lambda: [asyncio.run(episode(self)) for episode in episodes]

    async def sample(self, request):
        assert request.temperature == 0.7
        self.contexts.append(self.text(request.tokens))
        if isinstance(turn := self.turns.pop(0), Exception):
            raise turn
        tokens, reason = [], "length"
        for token in self.ids(turn)[: request.max_tokens]:
            tokens.append(token)
            if request.is_stopped_by(tokens):
                reason = "stop"
                break
        await asyncio.sleep(0.01)
        return Completion(tokens=np.int32(tokens), logprobs=np.float32([-1] * len(tokens)), finish_reason=reason)

    def ids(self, turn):
        return [token for text in ([turn] if isinstance(turn, str) else turn) for token in self.runner.chat.ids(text)]

    def text(self, tokens):
        return self.tokenizer.decode(list(tokens))

    def trained(self, sample):
        """Each segment's sampled text, in the order in which the trainer sees them."""
        return [self.text(one.response[one.actions]) for one in sample.segments]

    def served(self, messages, **keywords):
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **keywords)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def agent_settings(model, folder, name, **rollout):
    environment = {"agent": f"tests.support.agents:{name}"}
    rollout = {"environment": environment, "max_new_tokens": 40, "prompts_per_step": 2, **rollout}
    keys = {"rewards": [], "optimizer": {"name": "sgd", "lr": 0.1}, "train": {"steps": 2}}
    return live_settings(model, folder, rollout=rollout, **keys)


def assert_trains_on_what_it_sampled(settings):
    metrics, rows = train(settings), read_rows(f"{settings['output_dir']}/rollouts.jsonl")
    assert all(row["grad_norm"] > 0 and row["num_unscored"] == 0 and row["sequences/mean"] > 1 for row in metrics)
    assert all(row["num_loss_samples"] == 8 and row["max_seq_mult_prob_error"] < 1.001 for row in metrics)
    assert sum(row["num_loss_tokens"] for row in metrics) == sum(sum(row["action_mask"]) for row in rows)
    print("max_seq_mult_prob_error", max(row["max_seq_mult_prob_error"] for row in metrics))
