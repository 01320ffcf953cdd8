"""Retries and time budgets: a busy machine never causes a 0, and a wrong program cannot turn its 0 into an error."""

import itertools
import multiprocessing
import time
from contextlib import contextmanager

import pytest

from reward_server.errors import ServiceFault, SetupError
from reward_server.protocol import Item
from reward_server.sandbox import limits, shortage
from reward_server.verifiers.code import verifier
from reward_server.verifiers.code.run_code import RunItem, RunRequest

pytestmark = pytest.mark.integration

RIGHT, WRONG, LIMIT = (1, "ok"), (0, "ok"), (0, "timeout")
FEIGNS = 'import sys, time\nprint("can\'t start new thread", file=sys.stderr, flush=True)\n'
ASSERTS = {"asserts": ["assert f() == 1"]}


def cases(*outputs):
    return {"inputs": [""] * len(outputs), "outputs": list(outputs)}


def verdict(judge, response, reference):
    result = judge.judge(Item(response=response, reference=reference))
    return result.reward, result.status


@pytest.fixture
def judge(monkeypatch):
    """A verifier whose responses have 2 s of their own. Its clock is ample, and no real shortage reaches it."""
    monkeypatch.setattr(verifier, "ALL_CASES_SECONDS", 2)
    monkeypatch.setattr(limits, "CLOCK_FACTOR", 30)
    monkeypatch.setattr(shortage, "counters", dict)
    judge = verifier.CodeVerifier(timeout=1)
    judge.probe()
    yield judge
    judge._close_sandbox()


@pytest.fixture
def turns(judge, monkeypatch):
    """Return a list that records, for each attempt, whether it ran alone."""
    taken, turn = [], shortage.turn
    monkeypatch.setattr(shortage, "turn", lambda alone: taken.append(alone) or turn(alone))
    return taken


def keep_refusing(monkeypatch, kind=shortage.PROCESSES, when=lambda: True):
    count = itertools.count(1)
    monkeypatch.setattr(shortage, "counters", lambda: {kind: when() and next(count)})


def delay_turns(monkeypatch, seconds):
    """Delay each attempt's taking of the workers' lock by the next of `seconds`."""
    turn, delays = shortage.turn, iter(seconds)

    @contextmanager
    def late_turn(alone):
        time.sleep(next(delays, 0))
        with turn(alone):
            yield

    monkeypatch.setattr(shortage, "turn", late_turn)


def test_repeats_and_waits_for_a_turn_are_not_the_program_s_time(judge, turns, monkeypatch):
    keep_refusing(monkeypatch, when=lambda: not turns[-1])
    delay_turns(monkeypatch, [1.5])
    assert verdict(judge, "import time\ntime.sleep(0.4)\nprint(1)", cases("1", "1")) == RIGHT
    assert turns == [False, False, True] * 2


def test_a_program_that_causes_shortages_runs_alone_only_once(judge, turns, monkeypatch):
    keep_refusing(monkeypatch)
    assert verdict(judge, "print(1)", cases("1", "1", "2")) == WRONG
    assert turns == [False, False, True, False, False]


def test_a_repeat_that_the_clock_has_no_room_for_is_left_out(judge, turns, monkeypatch):
    monkeypatch.setattr(verifier, "ALL_CASES_SECONDS", 100)
    monkeypatch.setattr(limits, "CLOCK_FACTOR", 1.015)
    keep_refusing(monkeypatch)
    assert verdict(judge, "import time\ntime.sleep(99)", cases("1")) == LIMIT
    assert turns == [False, True]


@pytest.mark.parametrize(("kind", "attempts"), [(shortage.PROCESSES, 3), ("the disk", 1)])
def test_a_timeout_is_repeated_if_a_thread_was_refused(judge, turns, monkeypatch, kind, attempts):
    judge.timeout = 0.1
    keep_refusing(monkeypatch, kind)
    assert verdict(judge, "import time\ntime.sleep(99)", cases("1")) == LIMIT
    assert len(turns) == attempts


def test_a_slow_feigner_runs_once_and_beside_its_neighbour(judge, turns):
    judge.timeout, context = 0.2, multiprocessing.get_context("fork")
    started, done = context.Event(), context.Event()

    def neighbour():
        with shortage.turn(alone=False):
            started.set()
            raise SystemExit(not done.wait(30))  # a feigner that asks to be alone waits for this

    process = context.Process(target=neighbour)
    process.start()
    started.wait(30)
    found = verdict(judge, FEIGNS + "time.sleep(99)", cases("1"))
    done.set()
    process.join()
    assert (found, turns, process.exitcode) == (LIMIT, [False], 0)


def test_a_printed_shortage_that_is_real_is_an_error(judge, monkeypatch):
    monkeypatch.setattr(shortage, "MAX_FOLDER_BYTES", 2**70)
    with pytest.raises(ServiceFault, match="no room"):
        verdict(judge, FEIGNS, cases("1"))


def test_the_comparing_of_a_huge_output_is_the_program_s_time(judge, monkeypatch):
    def slow_comparison(*_):
        until = time.thread_time() + 0.5
        while time.thread_time() < until:
            pass
        return True

    judge.timeout = 0.2
    monkeypatch.setattr(verifier, "ALL_CASES_SECONDS", 0.4)
    monkeypatch.setattr(limits, "CLOCK_FACTOR", 10)
    monkeypatch.setattr(verifier, "same_output", slow_comparison)
    assert verdict(judge, "print(1)", cases(*"1" * 12)) == LIMIT


def test_only_the_program_s_own_time_decides_its_verdict(judge):
    slow = "import time\ntime.sleep(0.5)\nprint(1)"
    assert [verdict(judge, slow, cases(*"1" * count)) for count in (3, 7)] == [RIGHT, LIMIT]


def test_sleep_between_short_bursts_of_work_is_charged(judge):
    bursts = """import time
def f():
    for burst in range(1, 75):
        while time.process_time() < burst * 0.0102: pass
        time.sleep(0.04)
    return 1"""
    assert verdict(judge, bursts, ASSERTS) == LIMIT


@pytest.mark.parametrize(
    ("item", "delays"),
    [
        (Item(response="print(1)", reference=cases("2", "1", "1")), [0, 0.3]),
        (Item(response="import time\ntime.sleep(99)", reference=ASSERTS), []),
        (RunItem(response="", request=RunRequest(code="import time\ntime.sleep(99)", language="python")), []),
    ],
    ids=["after a failed case", "function", "run_code"],
)
def test_a_clock_that_runs_out_first_is_an_error(judge, monkeypatch, item, delays):
    judge.mode, judge.timeout = "pass_rate", 10
    monkeypatch.setattr(verifier, "ALL_CASES_SECONDS", 20)
    monkeypatch.setattr(limits, "CLOCK_FACTOR", 0.01)
    delay_turns(monkeypatch, delays)
    with pytest.raises(ServiceFault, match="too busy"):
        judge.judge(item)


def test_a_refusal_to_start_for_lack_of_room_does_not_blame_the_kernel(judge, monkeypatch):
    keep_refusing(monkeypatch)
    monkeypatch.setattr(shortage, "MAX_FOLDER_BYTES", 2**70)
    with pytest.raises(SetupError, match="no room") as refused:
        judge.prepare()
    assert "Linux" not in str(refused.value)
