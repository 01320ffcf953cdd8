import json
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.methods.rl.learner import RLLearner
from rlhf.runs import logs
from rlhf.runs.folder import RunFolder
from rlhf.runs.rollout_log import RolloutRow, encode_early, encode_rows
from tests.support.models import weights_of
from tests.support.runs import live_settings, read_rows, replay_settings, train, write_rows
from tests.support.samples import sample

NUMBERS = {"prompt_tokens", "response_tokens", "sampler_logprobs"}


def logging(tiny, folder, kept, steps=2):
    sections = {"log": {"rollouts": kept}, "rollout": {"prompts_per_step": 10}, "train": {"steps": steps}}
    return live_settings(tiny(), folder, kept, **sections)


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for kept in ("all", "text", "none"):
        train(logging(tiny, folder, kept))
    return folder


@pytest.mark.integration
def test_a_log_of_text_has_each_steps_first_eight_groups_without_their_numbers(runs):
    expected = [
        {key: row[key] for key in row.keys() - NUMBERS} | {"length": len(row["response_tokens"])}
        for row in read_rows(runs / "all/rollouts.jsonl")
        if row["group"] % 10 < 8
    ]
    assert len(expected) == 2 * 8 * 4
    assert read_rows(runs / "text/rollouts.jsonl") == expected


@pytest.mark.integration
def test_what_is_logged_changes_no_weight(runs):
    assert not (runs / "none/rollouts.jsonl").exists()
    assert all(weights_of(runs / kept / "model").equal(weights_of(runs / "all/model")) for kept in ("text", "none"))


def test_a_log_of_text_cannot_be_replayed_and_the_message_says_why(tiny, runs, tmp_path):
    with pytest.raises(rlhf.InputError, match=r"row 1: prompt_tokens.*log\.rollouts=all"):
        train(replay_settings(tiny(), runs / "text/rollouts.jsonl", tmp_path))


@pytest.mark.integration
def test_a_resumed_run_may_log_otherwise(tiny, tmp_path):
    for steps, kept in enumerate(("none", "all", "text"), 1):
        train(logging(tiny, tmp_path, kept, steps) | {"output_dir": str(tmp_path / "run")})
    assert [row["step"] for row in read_rows(tmp_path / "run/rollouts.jsonl")] == [2] * 40 + [3] * 32


@pytest.mark.parametrize("typed", ["none", "'none'"])
def test_none_is_typed_as_it_is_in_the_docs(typed):
    assert rlhf.load_recipe("quickstart", [f"log.rollouts={typed}"]).log.rollouts == "none"


def test_rollouts_are_written_while_the_step_trains(tiny, tmp_path, monkeypatch):
    """Each side waits for the other to begin, which would never happen if one came after the other."""
    both, append, learn = threading.Barrier(2, timeout=60), RunFolder.append, RLLearner.learn

    def appending(folder, log, rows):
        if log == "rollouts.jsonl":
            both.wait()
        append(folder, log, rows)

    monkeypatch.setattr(RunFolder, "append", appending)
    monkeypatch.setattr(RLLearner, "learn", lambda *arguments: [both.wait(), learn(*arguments)][1])
    train(logging(tiny, tmp_path, "all"))
    assert len(read_rows(tmp_path / "all/rollouts.jsonl")) == 80


@given(st.lists(st.floats(width=32), min_size=1, max_size=20), st.text(st.characters()))
def test_a_row_is_json_that_keeps_every_finite_logprob_and_any_text(logprobs, text):
    written = sample(length=len(logprobs), sampler_logprobs=logprobs, response=text + "\udc80")
    row = json.loads(next(encode_rows(1, [written], "data_source", with_tokens=True)))
    read = np.float32(row["sampler_logprobs"]).tolist()
    assert json.dumps(row["response"]) == json.dumps(written.response)
    assert [value for value in read if value == value] == [value for value in logprobs if abs(value) < float("inf")]


@pytest.mark.parametrize("with_tokens", [True, False])
def test_a_row_is_the_same_if_its_numbers_were_encoded_early_and_they_are_then_let_go(with_tokens):
    late, early = (sample(length=3, sampler_logprobs=[-0.5, -1.25, -3.0]) for _ in range(2))
    encode_early(early)
    first, second = encode_rows(1, [late, early], "data_source", with_tokens)
    assert first == second and early.encoded_tokens is None


