"""maj@K, from the verifiers' answers to the figure."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from reward_server.protocol import Item, Result, ScoreReply
from reward_server.verifiers.math.values import parse_expression
from reward_server.verifiers.math.verifier import MathVerifier, canonical_answer
from rlhf.evaluation.figures import majority_score
from rlhf.rewards.scorer import Scorer
from rlhf.types import Vote
from tests.support.scoring import recipe, sample
from tests.support.tallies import summarize

ALIKE = [
    ["0.5", r"\frac{1}{2}", "1/2", r"\dfrac24", ".50", "x = 0.5", "5e-1"],
    ["1,200", "1200", "1200.0", r"\$1200", r"1200 \text{ cm}"],
    ["-1200"],
    [r"\sqrt{8}", r"2\sqrt2", r"\frac{4}{\sqrt{2}}"],
    ["2.83"],
    ["3", r"\sqrt{9}"],
    ["1, 2", "2, 1"],
    ["(1, 2)", r"\left(1,2.0\right)"],
    ["(2, 1)"],
    ["x = 1, y = 2", "y=2, x=1"],
    ["x = 2, y = 1"],
    ["x^2 + 1", "x^2+1"],
    ["Paris", r"\text{paris}"],
    [r"\frac{1}{0}"],
    ["1e9999"],
    ["9^{9^{9}}"],
    ["1" * 400],
    ["1" * 399 + "2"],
]


def extracted(response, truncated=False, reference="7", **options):
    return MathVerifier(**options).judge(Item(response=response, reference=reference, truncated=truncated)).extracted


def test_equal_answers_are_spelled_alike_and_others_are_not():
    spellings = [{extracted(rf"So \boxed{{{text}}}.") for text in texts} for texts in ALIKE]
    assert [texts for texts, found in zip(ALIKE, spellings, strict=True) if len(found) > 1] == []
    assert len(set.union(*spellings) - {"", None}) == len(ALIKE)


@given(st.lists(st.sampled_from([*"019-+/.,(){}= x^", r"\frac", r"\sqrt", r"\pi", r"\cdot"]), max_size=10).map("".join))
def test_spelling_never_fails(text):
    assert isinstance(canonical_answer([text]), str)


@pytest.mark.parametrize("number", [7, 8])
def test_right_and_wrong_answers_need_the_same_to_vote(number):
    assert extracted(f"It is {number}") == extracted(rf"\boxed{{{number}}} and", truncated=True) == str(number)
    assert extracted(f"First we add 1 and get {number}", truncated=True) == ""
    assert extracted(f"It is {number}", require_box=True) == ""


def test_a_choice_votes_by_its_letter():
    assert {extracted(text, reference="A") for text in ("The answer is (B).", r"\boxed{B}")} == {"B"}


@pytest.mark.parametrize(
    ("answers", "score"),
    [("rrw", 1), ("rww", 0), ("rrww", 1 / 2), ("rwx", 1 / 3), ("r  ", 1), ("   ", 0), ("rrwwxy", 0.5)],
)
def test_the_commonest_answer_counts_and_a_tie_is_the_mean(answers, score):
    assert majority_score([Vote(letter.strip(), letter == "r") for letter in answers]) == pytest.approx(score)


def bonus(completions, **_):
    return [0.2] * len(completions)


def accepting(completions, **_):
    return [1.0] * len(completions)


def lenient(completions, **_):
    return [float("eight" in text) for text in completions]


def with_pred(solution_str, ground_truth):
    return {"score": float(solution_str[-1:] == ground_truth), "pred": solution_str[-1:] or None}


def figures(rewards, *groups):
    samples = []
    for at, (source, responses) in enumerate(groups):
        for response in responses:
            samples.append(sample(response, "7", data_source=source))
            samples[-1].group = at
    with Scorer(recipe(*rewards)) as scorer:
        scorer.finish(samples, 1)
    return summarize(samples)


@pytest.mark.integration
def test_the_real_verifier_decides_whatever_the_bonus():
    rewards = [
        {"function": f"{__file__}:bonus"},
        {"verifier": "math", "data_sources": "math"},
        {"function": f"{__file__}:lenient", "fallback_for": "math"},
    ]
    found = figures(
        rewards,
        ("math", [r"\boxed{7}", r"\boxed{14/2}", r"\boxed{5}", "No idea."]),  # right
        ("math", [r"\boxed{7}", r"\boxed{0.5}", r"\boxed{1/2}", "No idea."]),  # wrong
        ("math", [r"eight, \boxed{8}", r"eight: \boxed{8}", r"\boxed{5}", r"\boxed{5}"]),  # a tie, by the fallback
        ("math", ["No idea."] * 4),  # wrong
        ("prose", ["Hello."] * 4),  # left out
    )
    assert (found["maj@4"], found["accuracy"]) == (1.5 / 4, (2 + 1 + 2 + 0 + 0) / 20)


def test_a_function_votes_only_if_it_names_its_answer():
    groups = ("", ["a7", "b7", "c5", "", "", ""]), ("", ["a7", "b5", "c5", "d4", "", ""])
    assert figures([{"function": f"{__file__}:with_pred"}], *groups)["maj@6"] == 0.5
    assert not [key for key in figures([{"function": f"{__file__}:bonus"}], *groups) if key.startswith("maj")]


def test_the_protocol_works_with_older_clients_and_other_services():
    class Released(BaseModel):
        reward: float | None
        status: str
        detail: str = ""

    [new] = ScoreReply(results=[Result.ok(1, "why", "\udc80")]).model_dump(mode="json")["results"]
    assert Released.model_validate(new) == Released(reward=1, status="ok", detail="why")
    for extra in ({}, {"extracted": None}, {"extracted": {"their": "own"}}, {"extracted": 3}):
        assert Result.model_validate({"reward": 1, "status": "ok"} | extra) == Result.ok(1)


def test_a_fallback_sees_only_rejected_responses_so_it_holds_no_vote_of_its_own():
    rewards = [{"function": f"{__file__}:lenient"}, {"function": f"{__file__}:with_pred", "fallback_for": "lenient"}]
    found = figures(rewards, ("", ["eight", "eight", "eight", "a5"]))
    assert found["accuracy"] == 0.75 and "maj@4" not in found


def test_the_fallback_of_a_fallback_also_decides_what_is_right():
    rewards = [
        {"function": f"{__file__}:with_pred"},
        {"function": f"{__file__}:lenient", "fallback_for": "with_pred"},
        {"function": f"{__file__}:accepting", "fallback_for": "lenient"},
    ]
    assert figures(rewards, ("", ["a5", "b5", "c7"]))["maj@3"] == 1


def test_a_long_list_of_guesses_is_spelled_without_the_parser():
    guesses = [rf"\sqrt{{{number}}}+1" for number in range(2, 100)]
    before = parse_expression.cache_info()
    assert (
        canonical_answer([", ".join(guesses)]) == canonical_answer([",".join(guesses)]) != canonical_answer(guesses[1:])
    )
    assert parse_expression.cache_info() == before
