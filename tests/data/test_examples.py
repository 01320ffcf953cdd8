"""Each published layout, in each kind of file, is the same prompt and completions."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

import rlhf
from rlhf.data.sources import TRAIN_SPLITS
from rlhf.methods.offline import open_table
from rlhf.trainer.recipe_models import open_policy
from tests.support.runs import write_rows


def chat(*texts, first=0):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts, first)]


def shared(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow([f"{name.title()} " for name in rows[0]])
        writer.writerows([json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows)


WRITERS = {
    "jsonl": write_rows,
    "json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "csv": write_csv,
    "parquet": lambda path, rows: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path),
}


@pytest.fixture
def table(tiny, tmp_path):
    def read(name, rows, kind="jsonl", **data):
        WRITERS[kind](path := tmp_path / f"rows.{kind}", rows)
        settings = {"model": {"name": str(tiny())}, "algorithm": {"name": name}, "data": {"train": str(path), **data}}
        recipe = rlhf.load_recipe(settings)
        return open_table(recipe.data.train[0], TRAIN_SPLITS, recipe, open_policy(recipe))

    return read


def marked(table, index=0):
    """Each completion's token ids, with the trained ones negative."""
    return [
        [
            *one.prompt.tolist(),
            *(-token if at in one.actions else token for at, token in enumerate(one.response.tolist())),
        ]
        for completion in table.draw(index).completions
        for one in completion
    ]


ONE_TURN, OTHER = [2, 5, 6, 1, 3, -7, -8, -1], [2, 5, 6, 1, 3, -7, -9, -1]
HH = "\n\nHuman: w5 w6\n\nAssistant:"
SFT = [
    ({"messages": chat("w5 w6", "w7 w8"), "prompt": "w5 w6", "prompt_id": "a"}, ONE_TURN),
    ({"messages": chat("w5", "w6", "w7", "w8")}, [2, 5, 1, 3, -6, -1, 2, 7, 1, 3, -8, -1]),
    ({"prompt": chat("w5", "w6", "w7"), "completion": chat("w8", first=1)}, [2, 5, 1, 3, 6, 1, 2, 7, 1, 3, -8, -1]),
    ({"prompt": "w5 w6", "completion": "w7 w8"}, ONE_TURN),
    ({"conversations": shared("w5 w6", "w7 w8"), "id": 3}, ONE_TURN),
    ({"instruction": "w5", "input": "w6", "output": "w7 w8", "text": "w9"}, ONE_TURN),
    ({"instruction": "w5 w6", "input": "", "output": "w7 w8"}, ONE_TURN),
    ({"instruction": "w5", "context": "w6", "response": "w7 w8"}, ONE_TURN),
    ({"prompt": "w5 w6", "completion": chat("w5 w6", "w7 w8"), "images": []}, ONE_TURN),
    ({"text": "w5 w6 w7"}, [5, -6, -7, -1]),
    ({"text": "w5 w6 <end>"}, [5, -6, -1]),
]
PAIRS = [
    {"prompt": "w5 w6", "chosen": "w7 w8", "rejected": "w7 w9"},
    {"prompt": chat("w5 w6"), "chosen": chat("w7 w8", first=1), "rejected": chat("w7 w9", first=1)},
    {"chosen": chat("w5 w6", "w7 w8"), "rejected": chat("w5 w6", "w7 w9")},
    {"prompt": "w5 w6", "chosen": chat("w5 w6", "w7 w8"), "rejected": chat("w5 w6", "w7 w9"), "score_chosen": 8.5},
    {"prompt": chat("w5 w6"), "chosen": chat("w5 w6", "w7 w8"), "rejected": chat("w5 w6", "w7 w9")},
    {"question": "w5 w6", "system": "", "chosen": "w7 w8", "rejected": "w7 w9"},
    {"chosen": f"{HH} w7 w8", "rejected": f"{HH} w7 w9"},
    {"prompt": HH, "chosen": " w7 w8", "rejected": " w7 w9"},
]


