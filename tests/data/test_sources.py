import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc
from pathlib import Path
from unittest import mock

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig
from rlhf.data import eval_sets, formats
from rlhf.runtime.errors import InputError, RunError
from tests.support.mixes import same_format
from tests.support.prompts import next_prompts

EXPECTED = [("Café, or not?", "007"), ("Two\nlines", "1.50"), ("None", "0")]
CSV = 'prompt,answer\n"Café, or not?",007\n"Two\nlines",1.50\nNone,0\n'
ROWS = ['{"prompt": "Café, or not?", "answer": "007"}', r'{"prompt": "Two\nlines", "answer": 1.50}']
ROWS.append('{"prompt": "None", "answer": 0}')
JSONL = "\n".join(ROWS) + "\n"
SAME = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "gaps.jsonl": "\n \n" + "\n\n{}\n".join(ROWS),
    "joined.jsonl": "\n".join("\ufeff" + row for row in ROWS),
    "case.JSONL": JSONL.replace('"prompt"', '"Prompt "').replace('"answer"', '"ANSWER"', 1),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.jsonl": f"[{','.join(ROWS)}]",
    "array.json": "[\n" + ",\n".join(row.replace(', "', ',\n "') for row in ROWS) + "\n]\n",
    "lines.json": JSONL,
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": 'prompt;answer\nCafé, or not?;007\n"Two\nlines";1.50\nNone;0\n',
    "hint.csv": 'sep=;\nprompt;answer\nCafé, or not?;007\n"Two\nlines";1.50\nNone;0\n',
    "title.csv": "My questions, 2024\n,\n" + CSV,
    "gaps.csv": "\n" + CSV.replace("007\n", "007\n,\n\n  \n") + ",,\n",
    "case.csv": CSV.replace("prompt,answer", "PROMPT,Answer "),
    "spaces.csv": 'prompt, answer\n"Café, or not?", 007\n"Two\nlines", "1.50"\nNone, 0\n',
    "index.csv": ',prompt,answer,\n0,"Café, or not?",007,\n1,"Two\nlines",1.50,\n2,None,0,\n',
    "joined.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
    "tabs.tsv": 'prompt\tanswer\nCafé, or not?\t007\n"Two\nlines"\t1.50\nNone\t0',
}


@pytest.mark.parametrize("name", SAME)
def test_how_a_file_was_saved_changes_nothing(name, write, epoch):
    prompts = epoch(write(name, SAME[name]))
    assert [(prompt.content, str(prompt.reference)) for prompt in prompts] == EXPECTED
    assert all(prompt.metadata == {} for prompt in prompts)


