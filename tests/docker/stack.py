"""Drives docker/compose.yaml as a user would, under a project name and on loopback ports of its own."""

import functools
import json
import os
import re
import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

ROOT = Path(__file__).parents[2]
BASE_IMAGE = "python:3.11-slim-bookworm"
OLDEST_COMPOSE = "2.26"
TOKEN = "the-tests-token"
PUBLISHED = ("math", "code", "instructions", "format", "reward-model", "judge")


def docker(*words, check=True, timeout=600):
    """Runs the Docker client, and returns the finished process with its output as text."""
    return finished(["docker", *words], check=check, timeout=timeout)


def finished(command, check=True, timeout=600, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def succeeds_within(seconds, *words):
    try:
        return docker(*words, check=False, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def is_too_old(version):
    """False for a version without a number, such as the "dev" of conda-forge's builds."""
    found = re.match(r"v?(\d+)\.(\d+)", version)
    return bool(found) and [*map(int, found.groups())] < [*map(int, OLDEST_COMPOSE.split("."))]


@functools.cache
def _find_compose():
    """The first Compose that is new enough. Some builds give no number, so this also asks for what 1.x lacks."""
    programs = [[shutil.which("docker-compose", path=folder)] for folder in os.get_exec_path()]
    programs.append([shutil.which("docker"), "compose"])
    for program in programs:
        if not program[0] or is_too_old(finished([*program, "version", "--short"], check=False).stdout):
            continue
        if "--all" in finished([*program, "ls", "--help"], check=False).stdout:
            return program
    return None


def compose_program():
    """The command of a Compose that reads the file. Skips the test if there is none."""
    return _find_compose() or pytest.skip(f"needs Docker Compose {OLDEST_COMPOSE} or later")


def require_engine():
    """Skips the test unless containers can be built and run here."""
    compose_program()
    if not shutil.which("docker") or not succeeds_within(30, "info"):
        pytest.skip("needs a running Docker engine")
    if not succeeds_within(30, "image", "inspect", BASE_IMAGE) and not succeeds_within(120, "pull", BASE_IMAGE):
        pytest.skip(f"{BASE_IMAGE} cannot be pulled, and there is no local image of that name")


@contextmanager
def moving_tag(tag):
    """Afterwards removes the image that had `tag`, if no name is left on it. Layers that others share stay."""
    previous = docker("images", "--quiet", "--no-trunc", tag).stdout.strip()
    yield
    if previous and docker("inspect", "--format={{len .RepoTags}}", previous, check=False).stdout.strip() == "0":
        docker("rmi", previous, check=False)  # a container may still use it


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def port_variable(service):
    return f"{service.upper().replace('-', '_')}_PORT"


class Stack:
    """One Compose project. `override` is an override file, or its content as a dict; `variables` are the shell's."""

    def __init__(self, folder, override=None, root=ROOT, **variables):
        self.project = f"rlhf-test-{uuid.uuid4().hex[:8]}"
        self.files = [root / "docker/compose.yaml"]
        if isinstance(override, dict):
            self.files.append(folder / f"{self.project}.yaml")
            self.files[-1].write_text(yaml.safe_dump(override))
        elif override:
            self.files.append(override)
        ports = dict(zip(map(port_variable, PUBLISHED), map(str, free_ports(len(PUBLISHED))), strict=True))
        self.variables = {"REWARD_SERVER_TOKEN": TOKEN} | ports | variables

    def compose(self, *words, check=True, timeout=600, with_files=True, **variables):
        """Runs Compose. A variable given as None is unset. The developer's own variables and .env are left out."""
        inherited = {name: value for name, value in os.environ.items() if name.startswith(("PATH", "HOME", "DOCKER_"))}
        given = {name: value for name, value in (self.variables | variables).items() if value is not None}
        files = [f"--file={file}" for file in self.files] if with_files else []
        command = [*compose_program(), f"--project-name={self.project}", f"--env-file={os.devnull}", *files, *words]
        return finished(command, check, timeout, env=inherited | given, cwd=ROOT)

    def up(self, *words):
        """Starts the services that `words` name, or the default ones, and waits until they are healthy."""
        done = self.compose("up", "--detach", "--wait", *words, check=False)
        assert done.returncode == 0, done.stderr + self.logs()
        return self

    def down(self):
        if containers := self.containers():  # Compose would leave those of an interrupted `run`
            docker("rm", "--force", *containers)
        self.compose("down", "--volumes", with_files=False)

    def logs(self, *services):
        return self.compose("logs", "--no-color", *services, with_files=False).stdout

    def containers(self, service=None):
        """The ids of the project's containers, running or not."""
        labels = [f"project={self.project}", *([f"service={service}"] if service else [])]
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        return docker("ps", "--all", "--quiet", *filters).stdout.split()

    def container(self, service):
        [only] = self.containers(service)
        return only

    def inspect(self, service):
        return json.loads(docker("inspect", self.container(service)).stdout)[0]

    def url(self, service):
        return f"http://127.0.0.1:{self.variables[port_variable(service)]}"

    def metrics(self, url):
        return httpx.get(f"{url}/metrics", auth=("", TOKEN), timeout=60, trust_env=False).raise_for_status().text

    def post(self, service, *items, verifier=None, token=TOKEN):
        route = f"{self.url(service)}/v1/verifiers/{verifier or service}/score"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.post(route, json={"items": items}, headers=headers, timeout=300, trust_env=False)

    def score(self, service, *items, verifier=None):
        return self.post(service, *items, verifier=verifier).raise_for_status().json()["results"]

    def verdicts(self, service, *items, verifier=None):
        return [(result["reward"], result["status"]) for result in self.score(service, *items, verifier=verifier)]
