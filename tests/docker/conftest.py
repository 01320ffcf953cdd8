"""Fixtures for tests in real containers. Such tests carry the marker `docker`."""

import uuid
from contextlib import contextmanager

import pytest

from tests.docker.stack import Stack, docker, moving_tag, require_engine

CACHE = "rlhf-test-reward-server:cache"


@pytest.fixture(scope="session")
def reward_image(tmp_path_factory):
    """The name of the reward image, built once by Compose. Its layers stay, as the next build's cache."""
    require_engine()
    name = f"rlhf-test-reward-server:{uuid.uuid4().hex[:8]}"
    Stack(tmp_path_factory.mktemp("build"), REWARD_IMAGE=name).compose("build", timeout=1800)
    yield name
    with moving_tag(CACHE):
        docker("tag", name, CACHE)
    docker("rmi", name)


@pytest.fixture(scope="session")
def compose_project(reward_image, tmp_path_factory):
    """`with compose_project(override, **variables) as stack: stack.up("code")`. Its containers are removed after."""

    @contextmanager
    def project(override=None, **variables):
        stack = Stack(tmp_path_factory.mktemp("compose"), override, **{"REWARD_IMAGE": reward_image} | variables)
        try:
            yield stack
        finally:
            stack.down()

    return project
