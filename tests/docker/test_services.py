"""The reward services in real containers, operated as docs/guides/docker.md says."""

import json
import shutil
import socket
import threading
import uuid
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.docker.stack import ROOT, docker, free_ports
from tests.support.manual import blocks, file_name
from tests.support.scoring import eventually

pytestmark = pytest.mark.docker

RIGHT_ANSWERS = {
    "math": {"response": r"\boxed{\frac{1}{2}}", "reference": "0.5"},
    "code": {"response": "```python\nprint(input())\n```", "reference": {"inputs": ["a"], "outputs": ["a"]}},
    "instructions": {"response": "Hi", "reference": {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}},
    "format": {"response": "<think>a</think><answer>b</answer>"},
}


@pytest.fixture(scope="module")
def stack(compose_project):
    with compose_project() as stack:
        yield stack.up()


@pytest.mark.parametrize("service", RIGHT_ANSWERS)
def test_a_service_scores_needs_the_token_and_says_so(stack, service):
    assert stack.verdicts(service, RIGHT_ANSWERS[service]) == [(1, "ok")]
    assert stack.post(service, RIGHT_ANSWERS[service], token=None).status_code == 401
    assert f"serving {service} at http://0.0.0.0:8000; requests need the token" in stack.logs(service)
    assert stack.inspect(service)["HostConfig"]["LogConfig"]["Config"] == {"max-file": "3", "max-size": "10m"}


def test_the_four_services_run_from_one_image(stack):
    assert len({stack.inspect(service)["Image"] for service in RIGHT_ANSWERS}) == 1


@pytest.mark.parametrize("token", [None, ""])
def test_a_shell_without_the_token_leaves_the_services_closed(stack, token):
    before = set(stack.containers())
    refused = stack.compose("up", "--detach", check=False, REWARD_SERVER_TOKEN=token)
    assert refused.returncode and "REWARD_SERVER_TOKEN" in refused.stderr
    assert set(stack.containers()) == before
    assert stack.post("math", RIGHT_ANSWERS["math"], token=None).status_code == 401


def test_programs_and_their_tests_can_use_numpy_and_pandas(stack):
    with_numpy = "import numpy as np\ndef mean(xs): return float(np.mean(xs))"
    with_pandas = "import pandas as pd\ndef mean(xs): return float(pd.Series(xs).mean())"
    plain = {"asserts": ["assert mean([1, 2]) == 1.5"]}
    like_humaneval_plus = {
        "entry_point": "mean",
        "test": "import numpy as np\ndef check(candidate):\n    np.testing.assert_allclose(candidate([1, 2]), 1.5)\n",
    }
    items = [
        {"response": with_numpy, "reference": plain},
        {"response": with_pandas, "reference": plain},
        {"response": "def mean(xs): return sum(xs) / len(xs)", "reference": like_humaneval_plus},
        {"response": "def mean(xs): return sum(xs)", "reference": like_humaneval_plus},
    ]
    assert stack.verdicts("code", *items) == [(1, "ok"), (1, "ok"), (1, "ok"), (0, "ok")]


def test_the_images_user_has_a_name_under_any_id(stack):
    def printed(expression, *flags):
        program = f"import getpass, os, pwd; print({expression})"
        return docker("exec", *flags, stack.container("format"), "python", "-c", program).stdout.strip()

    assert printed("os.getuid(), pwd.getpwuid(os.getuid()).pw_name, getpass.getuser()") == "65532 reward reward"
    assert printed("getpass.getuser()", "--user=1000910000") == "reward"


def free_port_range(count):
    for first in free_ports(20):
        with ExitStack() as held:
            try:
                for port in range(first, first + count):
                    held.enter_context(socket.create_server(("127.0.0.1", port)))
            except OSError:
                continue
        return range(first, first + count)
    raise AssertionError("no free range of ports")


SPREAD = """
import asyncio, os, balancing, httpx

async def main():
    headers = {"Authorization": "Bearer " + os.environ["REWARD_SERVER_TOKEN"]}
    async with httpx.AsyncClient(transport=balancing.BalancingTransport(), headers=headers) as client:
        for _ in range(6):
            await client.post("http://format:8000/v1/verifiers/format/score", json={"items": [{"response": ""}]})

asyncio.run(main())
"""


