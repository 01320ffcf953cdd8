"""Whole runs on the local engine, which waits for each episode that it has begun."""

import pytest

from tests.support import trl_classes
from tests.support.openenv_servers import Echo, serving
from tests.support.runs import live_settings, read_rows, train, train_on_ranks


def on_server(model, folder, url):
    rollout = {"prompts_per_step": 2, "max_new_tokens": 4, "environment": {"openenv": url}}
    return live_settings(model, folder, "openenv", rewards=[], rollout=rollout, train={"steps": 2})


def rewards_of(run):
    return [row["reward"] for row in read_rows(run / "rollouts.jsonl")]


@pytest.mark.parametrize("sessions", [None, 3])
def test_a_server_with_fewer_sessions_than_a_batch_fails_no_episode(tiny, tmp_path, sessions):
    with serving(Echo, sessions) as served:
        train(on_server(tiny(), tmp_path, served.url))
        assert not served.open
    assert [reward is None for reward in rewards_of(tmp_path / "openenv")] == [False] * 16


@pytest.mark.slow
@pytest.mark.integration
def test_two_ranks_take_turns_at_one_session_and_hand_their_instances_to_reward_functions(tiny, tmp_path):
    counting = live_settings(
        tiny(),
        tmp_path,
        "trl",
        data={"shuffle": False},
        rewards=[{"function": f"{trl_classes.__file__}:targets"}],
        rollout={"environment": {"factory": f"{trl_classes.__file__}:Counter"}},
        train={"steps": 2},
    )
    with serving(Echo) as served:
        train_on_ranks(2, [on_server(tiny(), tmp_path, served.url), counting], tmp_path)
        assert not served.open
    assert [reward is None for reward in rewards_of(tmp_path / "openenv")] == [False] * 16
    assert rewards_of(tmp_path / "trl") == [10 * target or 1 for target in range(8) for _ in range(4)]
