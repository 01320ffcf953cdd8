"""Episodes: how their rows are joined, and how the page shows them."""

from itertools import permutations

import pytest

from rlhf.reporting.report.excerpts import GroupSampler, shown_messages
from rlhf.runtime.errors import InputError

pytestmark = pytest.mark.xdist_group("browser")


def says(content, *calls, role="assistant", **more):
    return {"role": role, "content": content, **({"tool_calls": list(calls)} if calls else {}), **more}


def call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reply(call_id, content, **more):
    return says(content, role="tool", tool_call_id=call_id, **more)


def sequence(*turns, **more):
    """A row of episode 0. Each turn is its length and its other fields, and follows two tokens of context."""
    mask, spans = [], []
    for length, fields in turns:
        mask += [0, 0] + [1] * length
        spans.append({"start": len(mask) - length, "end": len(mask), **fields})
    return {"episode": 0, "response_tokens": [1] * len(mask), "action_mask": mask, "turns": spans, **more}


MESSAGES = [
    says("", call("a", "read", path="a.py"), call("b", "run", code='print("hi")\nf()', n=2), reasoning_content="Look."),
    reply("b", "NameError: f"),
    reply("a", "x = 1", name="read"),
    says("<think>Hard.</think>Ask.", call("a", "delegate")),
    says("You help.", role="system"),
    says("Find f.", role="user"),
    says(None, call("a", "grep", word="f")),
    reply("a", "b.py"),
    says("In b.py."),
    reply("a", "It is in b.py."),
    says("Done.", call("c", "submit")),
]
MAIN = sequence((5, {"order": 0}), (6, {"order": 1}), (9, {"order": 4, "invalid_tool_call": True}), messages=MESSAGES)
HELPER = sequence((7, {"order": 2}), (8, {"order": 3, "malformed_thinking": True}))


@pytest.fixture
def responses_of(tmp_path, make_run):
    def read(*rows):
        run = make_run(f"run{len(list(tmp_path.iterdir()))}", rollouts=rows)
        return GroupSampler(run / "rollouts.jsonl", 10**9).sample([1])[0]["groups"][0]["responses"]

    return read


def figures(response):
    return [(turn["tokens"], turn["sequence"]) for turn in response["turns"]]


def test_an_episodes_rows_may_be_anywhere_in_the_step(responses_of):
    for rows in permutations([MAIN, HELPER, {"group": 1, "episode": 0}]):
        _, episode, *others = responses_of({}, *rows, {"episode": "0"}, {"episode": None})
        assert (episode["tokens"], len(others)) == (35, 2)
        assert figures(episode) == [(5, 1), (6, 1), (7, 2), (8, 2), (9, 1)]


def test_turns_without_an_order_follow_the_rows(responses_of):
    lone, messages = {"episode": 0}, [says("a")] * 3
    [episode] = responses_of(sequence((5, {}), (6, {}), messages=messages), lone)
    assert figures(episode) == [(5, 1), (6, 1), (3, 2)]
    [episode] = responses_of(sequence((5, {"order": 0}), (6, {"order": 2}), messages=messages), lone)
    assert figures(episode) == [(5, 1), (3, 2), (6, 1)]


def test_a_log_without_tokens_has_the_same_counts(responses_of):
    row = {"length": 35, "response_tokens": None, "messages": MESSAGES, "turns": MAIN["turns"] + HELPER["turns"]}
    [episode] = responses_of(row)
    assert (episode["tokens"], [turn["tokens"] for turn in episode["turns"]]) == (35, [5, 6, 7, 8, 9])


def test_a_damaged_turn_is_named(responses_of):
    with pytest.raises(InputError, match="line 2 is damaged: it has no 'end'"):
        responses_of(MAIN, HELPER | {"turns": [{"start": 0}]})


def test_replies_without_ids_are_tied_by_name_or_order():
    calls = says("", call(None, "f"), call(None, "g"), call("x", "h"))
    replies = [reply(None, "", name="g"), reply(None, ""), reply("unknown", "")]
    shown = shown_messages([calls, *replies])[1:]
    assert [(one.get("answers"), one["name"]) for one in shown] == [(2, "g"), (1, "f"), (None, "unknown")]


