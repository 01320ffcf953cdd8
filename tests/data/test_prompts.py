import copy
import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.chat.template import ChatFormat
from rlhf.config import dump_recipe, load_recipe
from rlhf.config.data import DataConfig
from rlhf.data import PromptStream, eval_sets, prompts_from
from rlhf.runtime.errors import InputError
from tests.support.mixes import same_format
from tests.support.prompts import next_prompts

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("content", ["Hi", CHAT])
def test_a_template_that_writes_bos_gives_one(tokenizer, content):
    assert tokenizer.decode(ChatFormat(tokenizer, DataConfig()).encode(content)) == "<s>user:Hi|assistant:"


@pytest.mark.parametrize(
    ("wrap", "text", "expected"),
    [("<s> $A", "Hi", "<s>Hi"), ("<s> $A", "<s>Hi", "<s>Hi"), ("<s> $A </s>", "Hi", "<s>Hi"), ("$A", "Hi", "Hi")],
)
def test_without_a_template_text_is_as_it_is(make_tokenizer, wrap, text, expected):
    tokenizer = make_tokenizer(None, wrap)
    assert tokenizer.decode(ChatFormat(tokenizer, DataConfig()).encode(text)) == expected


def test_the_template_gets_system_prompt_tools_and_kwargs(tokenizer):
    config = DataConfig(system_prompt="Be brief.", chat_template_kwargs={"opening": "So"})
    chat = ChatFormat(tokenizer, config, [{"type": "function", "function": {"name": "add"}}])
    assert tokenizer.decode(chat.encode("Hi")) == "<s>[add]system:Be brief.|user:Hi|assistant:So"
    assert chat.render(CHAT, False) == "<s>[add]user:Hi|"
    own = [{"role": "system", "content": "Be kind."}, *CHAT]
    assert chat.messages(own) == own


def test_what_needs_a_template_is_refused_without_one(make_tokenizer, write):
    tokenizer = make_tokenizer(None)
    with pytest.raises(InputError, match=r"data\.system_prompt needs a chat template"):
        ChatFormat(tokenizer, DataConfig(system_prompt="Be brief."))
    config = DataConfig(train=write("a.jsonl", [{"prompt": "Hi"}] * 99 + [{"prompt": CHAT}]))
    with pytest.raises(InputError, match="line 100: a chat prompt needs a chat template"):
        PromptStream(config, same_format(ChatFormat(tokenizer, config)), 0, False)


def test_a_template_that_refuses_a_row_names_it(make_tokenizer, write):
    config = DataConfig(train=write("a.jsonl", [{"prompt": "Hi"}]))
    chat = ChatFormat(make_tokenizer("{{ raise_exception('roles must alternate') }}"), config)
    with pytest.raises(InputError, match=r"line 1: .*roles must alternate"):
        PromptStream(config, same_format(chat), 0, False)


def test_text_and_chats_share_a_file(write, epoch):
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    rows = [{"prompt": prompt} for prompt in ("Hi", CHAT, json.dumps(CHAT), in_parts)]
    prompts = epoch(write("a.jsonl", rows), require_reference=False)
    assert [prompt.content for prompt in prompts] == ["Hi", CHAT, CHAT, CHAT]
    assert all(prompt.token_ids.tolist() == prompts[0].token_ids.tolist() for prompt in prompts)
    assert all(prompt.reference is None for prompt in prompts)


def test_a_role_as_people_type_it(write, epoch):
    roles = ("User", " user ", "USER.", "ｕｓｅｒ", "Narrator")
    prompts = epoch(write("a.jsonl", [{"prompt": [{"role": role, "content": "Hi"}], "answer": 1} for role in roles]))
    assert [prompt.content[0]["role"] for prompt in prompts] == ["user"] * 4 + ["Narrator"]


def test_a_prompt_template_reads_columns_and_leaves_latex_alone(write, epoch):
    path = write("a.jsonl", '{"The Question": "{{ x }}", "price": 1.50, "hint": null, "answer": 1}')
    [prompt] = epoch(path, prompt_template=r"{{ the_question }} at {{ price }}{{ hint }}: \boxed{answer} {#1}")
    assert prompt.content == r"{{ x }} at 1.50: \boxed{answer} {#1}"
    assert prompt.metadata == {"the_question": "{{ x }}", "price": "1.50", "hint": None}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Solve {question}", "double braces"),
        ("Solve {{ question", "not Jinja"),
        ("{{ question }}", "line 2: 'question' is empty"),
        ("{{ questoin }}", r"line 1: .*'questoin' is undefined.*\['question', 'chat'\]"),
        ("{{ chat }}", "holds a chat"),
    ],
)
def test_a_prompt_template_that_cannot_work_is_refused(template, message, write, stream):
    path = write("a.jsonl", [{"question": question, "chat": CHAT} for question in ("a", "")])
    with pytest.raises(InputError, match=message):
        stream(path, prompt_template=template, require_reference=False)


