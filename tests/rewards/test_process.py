"""Rewards for turns, steps and tokens reach the tokens that earned them, the log, and a replay of the log."""

import json
import math
from contextlib import closing

import httpx
import numpy as np
import openai
import pytest

import rlhf
from rlhf.methods.rl.replay import RolloutFile
from rlhf.rewards.scorer import Scorer
from rlhf.runs.rollout_log import encode_early, encode_rows
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.user_code import passing
from rlhf.types import TOKEN_REWARDS
from tests.support import scoring
from tests.support.episodes import Stage, assistant, user
from tests.support.models import update_error, write_model
from tests.support.process_rewards import marks
from tests.support.runs import live_settings, read_rows, replay_settings, train, write_rows
from tests.support.samples import recipe
from tests.support.templates import TEMPLATES

END, USERS = "<|im_end|>", "tests.support.process_rewards"
SCRIPTED = {"environment": {"factory": f"{USERS}:Scripted"}}


def by_marks(solution_str, **_):
    return {"score": 0.5, "steps": marks(solution_str)}


def giving(value):
    return lambda solution_str, **_: value


def score(stage, samples, *rewards, **keys):
    """`rewards` are functions, or (function, its entry's other keys)."""
    entries = [each if isinstance(each, tuple) else (each, {}) for each in rewards]
    functions = {f"objects:f{index}": function for index, (function, _) in enumerate(entries)}
    listed = [{"function": name, **own} for name, (_, own) in zip(functions, entries, strict=True)]
    with passing(functions), Scorer(recipe(rewards=listed, **keys)) as scorer:
        return scorer.finish(samples, 1, stage.runner.chat)


def placed(stage, sample):
    """Return (the sampled text since the previous placed reward, the reward) for each token that has one."""
    found = []
    for segment in sample.segments:
        tokens, rewards, start = segment.response[segment.actions], segment.columns[TOKEN_REWARDS], 0
        assert rewards.dtype == np.float64 and len(rewards) == len(tokens)
        for index in np.flatnonzero(~np.isnan(rewards)):
            found.append((stage.text(tokens[start : index + 1]), rewards[index]))
            start = index + 1
    return found


def has_column(sample):
    return any(TOKEN_REWARDS in sequence.columns for sequence in sample.sequences)


def logged(samples, with_tokens=True):
    return [json.loads(line) for line in encode_rows(1, samples, "teacher", with_tokens)]


def replayed(path, rows, **algorithm):
    rollout = {"engine": "replay", "replay_path": write_rows(path, rows)}
    return RolloutFile(recipe(rollout=rollout, train={"steps": 1}, algorithm=algorithm), 10**6, 1).samples(1)


def episode(rewards, *turns, **keys):
    stage = Stage(rollout=SCRIPTED)
    return stage, stage.run(*(turn + END for turn in turns), reference=rewards, **keys)


def test_steps_land_on_the_token_that_completes_their_last_character_and_weights_apply():
    stage = Stage()
    sample = stage.run("中+😀-é" + END)
    after_emoji = giving({"steps": np.array([[3, 4.0], [2, 0.5]])})
    metrics = score(stage, [sample], (by_marks, {"weight": 2}), after_emoji, (giving(3), {"weight": -1}))
    assert placed(stage, sample) == [("中+", 2.5), ("😀", 4.0), ("-", -0.5), ("é" + END, 1 - 3)]
    assert sample.reward == 4.0 and list(sample.rewards.values()) == [1.25, 4.5, 3.0]
    assert metrics["reward/f0/mean"] == 1.25


@pytest.mark.parametrize(
    ("keys", "limit", "expected"),
    [
        ({"stop": ["-"]}, 99, [("a+", 1.0), ("b-", 0.25)]),  # the step and the score add up on the last token
        ({}, 6, [("a+", 1.0), ("b-", -0.25), ("\ufffd", 0.5)]),  # cut off within a character
    ],
)
def test_a_response_without_an_end_token(keys, limit, expected):
    stage = Stage(rollout=keys)
    sample = stage.run("a+b-中" + END, max_tokens=limit)
    score(stage, [sample], by_marks)
    assert placed(stage, sample) == expected


