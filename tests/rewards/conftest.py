import pytest

from tests.rewards.rig import Server


@pytest.fixture(scope="package")
def server():
    with Server() as running:
        yield running