@pytest.mark.parametrize("kind", WRITERS)
def test_layouts(table, kind):
    for row, expected in SFT:
        assert marked(table("sft", [row], kind)) == [expected], row
    for row in PAIRS:
        assert marked(table("dpo", [row | {"margin": 0.5}], kind)) == [ONE_TURN, OTHER], row
        assert table("reward_model", [row | {"margin": 0.5}], kind).draw(0).margin == 0.5


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        (f"{HH} w7 w8", f"{HH} w7 w9", HH),
        ("w5 w6 w17", "w5 w6 w18", "w5 w6"),
        ("w5 w6 w7", "w5 w6\nw8", "w5 w6"),
        ("w5 w6 w7", "w5 w6", "w5"),
    ],
)
def test_an_implied_prompt_of_plain_text_never_ends_inside_a_word(table, chosen, rejected, prompt):
    assert table("dpo", [{"chosen": chosen, "rejected": rejected}], chat_template="none").row(0)["prompt"] == prompt


def test_own_columns_and_no_template(table):
    row = {"question": "w5 w6", "answer": " w7"}
    assert marked(table("sft", [row], prompt_key="question", answer_key="answer", chat_template="none")) == [
        [5, 6, -7, -1]
    ]
    assert marked(table("sft", [row], prompt_template="w9 {{ question }}", answer_key="answer"))[0][:3] == [2, 9, 5]


@pytest.mark.parametrize("keys", [{"answer_key": "summary"}, {"prompt_template": "w9 {{ text }}"}])
def test_a_named_column_is_never_passed_over_for_another_layout(table, keys):
    with pytest.raises(rlhf.InputError, match="there is no column"):
        table("sft", [{"text": "w5 w6", "sumary": "w7"}], **keys)


def test_tool_calls_are_the_same_from_openais_files_sharegpt_and_parquet(table, tmp_path):
    def row(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [*chat("w5"), {"role": "assistant", "content": None, "tool_calls": [call]}]}

    def calls(rows, kind="jsonl"):
        reader = table("sft", rows, kind, chat_template=str(template))
        return reader.row(0)["completions"][0][1]["tool_calls"]

    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content }} {{ m.tool_calls }} <end> {% endfor %}")
    expected = row({"a": 1})["messages"][1]["tool_calls"]
    assert calls([row('{"a": 1}')]) == calls([row({"a": 1}), row({"b": 2})], "parquet") == expected
    older = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"a": 1}'}}
    assert calls([{"messages": [*chat("w5"), older]}]) == expected
    assert calls([{"conversations": [*shared("w5"), {"from": "gpt", "value": "", "tool_calls": expected}]}]) == expected
    function_call = {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'}
    assert calls([{"conversations": [*shared("w5"), function_call]}]) == expected


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("sft", {"messages": chat("w5")}, "nothing to train"),
        ("sft", {"messages": chat("w5", " ")}, "nothing to train"),
        ("sft", {"prompt": "w5", "completion": ""}, "'completion' is empty"),
        ("sft", {"completion": "w5"}, "no column 'prompt'"),
        ("sft", {"question": "w5"}, "fit no layout"),
        ("sft", {"messages": "w5"}, "not JSON"),
        ("sft", {"conversations": [{"from": "narrator", "value": "w5"}]}, "'narrator' is not a role"),
        ("sft", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only text"),
        ("sft", {"image": "coco/1.jpg", "conversations": shared("w5", "w6")}, "only text"),
        ("dpo", {"prompt": "", "chosen": "w5 w6", "rejected": "w5 w7"}, "'prompt' is empty"),
        ("dpo", {"conversations": "[]", "chosen": "w5", "rejected": "w6"}, "should be a list of chat messages"),
        ("dpo", {"prompt": "w5", "chosen": "w6"}, "no column 'rejected'"),
        ("dpo", {"chosen": "w5", "rejected": "w6"}, "no common prompt"),
        ("dpo", {"chosen": chat("w5", "w6"), "rejected": chat("w5")}, "no common prompt"),
        ("reward_model", PAIRS[0] | {"margin": "0,5"}, "'margin' should be a number"),
    ],
)
def test_a_bad_row_is_named(table, name, row, message):
    with pytest.raises(rlhf.InputError, match=f"rows.jsonl, line 2: .*{message}"):
        table(name, [SFT[0][0] if name == "sft" else PAIRS[0], row])