@pytest.mark.parametrize("value", [1.0, {"score": 1, "steps": []}, {"score": 1, "steps": 7, "tokens": None}])
def test_only_a_final_reward_gives_no_column_and_no_fields(value):
    stage = Stage()
    sample = stage.run("a+" + END)
    score(stage, [sample], giving(value), (by_marks, {"weight": 0}))
    assert sample.reward == 1 and not has_column(sample)
    assert not logged([sample])[0].keys() & {"token_rewards", "step_rewards", "turn_rewards"}


def test_an_empty_response_keeps_its_reward():
    stage = Stage()
    sample = stage.run(END)
    score(stage, [sample], giving({"score": 1, "steps": [[0, 2]], "tokens": [4]}))
    assert sample.reward == 7 and not has_column(sample)


def test_steps_do_not_decide_correctness_or_a_fallback_and_a_null_score_places_nothing():
    stage = Stage()
    sample = stage.run("a+b" + END)
    fallback = giving({"score": 0, "steps": [[1, 2]]}), {"fallback_for": "f0"}
    score(
        stage, [sample], giving({"score": 0, "steps": [[2, 5]]}), fallback, giving({"score": None, "steps": [[3, 9]]})
    )
    assert placed(stage, sample) == [("a", 2), ("+", 5), ("b" + END, 0)] and sample.correct is False
    sample = Stage().run("a+b" + END)
    score(stage, [sample], by_marks, giving(math.nan))
    assert sample.reward is None and not has_column(sample)


def test_scoring_again_replaces_the_column_and_evaluation_only_sums():
    stage = Stage()
    sample = stage.run("a+b" + END)
    answers = [{"steps": [[1, 2]]}, {"steps": [[2, 3]]}, {"steps": [[2, 4]]}]
    functions = {"objects:f": lambda solution_str, **_: answers.pop(0)}
    with passing(functions), Scorer(recipe(rewards=[{"function": "objects:f"}])) as scorer:
        scorer.finish([sample], 1, stage.runner.chat)
        scorer.finish([sample], 1, stage.runner.chat)
        assert placed(stage, sample) == [("a+", 3), ("b" + END, 0)]
        scorer.finish([sample], 1)
    assert sample.reward == 4 and not has_column(sample)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"tokens": [1, 2]}, "tokens has 2 entries for 3 sampled tokens"),
        ({"tokens": []}, "tokens has 0 entries for 3 sampled tokens"),
        ({"tokens": [1, math.nan, 2]}, r"tokens\[1\] is nan"),
        ({"tokens": [1, None, 2]}, r"tokens\[1\] is None"),
        ({"tokens": np.ones((3, 2))}, r"tokens\[0\] is \[1.0, 1.0\]"),
        ({"steps": [[3, 1]]}, r"steps\[0\] ends at 3, outside the response of 2 characters"),
        ({"steps": [[-1, 1]]}, "ends at -1, outside"),
        ({"steps": [[1.5, 1]]}, "1.5, which is not a character offset"),
        ({"steps": [[1, 1], [2, math.inf]]}, r"steps\[1\] has the reward inf"),
        ({"steps": [[1, "1"]]}, "has the reward '1'"),
        ({"steps": [0.5, 1.0]}, r"steps\[0\] is 0.5, not \[end, reward\]"),
        ({"steps": {1: 0.5}}, r"not a list of \[end, reward\]"),
    ],
)
def test_a_malformed_list_gets_one_line_that_names_the_reward_and_the_row(value, cause):
    stage = Stage()
    sample = stage.run("ab" + END, origin="a.jsonl, line 3")
    with pytest.raises(RunError, match=f"^the reward f0 gave bad process rewards for a.jsonl, line 3: .*{cause}.*\\Z"):
        score(stage, [sample], giving({"score": 1} | value))


def test_huge_rewards_are_refused_even_if_they_cancel():
    stage = Stage()
    with pytest.raises(RunError, match="process reward beyond"):
        score(stage, [stage.run("ab" + END)], giving({"steps": [[1, 1e30], [2, -1e30]]}))


