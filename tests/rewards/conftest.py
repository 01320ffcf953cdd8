import pytest

from tests.support.scoring import Server


@pytest.fixture(scope="package")
def server():
    with Server() as running:
        yield running
