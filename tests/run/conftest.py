import pytest

from tests.support.runs import REWARDS, live_settings, write_recipe


@pytest.fixture
def stalling(tiny, tmp_path):
    rewards = [{"function": f"{REWARDS}:stalls_at_step_3"}, {"verifier": "math"}]
    settings = live_settings(tiny(), tmp_path, rewards=rewards)
    return settings, write_recipe(tmp_path / "recipe.yaml", settings)
