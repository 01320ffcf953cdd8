"""`instructions` on open-instruct's references and on registered constraints. All cases are model-labelled."""

import json

import pytest

from reward_server.errors import InvalidReference, SetupError
from reward_server.protocol import Item
from reward_server.verifiers.instructions.constraints import FUNCTIONS
from reward_server.verifiers.instructions.verifier import InstructionsVerifier

# func_name: its arguments, a response that follows it, and one that does not
CASES = {
    "verify_keywords": ({"keyword_list": ["fig", "yew"]}, "Figs and yews.", "Figs."),
    "verify_keyword_frequency": ({"word": "go", "N": 2}, "Go, go, gopher.", "go go go"),
    "validate_forbidden_words": ({"forbidden_words": ["fig"]}, "A yew.", "A Fig."),
    "verify_letter_frequency": ({"letter": "e", "N": 2}, "Eerie", "eerie"),
    "validate_response_language": ({"language": "de"}, "wir gehen heute zusammen spazieren", "we walk together today"),
    "verify_paragraph_count": ({"N": 2}, "a\n* * *\nb", "a\n* * *\n"),
    "validate_word_constraint": ({"N": 20, "quantifier": "around"}, "it's " * 22, "it's " * 23),
    "verify_sentence_constraint": ({"N": 2, "quantifier": "at most"}, "One. Two.", "One. Two. Three."),
    "validate_paragraphs": ({"N": 2, "i": 2, "first_word": "Then"}, "a\n\nThen b", "Then a\n\nb"),
    "verify_postscript": ({"postscript_marker": "Note:"}, "Bye. Note: hi", "Bye. Note: "),
    "validate_placeholders": ({"N": 2}, "[a] [b] [c]", "[a]"),
    "verify_bullet_points": ({"N": 2}, "* a\n* b", "* a\n* b\n* c"),
    "validate_title": ({}, "<<Rain>>", "<<>>"),
    "validate_choice": ({"options": "sure/not sure or no"}, "Not sure, you know.", "sure, not sure, no"),
    "validate_highlighted_sections": ({"N": 2}, "*a* *b*", "*a* ****"),
    "validate_sections": ({"N": 2, "section_splitter": "Part"}, "Hi. Part 1 a Part 2 b", "Hi. Part 1 a"),
    "validate_json_format": ({}, '{"a": 1}', "{a}"),
    "validate_repeat_prompt": ({"original_prompt": "Say hi."}, "Say hi. Hi!", "Hi!"),
    "validate_two_responses": ({}, "a******b", "a******"),
    "validate_uppercase": ({}, "HI 5", "5"),
    "validate_lowercase": ({}, "hi 5", "Hi"),
    "validate_frequency_capital_words": ({"N": 2, "quantifier": "at least"}, "GO ON now", "GO On"),
    "validate_end": ({"end_phrase": "Bye."}, "Hi. Bye.\n", "Bye. Hi."),
    "validate_quotation": ({}, '"Hi"', '"'),
    "validate_no_commas": ({}, "a b", "a, b"),
}
TWO = {"instruction_id": ["punctuation:no_comma", "keywords:existence"], "kwargs": [None, {"keywords": ["it's"]}]}
OWN = """
import random

class WordAt:
    def __init__(self, instruction_id):
        self.id = instruction_id

    def build_description(self, *, n=None):
        self.n = random.randint(0, 1) if n is None else n

    def check_following(self, value):
        return value.split()[self.n] == "fig"

INSTRUCTION_DICT = {"words:at": WordAt, "punctuation:no_comma": WordAt}
CONSTRAINTS = {
    "own:short": lambda response, most: len(response) <= most,
    "own:no_echo": lambda response, prompt: response[0] != prompt[0],
    "own:explains": lambda response: (False, "why"),
    "startend:quotation": lambda response: response.startswith("«"),
}
WRONG = {"own:text": "no function"}
"""


def rewards(reference, *responses, verifier=None):
    verifier = verifier or InstructionsVerifier()
    return [verifier.judge(Item(prompt="Go", response=text, reference=reference)).reward for text in responses]


def one(name, **arguments):
    return {"instruction_id": [name], "kwargs": [arguments]}