def calling(**fields):
    return {"messages": [*chat("w5"), {"role": "assistant", "content": "w6", **fields}]}


NULLABLE = {"name": "f", "parameters": {"properties": {"a": {"default": None}}}}
FORMER_CALLS = [
    calling(tool_calls=[{"name": "f", "arguments": {"a": 1, "b": None}}], meta={"c": None}),
    calling(tool_calls=[{"id": "1", "function": {"name": "f", "arguments": '{"b": null}'}}]) | {"tools": [NULLABLE]},
    *(calling(tool_calls=[{"name": "f", name: {"a": 1}}]) for name in ("args", "parameters", "input")),
    calling(function_call={"name": "f"}, tool_calls=[{"name": "g"}]) | {"chat_template_kwargs": {"c": 1}},
    {"conversations": [*shared("w5"), {"from": "function_call", "value": '{"name": "f", "args": {"a": 1}}', "id": 1}]},
]
PADDED_CALLS = [calling(tool_calls=[{"name": "f", "arguments": {name: 1}}], meta={name: 1}) for name in "ab"]
QUIZ = [{"prompt": "w5", "system": "w6", "choices": ["w7", "w8"], "completion": 0}]
FORMER_TEMPLATE = "{{ tools }} {% for m in messages %}{{ m.content }} {{ m.tool_calls }} <end> {% endfor %}"


@pytest.mark.parametrize(
    ("rows", "kind", "data", "stored"),
    [
        (FORMER_CALLS, "jsonl", {}, "3dbdead4e66bda15"),
        (PADDED_CALLS, "parquet", {}, "23cb9486276246f6"),
        (QUIZ, "jsonl", {}, "c3c59fe8c25a4478"),
        (QUIZ, "jsonl", {"prompt_template": "{{ system }} {{ prompt }}"}, "38c44f884d42f074"),
    ],
)
def test_rows_still_give_the_fingerprint_of_an_older_checkpoint(table, tmp_path, rows, kind, data, stored):
    """`stored` was computed by the last release that wrote format 3."""
    (template := tmp_path / "chat.jinja").write_text(FORMER_TEMPLATE)
    read = table("sft", rows, kind, chat_template=str(template), **data)
    assert read.legacy_fingerprint()[:16] == stored != read.fingerprint[:16]


def test_a_rollout_log_gives_each_groups_best_and_worst(table):
    groups = {
        "a": [(0.5, "w6"), (1, "w7"), (2, "w8", "length"), (None, "w9"), (-1, "w10")],
        "all wrong": [(0, "w11"), (0, "w12")],
        "all right": [(0.7, "w13"), (0.7, "w14")],
    }
    rows = [
        {
            "step": step,
            "group": group,
            "prompt": "w5",
            "response": text,
            "reward": reward,
            "finish_reason": [*end, "stop"][0],
        }
        for step in (1, 2)
        for group, members in groups.items()
        for reward, text, *end in members
    ]

    def chosen(name, **data):
        reader = table(name, rows, **data)
        return [[turns[0]["content"] for turns in reader.row(index)["completions"]] for index in range(len(reader))]

    assert chosen("sft") == [["w7"], ["w13"]] * 2 and chosen("sft", min_reward=1) == [["w7"]] * 2
    assert chosen("dpo") == [["w7", "w10"]] * 2
    with pytest.raises(rlhf.InputError, match="no group has"):
        chosen("dpo", min_reward=5)
