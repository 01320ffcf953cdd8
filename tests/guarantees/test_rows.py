"""What a row says is used, or the run names what it ignores. And held-out rows are what they claim to be."""

import csv
import json
import re

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.commands import run_command
from tests.support.models import write_model
from tests.support.runs import merge, read_rows, write_recipe, write_rows

# It knows no `developer`, and leaves out a role that it does not know, as most templates do.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if mood is defined %}(mood {{ mood }}){% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
METHODS = ("grpo", "sft", "dpo", "reward_model")


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(**arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


def row_for(method, prompt, **columns):
    ends = {"grpo": {}, "sft": {"completion": "yes"}}.get(method, {"chosen": "yes", "rejected": "no"})
    return {"prompt": prompt, **ends, **columns}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([name.title() for name in rows[0]])
        writer.writerows([json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows)


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


WRITERS = {"jsonl": write_rows, "csv": write_csv, "parquet": write_parquet}


def trained(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One token a byte, so that what is shown is the text."""
    pieces = ["<unk>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    folder = write_model(tmp_path_factory.mktemp("bytes"), words=pieces)
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


@pytest.fixture
def run(model, tmp_path, caplog):
    """Runs a command on rows, and returns its status and all that it said."""

    def run(command, method, rows, kind="jsonl", **sections):
        WRITERS[kind](path := tmp_path / f"rows.{kind}", rows)
        recipe = {
            "output_dir": str(tmp_path / "run"),
            "model": {"name": str(model[0]), "dtype": "float32"},
            "algorithm": {"name": method},
            "data": {"eval" if command == "eval" else "train": str(path)},
            "train": {"steps": 1},
        }
        if method == "grpo":
            rollout = {"engine": "local", "prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 2}
            (tmp_path / "reward.py").write_text(REWARD)
            recipe |= {"rollout": rollout, "rewards": [{"function": f"{tmp_path}/reward.py:record"}]}
        name, *options = command.split()
        caplog.clear()
        status, output = run_command(name, write_recipe(tmp_path / "recipe.yaml", merge(recipe, sections)), *options)
        return status, output + "\n".join(message for message in caplog.messages if message not in output)

    return run


REWARD = """
import json, pathlib
def record(prompts, completions, system=None, **_):
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps([prompts, system]))
    return [float(index % 2) for index in range(len(prompts))]
"""


@pytest.fixture
def show(run):
    def show(method, rows, kind="jsonl", **sections):
        status, output = run("check --show 99", method, rows, kind, **sections)
        assert status == 0, output
        return output

    return show


@pytest.fixture
def refusal(run):
    def refusal(method, rows, kind="jsonl", **sections):
        status, output = run("check --show 99", method, rows, kind, **sections)
        assert status == 2, output
        return output

    return refusal


@pytest.fixture
def template(tmp_path):
    def template(text):
        (tmp_path / "chat.jinja").write_text(text)
        return {"chat_template": str(tmp_path / "chat.jinja")}

    return template


def two_turns(**fields):
    return {"messages": [user("a"), assistant("bad", **fields), user("b"), assistant("good")]}


FLAGS = {False: [0, 0.0, False, "0", "0.0", "false", "False", " no"], True: [1, 1.0, True, "1", "true", "Yes"]}
SENSES = dict.fromkeys(("weight", "loss_mask", "loss", "train", "trainable", "step_loss_mask", "Loss Mask"), True)
SENSES |= dict.fromkeys(("masked", "ignore"), False)


def test_every_spelling_of_a_mask_is_obeyed(show):
    cases = [(name, flag, value) for name in SENSES for flag, values in FLAGS.items() for value in values]
    for some in (cases[:70], cases[70:]):
        shown = show("sft", [two_turns(**{name: value}) for name, _, value in some])
        assert "not used" not in shown
        for (name, flag, value), text in zip(some, shown.split("--- ")[1:], strict=True):
            assert trained(text) == ["bad<end>"] * (flag == SENSES[name]) + ["good<end>"], (name, value)


def test_a_mask_is_obeyed_in_pairs_in_sharegpt_and_when_all_tokens_are_trained(show):
    sides = {side: [assistant("bad", loss=False), user("b"), assistant(side)] for side in ("chosen", "rejected")}
    assert trained(show("dpo", [{"prompt": "a", **sides}])) == ["chosen<end>", "rejected<end>"]
    turns = [("system", "s"), ("human", "a"), ("function_call", '{"name": "f"}'), ("observation", "b"), ("gpt", "good")]
    shared = [{"from": role, "value": text} for role, text in turns]
    shared[2]["loss"] = False
    shown = show("sft", [{"conversations": shared}], "parquet")
    assert trained(shown) == ["good<end>"] and "system:s<end>" in shown
    everything = show("sft", [two_turns(loss_mask=0)], algorithm={"train_on": "all"})
    assert trained(everything) == ["ser:a<end>", "user:b<end>assistant:good<end>"]


@pytest.mark.parametrize(
    "fields", [{"mask": 1}, {"mask": False}, {"weight": 0.5}, {"loss_mask": [0, 1]}, {"weight": 1, "loss": False}]
)
def test_an_unclear_mask_is_refused(refusal, fields):
    said = refusal("sft", [two_turns(), two_turns(**fields)])
    assert "line 2" in said and next(iter(fields)) in said and "'weight': 0" in said


@pytest.mark.parametrize(
    "columns",
    [
        {"label": False},
        {"kto_tag": 0},
        {"weight": 0},
        {"loss_mask": [0, 0, 0, 1]},
        {"mask": "[1, 1, 1, 0]"},
        {"ignore": True},
    ],
)
def test_a_row_that_is_marked_as_bad_is_refused(refusal, columns):
    said = refusal("sft", [two_turns() | {"label": True}, two_turns() | columns])
    assert "line 2" in said and repr(next(iter(columns))) in said


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_columns_that_only_look_like_masks_or_media_are_named(show, method):
    others = [
        *({"label": label} for label in (0, "no")),
        *({"mask": mask} for mask in ("[MASK]", [{"start": 0}], [0, 1, 1])),
        {"train": [{"input": 1}], "masked": True},
        {"video": "How to fold a crane", "audio": {"path": None, "bytes": None}, "image": None, "images": [None]},
        {"video_url": "https://example.org/1", "profile_image": "a.png", "file_name": "scan.png"},
        {"docker_image": {"name": "python"}},
    ]
    shown = show(method, [row_for(method, "a") | columns for columns in others])
    assert all(repr(name) in shown for columns in others for name in columns.keys() - {"image"})


def test_a_label_that_the_answer_gives_a_transcript_and_a_split_flag_are_only_named(show, tmp_path):
    rows = [{"prompt": "a", "completion": "No, it is not.", "label": False}, {"text": "hello", "audio": "a.wav"}]
    assert "columns not used: 'label', 'audio'" in show("sft", rows)
    held_out = {"train": [], "eval": str(tmp_path / "rows.jsonl")}
    assert "columns not used: 'train'" in show("sft", [row_for("sft", "a", train=False)], data=held_out)


def test_rl_passes_on_a_system_that_is_no_text_and_a_sender(show):
    shown = show("grpo", [{"prompt": [user("a", **{"from": "Ann"})], "system": ["x + y = 1"]}])
    assert "only: 'system'" in shown and "'from' (user)" in shown and "\nuser:a<end>" in shown


def test_notes_on_an_assistants_message_are_no_calls(show):
    notes = [{"action": "greet"}, {"recall": "high"}, {"function_calls": "[]"}, {"function_call_id": "1"}]
    rows = [two_turns(**fields) for fields in notes]
    rows.append({"messages": [user("a"), assistant("", language="English"), user("b"), assistant("c")]})
    assert "'action' (assistant)" in show("sft", rows)


def test_the_class_of_a_plain_text_is_only_named(show):
    assert "columns not used: 'label'" in show("sft", [{"text": "a review", "label": 0}])


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("method", METHODS)
def test_system_and_template_arguments_are_the_same_in_every_method(show, method, kind):
    rows = [
        row_for(method, [user("a")], system="Be brief.", chat_template_kwargs={"mood": "sad"}),
        row_for(
            method, [{"role": "developer", "content": "Be kind."}, user("b")], system=None, chat_template_kwargs=None
        ),
        row_for(method, [user("c")], system="", chat_template_kwargs={"mood": None}),
    ]
    shown = show(method, rows, kind, data={"system_prompt": "Be usual.", "chat_template_kwargs": {"mood": "calm"}})
    sides = 1 if method in ("grpo", "sft") else 2
    assert shown.count("(mood sad)system:Be brief.<end>user:a<end>assistant:") == sides
    assert "(mood calm)system:Be kind.<end>user:b<end>assistant:" in shown
    assert "(mood calm)system:Be usual.<end>user:c<end>assistant:" in shown
    assert "columns" not in shown


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_with_no_template_the_system_prompt_goes_before_the_text(show, method):
    assert "Be brief.\n\na⟦" in show(method, [row_for(method, "a", system="Be brief.")], data={"chat_template": "none"})


def test_rl_samples_after_the_rows_system_prompt_and_sft_on_its_log_does_too(run, show, model, tmp_path):
    rows = [{"prompt": "a", "system": "Be brief.", "chat_template_kwargs": {"mood": "sad"}}]
    status, output = run("train", "grpo", rows, log={"rollouts": "all"})
    assert status == 0, output
    expected, logged = (
        "(mood sad)system:Be brief.<end>user:a<end>assistant:",
        read_rows(tmp_path / "run/rollouts.jsonl"),
    )
    assert {model[1].decode(row["prompt_tokens"]) for row in logged} == {expected}
    assert json.loads((tmp_path / "seen.json").read_text()) == [["a"] * 4, ["Be brief."] * 4]
    assert expected in show("sft", [row | {"finish_reason": "stop", "response": "b"} for row in logged])


def test_a_later_turn_keeps_the_rows_system_prompt_and_arguments(run, model, tmp_path):
    (tmp_path / "again.py").write_text(
        "import rlhf\nclass Again:\n    def reset(self, prompt): return 'opening'\n"
        "    def step(self, turn): return rlhf.Reply('again')\n"
    )
    rows = [{"prompt": "a", "system": "Be brief.", "chat_template_kwargs": {"mood": "sad"}}]
    rollout = {"environment": {"factory": f"{tmp_path}/again.py:Again", "max_turns": 2}}
    status, output = run("train", "grpo", rows, rollout=rollout, log={"rollouts": "all"})
    assert status == 0, output
    for row in read_rows(tmp_path / "run/rollouts.jsonl"):
        assert model[1].decode(row["prompt_tokens"]).startswith("(mood sad)system:Be brief.<end>user:opening<end>")


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_what_the_template_would_hide_is_refused(refusal, template, method):
    only_turns = template(TEMPLATE.replace("'system', ", "").replace("{{ tools | tojson }}", ""))
    assert "leaves out a message of the system" in refusal(method, [row_for(method, "a", system="b")], data=only_turns)
    tools = [{"name": "look_up", "parameters": {}}]
    assert "does not show tools" in refusal(method, [row_for(method, "a", tools=tools)], data=only_turns)
    assert "narrator" in refusal(method, [row_for(method, [{"role": "narrator", "content": "b"}, user("a")])])
    for name in ("tokenize", "tools"):
        assert repr(name) in refusal(method, [row_for(method, "a", chat_template_kwargs={name: tools})])


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, function_calls="f(a=1)"),
        assistant("", function_calls="f(a=1)"),
        assistant("Looking.", toolCalls=[{"name": "f"}]),
        assistant("", invocation={"name": "f"}),
    ],
)
def test_calls_in_an_unknown_field_are_trained_or_refused(show, refusal, template, turn):
    field, rows = list(turn)[-1], [two_turns(), {"messages": [user("a"), turn, user("b"), assistant("good")]}]
    said = refusal("sft", rows)
    assert "line 2" in said and repr(field) in said
    reads_it = template(TEMPLATE.replace("{{ m.content }}", f"{{{{ m.content }}}}{{{{ m.{field} }}}}"))
    assert f"⟦{turn['content'] or ''}{turn[field]}<end>⟧" in show("sft", rows, data=reads_it)


@pytest.mark.parametrize("field", ["arguments", "parameters", "args", "input"])
def test_a_calls_arguments_are_trained_under_any_usual_name(show, field):
    turn = assistant("", tool_calls=[{"name": "f", field: {"a": 1}}])
    assert '"arguments": {"a": 1}' in trained(show("sft", [{"messages": [user("a"), turn]}]))[0]


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_null_arguments_stay_and_arrows_padding_does_not(show, method, tmp_path):
    def arguments(calls, kind="jsonl", **columns):
        rows = [row_for(method, [user("a"), one, {"role": "tool", "content": "b"}], **columns) for one in calls]
        shown = show(method, rows, kind)
        return [json.loads(text) for text in re.findall(r'"arguments": (.*?)\}<end>', shown)]

    own = [{"a": None, "b": {"c": None}}, {"d": 1}]
    as_text = [assistant("", tool_calls=[{"name": "f", "arguments": json.dumps(one)}]) for one in own]
    assert arguments([call(**one) for one in own]) == arguments(as_text, "parquet") == own
    assert arguments([call(a=1), call(b=2)], "parquet") == [{"a": 1}, {"b": 2}]
    schema = {"name": "f", "parameters": {"properties": {"a": {"default": None}, "padding": None}}}
    assert arguments([call(a=None, padding=None)], tools=[schema]) == [{"a": None}]
    assert '{"properties": {"a": {"default": null}}}' in show(method, [row_for(method, "a", tools=[schema])])


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_json_features_of_a_saved_data_set_are_read(show, method, tmp_path):
    tools = [{"name": "look_up", "parameters": {"a": 1}}]
    row = row_for(method, [user("a"), call(x=None), {"role": "tool", "content": "b"}], tools=tools)
    features = dict.fromkeys(row, datasets.Value("string")) | dict.fromkeys(
        ("prompt", "tools"), datasets.List(datasets.Json())
    )
    datasets.Dataset.from_list([row], datasets.Features(features)).save_to_disk(tmp_path / "saved")
    shown = show(method, [], data={"train": str(tmp_path / "saved")})
    assert '"name": "look_up"' in shown and '{"x": null}' in shown


@pytest.mark.parametrize(
    "columns",
    [
        {"image": "red.png"},
        {"Image Path": "a/b.JPG"},
        {"image_1": {"path": "a"}},
        {"video": "https://example.org/watch?v=1"},
        {"audio": "a.wav"},
        {"audios": ["a"]},
        {"decoded_image": {"bytes": "AAAA"}},
        {"prompt": "<image> Who?", "image_url": "https://example.org/1"},
        {"image": "data:image/png;base64,AAAA"},
        {"prompt": [user("a", images=["a.png"])]},
        {"prompt": [user([{"type": "text", "text": "a"}, {"type": "image", "text": ""}])]},
        {"prompt": [user([{"type": "input_audio", "input_audio": {}}])]},
    ],
)
def test_media_is_refused(refusal, columns):
    for method in ("grpo", "sft", "dpo"):
        assert re.search("line 1: .*only text is supported", refusal(method, [row_for(method, "a") | columns]))


@pytest.mark.parametrize("method", METHODS)
def test_one_list_names_what_is_not_used(show, method):
    prompt = [{"role": "system", "content": "own"}, user("a", speaker="Ann")]
    columns = {"system": "other", "image": "python:3.11", "blank": None, "chat_template_kwargs": {"colour": 1}}
    shown = show(method, [row_for(method, "b")] * 300 + [row_for(method, prompt, **columns)] * 2)
    [line] = [line for line in shown.splitlines() if "'image'" in line]
    assert all(name in line for name in ("'system'", "'speaker' (user)", "'colour'")) and "blank" not in line
    assert ("passed on to rewards" in line) == (method == "grpo")


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_column_that_was_harmless_in_earlier_rows_is_still_checked(show, refusal, method):
    assert "line 3" in refusal(method, [row_for(method, "a", id=1, image=image) for image in ("a cat", None, "a.png")])
    prompts = ["a", "b", [{"role": "system", "content": "own"}, user("c")]]
    assert "'system'" in show(method, [row_for(method, prompt, system="s") for prompt in prompts])


def test_what_a_method_does_not_read_is_named(show):
    pair = row_for("dpo", "a", margin=1)
    assert "not used: 'margin'." in show("dpo", [pair]) and "not used" not in show("reward_model", [pair])
    assert "not used: 'rejected', 'margin'." in show("sft", [pair])
    shown = show("sft", [{"messages": [user("a", train=True), assistant("b", reasoning_content="hm")]}])
    assert "'train' (user), 'reasoning_content' (assistant)" in shown


@pytest.mark.parametrize("command", ["train", "eval", "verify"])
def test_each_command_prints_the_list_once(run, command):
    status, output = run(command, "grpo", [{"prompt": "a", "difficulty": 3}] * 2)
    assert status == 0 and output.count("'difficulty'") == 1, output


@pytest.mark.parametrize("kind", WRITERS)
def test_multiple_choice_rows_show_their_options(show, kind):
    rows = [{"question": "Which?", "choices": ["red", "green", "blue"], "answer": index} for index in (0, 2)]
    question = "user:Which?\nA. red\nB. green\nC. blue<end>"
    assert show("grpo", rows, kind, data={"prompt_key": "question"}).count(question) == 2
    shown = show("sft", rows, kind, data={"prompt_key": "question", "answer_key": "answer"})
    assert shown.count(question) == 2 and trained(shown) == ["A<end>", "C<end>"]


FINISHED = [
    ("3 + 4 = \\boxed{7}", "7"),
    ("3 + 4 = 7\n#### 7", "7"),
    ("7", "7"),
    ("So we get 1/2.", "0.5"),
    ("Let me add them. The answer is 14/2", "7"),
    ("<think>hm</think><answer>seven</answer>", "7"),
    ("```python\nprint(7)\n```", None),
    ("Paris is the capital of France.", None),
    ("So we get $1/2$", "0.5"),
    ("Let's see: 14/2.", "7"),
    ("That makes 7 apples\n\nHope this helps :)", 7),
    ("```python\nprint(7)\n```\n- prints seven", None),
    ("It is Paris", ["Paris", "paris"]),
]
STARTS = [
    "The answer is",
    "\\boxed{",
    "Let's think step by step.",
    "<think>\nFirst, 7.",
    "Step 7:",
    "Step 1",
    "Plan:\n1.",
    "```python\n",
    "Sure!",
]


def test_a_finished_answer_is_taken_off_a_prompt_and_a_prefill_stays(show):
    rows = [{"prompt": [user("q"), assistant(text)], "answer": answer} for text, answer in FINISHED]
    shown = show("grpo", rows)
    assert shown.count("user:q<end>assistant:⟦…⟧") == len(rows) and f"end of prompts: {len(rows)} " in shown
    starts = [*map(assistant, STARTS), assistant("It is 7.", prefix=True)]
    shown = show("grpo", [{"prompt": [user("q"), start], "answer": 7} for start in starts])
    assert all(f"assistant:{start['content']}" in shown.replace("⟦", "\n") for start in starts)
    assert "taken off" not in shown


@pytest.mark.parametrize("start", ["Denken wir nach.", "Schritt 1"])
def test_an_ending_that_rows_with_different_answers_share_is_a_prefill(show, start):
    shown = show("grpo", [{"prompt": [user(f"q{n}"), assistant(start)], "answer": n} for n in (1, 2)])
    assert shown.count(f"assistant:{start}⟦") == 2 and "taken off" not in shown


@pytest.mark.integration
def test_held_out_chats_that_end_with_the_worked_answer_earn_nothing_by_it(run, tmp_path):
    rows = [
        {"prompt": [user(f"{n} + 1000?"), assistant(f"So \\boxed{{{n + 1000}}}")], "answer": n + 1000} for n in (1, 2)
    ]
    status, output = run("eval", "grpo", rows, rewards=[{"verifier": "math"}])
    assert status == 0, output
    [samples] = (tmp_path / "run").rglob("eval_samples.jsonl")
    assert {row["reward"] for row in read_rows(samples)} == {0}


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_train_split_is_not_held_out_unless_it_is_named(run, method, tmp_path):
    rows = [row_for(method, text) for text in "abc"]
    (tmp_path / "files").mkdir()
    write_rows(tmp_path / "files/train.jsonl", [rows[0], row_for(method, [user(" B")]), row_for(method, "other")])
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / "saved")
    for folder in ("files", "saved"):
        status, output = run("train", method, rows, data={"eval": str(tmp_path / folder)})
        assert status == 2 and "only a train split" in output and "split: train" in output
    status, output = run("train", method, rows, data={"eval": {"path": str(tmp_path / "files"), "split": "train"}})
    assert status == 0 and "2 of the 3 held-out rows of eval are also in data.train" in output, output
    assert run("eval", method, rows, data={"eval": str(tmp_path / "saved")})[0] == 0


def test_any_pattern_of_masks_trains_just_the_other_turns(show):
    @settings(max_examples=15, derandomize=True, deadline=None)
    @given(st.lists(st.tuples(st.sampled_from(list(SENSES)), st.booleans(), st.integers(0, 5)), max_size=6))
    def check(marks):
        messages, expected = [], []
        for number, (name, flag, spelling) in enumerate(marks):
            messages += [user("q"), assistant(f"a{number}", **{name: FLAGS[flag][spelling]})]
            expected += [f"a{number}<end>"] * (flag == SENSES[name])
        shown = show("sft", [{"messages": [*messages, user("q"), assistant("last")]}])
        assert trained(shown) == [*expected, "last<end>"]

    check()
