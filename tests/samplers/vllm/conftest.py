import pytest

from tests.support.vllm_servers import GLOO, PROCESSED, Proxy, real_server, write_model


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """A server takes long to start, so the tests that share these run on one worker."""
    for item in items:
        if item.get_closest_marker("vllm") and {"streaming", "adapting", "plain"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("vllm"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def streaming(model, tmp_path_factory):
    """The URL of a server with the gloo backend, which writes weights in place."""
    with real_server(model, tmp_path_factory.mktemp("streaming") / "log", *GLOO, *PROCESSED) as server:
        yield server.url


@pytest.fixture(scope="session")
def adapting(model, tmp_path_factory):
    """One that takes adapters too, and so reloads layer by layer."""
    flags = [*GLOO, *PROCESSED, "--enable-lora", "--max-lora-rank=8"]
    with real_server(model, tmp_path_factory.mktemp("adapting") / "log", *flags) as server:
        yield server.url


@pytest.fixture(scope="session")
def plain(model, tmp_path_factory):
    """One with no transfer backend, and raw logprobs. It has a tokenizer, and so the chat route too."""
    with real_server(model, tmp_path_factory.mktemp("plain") / "log", "--no-skip-tokenizer-init") as server:
        yield server.url


@pytest.fixture
def proxy():
    proxies = []

    def start(target):
        proxies.append(Proxy(target))
        return proxies[-1]

    yield start
    for started in proxies:
        started.shutdown()
        started.server_close()
