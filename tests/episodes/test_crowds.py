"""Many episodes of one prompt at once: they take turns on the event loop, and none changes another's prompt."""

import asyncio
import itertools
from contextlib import closing

import numpy as np

from rlhf import Reply
from rlhf.episodes.environment import Environment, Session
from rlhf.episodes.environment_loop import QUERIES_PER_ITERATION
from rlhf.samplers.interface import Completion
from rlhf.types import Prompt, Task
from tests.support.episodes import Stage


class Crowd(Stage):
    """Plays a group's episodes side by side, and notes in which iteration of the event loop each turn is asked for."""

    def run_group(self, size, prompt):
        self.iteration, self.asked_in = 0, []
        tasks = [Task(group=0, member=member, prompt=prompt, temperature=1, max_tokens=99) for member in range(size)]
        with closing(self.runner):
            return self.runner.play(self, tasks, lambda _: None)()

    def play(self, episodes):
        async def all_at_once():
            samples = asyncio.gather(*(episode(self) for episode in episodes))
            while not samples.done():
                self.iteration += 1
                await asyncio.sleep(0)
            return samples.result()

        return lambda: asyncio.run(all_at_once())

    async def sample(self, request):
        self.asked_in.append(self.iteration)
        await asyncio.sleep(0)
        tokens = np.int32(self.ids("Yes<|im_end|>"))
        return Completion(tokens=tokens, logprobs=np.zeros(len(tokens), np.float32), finish_reason="stop")


def crowd_for(factory):
    return Crowd(rollout={"environment": {"factory": f"{__file__}:{factory.__name__}", "max_turns": 2}})


class Instant(Environment, Session):
    def open(self):
        return self

    async def step(self, turn):
        return Reply("Again")


class Greedy:
    """An environment for TRL that empties what it is given."""

    def reset(self, prompt, tests, **_):
        prompt[-1]["content"] = ""
        return f" {tests.pop()}"

    def get_reward(self):
        return 1.0


def test_replies_that_arrive_together_are_rendered_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("rlhf.episodes.rollouts.open_environment", lambda *_: Instant())
    crowd, size = crowd_for(Instant), 5 * QUERIES_PER_ITERATION
    samples = crowd.run_group(size, Prompt(content="Hi", token_ids=np.int32(crowd.runner.chat.encode("Hi"))))
    assert [len(sample.sequences[0].turns) for sample in samples] == [2] * size
    assert max(len(list(turns)) for _, turns in itertools.groupby(crowd.asked_in[size:])) == QUERIES_PER_ITERATION


def test_an_environment_changes_only_its_own_copy_of_the_row():
    prompt = Prompt(content=[{"role": "user", "content": "Hi"}], metadata={"tests": [1, 2]})
    samples = crowd_for(Greedy).run_group(3, prompt)
    assert [sample.prompt.content for sample in samples] == [[{"role": "user", "content": "Hi 2"}]] * 3
    assert (prompt.content, prompt.metadata) == ([{"role": "user", "content": "Hi"}], {"tests": [1, 2]})
