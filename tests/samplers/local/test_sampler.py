import asyncio
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rlhf.samplers.interface import Request
from rlhf.samplers.local import attention, cache, prefill
from tests.support import engines
from tests.support.engines import engine_of
from tests.support.families import FAMILIES
from tests.support.models import END, load, write_model
from tests.support.oracle import token_outputs
from tests.support.runs import REWARDS, live_settings, train

PROMPTS = [
    [7],
    [5, END, 9, 30, 31, 32, 33, 34, 35, 36, 37, 38],
    [5, END, 9, 30, 31, 32, 33, 20],
    [5, END],
    [20, 21, 22],
]


def generate(engine, prompts=PROMPTS, count=5, **fields):
    fields = {"max_tokens": 15, "temperature": 0.6, "stop_tokens": frozenset({END, 8, 9})} | fields
    requests = [
        Request(group=index, tokens=np.int32(tokens), seed=10**6 * index, **fields)
        for index, tokens in enumerate(prompts)
    ]
    completions = engines.generate(engine, *requests, count=count)
    return {divmod(place, count): completion for place, completion in enumerate(completions)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": False}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("mistral", {"sliding_window": 6}),
        *((family, {}) for family in FAMILIES),
    ],
)
@pytest.mark.parametrize("batch_size", [4, 64])
def test_logprobs_are_the_models_while_samples_leave_and_join(
    tiny, architecture, config, device, batch_size, monkeypatch
):
    monkeypatch.setattr(prefill, "QUERIES_AT_ONCE", 5)
    monkeypatch.setattr(cache, "GROWTH_TOKENS", 4)
    folder = tiny(architecture, **config)
    model, completions = load(folder), generate(engine_of(folder, batch_size, device))
    assert len(completions) == 5 * len(PROMPTS)
    assert {completion.finish_reason for completion in completions.values()} == {"stop", "length"}
    for (index, _), completion in completions.items():
        row = {"prompt_tokens": PROMPTS[index], "response_tokens": completion.tokens.tolist()}
        assert completion.logprobs.tolist() == pytest.approx(token_outputs(model, row, 0.6)[0].tolist(), abs=2e-4)
        *body, last = completion.tokens
        assert not {END, 8, 9} & set(body)
        assert (completion.finish_reason == "stop") == (last in (END, 8, 9))
        assert completion.finish_reason == "stop" or len(completion.tokens) == 15


@pytest.mark.parametrize(
    ("architecture", "compile"),
    # With sinks, the prefill computes scores itself. Compiled layers are a GPU's default.
    [("qwen2", False), ("gpt_oss", False), pytest.param("qwen2", True, marks=pytest.mark.slow)],
)
def test_in_bfloat16_the_sampler_agrees_with_the_trainer_on_keys_of_qwen25s_size(architecture, compile, tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"initializer_range": 1 / 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    sizes |= {"num_local_experts": 2} if architecture == "gpt_oss" else {}  # rounding cannot change the routing
    folder = write_model(tmp_path / "model", architecture, **sizes)
    weights = load_file(folder / "model.safetensors")
    for name, largest in (("q_proj", 69), ("k_proj", 175)):  # in the dimensions that rotate most slowly
        weights[f"model.layers.0.self_attn.{name}.bias"].view(-1, 128)[:, 56:64] = torch.linspace(0, largest, 8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    sections = {"rewards": [{"function": f"{REWARDS}:talkative"}], "rollout": {"max_new_tokens": 32}}
    settings = live_settings(folder, tmp_path, train={"steps": 1, "compile": compile}, **sections)
    settings["model"]["dtype"] = "bfloat16"
    assert train(settings)[0]["token_mult_prob_error"] < 1.03


def test_recurrent_layers_compute_a_shared_prefix_once_and_go_on_from_an_earlier_turn(tiny):
    engine, prefix, computed = engine_of(tiny("qwen3_next")), list(range(5, 35)), []
    engine._backbone.embed_tokens.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))

    def two_turns(prompt):
        async def episode(sampler):
            fields = {"group": 0, "max_tokens": 1, "temperature": 1.0, "seed": 0, "stop_tokens": frozenset()}
            await sampler.sample(Request(tokens=np.int32(prompt), **fields))
            return await sampler.sample(Request(tokens=np.int32([*prompt, 6, 7]), **fields))

        return episode

    prompts = [[*prefix, 9, 9], [*prefix, 8], [*prefix[:20], 3]]
    for prompt, completion in zip(prompts, engine.play(list(map(two_turns, prompts)))(), strict=True):
        row = {"prompt_tokens": [*prompt, 6, 7], "response_tokens": completion.tokens.tolist()}
        expected = token_outputs(load(tiny("qwen3_next")), row, 1.0)[0]
        assert completion.logprobs.tolist() == pytest.approx(expected.tolist(), abs=2e-4)
    assert sum(computed) == 1 + 30 + 2 + 1 + 1 + 3 * 2  # the first shows the cache's shapes


