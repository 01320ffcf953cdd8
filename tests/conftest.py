import gc
import os
import signal

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and ranks share the cores
# A shell's background job ignores SIGINT, as would every process that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries make a million objects that never become garbage, and looking through them costs seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_runtest_setup(item):
    gc.collect()
    gc.freeze()  # each training run collects, and then looks only at what this test has made
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture, seed, **config)` is the folder of a small random model."""
    from tests.support.models import write_model

    folders = {}

    def folder(architecture="llama", seed=0, **config):
        key = repr((architecture, seed, config))
        if key not in folders:
            folders[key] = write_model(tmp_path_factory.mktemp(architecture), architecture, seed, **config)
        return folders[key]

    return folder


@pytest.fixture
def stalling(tiny, tmp_path):
    from tests.support.runs import REWARDS, live_settings, write_recipe

    rewards = [{"function": f"{REWARDS}:stalls_at_step_3"}, {"verifier": "math"}]
    settings = live_settings(tiny(), tmp_path, rewards=rewards)
    return settings, write_recipe(tmp_path / "recipe.yaml", settings)