def test_turns_count_in_a_whole_group_or_not_at_all():
    (stage, early), (_, late), (_, alone) = episode([0, 2, 1], *"abc"), episode([0, 3], *"de"), episode([0, 3], *"de")
    alone.group = 1
    score(stage, [early, late, alone], rollout=SCRIPTED)
    assert placed(stage, early) == [("a" + END, 0), ("b" + END, 2), ("c" + END, 1)]
    assert placed(stage, late) == [("d" + END, 0), ("e" + END, 3)]
    assert alone.reward == 3 and not has_column(alone)


@pytest.mark.integration
def test_an_openenv_servers_rewards_are_placed_on_their_turns():
    from tests.support.openenv_servers import Echo, serving  # slow to import

    with serving(Echo) as server:
        rollout = {"environment": {"openenv": server.url}}
        stage = Stage(rollout=rollout)
        sample = stage.run("hi" + END, "there" + END)
    score(stage, [sample], rollout=rollout)
    assert placed(stage, sample) == [("hi" + END, 2), ("there" + END, 5)]


def test_turns_steps_and_tokens_together_skip_the_replies(tmp_path):
    def per_token(completion_ids, action_masks):
        pairs = zip(completion_ids[0], action_masks[0], strict=True)
        return [{"tokens": [8.0 * (stage.text([token]) == "b") for token, is_sampled in pairs if is_sampled]}]

    stage, sample = episode([2, 4], "a+", "b-")
    encode_early(sample)
    score(stage, [sample], by_marks, per_token, rollout=SCRIPTED)
    assert placed(stage, sample) == [("a", 0), ("+", 1), (END, 2), ("b", 8), ("-", -0.25), (END, 4.5)]

    sample.reward -= 1  # as for an episode that escaped a penalty
    (row,), (text_row,) = logged([sample]), logged([sample], with_tokens=False)
    assert [reward is not None for reward in row["token_rewards"]] == list(map(bool, row["action_mask"]))
    assert [reward for reward in row["token_rewards"] if reward is not None] == [0, 1, 2, 8, -0.25, 3.5]
    assert "token_columns" not in row and "token_rewards" not in text_row
    for each in (row, text_row):
        assert (each["response"], each["reward"], each["turn_rewards"]) == ("a+\nb-", 14.25, [3, 11.25])
        assert each["step_rewards"] == [[1, 0], [2, 3], [4, 8], [5, 3.25]]
    assert logged(replayed(tmp_path / "rows.jsonl", [row]))[0].items() >= row.items()

    stage, sample = episode([2, 4], "a+", "b-")
    with pytest.raises(RunError, match=r"for 6 sampled tokens\. completion_ids also holds the replies"):
        score(stage, [sample], lambda completion_ids: [{"tokens": completion_ids[0]}], rollout=SCRIPTED)


def test_a_function_that_gets_messages_counts_in_their_contents():
    def add(a: int) -> str:
        """Add.

        Args:
            a: A number.
        """
        return "+-+"

    def by_contents(completions):
        text = "\n".join(message["content"] for message in completions[0] if message["role"] == "assistant")
        return [{"steps": [*marks(text), [text.index("\n") + 1, 7]]}]

    call = '\n<tool_call>\n{"name": "add", "arguments": {"a": -1}}\n</tool_call>'
    stage = Stage(objects={"objects:add": add}, rollout={"environment": {"tools": ["objects:add"]}})
    sample = stage.run(f"x+{call}{END}", "中-y" + END)
    score(stage, [sample], by_contents)
    assert placed(stage, sample) == [("x+", 1), (call + END, 7), ("中-", -0.25), ("y" + END, 0)]


def test_a_template_that_rewrites_the_history_gives_each_sequence_its_own_rewards():
    stage = Stage(TEMPLATES["qwen3"], rollout=SCRIPTED)
    sample = stage.run("<think>a+</think>b" + END, "<think>c-" + END, "d+" + END, reference=[2, 0, 4])
    score(stage, [sample], by_marks, rollout=SCRIPTED)
    assert len(sample.sequences) > 1
    expected = [("<think>a+", 1), ("</think>b" + END, 2), ("<think>c-", -0.25), (END, 0), ("d+", 1), (END, 4.5)]
    assert placed(stage, sample) == expected