def test_each_source_can_have_its_own_columns(write, epoch):
    first = write("a.jsonl", [{"q": "a", "answer": 0, "solution": "s"}, {"q": "b", "solution": "t"}, {"broken": 1}])
    second = write("b.jsonl", [{"text": "c", "label": {"value": 3}, "Data Source": "mine"}])
    sources = [
        {"path": first, "limit": 2, "data_source": "first"},
        {"path": second, "prompt_key": "text", "answer_key": "label.value"},
    ]
    prompts = epoch(sources, prompt_template="{{ q }}?", answer_key="answer|solution")
    found = {(prompt.content, prompt.reference, prompt.metadata["data_source"]) for prompt in prompts}
    assert found == {("a?", 0, "first"), ("b?", "t", "first"), ("c", 3, "mine")}


@pytest.mark.parametrize(
    "data",
    [
        {"train": "a.jsonl", "eval": None},
        {"train": None, "eval": "a.jsonl"},
        {"train": {"path": "a/b", "split": "x"}, "eval": {"path": "a/b", "limit": 3}},
        {"train": ["a.csv", {"path": "b.csv", "weight": 0.5}], "eval": {"one": "a.csv", "two": "b.csv"}},
    ],
)
def test_sources_dump_as_typed_and_load_again(data, write):
    recipe = load_recipe({"model": {"name": "m"}, "data": data})
    assert recipe.model_dump(mode="json")["data"].items() >= data.items()
    assert (bool(recipe.data.train), bool(recipe.data.eval)) == (bool(data["train"]), bool(data["eval"]))
    assert load_recipe(write("again.yaml", dump_recipe(recipe))) == recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=[a.csv, {path: b.csv, weight: -1}]", r"data\.train\.1\.weight=-1"),
        ("data.train={path: a, splitt: b}", r"Did you mean data\.train\.split"),
        ("data.eval=[a.csv, b.csv]", "give each source a name"),
        ("data.eval={path: a.csv, weight: 2}", "weight has no effect"),
    ],
)
def test_a_mistake_in_a_source_names_its_key(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe({"model": {"name": "m"}}, [override])


def listed(tokenizer, items, max_tokens=None, **settings):
    config = DataConfig(**settings)
    return prompts_from(items, config, ChatFormat(tokenizer, config), max_tokens)


def test_listed_rows_give_the_prompts_of_a_file_and_stay_unchanged(tokenizer, write, epoch):
    rows = [
        {"Prompt": "Hi", "answer": 1, "note": float("nan"), "system": "Be kind."},
        {"prompt": CHAT, "reward_model": {"ground_truth": "2"}, "chat_template_kwargs": {"opening": "So"}},
        {"prompt": "Which?", "choices": ["x", "y"], "answer": "B"},
        {"prompt": CHAT, "tools": [{"name": "add", "parameters": {}}]},
    ]
    before = repr(copy.deepcopy(rows))
    from_file = epoch(write("a.jsonl", rows), require_reference=False, system_prompt="Be brief.")
    expected = [replace(prompt, origin=f"prompts[{index}]") for index, prompt in enumerate(from_file)]
    assert listed(tokenizer, rows, system_prompt="Be brief.") == expected
    assert repr(rows) == before


def test_a_listed_text_or_chat_is_the_prompt_itself(tokenizer):
    source = {"path": "unread.jsonl", "prompt_template": "{{ q }}?", "data_source": "sums"}
    prompts = listed(tokenizer, ["Hi", CHAT, {"q": "Hi"}], train=source)
    assert [prompt.content for prompt in prompts] == ["Hi", CHAT, "Hi?"]
    assert tokenizer.decode(prompts[0].token_ids) == tokenizer.decode(prompts[1].token_ids) == "<s>user:Hi|assistant:"
    assert {prompt.metadata["data_source"] for prompt in prompts} == {"sums"}
    assert listed(tokenizer, []) == []


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (" ", "it is empty"),
        ([], "it is empty"),
        ({}, "it is empty"),
        (None, "it should be a text"),
        ([5, 6], "a chat message needs a 'role'"),
        ({"question": "Hi"}, "there is no column 'prompt'"),
        ({"prompt": "Hi", 3: object()}, "it holds a object"),
        ("\ud83d", ".*surrogate"),
        ("Hi!", "it has 20 tokens or more, and the limit is 19"),
    ],
)
def test_a_bad_listed_prompt_is_named_by_its_index(item, message, tokenizer):
    with pytest.raises(InputError, match=rf"prompts\[1\]: {message}"):
        listed(tokenizer, ["Hi", item], max_tokens=19)