def test_a_scaled_service_answers_on_each_port_and_shares_the_requests_to_its_name(compose_project):
    ports = free_port_range(3)
    with compose_project(FORMAT_PORT=f"{ports[0]}-{ports[-1]}") as stack:
        stack.up("--scale=format=3", "format")
        client = f"--volume={ROOT}/rlhf/rewards/balancing.py:/opt/client/balancing.py:ro"
        stack.compose("run", "--rm", client, "--workdir=/opt/client", "--entrypoint=python", "math", "-c", SPREAD)
        for port in ports:
            assert 'reward_items_total{status="ok",verifier="format"} 2.0' in stack.metrics(f"http://127.0.0.1:{port}")


class Grader(BaseHTTPRequestHandler):
    """Stands in for the judge's language model."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        choice = {"message": {"content": "Score: 7"}, "finish_reason": "stop"}
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    do_GET = do_POST


@contextmanager
def grader_on_the_host():
    """Yields the port of a grader that listens on Docker's bridge alone."""
    gateway = docker("network", "inspect", "bridge", "--format={{(index .IPAM.Config 0).Gateway}}").stdout.strip()
    with ThreadingHTTPServer((gateway, 0), Grader) as grader:
        threading.Thread(target=grader.serve_forever, daemon=True).start()
        yield grader.server_port
        grader.shutdown()


def test_the_judge_needs_its_variables_reaches_the_host_and_stops_with_the_rest(compose_project):
    with grader_on_the_host() as port, compose_project() as stack:
        url = f"http://host.docker.internal:{port}/v1"
        for given in ({}, {}, {"JUDGE_URL": url, "JUDGE_MODEL": ""}):  # the first try leaves containers behind
            refused = stack.compose("up", "--detach", "judge", check=False, **given)
            assert refused.returncode and "JUDGE_URL-and-JUDGE_MODEL-are-set" in refused.stderr.splitlines()[-1]
            assert stack.inspect("judge")["State"]["Status"] == "created"

        stack.compose("up", "--detach", "judge", JUDGE_URL=f"http://localhost:{port}/v1", JUDGE_MODEL="m")
        eventually(lambda: "the host is host.docker.internal" in stack.logs("judge"), 60)

        stack.variables |= {"JUDGE_URL": url, "JUDGE_MODEL": "m"}
        assert stack.up("judge").verdicts("judge", {"response": "Hi"}) == [(0.7, "ok")]
        stack.compose("down", with_files=False, REWARD_SERVER_TOKEN=None)
        assert not stack.containers()


def copy_of_the_repository(folder):
    """What the build and the manual's override file need, with the manual's own verifier in its root."""
    for name in ("docker", "requirements", "reward_server"):
        shutil.copytree(ROOT / name, folder / name)
    for name in (".dockerignore", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    verifiers = blocks(ROOT / "docs/reference/reward-server.md", "python")
    for text in verifiers + blocks(ROOT / "docs/guides/docker.md", "yaml"):
        if name := file_name(text):
            (folder / name).write_text(text)
            (folder / name).chmod(0o644)
    return folder


def test_the_manuals_own_verifier_runs_with_more_packages_and_edited_source(compose_project, reward_image, tmp_path):
    root, [port] = copy_of_the_repository(tmp_path), free_ports(1)
    (root / "brevity.yaml").write_text((root / "brevity.yaml").read_text().replace("8107", str(port)))
    (root / "reward_server/edited.py").write_text("")
    with (root / "brevity.py").open("a") as verifier:
        verifier.write("import sortedcontainers, reward_server.edited\n")
    image = f"rlhf-test-reward-server:{uuid.uuid4().hex[:8]}"
    variables = {"REWARD_IMAGE": image, "REWARD_PACKAGES": "sortedcontainers>=2 six", "BREVITY_PORT": str(port)}
    try:
        with compose_project(root / "brevity.yaml", root=root, **variables) as stack:
            stack.up("brevity")  # builds the missing image
            items = [{"response": response, "reference": "tea"} for response in ("tea, please", "coffee")]
            assert stack.verdicts("brevity", *items) == [(1, "ok"), (0, "ok")]
            assert stack.post("brevity", *items, token=None).status_code == 401
        assert pandas_installed_at(image) == pandas_installed_at(reward_image)
    finally:
        docker("rmi", image, check=False)


def pandas_installed_at(image):
    program = "import importlib.util, os; print(os.stat(importlib.util.find_spec('pandas').origin).st_mtime)"
    return float(docker("run", "--rm", "--network=none", image, "python", "-c", program).stdout)