@pytest.mark.integration
def test_an_agent_that_returns_to_its_first_sequence_ends_there(tmp_path):
    def agent(prompt, base_url):
        with closing(openai.OpenAI(base_url=base_url, api_key="none")) as client:
            for messages in ([user("1")], [user("2")], [user("1"), assistant("a+"), user("3")]):
                client.chat.completions.create(model="m", messages=messages)
        return 2

    rollout = {"environment": {"agent": "objects:agent"}}
    stage = Stage(objects={"objects:agent": agent}, rollout=rollout)
    sample = stage.run("a+" + END, "b-" + END, "c+" + END)
    score(stage, [sample], by_marks, rollout=rollout)
    expected = [("a+", 1), ("b-", -0.25), ("c+", 1), (END, 2.5)]
    assert len(sample.sequences) == 2 and placed(stage, sample) == expected
    assert placed(stage, replayed(tmp_path / "rows.jsonl", logged([sample]))[0]) == expected


@pytest.mark.integration
def test_a_users_verifier_counts_in_the_text_that_it_was_given():
    with Scorer(recipe(rewards=[{"verifier": f"steps={USERS}:verifier"}])) as scorer:
        opened = Stage(TEMPLATES["qwen2_5"] + "{% if add_generation_prompt %}<think>{% endif %}")
        cases = [
            (Stage(), [user("Hi"), assistant("So 中")], []),
            (Stage(), [user("Hi"), assistant("So +")], [("😀", 1)]),  # a step of the prefill goes on the first token
            (Stage(), "Hi <think>", []),  # the server puts the tag before the response
            (opened, "Hi", []),
        ]
        for stage, content, of_prefill in cases:
            sample = stage.run("😀+b-c" + END, content=content)
            scorer.finish([sample], 1, stage.runner.chat)
            rewards = sample.sequences[0].columns[TOKEN_REWARDS]
            first = 1 if of_prefill else np.nan
            np.testing.assert_array_equal(rewards, [first, *[np.nan] * 3, 1, np.nan, -0.25, np.nan, 0.5])
        assert sample.thinking_is_open
        for bad, cause in (({"steps": [[9, 1]]}, "ends at 9, outside"), ({"tokens": [1]}, "sees no tokens")):
            with pytest.raises(RunError, match=f"the reward steps gave bad process rewards .*{cause}"):
                scorer.finish([Stage().run("a" + END, reference=bad)], 1)
        assert scorer.judge("steps", [scoring.sample("a+")])[0].reward == 1.5


@pytest.mark.integration
def test_steps_from_any_service_are_checked():
    def reply(steps):
        return 200, json.dumps({"results": [{"reward": 1, "status": "ok", "steps": steps}]})

    replies = [reply([[1, 0.5]]), reply(None), reply([[3, 1]]), reply([[1, math.nan]])]
    with (
        scoring.Server() as server,
        scoring.Proxy(server, replies) as proxy,
        Scorer(scoring.recipe({"verifier": "echo", "url": proxy.url})) as scorer,
    ):
        assert [scoring.rewards(scorer, ["ab"]) for _ in range(2)] == [[1.5], [1]]
        for cause in ("outside the response of 2 characters", "has the reward nan"):
            with pytest.raises(RunError, match=f"the reward echo gave bad .*{cause}"):
                scoring.rewards(scorer, ["ab"])
        plain = httpx.post(
            f"{server.url}/v1/verifiers/echo/score", json={"items": [{"response": "1"}]}, trust_env=False
        )
        assert "steps" not in plain.json()["results"][0]


