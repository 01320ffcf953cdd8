"""Decoding as on a GPU: in padded shapes, from recorded steps, and with tokens that the host reads late."""

import math
import random

import numpy as np
import pytest
import torch

from rlhf.models.backbones import kernels
from rlhf.models.kernels import linear
from rlhf.samplers.interface import Request
from rlhf.samplers.local import batch, cache, sampler
from rlhf.samplers.local.graphs import StepGraphs, graphs_for
from rlhf.samplers.local.step import Step
from tests.support.engines import engine_of, generate, warped
from tests.support.families import FAMILIES
from tests.support.models import END, load
from tests.support.recording import OperatorRecorder

STOPS = frozenset({END, 8, 9})
# Temperature, top-k and top-p.
RULES = [(0.6, None, 1.0), (1.3, 5, 1.0), (0.9, 7, 0.8), (0.0, None, 1.0)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def graphs_on(device):
    return graphs_for(torch.device(device)) or StepGraphs(OperatorRecorder())


def dialogue(number, turns=2):
    """An episode that returns each turn's request and completion. Three in a row share their first prompt."""

    async def episode(engine):
        context, played = [5, 30, 31, 32, 33, 20 + number // 3][number // 3 % 4 :], []
        temperature, top_k, top_p = RULES[number % len(RULES)]
        for turn in range(turns):
            request = Request(
                group=0, tokens=np.int32(context), max_tokens=1 + (5 * number + turn) % 12, seed=7 * number + turn,
                temperature=temperature, top_k=top_k, top_p=top_p, stop_tokens=STOPS,
            )  # fmt: skip
            played.append((request, completion := await engine.sample(request)))
            context = [*context, *completion.tokens.tolist(), 20]
        return played

    return episode


def play(engine, episodes=9):
    return [turn for turns in engine.play([dialogue(number) for number in range(episodes)])() for turn in turns]


def tokens_of(turns):
    return [(completion.tokens.tolist(), completion.finish_reason) for _, completion in turns]


def bits_of(turns):
    return [completion.logprobs.tobytes() for _, completion in turns]


@torch.no_grad()
def assert_are_the_models(turns, model):
    for request, completion in turns:
        tokens = completion.tokens.tolist()
        logits = model(torch.tensor([[*request.tokens, *tokens]])).logits[0, len(request.tokens) - 1 : -1]
        rule = (request.temperature, request.top_k, request.top_p) if request.temperature else (1.0, None, 1.0)
        assert completion.logprobs == pytest.approx(warped(logits, *rule)[range(len(tokens)), tokens].numpy(), abs=2e-4)
        assert request.temperature or tokens == logits.argmax(1).tolist()
        assert not STOPS & set(tokens[:-1]) and len(tokens) <= request.max_tokens
        assert (completion.finish_reason == "stop") == (tokens[-1] in STOPS)
        assert completion.finish_reason == "stop" or len(tokens) == request.max_tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral", *FAMILIES])
def test_logprobs_are_the_models_over_turns_and_refills(tiny, architecture, device, monkeypatch):
    monkeypatch.setattr(cache, "GROWTH_TOKENS", 8)
    folder, graphs = tiny(architecture), graphs_on(device)
    turns, model = play(engine_of(folder, 9, device, graphs=graphs)), load(folder)
    assert_are_the_models(turns, model)
    # In float32, experts read their tokens' counts on the host.
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    assert graphs.fault is None or (has_experts and "cannot be captured" in graphs.fault)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "stops"), [("gemma2", {END}), ("qwen3_5_text", set())])
def test_preempted_rows_lose_no_unread_token_and_no_draw(tiny, architecture, stops, device, monkeypatch):
    monkeypatch.setattr(cache, "GROWTH_TOKENS", 8)
    monkeypatch.setattr(cache, "SPARE_BYTES", 0)
    fields = {"max_tokens": 60, "temperature": 1.0, "stop_tokens": frozenset(stops)}
    requests = [Request(group=0, tokens=np.int32([5, 30 + number]), seed=9 * number, **fields) for number in range(3)]
    folder, preempted, preempt = tiny(architecture), [], batch.Batch.preempt
    engine = engine_of(folder, device=device, graphs=graphs_on(device))
    with torch.inference_mode():
        empty = cache.SharedPromptCache(engine._backbone, 8, bucketed=True)
    engine._cache_bytes = sum(empty._bytes(cache._Sizes(9, 8, 6, 8)))  # enough for the start, and not for growing

    def noting(self):
        preempted.extend(rows := preempt(self))
        return rows

    monkeypatch.setattr(batch.Batch, "preempt", noting)
    completions, expected = generate(engine, *requests, count=3), generate(engine_of(folder), *requests, count=3)
    assert preempted
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)