GOOD = '{"prompt": "a", "answer": "1"}\n'
BROKEN = {
    "cut.jsonl": (GOOD * 2 + '{"prompt": "a", "ans\n' + GOOD, "line 3: this is not JSON"),
    "cut.json": ("[" + GOOD, "line 2: .*never closed"),
    "python.jsonl": (GOOD + "\n{'prompt': 'a'}", "line 3: .*double quotes"),
    "deep.jsonl": ("[" * 100_000, "line 1: this is not JSON"),
    "scalar.jsonl": (GOOD + '"a"', "line 2: a row should be an object"),
    "column.jsonl": ('{"question": "a"}', r"line 1: there is no column 'prompt'.*\['question'\].*data.prompt_key"),
    "column.csv": ("question;answer\na;1", r"line 2: there is no column 'prompt'.*\['question', 'answer'\]"),
    "answer.json": (f'[{GOOD}, {{"prompt": "b"}}]', "row 2: there is no column 'answer'.*data.answer_key"),
    "nan.jsonl": ('{"prompt": "a", "answer": NaN}', "line 1: 'answer' is empty"),
    "gap.csv": ('prompt,answer\n"a\nb",1\nc, \n', "line 4: 'answer' is empty"),
    "comma.csv": ("prompt,answer\na,1\nb, c,2\n", "line 3: the row has 3 cells and the header has 2"),
    "quote.csv": ('prompt,answer\n"a,1\nb,2\n', "line 2: .*must end with one"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", "line 1: two columns are called 'answer'"),
    "case.csv": ("prompt,Answer,ANSWER\na,1,2\n", "line 2: .*differ only in letter case"),
    "latin.csv": ("prompt,answer\ncafé,1\n".encode("cp1252"), "is not UTF-8.*caf"),
    "wide.jsonl": (GOOD.encode("utf-16"), "is not UTF-8"),
    "surrogate.jsonl": (GOOD + r'{"prompt": "\ud83d", "answer": 1}', "line 2: .*surrogate"),
    "object.jsonl": ('{"prompt": {"0": "a"}, "answer": 1}', "line 1: 'prompt' should be text or a list"),
    "speaker.jsonl": ('{"prompt": [{"speaker": "human"}], "answer": 1}', "line 1: a chat message needs a 'role'"),
    "answered.jsonl": ('{"prompt": [{"role": "assistant", "content": "a"}], "answer": 1}', "line 1: an assistant"),
    "images.jsonl": ('{"prompt": "a", "answer": 1, "images": ["a.png"]}', "line 1: .*only text"),
    "empty.csv": ("prompt,answer\n", "has no rows"),
    "pointer.parquet": ("version 1\nsize 9\n", "cannot be read as Parquet"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 9)[:-9], "cannot be read"),
    "sheet.xlsx": ("", "should end in one of .jsonl"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_row_and_cause(name, write, stream):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        stream(write(name, content))


def test_a_broken_line_is_not_called_too_large_because_much_follows_it(write, stream, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(formats, "_CHUNK_CHARS", 100)
    with pytest.raises(InputError, match=r"line 2: this is not JSON: Expecting ',' delimiter, near"):
        stream(write("a.jsonl", GOOD + '{"prompt": "a" "answer": 1}\n' + GOOD * 100))


def test_half_a_surrogate_pair_in_a_chat_cell_skips_only_its_row(write, stream, caplog):
    chat = json.dumps([{"role": "user", "content": "\ud83d"}])
    prompts = stream(write("a.jsonl", [{"prompt": chat, "answer": 1}, *row("a") * 20]), shuffle=False)
    assert (next_prompts(prompts, 1)[0].content, prompts.failed) == ("a", 1)
    assert "a.jsonl, line 1: " in caplog.text and "surrogate" in caplog.text


def test_what_may_be_a_decimal_comma_is_refused_as_an_answer_and_is_text_elsewhere(write, epoch):
    with pytest.raises(InputError, match=r"line 3: the answer '1,50' .*Write 1\.50, 150 or 1, 50"):
        epoch(write("a.csv", "prompt;answer\na;1.5\nb;1,50"))
    [prompt] = epoch(write("b.csv", "prompt;answer;price\n2,5;1, 2;1,50"))
    assert (prompt.content, prompt.reference, prompt.metadata) == ("2,5", "1, 2", {"price": "1,50"})


def test_numbers_and_strings_mix(write, epoch):
    text = "".join(f'{{"prompt": 7, "answer": {a}, "cost": 0.50}}\n' for a in ("72", "72.0", '"072"', "0", "1e3"))
    prompts = epoch(write("a.jsonl", text))
    assert [repr(prompt.reference) for prompt in prompts] == ["72", "72.0", "'072'", "0", "'1e3'"]
    assert (prompts[0].content, prompts[0].metadata) == ("7", {"cost": 0.5})


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r"), max_size=12).map("x{}".format)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5), st.sampled_from(",;\t|"), st.integers(1, 40))
def test_any_text_survives_any_format_and_chunk_size(tmp_path_factory, epoch, pairs, delimiter, chunk):
    folder, table = tmp_path_factory.mktemp("any"), io.StringIO()
    rows = [{"prompt": prompt, "answer": answer, "n": [-1.5e-9, None, False]} for prompt, answer in pairs]
    csv.writer(table, delimiter=delimiter).writerows([("prompt", "answer"), *pairs])
    files = {
        "a.csv": table.getvalue(),
        "a.json": json.dumps(rows, indent=1),
        "a.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    }
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
        with mock.patch.object(formats, "_CHUNK_CHARS", chunk):
            assert [(prompt.content, prompt.reference) for prompt in epoch(folder / name)] == pairs


def test_verl_parquet_needs_no_settings_and_gives_the_tokens_of_jsonl(tmp_path, write, epoch):
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"{index} + 1?", **extra}],
            "reward_model": {"style": "rule", "ground_truth": str(index + 1)},
            "extra_info": {"index": index},
        }
        for index, extra in enumerate([{}, {"name": "Ann"}])
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    prompts = epoch(tmp_path / "a.parquet")
    assert [prompt.token_ids.tolist() for prompt in prompts] == [
        prompt.token_ids.tolist() for prompt in epoch(write("a.jsonl", rows))
    ]
    assert [prompt.reference for prompt in prompts] == ["1", "2"]
    assert prompts[1].origin.endswith("a.parquet, row 2")
    assert prompts[1].metadata == {
        "data_source": "openai/gsm8k",
        "reward_model": {"style": "rule"},
        "extra_info": {"index": 1},
    }


def test_parquet_types_become_plain_json(tmp_path, epoch):
    columns = {
        "prompt": ["a"],
        "answer": [decimal.Decimal("1.50")],
        "narrow": pa.array([0.1], "float32"),
        "day": [datetime.date(2024, 2, 1)],
        "raw": [b"\xff"],
        "gap": [float("nan")],
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    [prompt] = epoch(tmp_path / "a.parquet")
    assert prompt.reference == "1.50"
    assert prompt.metadata == {"narrow": 0.1, "day": "2024-02-01", "raw": "_w==", "gap": None, "map": {"k": 1}}


def row(text):
    return [{"prompt": text, "answer": "1"}]


def test_a_folder_is_its_files_in_order(tmp_path, write, epoch):
    write("b/contest.csv", "prompt,answer\nsecond,1")
    write("a.jsonl", row("first"))
    write("README.md", "no data")
    write(".ipynb_checkpoints/a.jsonl", row("hidden"))
    assert [(p.content, p.origin) for p in epoch(tmp_path)] == [
        ("first", f"{tmp_path}/a.jsonl, line 1"),
        ("second", f"{tmp_path}/b/contest.csv, line 2"),
    ]


@pytest.mark.parametrize("kind", ["files", "saved", "hub"])
def test_splits_are_never_mixed(kind, tmp_path, write, epoch, tokenizer, monkeypatch):
    for split in ("train", "test"):
        write(f"files/data/{split}-00000.jsonl", row(split))
    source = str(tmp_path / kind)
    if kind == "saved":
        splits = {split: datasets.Dataset.from_list(row(split)) for split in ("train", "test")}
        datasets.DatasetDict(splits).save_to_disk(source)
    if kind == "hub":  # the real loader, on a copy of the repository
        load, source = datasets.load_dataset, "someone/sums"
        monkeypatch.setattr(datasets, "load_dataset", lambda *_: load(f"{tmp_path}/files", cache_dir=f"{tmp_path}/c"))
    config = DataConfig(eval=source)
    assert [p.content for p in eval_sets(config, same_format(ChatFormat(tokenizer, config)), True)["eval"][0]] == [
        "test"
    ]
    assert [p.content for p in epoch(source)] == ["train"]
    assert [p.content for p in epoch({"path": source, "split": "test"})] == ["test"]
    with pytest.raises(InputError, match=r"no split 'dev'\. It has train, test"):
        epoch({"path": source, "split": "dev"})


def test_a_folder_where_only_some_files_name_a_split_is_ambiguous(tmp_path, write, stream):
    write("problems.jsonl", row("a"))
    write("test.jsonl", row("b"))
    with pytest.raises(InputError, match=r"split 'test', and others of no split, such as problems\.jsonl"):
        stream(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
        ("train_test_split/train/0.jsonl", "train_test_split/test/0.jsonl"),
        ("dev/train-00-of-01.jsonl", "dev/test.jsonl"),
        ("train/sums_train.jsonl", "eval/sums_test.jsonl"),
    ],
)
def test_the_nearest_name_gives_a_file_its_split(names, tmp_path, write, epoch):
    for name, split in zip(names, ("train", "test"), strict=True):
        write(name, row(split))
    assert [p.content for p in epoch(tmp_path)] == ["train"]
    assert [p.content for p in epoch({"path": str(tmp_path), "split": "test"})] == ["test"]


@pytest.mark.parametrize("name", ["train_val.jsonl", "train_val/a.jsonl", "val/train_times.jsonl"])
def test_a_file_of_two_splits_is_named(name, tmp_path, write, epoch):
    for each in (name, "train.jsonl", "test.jsonl"):
        write(each, row(each))
    for source in (tmp_path, {"path": str(tmp_path), "split": "train"}):
        with pytest.raises(InputError, match=f"{name} may belong to the split 'train' or 'val'"):
            epoch(source)
    assert [p.content for p in epoch({"path": str(tmp_path), "split": "test"})] == ["test.jsonl"]


def test_a_row_may_leave_off_only_cells_that_are_not_in_use(write, epoch):
    with pytest.raises(InputError, match="line 2: the row ends before its 'Answer' cell"):
        epoch(write("a.csv", "prompt,Answer\nTwo\nlines,1\n"), require_reference=False)
    path = write("b.csv", "prompt,answer,solution,note\na,1\nb,\n")
    prompts = epoch(path, require_reference=False, answer_key="answer|solution")
    assert [(p.reference, p.metadata["note"]) for p in prompts] == [("1", None), (None, None)]


@pytest.mark.parametrize(("outer", "inner", "key"), [("reward_model", "ground_truth", "answer"), ("a", "b", "a.b")])
def test_a_nested_answer_keeps_its_spelling(outer, inner, key, write, epoch):
    path = write("a.jsonl", f'{{"prompt": "a", "{outer}": {{"{inner}": 1.50}}}}')
    assert epoch(path, answer_key=key)[0].reference == "1.50"


def test_a_full_disk_is_named(write, stream, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(RunError, match="Set TMPDIR"):
        stream(write("a.jsonl", row("a")))


def test_a_mistyped_file_is_not_sought_on_the_hub(stream, monkeypatch):
    monkeypatch.delattr(datasets, "load_dataset")
    with pytest.raises(InputError, match=r"there is no file or folder /.*sums/train\.jsonl"):
        stream("sums/train.jsonl")


def test_rows_do_not_stay_in_memory(write, stream):
    path = write("a.json", json.dumps(row("a" * 2000) * 10_000))
    tracemalloc.start()
    prompts = stream(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 2**20 and next_prompts(prompts, 1)[0].content == "a" * 2000
