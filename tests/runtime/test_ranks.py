"""The command loop on real ranks: results, objects, and errors that reach the caller."""

import textwrap

import pytest

from tests.support.runs import ROOT, finish, launcher, live_settings, start

pytestmark = pytest.mark.integration

IMPORTS = """
import functools, os, threading, time, pytest, torch, torch.distributed as dist, rlhf
from rlhf.runtime.ranks import run_job
rank = lambda: int(os.environ["RANK"])
"""


def run(tmp_path, ranks, body):
    (tmp_path / "script.py").write_text(IMPORTS + textwrap.dedent(body))
    return finish(start(launcher(ranks, "script"), env={"PYTHONPATH": f"{ROOT}:{tmp_path}"}), 300)


def test_commands_and_their_errors(tmp_path):
    body = """
    class Counter:
        def __init__(self):
            self.count = 10 * rank()
        def add(self, amount):
            self.count += amount
            return self.count
        def close(self):
            print(f"closed at {self.count}\\n", end="", flush=True)

    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def raises_on(chosen, make_error):
        if rank() == chosen:
            raise make_error()

    def job(ranks):
        counter = ranks.create(Counter)
        assert ranks.run(counter.add, 1) == [1, 11, 21]
        assert ranks.run_each(functools.partial(counter.add, amount) for amount in (1, 2, 3)) == [2, 13, 24]
        for chosen in range(3):
            with pytest.raises(KeyError, match="missing"):
                ranks.run(raises_on, chosen, lambda: KeyError("missing"))
        with pytest.raises(rlhf.RunError, match="Awkward: this and that"):  # it cannot be unpickled
            ranks.run(raises_on, 2, lambda: Awkward("this", "that"))
        with pytest.raises(TypeError, match="pickle"):
            ranks.run(threading.Lock)
        with pytest.raises(TypeError, match="pickle"):
            ranks.run(print, threading.Lock())
        with pytest.raises(ZeroDivisionError):  # the others do not sleep to the end
            sleep = functools.partial(time.sleep, 900)
            ranks.run_each([sleep, sleep, lambda: 1 / 0], independent=True)
        return ranks.run(counter.add, 0)

    assert run_job(job) == [2, 13, 24]
    with pytest.raises(rlhf.InputError, match="a mistake"):
        run_job(lambda ranks: ranks.run(raises_on, 1, lambda: rlhf.InputError("a mistake")))
    assert run_job(lambda ranks: ranks.run(rank)) == [0, 1, 2]

    def leaves_the_others_waiting():
        raises_on(2, lambda: MemoryError("on the last rank"))
        dist.all_reduce(torch.ones(1))

    with pytest.raises(MemoryError, match="on the last rank"):
        run_job(lambda ranks: ranks.run(leaves_the_others_waiting))
    print("the program goes on on rank", rank())
    """
    status, output = run(tmp_path, 3, body)
    assert status == 0 and "Traceback" not in output, output
    assert all(f"closed at {count}\n" in output for count in (2, 13, 24))
    assert "the program goes on on rank 0" in output


def test_a_failure_on_another_rank_is_raised_by_rlhf_train(tiny, tmp_path):
    body = f"""
    from rlhf.models.networks import Network

    def fails_on_rank_1(*arguments, forward=Network.forward):
        if rank() == 1 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory, say")
        return forward(*arguments)

    Network.forward = fails_on_rank_1
    try:
        rlhf.train({live_settings(tiny(), tmp_path)!r})
    except torch.OutOfMemoryError as error:
        print("caught on rank", rank(), error, *error.__notes__)
    """
    status, output = run(tmp_path, 2, body)
    assert status == 0 and "caught on rank 0 CUDA out of memory, say It was raised on rank 1" in output, output
