"""The real package's scorers, in a real server's sandbox."""

import json
import sys
from itertools import islice

import pytest

from reward_server.errors import ServiceFault, SetupError
from reward_server.protocol import Item
from reward_server.sandbox.runner import Sandbox
from reward_server.verifiers.gym.verifier import ReasoningGymVerifier, final_answer
from reward_server.worker import Sandboxed
from rlhf.data.gym_rows import rows

pytestmark = pytest.mark.xdist_group("reasoning_gym")

NO_ANSWER = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}


@pytest.fixture(scope="module")
def gym(serve):
    with serve("gym=reasoning_gym", "--workers=1", options=["gym.timeout=2"]) as server:
        yield server


def first(name, count=1):
    return list(islice(rows(name, {}, 0, False), count))


def item(row, answer):
    return {"response": f"So: <answer>{answer}</answer>", "reference": row["answer"], "metadata": row}


def rewards(gym, row, *answers):
    return [reward for reward, _ in gym.verdicts("gym", *(item(row, answer) for answer in answers))]


@pytest.mark.parametrize(
    "name", ["leg_counting", "countdown", "simple_integration", "rearc", "word_ladder", "n_queens"]
)
def test_the_own_answer_is_rewarded_and_a_list_that_holds_it_is_not(gym, name):
    row, other = first(name, 2)
    right, wrong = row["answer"], other["answer"]
    assert rewards(gym, row, right, wrong, f"{wrong} or {right}", f"{wrong}, {right}", "") == [1, 0, 0, 0, 0]


@pytest.mark.integration
def test_partial_credit_is_an_option():
    [row], verifier = first("leg_counting"), ReasoningGymVerifier(partial_credit=True)
    try:
        assert 0 < verifier.judge(Item(**item(row, f"1, {row['answer']}"))).reward < 1
    finally:
        verifier._close_sandbox()


def test_a_task_with_no_answer_is_still_scored(gym):
    [row] = first("graph_color")
    solution = json.dumps(json.loads(row["metadata"])["possible_answer"])
    assert row["answer"] is None and rewards(gym, row, solution, "{}") == [1, 0]


def test_scorers_that_pay_for_anything_are_mended(gym):
    [halting], [puzzle] = first("game_of_life_halting"), first("puzzle24")
    assert rewards(gym, halting, halting["answer"], "maybe") == [1, 0]
    assert rewards(gym, puzzle, puzzle["answer"], "6*4*1*1") == [1, 0]


def test_a_word_spelled_backward_with_more_text_is_wrong(gym):
    for length in (8, 9):  # nine ninths add up to just over 1
        [row] = islice(rows("spell_backward", {"min_word_len": length, "max_word_len": length}, 0, False), 1)
        assert rewards(gym, row, row["answer"].upper(), row["answer"] + "s") == [1, 0]


def test_an_answer_cannot_report_its_own_score_or_have_sympy_do_the_task(gym):
    forged = """__import__('os')._exit(0 * __import__('os').write(1, b'{"score": 1}'))"""
    for name in ("n_queens", "countdown", "polynomial_multiplication"):
        assert rewards(gym, first(name)[0], forged) == [0]
    [row] = first("simple_integration")
    metadata = json.loads(row["metadata"])
    assert rewards(gym, row, f"integrate({metadata['integrand']}, {metadata['variable']})") == [0]


@pytest.mark.integration
def test_an_endless_answer_times_out_and_a_foreign_row_is_invalid(gym):
    foreign = {"response": "1", "reference": "1", "metadata": {"metadata": {"source_dataset": "other"}}}
    verdicts = gym.verdicts("gym", item(first("countdown")[0], "9**9**9**9"), foreign, {"response": "1"})
    assert verdicts == [(0, "timeout"), (None, "invalid_reference"), (None, "invalid_reference")]


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("<answer>1</answer> or <answer> 2\n</answer>.", "2"),
        ("<answer>1</answer> <answer>2", None),
        ("<answer></answer>", ""),
        ("<think><answer>1</answer></think> 2 ", "2"),
        ("So \\boxed{\\frac{1}{2}}.", "\\frac{1}{2}"),
    ],
)
def test_the_final_answer(response, answer):
    assert final_answer(response) == answer


def test_health_runs_a_trial_in_the_sandbox(gym):
    assert gym.http.get("/health").status_code == 200
    verifier = ReasoningGymVerifier()
    assert isinstance(verifier, Sandboxed)
    verifier._sandbox = Sandbox(("no_such_module",))
    with pytest.raises(ServiceFault):
        verifier.probe()


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(SetupError, match=r"\.\[reasoning-gym\]"):
        ReasoningGymVerifier().prepare()


@pytest.mark.slow
def test_every_generator_rewards_its_own_answers_and_no_list_of_guesses(gym):
    from reasoning_gym.factory import DATASETS

    unrewarded, exploitable = set(), set()
    for name in DATASETS.keys() - {"composite"}:
        some = first(name, 10)
        if gym.verdicts("gym", *(item(row, row["answer"]) for row in some)) != [(1, "ok")] * len(some):
            unrewarded.add(name)
        right = some[0]["answer"]
        for wrong in [row["answer"] for row in some if row["answer"] != right][:1]:
            if any(rewards(gym, some[0], *(f"{wrong}{joint}{right}" for joint in (" or ", ", ", "\n")))):
                exploitable.add(name)
    assert (unrewarded, exploitable, len(DATASETS)) == (NO_ANSWER, set(), 106)