def prepared(constraints):
    verifier = InstructionsVerifier(constraints=constraints)
    verifier.prepare()
    return verifier


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "own_constraints.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    return str(tmp_path / "own_constraints.py")


@pytest.mark.parametrize("name", sorted({*FUNCTIONS, *CASES}))
def test_each_function_of_the_older_form(name):
    arguments, follows, breaks = CASES[name]
    nulls = {key: None for others, _, _ in CASES.values() for key in others}
    assert rewards(json.dumps({"func_name": name} | nulls | arguments), follows, breaks, "") == [1, 0, 0]


@pytest.mark.parametrize("stored", [TWO, [TWO], repr([TWO]), json.dumps([TWO]), [repr([TWO])], repr([json.dumps(TWO)])])
def test_each_way_to_store_a_list(stored):
    responses = "it's so", "it's, so", "a, b"
    assert rewards(stored, *responses) == [1, 0, 0]
    assert rewards(stored, *responses, verifier=InstructionsVerifier(mode="pass_rate")) == [1, 0.5, 0]


def test_every_entry_of_a_list_counts():
    assert rewards([TWO, {"func_name": "validate_lowercase"}], "it's so", "It's so") == [1, 0]


@pytest.mark.parametrize(
    "stored", ["[]", "7", "[" * 10**5, "-" * 10**5 + "1", "{[]: 1}", "\0", [None]], ids=lambda v: ascii(v)[:9]
)
def test_an_unreadable_reference_is_bad_data(stored):
    with pytest.raises(InvalidReference):
        rewards(stored, "a")


def test_a_reference_is_never_run(tmp_path):
    with pytest.raises(InvalidReference, match="not JSON or a Python literal"):
        rewards(f"[open({str(tmp_path / 'made')!r}, 'w')]", "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["all", "pass_rate"])
def test_nothing_earns_nothing(mode):
    empty = (
        "",
        " \n",
        "\u200b\0\u00a0",
        "<think>a</think>",
        "<think>a",
        "<think>a</think><answer> </answer>",
        "<answer>",
    )
    verifier = InstructionsVerifier(mode=mode)
    assert rewards(one("punctuation:no_comma"), *empty, verifier=verifier) == [0] * len(empty)
    assert rewards(one("startend:quotation"), '<answer>\n"Hi"\n</answer>', verifier=verifier) == [1]


def test_registered_functions(own):
    verifier = prepared(own)
    assert rewards(one("own:short", most=3, other=None), "abc", "abcd", "", verifier=verifier) == [1, 0, 0]
    assert rewards(one("own:no_echo"), "Hi", "Go", "", verifier=verifier) == [1, 0, 0]
    assert rewards(one("startend:quotation"), "«Hi»", '"Hi"', verifier=verifier) == [1, 0]
    assert rewards(one("startend:quotation"), "«Hi»", '"Hi"') == [0, 1]
    with pytest.raises(InvalidReference, match=r"own:short: missing .* 'most'"):
        rewards(one("own:short"), "", verifier=verifier)
    with pytest.raises(TypeError, match="not True or False"):
        rewards(one("own:explains"), "a", verifier=verifier)


def test_a_registry_of_checker_classes(own):
    verifier = prepared(["own_constraints:INSTRUCTION_DICT"])
    assert rewards(one("words:at", n=1.0), "a fig", "fig a", "fig", "", verifier=verifier) == [1, 0, 0, 0]
    assert len(set(rewards(one("words:at"), *["a fig"] * 30, verifier=verifier))) == 1
    assert rewards(one("punctuation:no_comma"), "a b", "fig fig ,", verifier=verifier) == [1, 0]
    with pytest.raises(InvalidReference, match=r"words:at: .*'m'"):
        rewards(one("words:at", m=1), "a", verifier=verifier)
    with pytest.raises(InvalidReference, match="unknown constraint 'own:short', 'validate_rhyme'"):
        rewards([one("own:short"), {"func_name": "validate_rhyme"}], "a", verifier=verifier)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.py", "cannot load the constraints in 'absent.py'"),
        ("json", "must define INSTRUCTION_DICT or CONSTRAINTS"),
        ("own_constraints:WRONG", "'own:text' must be a plain function"),
    ],
)
def test_a_wrong_source_stops_the_start(own, source, message):
    with pytest.raises(SetupError, match=message):
        prepared(source)
