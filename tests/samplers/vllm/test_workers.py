"""A real tensor-parallel server, whose two workers fall out of step once a call fails."""

import pytest

from rlhf.runtime.errors import RunError
from tests.support.vllm_servers import GLOO, PROCESSED, PlainWeights, real_server, recipe_for, vllm_engine

pytestmark = pytest.mark.vllm


def test_two_workers_take_every_update_until_a_call_fails_in_them(model, plain, proxy, tmp_path):
    with real_server(model, tmp_path / "log", *GLOO, *PROCESSED, "--tensor-parallel-size=2") as server:
        for weight_sync in ("stream", "folder"):
            recipe = recipe_for(model, tmp_path, [server.url], weight_sync=weight_sync)
            weights = PlainWeights(recipe)
            with vllm_engine(recipe, weights) as engine:
                for version in range(2):
                    weights.update()
                    engine.load(version)
                    assert weights.worst_gap(engine) < 1e-3
        assert "WorkerProc hit an exception" not in server.log.read_text()

        parallel = proxy(server.url)
        recipe = recipe_for(model, tmp_path, [parallel.url, plain], weight_sync="folder")
        weights = PlainWeights(recipe)
        with vllm_engine(recipe, weights) as engine:

            def serves_after_an_update(fault=lambda path, body: None):
                parallel.fault = fault
                weights.update()
                engine.load(0)
                parallel.seen.clear()
                assert weights.worst_gap(engine) < 1e-3
                return bool(parallel.prompts)

            def fail_in_the_workers(path, body):
                if path != "/collective_rpc" or body["method"] != "reload_weights":
                    return None
                empty = body | {"kwargs": {"weights_path": str(tmp_path / "empty")}}
                return parallel.client.post(path, json=empty).status_code

            (tmp_path / "empty").mkdir()
            assert serves_after_an_update()
            assert not serves_after_an_update(lambda path, body: "cut")
            assert serves_after_an_update()  # the network's fault left the workers in step
            assert not serves_after_an_update(fail_in_the_workers)
            assert [serves_after_an_update() for _ in range(3)] == [False] * 3

        with vllm_engine(recipe, weights) as engine, pytest.raises(RunError, match="Restart it"):
            engine.load(0)