def test_samples_do_not_depend_on_the_batch_size(tiny):
    small, large = (generate(engine_of(tiny(), size)) for size in (3, 64))
    assert {key: value.tokens.tolist() for key, value in small.items()} == {
        key: value.tokens.tolist() for key, value in large.items()
    }


@pytest.fixture
def cache_sizes(monkeypatch):
    """The bytes of the tensors that the cache holds at each pass of the model, with the prompts' old cache."""
    sizes, caches, before = [], [], {}
    build, rebuild_prompts, hidden_states = (
        cache.SharedPromptCache.__init__,
        cache.SharedPromptCache._rebuild_prompts,
        prefill.hidden_states,
    )

    def building(self, *arguments, **options):
        caches.clear()
        build(self, *arguments, **options)
        caches.append(self)

    def refilling(self, prompts):
        before.update(self._shared)
        indices = rebuild_prompts(self, prompts)
        before.clear()
        return indices

    def measuring(*arguments):
        for one in caches:
            held = (one._own, one._shared, one._recurrent, before)
            sizes.append(sum(tensor.nbytes for tensors in held for tensor in tensors.values()))
        return hidden_states(*arguments)

    monkeypatch.setattr(cache.SharedPromptCache, "__init__", building)
    monkeypatch.setattr(cache.SharedPromptCache, "_rebuild_prompts", refilling)
    for module in (attention, prefill):
        monkeypatch.setattr(module, "hidden_states", measuring)
    return sizes


TOKEN_BYTES = 2 * 2 * 3 * 16 * 4  # of the tiny Llama: layers, key and value, key heads, head size, float32


@pytest.mark.integration
def test_the_cache_grows_with_the_samples_and_not_with_their_limit(tiny, cache_sizes):
    completions = generate(engine_of(tiny()), max_tokens=10**9)
    lengths = [len(completion.tokens) for completion in completions.values()]
    assert max(lengths) > 2 * cache.GROWTH_TOKENS and sum(length > cache.GROWTH_TOKENS for length in lengths) < 8
    # The most is at the start, with all 25 rows and their 5 prompts. It grows only for the rows that are left.
    assert max(cache_sizes) == (25 * cache.GROWTH_TOKENS + 5 * 12) * TOKEN_BYTES


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("share", [0.3, 0.6])
def test_a_small_cache_preempts_rows_and_samples_the_same(tiny, architecture, share, cache_sizes, monkeypatch):
    monkeypatch.setattr(cache, "GROWTH_TOKENS", 4)
    fields = {"count": 3, "max_tokens": 30, "stop_tokens": frozenset({END})}
    expected = generate(engine_of(tiny(architecture)), **fields)
    limit = max(cache_sizes) * share
    engine = engine_of(tiny(architecture), cache_bytes=limit)
    passes = passes_of(engine)
    cache_sizes.clear()
    completions = generate(engine, **fields)
    assert limit / 2 < max(cache_sizes) <= limit
    assert sum(map(len, passes)) > sum(map(len, PROMPTS)) + sum(len(one.tokens) - 1 for one in expected.values())
    for key, completion in completions.items():
        assert completion.tokens.tolist() == expected[key].tokens.tolist()
        assert completion.logprobs.tolist() == pytest.approx(expected[key].logprobs.tolist(), abs=2e-4)


def test_a_cache_too_small_for_one_sample_decodes_one_at_a_time(tiny):
    small, large = (generate(engine_of(tiny(), cache_bytes=size), count=1) for size in (0, math.inf))
    assert [one.tokens.tolist() for one in small.values()] == [one.tokens.tolist() for one in large.values()]


def test_greedy_decoding_is_that_of_transformers(tiny):
    completion = generate(engine_of(tiny()), PROMPTS[4:], temperature=0, count=1, stop_tokens=frozenset({END}))[0, 0]
    expected = load(tiny()).generate(torch.tensor(PROMPTS[4:]), do_sample=False, max_new_tokens=15, pad_token_id=END)
    assert completion.tokens.tolist() == expected[0, 3:].tolist()


