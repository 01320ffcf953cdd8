"""Rows that are vast, rows that a template fails on, and tokens that the model has no embedding for."""

import gzip
import shutil
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rlhf.chat import template as chat
from rlhf.chat.template import ChatFormat
from rlhf.cli import main
from rlhf.config.data import DataConfig
from rlhf.data import PromptStream, eval_sets
from rlhf.runtime.errors import InputError
from tests.support.mixes import same_format
from tests.support.prompts import next_prompts
from tests.support.runs import live_settings, merge, read_rows, train, write_recipe, write_rows

MB = 10**6
TEXTS = {
    "a.jsonl": ('{"prompt": "a", "answer": 1}\n{"prompt": "', '", "answer": 2}\n', "line 2"),
    "a.jsonl.gz": ('{"prompt": "a", "answer": 1}\n{"prompt": "', '", "answer": 2}\n', "line 2"),
    "a.json": (
        '[{"prompt":"a","answer":1},\n{"answer": 2, "prompt": [{"role": "user", "content": "',
        '"}]}]',
        "line 2",
    ),
    "a.csv": ("prompt,answer\na,1\n", ",2\n", "line 3"),
    "a.tsv": ('prompt\tanswer\na\t1\n"', '"\t2\n', "line 3"),
}
NAMES = [*TEXTS, "a.parquet", "saved"]


@pytest.fixture
def with_a_large_row(tmp_path):
    """A short row, and then one of so many megabytes."""

    def save(name, megabytes):
        path, piece = tmp_path / name, ("word" * 24 + ("wor\n" if name == "a.tsv" else "wor ")) * (MB // 100)
        if name in TEXTS:
            with gzip.open(path, "wt", 1) if name.endswith(".gz") else path.open("w") as file:
                file.writelines([TEXTS[name][0], *[piece] * megabytes, TEXTS[name][1]])
            return path
        table = pa.table({"prompt": ["a", piece * megabytes], "answer": [1, 2]})
        if name == "saved":
            datasets.Dataset(table, fingerprint="0").save_to_disk(path)
        else:
            pq.write_table(table, path)
        return path

    yield save
    shutil.rmtree(tmp_path)


@pytest.fixture
def tokenized(tokenizer, monkeypatch):
    """The length of each text that the tokenizer is given. Its memory follows that."""
    lengths, call = [], type(tokenizer).__call__

    def counted(self, text, **options):
        lengths.append(len(text))
        assert len(text) < MB
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counted)
    return lengths


@pytest.mark.parametrize("name", NAMES)
def test_a_row_of_200_mb_is_refused_with_its_place(name, with_a_large_row, stream, tokenized):
    path = with_a_large_row(name, 200)
    place = TEXTS[name][2] if name in TEXTS else "row 2"
    with pytest.raises(InputError, match=f"{name}, {place}: the row is over the limit of 64 MiB"):
        stream(path, max_prompt_tokens=64)


def test_a_text_file_is_not_read_far_past_the_limit(with_a_large_row, stream):
    path = with_a_large_row("a.jsonl", 200)
    tracemalloc.start()
    with pytest.raises(InputError, match="64 MiB"):
        stream(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * MB


@pytest.mark.parametrize("name", NAMES)
def test_a_row_of_10_mb_is_dropped_with_little_of_it_tokenized(name, with_a_large_row, stream, tokenizer, tokenized):
    path = with_a_large_row(name, 10)
    prompts = stream(path, max_prompt_tokens=64, shuffle=False)
    assert ([prompt.content for prompt in next_prompts(prompts, 50)], prompts.dropped) == (["a"] * 50, 49)
    config = DataConfig(eval=str(path), max_prompt_tokens=64)
    kept, dropped = eval_sets(config, same_format(ChatFormat(tokenizer, config)), True)["eval"]
    assert (len(kept), dropped) == (1, 1)
    assert 0 < sum(tokenized) < MB / 2


def test_a_large_cell_that_parquet_holds_once_is_not_copied_for_a_whole_batch(tmp_path, stream):
    cells = pa.DictionaryArray.from_arrays([0] * 40, ["a" * 2 * MB])
    pq.write_table(pa.table({"prompt": ["a"] * 40, "answer": cells}), tmp_path / "a.parquet", store_schema=False)
    tracemalloc.start()
    stream({"path": str(tmp_path / "a.parquet"), "limit": 1})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * MB


@pytest.fixture(scope="module")
def long_words():
    """Up to 64 characters a token, and spaces give none, so length says little of the count."""
    pieces = ["a" * 2**power for power in range(7)]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [(half, half) for half in pieces[:-1]]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 40_000), st.integers(0, 9000)), min_size=1, max_size=5), st.integers(-1500, 2))
def test_stopping_early_keeps_exactly_the_prompts_that_fit(long_words, runs, spare):
    text = "".join("a" * letters + " " * spaces for letters, spaces in runs)
    whole = long_words.encode(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat, "_FIRST_CHARS", 50)
        for limit in (max(len(whole) + spare, 1), len(whole)):
            tokens = ChatFormat(long_words, DataConfig()).encode(text, limit)
            assert tokens == whole if len(whole) <= limit else len(tokens) > limit


