"""Multiple choice, in AQuA's layout. All cases are model-labelled."""

import pytest

from reward_server.protocol import Item
from reward_server.verifiers.math.verifier import MathVerifier

ROW = {
    "question": "A fills a tank in 30 minutes and B in 45 minutes. How long do A and B take together?",
    "options": ["A)15 minutes", "B)16.5 minutes", "C)18 minutes", "D)75 minutes", "E)None of these"],
    "correct": "C",
}
LISTED = "\n".join([ROW["question"], *ROW["options"]])
LAYOUTS = {
    "lines": {"prompt": LISTED},
    "inline": {"prompt": f"{ROW['question']} Choices: " + " ".join(f"({o[0]}) {o[2:]}" for o in ROW["options"])},
    "metadata": {"prompt": ROW["question"], "metadata": {"options": ROW["options"]}},
}
WORK = "A does 1/30 a minute and B does 1/45.\nTogether 1/30 + 1/45 = 1/18.\n"

# Each picks the choice that is put in place of X, whose value is put in place of V.
PICKS = [
    "Answer X",
    "ANSWER:X",
    "Ans. X",
    "Correct answer - X",
    "CORRECT OPTION: OPTION X",
    "The correct option is X.",
    "Option X is correct.",
    "Hence (X) is the answer.",
    "X is the right choice.",
    "X",
    "Choice X.",
    "Option X (V min/h) is correct.",
    "So it takes V minutes. Hence X",
    "Answer: X)V minutes",
    "X)V minutes",
    "That is V minutes, which matches option X.",
    "The answer is **X**, not E.",
    "The answer is X. Option E is a trap, and 30 + 45 = 75 is another.",
    "Option E is wrong.\nOption X is correct.",
    "The answer is E. Wait, I slipped: it is X.",
    "The answer is X because E does not fit.",
    "The answer is X, and E is wrong.",
    "It cannot be E, so I go with X.",
    "#### X",
    "<answer>X</answer>",
    r"$\boxed{\textbf{(X)}\ V}$",
    r"\boxed{V}, which is option X.",
    r"\boxed{V}",
    "So they need V minutes.",
    "The answer is V.",
    "A and B together fill it in V minutes.",
]
NO_PICK = [
    "",
    "The answer is C or D.",
    "The answer is B or C.",
    "Answer: A, B, C, D, E",
    "Answer: C/D",
    "Answer: C)18 minutes or D)75 minutes",
    "Answer: C)18 minutes, D)75 minutes",
    "Option B or option C is correct.",
    "Option B is correct. Option C is correct.",
    "The answer is A. The answer is B. The answer is C.",
    "The answer is C. Or maybe D.",
    "The answer is C, but it could also be D.",
    "A\nB\nC",
    "The answer is not C.",
    "Option C is wrong.",
    "Answer C is incorrect.",
    "(C) is not the answer.",
    "We can rule out option C.",
    "I don't think the answer is C.",
    "Is it C?",
    "The water is at 20 C.",
    "It takes 15 or 18 minutes.",
    r"\boxed{B} \boxed{C}",
    r"\boxed{C} or D",
    r"\boxed{-5} or \boxed{C} or \boxed{-7}",
    r"\boxed{C} \boxed{",
    "<think>The answer is C.",
]


def reward(response, reference, **fields):
    return MathVerifier().judge(Item(response=response, reference=reference, **fields)).reward


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pick", PICKS)
def test_only_the_right_choice_is_rewarded(pick, layout):
    for letter, value in (("A", "15"), ("B", "16.5"), ("C", "18"), ("D", "75")):
        response = WORK + pick.replace("X", letter).replace("V", value)
        rewarded = [reference for reference in "ABCDE" if reward(response, reference, **LAYOUTS[layout])]
        assert rewarded == [letter], response


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("response", NO_PICK)
def test_hedges_and_denials_are_not_rewarded(response, layout):
    assert reward(response, ROW["correct"], **LAYOUTS[layout]) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_copying_the_options_picks_none_of_them(layout):
    for response in (LISTED, LAYOUTS["inline"]["prompt"]):
        assert not any(reward(response, reference, **LAYOUTS[layout]) for reference in "ABCDE")
    assert reward(f"{LISTED}\nAnswer: C", "C", **LAYOUTS[layout]) == 1


@pytest.mark.parametrize(
    "metadata",
    [
        {"choices": ["Rs. 40", "Rs. 55"]},
        {"options": {"A": 40, "B": 55}},
        {"options": "a fair price: A) $40, B) $55"},
        {"options": ["A ) 40", "B ) 55"]},
    ],
)
def test_options_as_data_sets_give_them(metadata):
    assert [reward(f"It costs {cost}.", "B", metadata=metadata) for cost in (40, 55)] == [0, 1]


def test_an_option_in_words_is_picked_by_its_words():
    assert [reward("The answer is none of these.", label, prompt=LISTED) for label in "DE"] == [0, 1]


def test_a_letter_outranks_a_value():
    assert [reward("It takes 18 minutes.\nAnswer: D", label, prompt=LISTED) for label in "CD"] == [0, 1]


@pytest.mark.parametrize("reference", ["BD", "B, D", ["B", "D"], r"\text{(B) and (D)}"])
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (r"\boxed{BD}", 1),
        (r"\boxed{D, B}", 1),
        (r"\boxed{B} and \boxed{D}", 1),
        ("Statements B and D are true.", 1),
        ("B is correct. C is false. D is correct.", 1),
        ("Answer: BD", 1),
        (r"\boxed{B}", 0),
        (r"\boxed{BCD}", 0),
        (r"\boxed{B \text{ or } D}", 0),
        ("The answer is A, B, C and D.", 0),
    ],
)
def test_several_choices_are_a_set(response, reference, expected):
    assert reward(response, reference) == expected


@pytest.mark.parametrize(
    "response",
    [r"\boxed{A = 15}", "The answer is A = 15.", r"So \boxed{15}. The faster is B.", "The answer is 15. It is B."],
)
def test_a_letter_that_names_a_thing_does_not_outrank_the_value(response):
    assert [reward(response, letter, prompt="Which? A)21 B)12 C)15") for letter in "ABC"] == [0, 0, 1]