def test_messages_of_other_shapes_lose_nothing():
    encoded = {"function": {"name": "f", "arguments": '{"x": 1'}}
    shown = shown_messages([says("", encoded), says("a", "f()"), says("b", name="Ann")])
    assert shown[0]["calls"][0]["arguments"] == '{"x": 1'
    assert [one["text"] for one in shown[1:]] == [
        '{"content": "a", "tool_calls": ["f()"]}',
        '{"content": "b", "name": "Ann"}',
    ]


@pytest.mark.integration
def test_an_episode_is_one_conversation_and_can_be_searched(make_run, open_report):
    failed = {"reward": None, "response_tokens": None, "details": {"environment": "OSError"}}
    page = open_report(make_run(rollouts=[HELPER | {"prompt": "Go."}, failed, MAIN, {"group": 1}]))
    assert page.text_content("#group").startswith("Prompt · step 1, group 0Go.Responses · 1 of 2 Correct")
    assert page.locator("#group-list button").first.locator("i").count() == 2
    lines = """nodes => nodes.map(node => [...node.children].map(child =>
        [...child.querySelectorAll(".role, .caption, pre")].map(part => part.textContent).join("|") || child.textContent
    ))"""
    episode, unscored = page.locator(".response").evaluate_all(lines)
    assert episode == [
        "Reward 1",
        "35 tokens · 2 sequences",
        "Sequence 1 begins",
        "assistant|turn 1 · trained · 5 tokens|Look.",
        'call 1|read(path="a.py")',
        "tool|reply to call 1 · read · context|x = 1",
        'call 2|run(code="""print("hi")\nf()""", n=2)',
        "tool|reply to call 2 · run · context|NameError: f",
        "assistant|turn 2 · trained · 6 tokens|<think>Hard.</think>Ask.",
        "call 3|answered below|delegate()",
        "Sequence 2 begins",
        "system|context|You help.",
        "user|context|Find f.",
        "assistant|turn 3 · trained · 7 tokens",
        'call 4|grep(word="f")',
        "tool|reply to call 4 · grep · context|b.py",
        "assistant|turn 4 · trained · 8 tokens · malformed thinking|In b.py.",
        "Sequence 1 continues",
        "tool|reply to call 3 · delegate · context|It is in b.py.",
        "assistant|turn 5 · trained · 9 tokens · invalid tool call|Done.",
        "call 5|no reply|submit()",
    ]
    assert unscored == ["Unscored", "0 tokens", "The log holds no text.", "environment: no scoreOSError"]
    assert page.locator(".thinking").all_text_contents() == ["Look.", "<think>Hard.</think>"]
    assert page.locator(".trained.call").count() == 5
    for words in ('print("hi")', "grep(word", "nameerror", "look."):
        page.get_by_label("Search the text").fill(words)
        assert page.locator(".excerpt").all_text_contents() == ["Go."]


def test_only_what_is_known_to_be_trained_says_so_and_text_stays_text(make_run, open_report):
    markup = "</script><img src=x>" + "w" * 200
    marked = [says(markup, call("a", markup, **{markup: markup}), reasoning_content=markup), reply("a", markup)]
    rows = [
        HELPER | {"messages": [says("a")], "prompt": [says("An example."), says("Go.", role="user")]},
        {"messages": [says("a")], "mask_sample": True, "reward": 0},
        {"messages": marked, "reward": None},
    ]
    page = open_report(make_run(rollouts=rows))
    assert page.locator(".caption").all_text_contents() == [
        "turn 1 · trained",
        *["turn 1 · not trained · 3 tokens"] * 2,
        f"reply to call 1 · {markup} · context",
    ]
    assert (page.locator(".trained").count(), page.locator("img").count()) == (1, 0)
    page.set_viewport_size({"width": 390, "height": 700})
    assert page.locator("#group").evaluate("node => node.scrollWidth <= node.clientWidth")


@pytest.mark.integration
def test_only_a_multi_turn_run_charts_its_episodes(make_run, open_report):
    titles = {"Turns", "Tool errors", "Wait for the environment"}
    for turns, expected in ((2.5, titles), (1, set())):
        metrics = [{"step": 1, "turns/mean": turns, "tools/error_rate": 0, "time/environment_wait/mean": 0.5}]
        page = open_report(make_run(str(turns), metrics=metrics))
        assert titles & set(page.locator("figure:has(canvas) h3").all_text_contents()) == expected
