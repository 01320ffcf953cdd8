"""IFEval's constraints in the `instructions` verifier. All cases are model-labelled."""

import json

import pytest

from reward_server.verifiers.instructions.constraints import CHECKS

ENGLISH = "the weather is lovely this morning and we are going for a walk"
GERMAN = "das wetter ist heute schön und wir gehen zusammen spazieren"
# constraint: its kwargs, a response that follows it, and one that does not
CASES = {
    "keywords:existence": ({"keywords": ["cat", "C++"]}, "Cats like c++.", "Cats like C."),
    "keywords:frequency": ({"keyword": "go", "frequency": 2, "relation": "less than"}, "Go on.", "Go, go."),
    "keywords:forbidden_words": ({"forbidden_words": ["run"]}, "A runner.", "Run!"),
    "keywords:letter_frequency": ({"letter": "#", "let_frequency": 4, "let_relation": "at least"}, "# # ##", "# a ##"),
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH),
    "length_constraints:number_sentences": (
        {"num_sentences": 3, "relation": "less than"},
        "Dr. Li paid 2.50 in the U.S. today. Well... why?",
        'One. "Two!" Three',
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a\n***\n***\nb"),
    "length_constraints:number_words": ({"num_words": 3.0, "relation": "at least"}, "a b c", "a - b"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'First.\n\n"Then, more."',
        "Then.\n\nFirst.",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] at [place]", "[name] at [place"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye.\nP. S. Hi", "Bye. Pass."),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**Title**\n* a\n - b", "* a\n* b\n* c"),
    "detectable_format:constrained_response": ({}, "My answer is no.", "My answer is no. My answer is yes."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* and **b**", "*a* and * *"),
    "detectable_format:multiple_sections": ({"section_spliter": "Day", "num_sections": 2}, "Day 1 Day 2", "Day 1 Day"),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', 'Here: {"a": 1}'),
    "detectable_format:title": ({}, "<<Rain>>\nIt falls.", "<< >>"),
    "combination:two_responses": ({}, "a\n******\nb", "a\n******\na"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "say hi. Hi!", "Hi! Say hi."),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Done. Any questions?"', "Any questions? Bye."),
    "startend:quotation": ({}, ' "Hi" ', '"'),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "A BC",
        "X-RAY Go",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title()),
    "change_case:english_lowercase": ({}, ENGLISH, GERMAN),
    "punctuation:no_comma": ({}, "a b", "a, b"),
}


def item(response, *names, **kwargs):
    arguments = [CASES.get(name, [{}])[0] | kwargs for name in names]
    return {"response": response, "reference": {"instruction_id_list": names, "kwargs": arguments}}


@pytest.mark.parametrize("name", sorted({*CHECKS, *CASES}))
def test_each_constraint_with_and_without_parquet_s_nulls(server, name):
    arguments, follows, breaks = CASES[name]
    nulls = {key: None for others, _, _ in CASES.values() for key in others if key not in arguments}
    items = [item(text, name, **padding) for padding in ({}, nulls) for text in (follows, breaks, " ")]
    assert server.verdicts("instructions", *items) == [(1, "ok"), (0, "ok"), (0, "ok")] * 2


def test_every_constraint_must_be_followed_after_the_thinking(server):
    names = "punctuation:no_comma", "startend:quotation"
    results = server.score("instructions", item('<think>a, b</think>"Hi"', *names), item("Hi", *names))
    assert [result["reward"] for result in results] == [1, 0]
    assert results[1]["detail"] == "not followed: startend:quotation"


def test_verdicts_never_vary(server):
    for text in ("ok no", "si a la", "die man"):
        assert len(set(server.verdicts("instructions", *[item(text, "change_case:english_lowercase")] * 50))) == 1
    assert set(server.verdicts("instructions", *[item("####", "keywords:letter_frequency")] * 50)) == {(1, "ok")}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (item("a, b", "punctuation:no_comma", "tone:polite"), "unknown constraint 'tone:polite'"),
        (item("", "length_constraints:number_words", relation="about"), "number_words: relation"),
        (item("a", "keywords:existence", keywords=None), "existence: keywords"),
        (item("a", "language:response_language", language="xx"), "'xx' cannot be detected"),
        (item("a"), "must be a list that names a constraint"),
    ],
)
def test_an_unusable_constraint_spoils_only_its_row(server, bad, message):
    good = item("a", "punctuation:no_comma")
    results = server.score("instructions", good, bad, good)
    assert [result["status"] for result in results] == ["ok", "invalid_reference", "ok"]
    assert message in results[1]["detail"]


def test_the_reference_may_be_json_text_or_the_row_s_columns(server):
    reference = item("", "punctuation:no_comma")["reference"]
    items = {"response": "a", "reference": json.dumps(reference)}, {"response": "a", "metadata": reference | {"key": 1}}
    assert server.verdicts("instructions", *items) == [(1, "ok")] * 2
