"""Each way of sending weights leaves a real server with the trainer's logprobs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlhf.runtime.errors import InputError, RunError
from rlhf.samplers.vllm import engine as engine_module
from rlhf.samplers.vllm import preflight
from tests.support.engines import generate
from tests.support.vllm_servers import (
    END,
    LONG_PROMPT,
    VOCABULARY,
    PlainWeights,
    recipe_for,
    request,
    requests_running,
    vllm_engine,
    wait_for,
    write_model,
)

pytestmark = pytest.mark.vllm
LORA = {"rank": 4}


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(engine_module, "BUCKET_BYTES", 20_000)  # parts q from k and v, which vLLM fuses


@pytest.mark.parametrize(
    ("servers", "settings", "first", "later"),
    [
        ("streaming", {"temperature": 0.6}, ["stream merged"], None),
        ("adapting", {"weight_sync": "stream"}, ["stream merged"], None),
        ("streaming", {"weight_sync": "folder", "temperature": 1.4}, ["save merged"], None),
        ("plain", {}, ["save merged"], None),
        ("adapting", {"lora": LORA, "temperature": 0.6}, ["save adapter", "stream base"], ["save adapter"]),
        ("adapting", {"lora": LORA, "weight_sync": "folder"}, ["save base", "save adapter"], ["save adapter"]),
        ("adapting", {"lora": {"rank": 12}}, ["stream merged"], None),
        (
            "streaming adapting plain",
            {"lora": LORA},
            ["save merged", "save adapter", "stream base", "stream merged"],
            ["save merged", "save adapter", "stream merged"],
        ),
    ],
)
def test_logprobs_match_after_every_update(request, model, tmp_path, servers, settings, first, later):
    recipe = recipe_for(model, tmp_path, map(request.getfixturevalue, servers.split()), **settings)
    preflight(recipe)
    weights = PlainWeights(recipe)
    with vllm_engine(recipe, weights) as engine:
        for version in (5, 6, 7):
            weights.calls.clear()
            engine.load(version)
            assert weights.calls == ([*first, "predict"] if version == 5 else later or first)
            assert weights.worst_gap(engine, groups=3) < 1e-3
            engine.release()
            weights.update()
            assert weights.worst_gap(engine) > 0.05  # the update is large enough to show a missed one
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(("server", "lora"), [("streaming", None), ("plain", None), ("adapting", LORA)])
def test_a_request_in_flight_goes_on_with_the_new_weights(request, model, tmp_path, server, lora):
    url = request.getfixturevalue(server)
    recipe = recipe_for(model, tmp_path, [url], lora=lora, max_staleness=1)
    weights = PlainWeights(recipe)
    with vllm_engine(recipe, weights) as engine, ThreadPoolExecutor() as threads:
        engine.load(0)
        old = PlainWeights(recipe)
        old.model.load_state_dict(weights.model.state_dict())
        weights.update()
        result = threads.submit(lambda: generate(engine, long_request(), count=2))
        wait_for(lambda: requests_running(url) == 2)
        engine.load(1)
        completions = result.result()
    assert [len(completion.tokens) for completion in completions] == [200, 200]
    for completion in completions:
        before, after = old.gaps(completion) < 1e-3, weights.gaps(completion) < 1e-3
        switch = int(before.cumprod(0).sum())
        assert 0 < switch < 200
        assert after[switch:].all()


def long_request():
    return request(max_tokens=200)


def test_sampling_follows_the_request_alone(model, streaming, tmp_path):
    recipe = recipe_for(model, tmp_path, [streaming + "/v1/"])
    weights = PlainWeights(recipe)

    def draw(count, **changes):
        return generate(engine, request(tokens=LONG_PROMPT[:9], **changes), count=count)

    with vllm_engine(recipe, weights) as engine:
        engine.load(0)
        many = draw(count=16, max_tokens=40)
        greedy = draw(count=3, temperature=0)
        shifted = draw(count=1, seed=5, max_tokens=40)
        stops = frozenset(range(0, VOCABULARY, 16))
        stopped = draw(count=16, max_tokens=10, stop_tokens=stops, seed=2**62 - 17)
        with pytest.raises(RunError, match="refused a prompt"):
            generate(engine, request(tokens=[VOCABULARY * 10]))

    assert len({completion.tokens[0] for completion in many}) > 3  # the model's own top_k is 3
    assert any(END in completion.tokens[:-1] for completion in many)  # its end token was not asked for
    assert shifted[0].tokens.tolist() == many[5].tokens.tolist()
    logits = weights.model(torch.tensor([LONG_PROMPT[:9] + greedy[0].tokens.tolist()])).logits[0, 8:-1]
    assert [completion.tokens.tolist() for completion in greedy] == [logits.argmax(-1).tolist()] * 3
    assert {completion.finish_reason for completion in stopped} == {"stop", "length"}
    for completion in stopped:
        assert not stops & set(completion.tokens[:-1])
        assert (completion.finish_reason == "stop") == (completion.tokens[-1] in stops)


def test_a_sample_is_truncated_where_the_servers_context_ends(model, streaming, tmp_path, caplog):
    recipe = recipe_for(model, tmp_path, [streaming])
    weights = PlainWeights(recipe)
    with vllm_engine(recipe, weights) as engine:
        engine.load(0)
        for length, room in ((482, 30), (483, 29), (511, 1), (512, 0), (600, 0)):  # the server holds 512
            drawn = generate(engine, request(tokens=[3] * length, max_tokens=30), count=2)
            assert [(len(each.tokens), each.finish_reason) for each in drawn] == [(room, "length")] * 2
            assert not room or weights.gaps(drawn[0], [3] * length).max() < 1e-3
            assert caplog.text.count("holds 512 tokens, and the turn began at 483") == (length > 482)
    assert caplog.text.count("ends as truncated") == 1


def test_raw_logprobs_are_caught_at_another_temperature(model, streaming, plain, tmp_path):
    recipe = recipe_for(model, tmp_path, [streaming, plain], temperature=0.9)
    with pytest.raises(InputError, match=f"{plain}.*--logprobs-mode processed_logprobs"):
        preflight(recipe)
    caught = pytest.raises(RunError, match=f"{plain}.*differ from the trainer's.*--logprobs-mode")
    with vllm_engine(recipe, PlainWeights(recipe)) as engine, caught:
        engine.load(0)


def test_streaming_is_refused_where_no_backend_runs(model, plain, tmp_path):
    with pytest.raises(InputError, match="weight_sync=stream, but its transfer backend is not set"):
        preflight(recipe_for(model, tmp_path, [plain], weight_sync="stream"))


OTHER_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}


@pytest.mark.parametrize(
    ("server", "difference", "message"),
    [
        ("streaming", OTHER_ROPE, "differ from the trainer's"),
        ("streaming", {"tie_word_embeddings": False}, "differ from the trainer's"),
        ("streaming", {"num_hidden_layers": 1}, "/finish_weight_update answered 500.*did not load"),
        ("streaming", {"intermediate_size": 96}, "/update_weights answered 500"),
        ("plain", OTHER_ROPE, "differ from the trainer's"),
    ],
)
def test_another_architecture_is_caught_and_the_next_run_works(request, model, tmp_path, server, difference, message):
    url = request.getfixturevalue(server)
    wrong = recipe_for(write_model(tmp_path / "other", **difference), tmp_path, [url])
    with vllm_engine(wrong, PlainWeights(wrong)) as engine, pytest.raises(RunError, match=message):
        engine.load(0)
    right = recipe_for(model, tmp_path, [url])
    weights = PlainWeights(right)
    with vllm_engine(right, weights) as engine:
        engine.load(0)
        assert weights.worst_gap(engine) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_server_that_skips_tensors_is_caught_though_it_started_with_the_same_weights(model, plain, tmp_path, dtype):
    """vLLM answers 200 to a folder whose MLPs it does not load, as it does for gpt-oss's experts."""
    recipe = recipe_for(model, tmp_path, [plain], dtype=dtype)
    weights = PlainWeights(recipe)
    with vllm_engine(recipe, weights) as engine:
        engine.load(0)

    def save_without_mlps(folder, merge_adapter):
        rest = {name: tensor for name, tensor in weights.model.state_dict().items() if ".mlp." not in name}
        weights.model.save_pretrained(folder, state_dict=rest)

    weights.save = save_without_mlps
    with (
        vllm_engine(recipe, weights) as engine,
        pytest.raises(RunError, match="skipped some of the weights"),
    ):
        engine.load(0)
