"""Top-k and top-p, with transformers' warpers as the oracle."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.episodes.rollouts import EpisodeRunner
from rlhf.models.pretrained import open_pretrained
from rlhf.samplers.interface import Request
from rlhf.samplers.local.step import apply_top_k_top_p
from rlhf.types import SAMPLER_LOGPROBS, Prompt, Task
from tests.support.engines import engine_of, generate, warped
from tests.support.models import load
from tests.support.samples import recipe

PROMPT = [5, 9, 30]


@torch.no_grad()
def expected_logprobs(model, prompt, response, *settings):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return warped(logits, *settings)[range(len(response)), response].numpy()


def request(**changes):
    fields = {"max_tokens": 8, "temperature": 0.7, "seed": 0, "stop_tokens": frozenset()} | changes
    return Request(group=0, tokens=np.int32(PROMPT), **fields)


@pytest.fixture(scope="module")
def engine(tiny):
    with closing(engine_of(tiny())) as opened:
        yield opened


@given(st.integers(0, 99), st.floats(0.3, 3), st.none() | st.integers(1, 60), st.just(1.0) | st.floats(1e-9, 0.999))
def test_the_distribution_is_that_of_transformers(seed, temperature, top_k, top_p):
    logits = 3 * torch.randn(4, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    ours = apply_top_k_top_p((logits / temperature).log_softmax(1), top_k, top_p)
    torch.testing.assert_close(ours, warped(logits, temperature, top_k, top_p))


def test_ties_with_the_kth_token_stay():
    logits = torch.tensor([[2.0, 1.0, 0.0, 1.0]])
    torch.testing.assert_close(apply_top_k_top_p(logits.log_softmax(1), 2, 1.0), warped(logits, 1.0, 2, 1.0))


def test_draws_follow_the_cut_distribution(tiny, engine):
    with torch.no_grad():
        shares = warped(load(tiny())(torch.tensor([PROMPT])).logits[:, -1], 1.5, 8, 0.7)[0].exp().numpy()
    completions = generate(engine, request(max_tokens=1, temperature=1.5, top_k=8, top_p=0.7), count=1500)
    drawn = np.bincount([one.tokens[0] for one in completions], minlength=len(shares)) / 1500
    assert 1 < np.count_nonzero(shares) < 8 and ((drawn > 0) == (shares > 0)).all()
    assert drawn == pytest.approx(shares, abs=0.04)


def test_each_row_of_a_batch_has_its_own_cut_and_the_others_sample_as_before(tiny, engine):
    whole, greedy = request(), request(temperature=0.0)
    cut = [request(top_k=3), request(top_p=0.6), request(top_k=5, top_p=0.8)]
    mixed = generate(engine, whole, replace(greedy, top_k=2, top_p=0.1), *cut, count=3)
    alone = generate(engine, whole, greedy, count=3)
    assert [one.tokens.tolist() for one in mixed[:6]] == [one.tokens.tolist() for one in alone]
    model = load(tiny())
    for asked, one in zip(np.repeat(cut, 3), mixed[6:], strict=True):
        expected = expected_logprobs(model, PROMPT, one.tokens.tolist(), 0.7, asked.top_k, asked.top_p)
        assert one.logprobs == pytest.approx(expected, abs=2e-4)


class Again:
    def reset(self, prompt):
        pass

    def step(self, turn):
        return rlhf.Reply("w7")


@pytest.mark.parametrize(
    "environment",
    [None, {"factory": f"{__name__}:Again", "max_turns": 3}, {"agent": "tests.support.agents:with_tools"}],
    ids=["one turn", "environment", "agent"],
)
def test_a_tasks_cut_applies_to_every_turn(tiny, engine, environment):
    if "agent" in (environment or {}):
        pytest.importorskip("openai")  # `make test-versions` and a GPU's image lack it
    settings = recipe(rollout={"environment": environment, "stop": [f"w{index}" for index in range(5, 25)]})
    with closing(EpisodeRunner(settings, open_pretrained(str(tiny()), "model.name"))) as runner:
        prompt = Prompt(content="w5 w6", token_ids=np.int32(runner.chat.encode("w5 w6")))
        task = Task(group=0, member=0, prompt=prompt, temperature=1.3, max_tokens=60, top_k=6, top_p=0.8)
        samples = runner.play(engine, [task, replace(task, member=1)], lambda _: None)()
    sequences, model = [sequence for sample in samples for sequence in sample.sequences], load(tiny())
    assert (max(len(sequence.turns) for sequence in sequences) > 1) == bool(environment)
    for sequence in sequences:
        expected = expected_logprobs(model, sequence.prompt.tolist(), sequence.response.tolist(), 1.3, 6, 0.8)
        assert sequence.columns[SAMPLER_LOGPROBS] == pytest.approx(expected[sequence.actions], abs=2e-4)
