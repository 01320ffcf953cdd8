"""Real servers behind a proxy that cuts, fails or stalls their traffic."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlhf.runtime.errors import RunError
from rlhf.samplers.vllm import engine as engine_module
from tests.support.engines import generate
from tests.support.vllm_servers import PlainWeights, forget_weights, recipe_for, request, vllm_engine, wait_for

pytestmark = pytest.mark.vllm


@pytest.fixture
def pair(model, streaming, plain, proxy, tmp_path, monkeypatch):
    """An engine on two servers, of which the first takes streams and the second folders."""
    monkeypatch.setattr(engine_module, "BUCKET_BYTES", 100_000)
    proxies = proxy(streaming), proxy(plain)
    recipe = recipe_for(model, tmp_path, [each.url for each in proxies], vllm={"timeout": 20})
    weights = PlainWeights(recipe)
    with vllm_engine(recipe, weights) as engine:
        engine.load(0)
        for each in proxies:
            each.seen.clear()
        yield engine, weights, *proxies


def test_a_group_stays_on_its_server_and_the_least_loaded_gets_the_next(pair):
    engine, _, first, second = pair
    go_on = threading.Event()
    first.fault = lambda path, body: go_on.wait() and None if body and body["seed"] == 100 else None
    with ThreadPoolExecutor() as threads:
        busy = threads.submit(lambda: generate(engine, request("busy", seed=100), count=8))
        wait_for(lambda: first.prompts)
        for group in range(3):
            generate(engine, request(group, seed=group))
        generate(engine, request("busy", seed=101))
        go_on.set()
        assert len(busy.result()) == 8
    generate(engine, request(1, seed=11))
    assert [body["seed"] for body in first.prompts] == [100, 101]
    assert [body["seed"] for body in second.prompts] == [0, 1, 2, 11]


@pytest.mark.parametrize("fault", ["cut", 500])
def test_a_failed_servers_work_is_redone_and_it_returns_with_current_weights(pair, fault, caplog):
    engine, weights, first, _ = pair
    first.fault = lambda path, body: fault if first.prompts else None
    assert weights.worst_gap(engine, groups=6) < 1e-3
    assert f"Leaving out the vLLM server {first.url}" in caplog.text
    weights.update()
    engine.load(1)  # it misses this one
    assert weights.worst_gap(engine) < 1e-3

    first.fault = lambda path, body: None
    first.seen.clear()
    assert weights.worst_gap(engine) < 1e-3
    assert not first.prompts
    weights.update()
    engine.load(2)
    first.seen.clear()
    assert weights.worst_gap(engine) < 1e-3
    assert first.prompts


def test_one_dropped_connection_does_not_cost_a_server(pair, caplog):
    engine, weights, first, _ = pair
    first.fault = lambda path, body: "cut" if path == "/v1/completions" and len(first.prompts) == 1 else None
    assert weights.worst_gap(engine) < 1e-3
    assert len(first.prompts) == 2
    assert "Leaving out" not in caplog.text


def test_a_server_that_hangs_is_left(pair):
    engine, weights, first, _ = pair
    end = threading.Event()
    first.fault = lambda path, body: end.wait() and "cut" if first.prompts else None
    assert weights.worst_gap(engine) < 1e-3
    assert len(first.prompts) == 1
    end.set()


@pytest.mark.parametrize("noticed_by", ["generate", "reply", "load"])
def test_a_quick_restart_yields_no_sample_from_its_old_weights(pair, model, streaming, noticed_by):
    engine, weights, first, _ = pair
    if noticed_by == "reply":  # between the engine's check and its prompt
        first.fault = lambda path, body: forget_weights(streaming, model) if path == "/v1/completions" else None
    else:
        forget_weights(streaming, model)
    if noticed_by != "load":
        assert weights.worst_gap(engine) < 1e-3
        assert len(first.prompts) == (noticed_by == "reply")
    first.fault = lambda path, body: None
    engine.load(1)
    first.seen.clear()
    assert weights.worst_gap(engine) < 1e-3
    assert first.prompts


@pytest.mark.parametrize(
    ("index", "route", "call"),
    [
        (0, "/pause", 1),
        (0, "/start_weight_update", 1),
        (0, "/update_weights", 2),
        (0, "/finish_weight_update", 1),
        (1, "/collective_rpc", 1),
        (1, "/resume", 1),
    ],
)
def test_half_an_update_never_meets_a_prompt(pair, index, route, call, caplog):
    engine, weights, *proxies = pair
    broken = proxies[index]
    broken.fault = lambda path, body: (
        500 if path.startswith(route) and sum(seen == path for seen, _ in broken.seen) == call else None
    )
    weights.update()
    engine.load(1)
    assert route in caplog.text
    assert weights.worst_gap(engine) < 1e-3
    assert not broken.prompts

    broken.fault = lambda path, body: None
    weights.update()
    engine.load(2)
    broken.seen.clear()
    assert weights.worst_gap(engine) < 1e-3
    assert broken.prompts


@pytest.mark.parametrize("call", [lambda engine: engine.load(1), lambda engine: generate(engine, request())])
def test_no_server_left_is_a_run_error_that_names_each(pair, call):
    engine, _, first, second = pair
    first.fault = second.fault = lambda path, body: "cut"
    with pytest.raises(RunError, match=f"No vLLM server.*\n.*{first.url}.*\n.*{second.url}"):
        call(engine)


def test_leaving_the_engine_unblocks_every_thread(model, plain, proxy, tmp_path):
    stalled, end = proxy(plain), threading.Event()
    recipe = recipe_for(model, tmp_path, [stalled.url])
    with ThreadPoolExecutor() as threads:
        with vllm_engine(recipe, PlainWeights(recipe)) as engine:
            engine.load(0)
            stalled.seen.clear()
            stalled.fault = lambda path, body: end.wait() and "cut" if path == "/v1/completions" else None
            blocked = [threads.submit(lambda: generate(engine, request())) for _ in range(3)]
            wait_for(lambda: len(stalled.prompts) == 3)
        errors = [future.exception(timeout=30) for future in blocked]
        end.set()
    assert all(isinstance(error, RunError) for error in errors)
    with pytest.raises(RunError, match="closed"):
        generate(engine, request())