@pytest.mark.parametrize("depth", [300, 100_000])
@pytest.mark.parametrize("row", ['{"prompt": "a", "answer": %s}', '{"answer": 1, "prompt": "[{\\"role\\": %s}]"}'])
def test_a_deeply_nested_row_is_named(depth, row, write, stream):
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: "):
        stream(write("a.jsonl", row % ("[" * depth + "]" * depth)))


def numbered(count, bad):
    return [{"n": 0 if line in bad else line, "prompt": f"w5 {line}", "answer": 1} for line in range(1, count + 1)]


FAILING = {
    "prompt": ({"prompt_template": "{{ prompt }}{{ '' if 1 // n }}"}, "{{ messages[0].content }}"),
    "chat": ({}, "{{ raise_exception('no') if messages[0].content == 'w5 151' else messages[0].content }}"),
    "chat, as Python fails": ({}, "{{ messages[0].content }}{{ '' if 1 // (messages[0].content != 'w5 151') }}"),
    "no tokens": ({"prompt_template": "{{ prompt if n else '' }}"}, "{{ messages[0].content }}"),
}


@pytest.mark.parametrize(("keys", "template"), FAILING.values(), ids=FAILING)
def test_a_template_that_fails_on_row_151_skips_it(keys, template, make_tokenizer, write, caplog):
    path = write("a.jsonl", numbered(200, {151}))
    config = DataConfig(train=path, eval=path, shuffle=False, **keys)
    chat_format = ChatFormat(make_tokenizer(template), config)
    prompts = PromptStream(config, same_format(chat_format), 0, True)
    expected = [f"w5 {line}" for line in range(1, 201) if line != 151]
    assert [prompt.content for prompt in next_prompts(prompts, 398)] == expected * 2
    assert (prompts.failed, prompts.dropped) == (2, 0)
    [warning] = [message for message in caplog.messages if not message.endswith("environments only: 'n'.")]
    assert "a.jsonl, line 151: " in warning
    with pytest.raises(InputError, match="line 151: "):  # held-out rows are all made at start-up
        eval_sets(config, same_format(chat_format), True)


def test_a_template_that_fails_on_many_rows_is_refused_at_start_up(write, stream):
    path = write("a.jsonl", numbered(5000, range(4000, 5001)))
    with pytest.raises(InputError, match=r"line 4\d+: prompt_template failed.*\nA template fails on \d+ of the 200"):
        stream(path, prompt_template="{{ 1 // n }}")


@pytest.mark.integration
def test_a_run_goes_past_row_151_counts_it_and_resumes(tiny, tmp_path):
    data = {"train": write_rows(tmp_path / "rows.jsonl", numbered(200, {151})), "shuffle": False}
    sizes = {"prompts_per_step": 60, "samples_per_prompt": 2, "max_new_tokens": 2}
    run = live_settings(tiny(), tmp_path, data=data | FAILING["prompt"][0], rollout=sizes)
    train(merge(run, {"train": {"steps": 3}}))
    assert [row["num_template_errors"] for row in train(run)] == [0, 0, 1, 0]
    trained = [row["prompt"] for row in read_rows(tmp_path / "run/rollouts.jsonl")[::2]]
    assert trained == [f"w5 {line}" for line in (*range(1, 151), *range(152, 201), *range(1, 42))]


@pytest.fixture
def with_a_pad_token(tiny, tmp_path):
    """As when a token is added to a tokenizer, and the embedding is not resized."""
    folder = shutil.copytree(tiny(), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(['<"pad">'])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("place", ["train", "eval", "system_prompt"])
def test_a_token_past_the_embedding_exits_with_2_before_training(place, with_a_pad_token, tmp_path, capsys):
    rows = [{"prompt": "w5"}] * 2999 + [{"prompt": 'w5 <"pad">'}]
    value = '<"pad">' if place == "system_prompt" else write_rows(tmp_path / "rows.jsonl", rows)
    recipe = write_recipe(tmp_path / "recipe.yaml", live_settings(with_a_pad_token, tmp_path, data={place: value}))
    assert main(["train", recipe]) == 2
    message = capsys.readouterr().err
    assert """the token '<"pad">' has the id 41, and the model's embedding has only 41 rows""" in message
    assert place == "system_prompt" or "rows.jsonl, line 3000" in message
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_such_a_token_does_no_harm_outside_the_prompts(with_a_pad_token, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w5", "note": '<"pad">'}])
    assert len(train(live_settings(with_a_pad_token, tmp_path, data={"train": rows}, train={"steps": 1}))) == 1


def test_an_ordinary_token_past_the_embedding_is_named_in_a_row(tiny, write):
    config = DataConfig(train=write("a.jsonl", [{"prompt": "w29"}] * 150 + [{"prompt": "w30"}]))
    chat_format = ChatFormat(AutoTokenizer.from_pretrained(tiny()), config, vocabulary=30)
    with pytest.raises(InputError, match="line 151: the token 'w30' has the id 30"):
        PromptStream(config, same_format(chat_format), 0, False)