@pytest.mark.parametrize("items", ["Hi", {"prompt": "Hi"}, None])
def test_one_prompt_is_not_taken_for_a_list(items, tokenizer):
    with pytest.raises(InputError, match="prompts should be a list"):
        listed(tokenizer, items)


FRAME = len("user:|assistant:") + 1  # the test template's tokens around a prompt


def rows(texts):
    return [{"prompt": text, "answer": 1} for text in texts]


def contents(prompts):
    return [prompt.content for prompt in prompts]


def test_each_epoch_has_every_row_once_in_a_new_order(write, stream):
    path = write("a.jsonl", rows("abcdefghijkl"))
    prompts = stream(path)
    first, second = contents(next_prompts(prompts, 12)), contents(next_prompts(prompts, 12))
    assert sorted(first) == sorted(second) == list("abcdefghijkl") and first != second
    assert contents(next_prompts(stream(path), 12)) == first != contents(next_prompts(stream(path, seed=2**62), 12))
    assert contents(next_prompts(stream(path, shuffle=False), 14)) == list("abcdefghijklab")


def test_the_order_is_the_same_in_every_release(write, stream):
    """A checkpoint holds no list of rows."""
    assert "".join(contents(next_prompts(stream(write("a.jsonl", rows("abcdef"))), 12))) == "fadcbebadefc"


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5), st.floats(0.05, 9)), min_size=1, max_size=4), st.integers(0, 30))
def test_a_position_alone_continues_a_mix_exactly(tmp_path_factory, stream, sources, done):
    folder, train = tmp_path_factory.mktemp("mix"), []
    for index, (size, weight) in enumerate(sources):
        (folder / f"{index}.json").write_text(json.dumps(rows([f"{index}{n}" for n in range(size)] + ["long" * 9])))
        train.append({"path": str(folder / f"{index}.json"), "weight": weight})
    unbroken = contents(next_prompts(stream(train, room=FRAME + 2), 40))
    first, resumed = stream(train, room=FRAME + 2), stream(train, room=FRAME + 2)
    before = contents(next_prompts(first, done))
    resumed.place = resumed.order.mix.place_after(first.place.position)
    assert before + contents(next_prompts(resumed, 40 - done)) == unbroken


@pytest.mark.parametrize(("weights", "counts"), [((3, None), (30, 10)), ((0.1, 0.9), (4, 36)), ((None, None), (8, 32))])
def test_weights_are_shares_however_far_the_run_is(weights, counts, write, stream):
    paths = write("a.jsonl", rows("a")), write("b.jsonl", rows("bbbb"))
    prompts = stream([{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)])
    for position in (0, 10**15):
        prompts.place = prompts.order.mix.place_after(position)
        assert Counter(contents(next_prompts(prompts, 40))) == dict(zip("ab", counts, strict=True))


@pytest.mark.parametrize(
    ("room", "setting"), [(FRAME + 2, None), (None, FRAME + 2), (999, FRAME + 2), (FRAME + 2, 999)]
)
def test_overlong_prompts_are_dropped_and_counted(room, setting, write, stream, tokenizer):
    path = write("a.jsonl", rows(["aa", "bbb", "c"]))
    prompts = stream(path, room=room, max_prompt_tokens=setting, shuffle=False)
    assert (contents(next_prompts(prompts, 4)), prompts.dropped) == (["aa", "c", "aa", "c"], 2)
    config = DataConfig(eval={"held_out": path}, max_prompt_tokens=setting)
    kept, dropped = eval_sets(config, same_format(ChatFormat(tokenizer, config), room), True)["held_out"]
    assert (contents(kept), dropped) == (["aa", "c"], 1)


def test_a_source_with_only_overlong_prompts_is_refused(write, stream):
    with pytest.raises(InputError, match=rf"b\.jsonl: every prompt is over .* the shortest has {FRAME + 2}"):
        stream([write("a.jsonl", rows("a")), write("b.jsonl", rows(["bb", "bbb"]))], room=FRAME + 1)


def test_the_fingerprint_follows_the_rows_and_not_the_file(write, stream):
    fingerprint = stream(write("a.jsonl", rows("ab"))).order.fingerprint
    assert stream(write("moved/b.json", json.dumps(rows("ab"), indent=2))).order.fingerprint == fingerprint
    for other in (rows("a"), rows("ba"), [*rows("a"), {"prompt": "b", "answer": 2}]):
        assert stream(write("a.jsonl", other)).order.fingerprint != fingerprint


def test_editing_the_file_does_not_reach_the_run(write, stream):
    prompts = stream(write("a.jsonl", rows("ab")), shuffle=False)
    write("a.jsonl", "")
    assert contents(next_prompts(prompts, 2)) == ["a", "b"]