@pytest.mark.parametrize("lag", [1, 2, 50])
def test_tokens_after_a_stop_are_discarded_however_late_it_is_read(tiny, lag, monkeypatch):
    monkeypatch.setattr(batch, "LAG_STEPS", lag)
    expected = tokens_of(play(engine_of(tiny(), 5), 14))
    assert {reason for _, reason in expected} == {"stop", "length"}
    assert tokens_of(play(engine_of(tiny(), 5, graphs=graphs_on("cpu")), 14)) == expected


def test_the_host_reads_a_step_only_after_it_has_started_later_ones(tiny, monkeypatch):
    events, advance, wait = [], batch.Batch.advance, batch._Download.wait
    monkeypatch.setattr(batch.Batch, "advance", lambda self: events.append("step") or advance(self))
    monkeypatch.setattr(batch._Download, "wait", lambda self: events.append("read") or wait(self))
    request = Request(group=0, tokens=np.int32([7]), max_tokens=6, temperature=1.0, seed=0, stop_tokens=frozenset())
    generate(engine_of(tiny(), graphs=graphs_on("cpu")), request, count=3)
    assert events == ["step", *["step", "read"] * 4, "read", "read"]  # the first token comes from the prefill


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_round_decodes_from_the_new_weights(tiny, device):
    engine, other = engine_of(tiny(), 5, device, graphs=graphs_on(device)), tiny(initializer_range=0.3)
    before = play(engine)
    assert bits_of(play(engine)) == bits_of(before)
    engine.release()
    engine._weights = engine_of(other, device=device)._weights
    engine.load(1)
    assert_are_the_models(after := play(engine), load(other))
    assert bits_of(after) != bits_of(before)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_compiled_layers_decode_the_models_logprobs(tiny, device, monkeypatch, caplog):
    monkeypatch.setattr(linear, "_HAS_ONEDNN", False)
    graphs = graphs_on(device)
    if device == "cpu":  # its recorder does not see compiled kernels
        monkeypatch.setattr(graphs, "run", Step.run)
    engine = engine_of(tiny("qwen3"), 5, device, graphs=graphs, compile=True)
    play(engine)
    engine.load(1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_are_the_models(play(engine, 14), load(tiny("qwen3")))
    assert engine._backbone.layers[0].mlp.compiled and "slower" not in caplog.text


class Inexact(OperatorRecorder):
    def replay(self):
        return super().replay() * (1 + 1e-12)


class Stale(OperatorRecorder):
    def replay(self):
        return self.result.fill_(math.nan)


class Aborting(OperatorRecorder):
    def record(self, function):
        super().record(lambda: function().sum().item())


@pytest.mark.parametrize(
    ("faulty", "words"), [(Inexact, "differ"), (Stale, "differ"), (Aborting, "cannot be captured")]
)
def test_a_faulty_graph_gives_one_warning_and_changes_no_bit(tiny, faulty, words, caplog):
    folder, sound = tiny("qwen3_5_text"), OperatorRecorder()
    expected = play(engine_of(folder, 5, graphs=StepGraphs(sound)))
    assert sound.replays > 2 * sound.recordings and "CUDA graphs" not in caplog.text
    engine = engine_of(folder, 5, graphs=StepGraphs(faulty()))
    for _ in range(2):
        assert bits_of(play(engine)) == bits_of(expected)
    assert caplog.text.count("without CUDA graphs") == 1 and words in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_nan_in_the_padding_rows_reaches_no_sample(tiny, architecture, device, monkeypatch):
    engine = engine_of(tiny(architecture), 9, device, graphs=graphs_on(device))
    requests, advance = groups(3, 3), cache.SharedPromptCache.advance
    expected = generate(engine, *requests)

    def poisoning(self):
        view = advance(self)
        for states in view.own.values():
            states[:, len(self._rows) :] = math.nan
        for states in view.recurrent.values():
            states[len(self._rows) :] = math.nan
        return view

    monkeypatch.setattr(cache.SharedPromptCache, "advance", poisoning)
    assert [one.logprobs.tobytes() for one in generate(engine, *requests)] == [
        one.logprobs.tobytes() for one in expected
    ]
    assert engine._graphs.fault is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text", "qwen3_moe", "gpt_oss"])
def test_in_bfloat16_a_graph_repeats_the_eager_step(tiny, architecture, device, monkeypatch):
    monkeypatch.setattr(sampler, "kernels", lambda _: kernels(on_gpu=True))
    graphs, eager = graphs_on(device), graphs_on(device)
    eager.fault = "it is the reference"
    ours, theirs = (
        play(engine_of(tiny(architecture), 9, device, torch.bfloat16, graphs=one)) for one in (graphs, eager)
    )
    assert bits_of(ours) == bits_of(theirs) and graphs.fault is None


@pytest.mark.gpu
def test_an_aborted_capture_leaves_the_gpu_usable(tiny, caplog):
    expected, engine = play(engine_of(tiny(), 5, "cuda")), engine_of(tiny(), 5, "cuda")
    engine._head.register_forward_hook(lambda *_: torch.cuda.current_stream().synchronize())
    assert bits_of(play(engine)) == bits_of(expected)
    assert caplog.text.count("without CUDA graphs") == 1
    assert torch.rand(3, device="cuda").sum() > 0
    torch.cuda.empty_cache()
    assert bits_of(play(engine_of(tiny(), 5, "cuda"))) == bits_of(expected)


def groups(count, size):
    """Requests of uneven lengths, as in a round of training, each with a prompt of 33 to 40 tokens."""
    rng = random.Random(0)
    prompts = [np.int32(rng.choices(range(10, 40), k=40 - number % 8)) for number in range(count)]
    return [
        Request(group=0, tokens=prompt, max_tokens=12, temperature=1.0, seed=rng.getrandbits(32), stop_tokens=STOPS)
        for prompt in prompts
        for _ in range(size)
    ]


class Tracing(StepGraphs):
    """Runs steps through `torch.compile`, which refuses a graph break, and counts the graphs that it makes."""

    def __init__(self):
        super().__init__(OperatorRecorder())
        self.traced, self.signatures = [], []
        self.compiled = torch.compile(Step.run, backend=self.note, fullgraph=True, dynamic=False)

    def note(self, graph, _):
        self.traced.append(len(self.signatures))
        return graph.forward

    def run(self, step):
        self.signatures.append(step.signature())
        return self.compiled(step)


@pytest.mark.integration
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "qwen3_5_text"])
def test_a_step_is_traced_whole_and_keeps_its_shapes_while_rows_end_and_join(tiny, architecture, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_ONEDNN", False)  # the compiler cannot read oneDNN's layout of a weight
    torch._dynamo.reset()
    refills, add = [], batch.Batch.add
    monkeypatch.setattr(batch.Batch, "add", lambda self, rows: refills.append(len(self)) or add(self, rows))
    requests, tracing = groups(24, 2), Tracing()
    engine = engine_of(tiny(architecture), 8, graphs=tracing)
    completions = generate(engine, *requests)
    assert_are_the_models(zip(requests, completions, strict=True), load(tiny(architecture)))
    assert sum(map(bool, refills)) > 8
    # The first batch has whole groups. Later ones have parts of more groups, until the prompts' bucket holds them.
    steps = len(tracing.signatures)
    assert len(tracing.traced) <= 3 and tracing.traced[-1] < steps / 2
    assert all(signature == tracing.signatures[-1] for signature in tracing.signatures[tracing.traced[-1] - 1 :])
    engine.load(1)
    generate(engine, *requests)
    assert tracing.traced[-1] <= steps