def test_a_rows_tokens_are_written_as_every_release_has_written_them():
    written = sample(length=3, action_mask=[1, 0, 1], sampler_logprobs=[-0.1, float("-inf")])
    assert next(encode_rows(2, [written], "data_source", with_tokens=True)) == (
        b'{"step": 2, "group": 0, "reward": 0.0, "finish_reason": "stop", "prompt": "", "response": "", '
        b'"action_mask":[1,0,1],"sampler_logprobs":[-0.1,0.0,null],"prompt_tokens":[5,6],"response_tokens":[7,7,7]}'
    )


@pytest.mark.parametrize("mask", [[1, 0, 1], [1, 1, 1], [0, 0, 0]])
def test_any_column_comes_back_from_the_log_as_it_was(mask):
    count, written = sum(mask), sample(length=3, action_mask=mask, sampler_logprobs=[-0.5, -1.5, -2.5])
    columns = written.sequences[0].columns
    columns["experts"] = np.arange(count * 8, dtype=np.int16).reshape(count, 2, 4)[:, :, ::2]
    columns["reward"] = np.float32([0.1, np.nan, -3])[:count]  # also the name of a row's own field
    columns["kept"] = np.array([True, False, True])[:count]
    row = json.loads(next(encode_rows(1, [written], "data_source", with_tokens=True)))
    read = RolloutRow.model_validate(row).to_sample("row 1")
    assert read.sequences[0].columns.keys() == columns.keys() and not read.prompt.metadata
    for name, column in columns.items():
        np.testing.assert_array_equal(read.sequences[0].columns[name], column, strict=True)


@pytest.mark.parametrize(
    ("shape", "values", "words"),
    [([3], [1, 2, 3], "3 rows for 2 sampled tokens"), ([2], [1], "do not make"), ([2], [1, 300], "do not make")],
)
def test_a_replayed_column_that_does_not_fit_is_refused(tiny, tmp_path, shape, values, words):
    row = json.loads(next(encode_rows(1, [sample(length=2)], "data_source", with_tokens=True)))
    row["token_columns"] = {"own": {"dtype": "uint8", "shape": shape, "values": values}}
    with pytest.raises(rlhf.InputError, match=f"row 1: .*token_columns.own.*{words}"):
        train(replay_settings(tiny(), write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "run"))


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 90))), st.integers(0, 12), st.integers(0, 30))
def test_rewinding_keeps_exactly_the_whole_rows_up_to_the_step(tmp_path_factory, shape, step, torn):
    rows = [(at, json.dumps({"step": at, "response": '"step": 99' + "x" * size}) + "\n") for at, size in sorted(shape)]
    folder = RunFolder(tmp_path_factory.mktemp("rewound"))
    folder.config.touch()
    folder.note_written(folder.config)  # or the log would be the user's
    log = folder.path / "rollouts.jsonl"
    log.write_text("".join(line for _, line in rows) + '{"step": 1, "response": "cut short by a kill'[:torn])
    folder.rewind(step)
    assert log.read_text() == "".join(line for at, line in rows if step and at <= step)


def test_a_row_that_cannot_be_encoded_leaves_none_of_its_step(tmp_path):
    with pytest.raises(TypeError):
        RunFolder(tmp_path).append("rollouts.jsonl", (json.dumps(row).encode() for row in ({"step": 1}, {2})))
    assert (tmp_path / "rollouts.jsonl").read_text() == ""


def test_a_steps_rows_are_found_by_bisection_and_again_by_offset(tmp_path):
    rows = [{"step": step, "text": "x" * size} for step in (0, 1, 4, 10) for size in (0, 50, 7)]
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 11, "te')
    for step in range(13):
        lines = list(logs.read_step(path, step, dict))
        assert [line.row for line in lines] == [row for row in rows if row["step"] == step]
        assert all(logs.read_row_at(path, line.span.start, dict) == line.row for line in lines)


def test_an_evaluation_keeps_any_text_and_a_damaged_one_is_named(tmp_path):
    row = logs.EvaluationRow(step=3, fingerprint="abc", sets={"odd \udc80": {"greedy": {"accuracy": 0.5}}})
    assert list(json.loads(row.encode())) == ["step", "fingerprint", "sets"]
    RunFolder(tmp_path).append(logs.EVALUATIONS, [row.encode()])
    assert logs.read_evaluations(tmp_path) == [row]
    RunFolder(tmp_path).append(logs.EVALUATIONS, [b'{"step": 4}'])
    with pytest.raises(rlhf.InputError, match=r"eval\.jsonl, line 2 is damaged: it has no 'sets'"):
        logs.read_evaluations(tmp_path)