@pytest.mark.integration
def test_pairs_of_tokens_fit_the_models_distribution(tiny):
    draws, model = 20_000, load(tiny())
    completions = generate(engine_of(tiny(), 4096), PROMPTS[4:], count=draws, max_tokens=2, stop_tokens=frozenset())
    seen = Counter(tuple(completion.tokens) for completion in completions.values())
    vocabulary = model.config.vocab_size
    steps = (model(torch.tensor([[*PROMPTS[4], first] for first in range(vocabulary)])).logits[:, -2:] / 0.6).softmax(
        -1
    )
    expected = (steps[0, 0][:, None] * steps[:, 1]).flatten() * draws
    observed = torch.tensor([seen[divmod(pair, vocabulary)] for pair in range(vocabulary**2)])
    common = expected >= 5
    expected, observed = (torch.cat([counts[common], counts[~common].sum()[None]]) for counts in (expected, observed))
    chi_square = ((observed - expected) ** 2 / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), chi_square / 2)
    assert len(expected) > 100 and 0.001 < p_value < 0.999


def passes_of(engine):
    """The tokens of each pass of the engine's model from now on, but for a cache's probe of its shapes."""
    passes = []

    def note(_, inputs):
        if (tokens := inputs[0][0].tolist()) != [0]:
            passes.append(tokens)

    engine._backbone.embed_tokens.register_forward_pre_hook(note)
    return passes


@pytest.mark.parametrize("seed", range(4))
def test_a_shared_prefix_is_computed_once_over_passes(tiny, seed):
    rng = random.Random(seed)
    prompts = [[30] * 9 + rng.choices([20, 21], k=rng.randrange(6)) + [22] for _ in range(12)]
    engine, model = engine_of(tiny()), load(tiny())
    passes = passes_of(engine)
    completions = generate(engine, prompts, count=2, max_tokens=1)
    assert sum(map(len, passes)) == len({tuple(one[: end + 1]) for one in prompts for end in range(len(one))})
    for (index, _), completion in completions.items():
        row = {"prompt_tokens": prompts[index], "response_tokens": completion.tokens.tolist()}
        assert completion.logprobs.tolist() == pytest.approx(token_outputs(model, row, 0.6)[0].tolist(), abs=2e-4)


def test_a_long_sample_does_not_keep_the_batch_empty(tiny):
    engine = engine_of(tiny(), 4)
    passes = passes_of(engine)
    fields = {"group": 0, "tokens": np.int32([7]), "temperature": 1, "seed": 0, "stop_tokens": frozenset()}
    lengths = [2, 2, 2, 30, *[3] * 27]
    completions = engines.generate(engine, *(Request(max_tokens=length, **fields) for length in lengths))
    assert [len(completion.tokens) for completion in completions] == lengths
    assert len(passes) == 30


def dialogue(number, pause):
    async def episode(sampler):
        context, turns = [30] * 20 + [10 + number], []
        for turn in range(3):
            await asyncio.sleep(pause())
            fields = {"max_tokens": 2 + number % 3 + turn, "temperature": 0.6, "stop_tokens": frozenset({END, 8, 9})}
            completion = await sampler.sample(
                Request(group=0, tokens=np.int32(context), seed=3 * number + turn, **fields)
            )
            turns.append((context, completion.tokens.tolist(), completion.logprobs.tolist()))
            context = [*context, *completion.tokens.tolist(), 20]
        return turns

    return episode


@pytest.mark.integration
@pytest.mark.parametrize("cache_bytes", [math.inf, 200 * TOKEN_BYTES])
def test_how_long_a_tool_takes_changes_no_batch_and_no_bit(tiny, cache_bytes):
    engine, rng, seen = engine_of(tiny(), 6, cache_bytes=cache_bytes), random.Random(0), []
    passes = passes_of(engine)
    for pause in (lambda: 0, lambda: rng.uniform(0, 0.03)):
        seen.append((engine.play([dialogue(number, pause) for number in range(14)])(), passes.copy()))
        passes.clear()
    assert seen[0] == seen[1]
    model, turns = load(tiny()), [turn for episode in seen[0][0] for turn in episode]
    for context, tokens, logprobs in turns:
        expected = token_outputs(model, {"prompt_tokens": context, "response_tokens": tokens}, 0.6)[0]
        assert logprobs == pytest.approx(expected.tolist(), abs=2e-4)
    # The shared opening is computed once, and any other token at most as it is sampled and as the next turn begins.
    if cache_bytes == math.inf:
        assert sum(map(len, seen[0][1])) <= 20 + 2 * sum(len(tokens) + 1 for _, tokens, _ in turns)


def test_an_episodes_error_reaches_the_caller(tiny):
    async def broken(sampler):
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        engine_of(tiny(), 2).play([dialogue(0, lambda: 0), dialogue(1, lambda: 0), broken])()
