import shutil

import pytest

import rlhf
from tests.support.runs import ROOT, live_settings, merge, read_rows, train, write_rows


@pytest.mark.integration
def test_a_source_s_own_columns_cannot_change_at_a_resume(tiny, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w5", "answer": "1", "q": "w6", "a": "2"}] * 3)

    def settings(steps, **keys):
        sources = [path, {"path": path, **keys}]
        return merge(live_settings(tiny(), tmp_path), {"data": {"train": sources}, "train": {"steps": steps}})

    train(settings(1, answer_key="a"))
    for keys, words in (
        ({}, "data.train.1.answer_key was a, and is now answer"),
        ({"answer_key": "q"}, "data.train.1.answer_key was a, and is now q"),
        ({"answer_key": "a", "prompt_key": "q"}, "data.train.1.prompt_key was prompt, and is now q"),
        ({"answer_key": "a", "prompt_template": "{{ q }}"}, "other rows"),
    ):
        with pytest.raises(rlhf.InputError, match=words):
            train(settings(2, **keys))
    assert len(train(settings(2, answer_key="a", prompt_key="prompt"))) == 2  # the same column, now spelled out


def test_a_released_run_is_held_to_its_columns_too(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released/format-1", tmp_path / "copy"))

    def resume(key):
        source = f"data.train={{path: prompts.jsonl, prompt_key: {key}}}"
        return rlhf.train(rlhf.load_recipe("run/config.yaml", ["train.steps=3", source]))

    with pytest.raises(rlhf.InputError, match=r"data\.train\.prompt_key was prompt, and is now answer"):
        resume("answer")
    assert len(read_rows(resume("prompt") / "metrics.jsonl")) == 3