ROW = {"step": 1, "group": 0, "prompt_tokens": [5], "response_tokens": [6, 7, 8], "finish_reason": "stop", "reward": 3}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"token_rewards": [1, None, 2]}, [1, np.nan, 2]),
        ({"token_rewards": [1, math.nan, None]}, [1, np.nan, 2]),
        ({"token_rewards": [1, 0, 0], "action_mask": [1, 0, 1]}, [1, 2]),
    ],
)
def test_rows_written_by_hand(tmp_path, caplog, fields, expected):
    (sample,) = replayed(tmp_path / "rows.jsonl", [ROW | fields | {"max_new_tokens": 9}])
    np.testing.assert_array_equal(sample.sequences[0].columns[TOKEN_REWARDS], expected)
    assert not caplog.text and sample.prompt.max_new_tokens == logged([sample])[0]["max_new_tokens"] == 9


def test_rows_that_do_not_add_up_lack_the_field_or_are_unscored(tmp_path, caplog):
    rows = [ROW | {"episode": 0, "token_rewards": [1, None, None]}, ROW | {"episode": 0}]
    rows += [ROW | {"token_rewards": [1, None, 5]}, ROW | {"token_rewards": [1, None, 5], "reward": None}]
    joined, _, unscored = replayed(tmp_path / "rows.jsonl", rows)
    assert [row["token_rewards"] for row in logged([joined])] == [[1, None, None], [None, None, 2]]
    assert "row 3: its token_rewards add up to 6, and its reward is 3" in caplog.text and not has_column(unscored)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"token_rewards": [1, 2]}, "token_rewards has 2 entries for 3 response_tokens"),
        ({"token_rewards": [math.inf, 0, 0]}, r"token_rewards\[0\] is inf"),
        ({"token_rewards": [0, 1, 2], "action_mask": [1, 0, 1]}, "action_mask says that it was not sampled"),
        ({"step_rewards": [[1, 3]]}, "trains on token_rewards"),
    ],
)
def test_bad_rows_are_refused_at_the_start(tmp_path, fields, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        replayed(tmp_path / "rows.jsonl", [ROW | fields], credit="process")


@pytest.mark.integration
def test_a_run_saves_its_steps_before_a_bad_list_and_its_log_replays_to_the_same_weights(tmp_path):
    model = write_model(tmp_path / "model")
    shared = {"algorithm": {"credit": "process"}, "optimizer": {"name": "sgd", "lr": 0.1, "max_grad_norm": None}}
    rewards = [{"function": f"{USERS}:words", "options": {"bad_at": 3}}]
    live = live_settings(model, tmp_path, rewards=rewards, **shared)
    with pytest.raises(RunError, match=r"the reward words gave bad process rewards for .* entries for \d sampled"):
        train(live)
    folder = rlhf.train(rlhf.load_recipe(live | {"train": {"steps": 2}}))
    rows = read_rows(folder / "rollouts.jsonl")
    assert len(rows) == 32
    for row in (row for row in rows if len(row["response_tokens"]) > 1):
        expected = [token % 3 / 10 + (token >= 5) * token / 40 for token in row["response_tokens"]]
        assert row["token_rewards"] == pytest.approx([*expected[:-1], expected[-1] + 1])

    rollout = {"prompts_per_step": 4, "max_new_tokens": 6, "temperature": 1.0}
    errors = {}
    for credit in ("process", "outcome"):
        keys = shared | {"algorithm": {"credit": credit}, "rollout": rollout}
        train(replay_settings(model, folder / "rollouts.jsonl", tmp_path / credit, **keys))
        errors[credit] = update_error(model, folder / "model", tmp_path / credit / "model")
    assert errors["process"] < 1e-5 and errors["outcome"] > 0.1


@pytest.mark.integration
def test_a_policy_scores_with_the_sum_from_a_function_in_its_own_process(tmp_path):
    rewards = [{"function": f"{USERS}:halves", "process": True}]
    with rlhf.Policy(live_settings(write_model(tmp_path / "model"), tmp_path, rewards=rewards)) as policy:
        (group,) = policy.sample([{"prompt": "w5 w6", "answer": "1"}], n=4)
        lengths = [len(episode.sequences[0].response_tokens) for episode in group]
        assert policy.score(group) == [1 + 2 + 0.5 * length for length in lengths]
