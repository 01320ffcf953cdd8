import json
from pathlib import Path

import pytest

import rlhf
from tests.support.models import weights_of
from tests.support.runs import make_rollouts, read_rows, replay_settings, train, write_rows


def edited(**fields):
    rows = make_rollouts()
    rows[2] = {key: value for key, value in (rows[2] | fields).items() if value != "absent"}
    return rows


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (edited(reward="absent"), "row 3: reward"),
        (edited(reward="high"), "row 3: reward"),
        (edited(finish_reason="abort"), "row 3: finish_reason"),
        (edited(prompt_tokens=[]), "row 3: prompt_tokens"),
        (edited(response_tokens=[5, 999]), "row 3: token 999"),
        (edited(prompt_tokens=[5, 41]), "row 3: token 41 is outside the model's 41 token ids"),
        (edited(prompt_tokens=[-1]), "row 3: prompt_tokens"),
        (edited(response_tokens=[5], action_mask=[1, 1]), "action_mask has 2 entries"),
        (make_rollouts(steps=1), "no rows of step 2"),
    ],
)
def test_a_bad_file_is_named_with_its_row(tiny, tmp_path, rows, words):
    with pytest.raises(rlhf.InputError, match=words):
        train(replay_settings(tiny(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"))


@pytest.mark.parametrize(
    ("mark", "count", "words"), [("a", 200_000_000, "over the limit of 64 MiB"), ("[", 100_000, "not one JSON object")]
)
def test_a_vast_or_deep_row_is_refused(tiny, tmp_path, mark, count, words):
    path = write_rows(tmp_path / "rows.jsonl", make_rollouts())
    with Path(path).open("a") as file:
        file.write('{"prompt": ' + mark * count)
    with pytest.raises(rlhf.InputError, match=f"row 41: .*{words}"):
        train(replay_settings(tiny(), path, tmp_path / "run"))
    Path(path).unlink()


def test_a_file_as_an_editor_saves_it_and_a_nan_reward(tiny, tmp_path):
    rows = make_rollouts()
    train(replay_settings(tiny(), write_rows(tmp_path / "clean.jsonl", rows), tmp_path / "clean"))
    mixed = [row | {"reward": float("nan")} if row["reward"] is None else row for row in rows[20:] + rows[:20]]
    (tmp_path / "saved.jsonl").write_bytes("\r\n\r\n".join(map(json.dumps, mixed)).encode("utf-8-sig"))
    train(replay_settings(tiny(), tmp_path / "saved.jsonl", tmp_path / "saved"))
    assert weights_of(tmp_path / "clean/model").equal(weights_of(tmp_path / "saved/model"))
    assert read_rows(tmp_path / "clean/rollouts.jsonl") == read_rows(tmp_path / "saved/rollouts.jsonl")


def test_a_row_with_no_teacher_is_refused_before_training(tiny, tmp_path):
    rows = [row | {"data_source": "near"} for row in make_rollouts()]
    rows[-1]["data_source"] = "elsewhere"
    algorithm = {"name": "opd", "teachers": {"near": str(tiny()), "far": str(tiny(seed=1))}}
    with pytest.raises(rlhf.InputError, match="row 40: data_source is 'elsewhere'"):
        train(replay_settings(tiny(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", algorithm=algorithm))
    assert not (tmp_path / "run/metrics.jsonl").exists()
