"""The routes, their limits, the token and the OpenAPI schema, on a real server."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_server.app import response_in
from reward_server.protocol import MAX_BODY_BYTES, MAX_ITEMS

pytestmark = pytest.mark.integration

JSON = {"Content-Type": "application/json"}


def test_results_come_in_order_and_one_item_never_affects_another(server):
    items = [{"response": rf"\boxed{{{n % 3}}}", "reference": "" if n == 5 else 0} for n in range(200)]
    expected = [(None, "invalid_reference") if n == 5 else (float(n % 3 == 0), "ok") for n in range(200)]
    assert server.verdicts("math", *items) == expected
    assert server.verdicts("math") == []


def test_the_service_describes_itself(server):
    assert server.http.get("/v1/verifiers").json()["verifiers"][:2] == ["math", "code"]
    assert {"/v1/verifiers/{name}/score", "/run_code"} <= set(server.http.get("/openapi.json").json()["paths"])
    unknown = server.http.post("/v1/verifiers/maths/score", json={"items": []})
    assert (unknown.status_code, "math, code" in unknown.text) == (404, True)


def test_a_malformed_request_names_the_field(server):
    reply = server.http.post("/v1/verifiers/math/score", json={"items": [{"response": "1"}, {"prompt": "?"}]})
    assert (reply.status_code, reply.json()["detail"]) == (422, "body.items.1.response: Field required")


def test_too_many_items_are_refused(server):
    assert len(server.score("format", *[{"response": ""}] * MAX_ITEMS)) == MAX_ITEMS
    reply = server.http.post("/v1/verifiers/format/score", json={"items": [{"response": ""}] * (MAX_ITEMS + 1)})
    assert (reply.status_code, str(MAX_ITEMS) in reply.text) == (413, True)


def test_a_large_body_is_refused_before_it_is_sent(server):
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port), timeout=30) as connection:
        connection.sendall(b"POST /run_code HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_large_body_of_unstated_length_is_refused(server):
    chunks = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert server.http.post("/v1/verifiers/math/score", content=chunks, headers=JSON).status_code == 413


@pytest.mark.parametrize("verifier", ["math", "code", "instructions", "format"])
def test_awkward_json_spoils_only_its_own_item(server, verifier):
    nested = "[" * 700 + "]" * 700
    body = '{"items": [{"response": "\\\\boxed{\\ud800\\u0000}", "reference": "1"}, {"response": "", "reference": %s}]}'
    reply = server.http.post(f"/v1/verifiers/{verifier}/score", content=body % nested, headers=JSON)
    first, second = reply.raise_for_status().json()["results"]
    # Since Python 3.12 an item this deep can be sent to a worker, and `format` does not read the reference.
    expected = "ok" if verifier == "format" and sys.version_info >= (3, 12) else "invalid_reference"
    assert (first["status"] != "error", second["status"]) == (True, expected)


def test_every_route_but_health_needs_the_token(serve):
    with serve("format", env={"REWARD_SERVER_TOKEN": "s3cret"}) as server:
        for path in ("/metrics", "/v1/verifiers", "/openapi.json"):
            assert server.http.get(path).status_code == 401
            assert server.http.get(path, headers={"Authorization": "Bearer s3cret"}).status_code == 200
        for wrong in (b"Bearer s3cre", b"Basic !", b"s3cret", b"Bearer \xff", b"Basic \xff"):
            assert server.http.get("/metrics", headers={"Authorization": wrong}).status_code == 401
        url = server.http.base_url.copy_with(username="any", password="s3cret", path="/compat/format/reward")
        assert httpx.post(url, json={"response": "x"}, trust_env=False).json() == 0.0
        assert server.http.post("/run_code", auth=("", "s3cret")).status_code == 404  # only beside `code`


def test_a_full_queue_answers_429_until_it_drains(serve, eventually, tmp_path):
    flag = tmp_path / "held"
    with serve("odd", "--max-queue", "2", options=["odd.timeout=60"]) as server, ThreadPoolExecutor() as clients:
        held = clients.submit(server.verdicts, "odd", {"response": "hold", "reference": str(flag)})
        assert eventually(flag.exists)
        refused = server.http.post("/v1/verifiers/odd/score", json={"items": [{"response": "a"}] * 2})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert server.verdicts("odd", {"response": "a"}) == [(1, "ok")]
        flag.unlink()
        assert held.result() == [(4, "ok")]
        assert server.verdicts("odd", *[{"response": "a"}] * 5) == [(1, "ok")] * 5
        assert 'reward_refused_requests_total{verifier="odd"} 1.0' in server.http.get("/metrics").text


def test_a_client_that_hangs_up_leaves_the_queue(serve, eventually):
    with serve("odd") as server:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/verifiers/odd/score", json={"items": [{"response": "sleep"}] * 100}, timeout=0.5)
        assert eventually(lambda: 'reward_pending_items{verifier="odd"} 0.0' in server.http.get("/metrics").text)


def test_work_that_outlasts_the_drain_gets_a_503_and_the_rest_its_verdict(serve, eventually, tmp_path, capfd):
    hasty = (sys.executable, "-c", "from reward_server import cli; cli.SHUTDOWN_SECONDS = 3; cli.main()")
    slow, quick = tmp_path / "slow", tmp_path / "quick"
    with serve("odd", options=["odd.timeout=60"], program=hasty) as server, ThreadPoolExecutor() as clients:
        outlasting = clients.submit(
            server.http.post, "/compat/odd/reward", json={"response": "hold", "label": str(slow)}
        )
        in_time = clients.submit(server.verdicts, "odd", {"response": "hold", "reference": str(quick)})
        assert eventually(lambda: slow.exists() and quick.exists())
        server.process.terminate()
        quick.unlink()
        assert in_time.result() == [(4, "ok")]
        assert (outlasting.result().status_code, outlasting.result().headers["Retry-After"]) == (503, "1")
        assert server.process.wait(30) == 0
    assert "Traceback" not in capfd.readouterr().err


def test_openrlhf_route(server):
    prompt = "<|im_start|>user\nSay \\boxed{3}<|im_end|>\n<|im_start|>assistant\n"
    queries = [prompt + "4<|im_end|>", prompt + "No.<|im_end|>\n<|endoftext|>", prompt[20:] + "No."]
    body = {"query": queries, "prompts": [prompt] * 3, "labels": [4, "3", "3"]}
    reply = server.http.post("/compat/math/get_reward", json=body).json()
    assert reply == {"rewards": [1, 0, 0], "scores": [1, 0, 0], "extra_logs": {"timeout": [0, 0, 0]}}
    assert server.http.post("/compat/math/get_reward", json={key: [] for key in body}).json()["rewards"] == []
    assert server.http.post("/compat/math/get_reward", json=body | {"labels": [4]}).status_code == 422
    assert server.http.post("/compat/odd/get_reward", json={"query": ["abc</s>"]}).json()["scores"] == [1]


@settings(derandomize=True, database=None)
@given(st.integers(0, 30), st.sampled_from(["", "<s>"]), st.sampled_from([" ", "", "  "]), st.text("ab 1.", min_size=1))
def test_the_response_is_found_after_an_altered_prompt(cut, start_token, space, response):
    prompt = "User: one\nAssistant: two\nUser: is it 3 ?\nAssistant:"
    query = start_token + prompt[cut:].replace(" ", space) + response + "</s>"
    assert response_in(query, prompt) == response.rstrip()


def test_slime_route(server):
    body = {"prompt": [{"role": "user", "content": "2+2?"}], "response": "\\boxed{4}<|im_end|>", "label": "4"}
    assert server.http.post("/compat/math/reward", json=body).text == "1.0"
    label = json.dumps({"asserts": ["assert f() == 1"]})
    assert server.http.post("/compat/code/reward", json={"response": "def f(): return 1", "label": label}).json() == 1


def test_other_trainers_get_a_status_in_place_of_a_null(server):
    assert server.http.post("/compat/math/reward", json={"response": "4", "label": None}).status_code == 422
    assert server.http.post("/compat/odd/get_reward", json={"query": ["raise"]}).status_code == 503


@pytest.mark.parametrize("examples", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(serve, tmp_path, examples):
    names = ["math", "code", "instructions", "format"]
    with serve(",".join(names), options=["code.timeout=1"]) as server:
        # Left to itself it would spend nearly every request on a verifier that does not exist.
        schema = server.http.get("/openapi.json").text.replace('"examples":["math"', '"enum":["math"')
        assert '"enum":["math"' in schema
        (tmp_path / "openapi.json").write_text(schema)
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--seed=0"]
        command += [f"--url={server.http.base_url}", f"--max-examples={examples}", "--phases=coverage,fuzzing"]
        command += ["--checks=not_a_server_error,response_schema_conformance", "--suppress-health-check=all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        assert 'status="error"' not in server.http.get("/metrics").text
