"""A reward function may do what it does anywhere else, and a response gains nothing by hanging one."""

import fcntl
import functools
import os
import signal
import time
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import torch

import rlhf
from tests.support.commands import run_command
from tests.support.models import weights_of
from tests.support.runs import command, finish, live_settings, read_rows, start, write_recipe, write_rows

pytestmark = pytest.mark.integration

HABITS = """
import asyncio, multiprocessing, os, random, signal, sys, tempfile, time
from concurrent.futures import ProcessPoolExecutor

os.chdir(os.path.dirname(__file__))

def length(text):
    return len(text)

def plain(completions, **_):
    return list(map(length, completions))

def with_children(completions):
    assert os.path.exists("habits.py")
    with multiprocessing.Pool(2) as pool:
        lengths = pool.map(length, completions)
    with ProcessPoolExecutor(1) as pool:
        assert list(pool.map(length, completions)) == lengths
    for _ in range(5):
        child = multiprocessing.Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM
    if not (pid := os.fork()):
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
    print("a reward speaks")
    return lengths

def with_all_children(completions):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(length, "ab").result() == 2
    return with_children(completions)

def with_settings(completions):
    import numpy, torch
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float16)
    torch.set_default_device("meta")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    return asyncio.run(asyncio.sleep(0, plain(completions)))

def leaves_a_child(completions):
    child = multiprocessing.Process(target=time.sleep, args=[120])
    child.start()
    with open("child.tmp", "w") as file:
        file.write(str(child.pid))
    os.rename("child.tmp", "child")
    time.sleep(120)
"""

SLOW = """
import os, time

def note(count):
    with open(__file__ + ".calls", "a") as file:
        print(count, file=file)

def batch(completions):
    note(len(completions))
    time.sleep(0.15 * len(completions))
    return [len(completions)] * len(completions)

def each(solution_str):
    note(1)
    time.sleep(0.15)
    return 1

def trips(completions):
    if any(text.startswith({word!r}) for text in completions):
        {action}
    return [-1 - len(text) for text in completions]
"""


@pytest.fixture
def habits(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "habits.py").write_text(HABITS)
    return tmp_path / "code" / "habits.py"


def train(model, folder, *rewards, output="run", **sections):
    settings = live_settings(model, folder, output, rewards=list(rewards), **{"train": {"steps": 2}} | sections)
    status, said = run_command("train", write_recipe(folder / "recipe.yaml", settings))
    assert status == 0, said
    return read_rows(folder / output / "rollouts.jsonl")


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_function_s_children_and_settings_do_not_change_the_run(tiny, tmp_path, habits):
    here = Path.cwd()
    for name in ("plain", "with_children", "with_settings"):
        rows = train(tiny(), tmp_path, {"function": f"{habits}:{name}"}, output=name)
        assert [row["reward"] for row in rows] == [len(row["response"]) for row in rows]
        assert (Path.cwd(), torch.is_grad_enabled(), torch.get_default_dtype()) == (here, True, torch.float32)
        assert torch.equal(weights_of(tmp_path / name / "model"), weights_of(tmp_path / "plain" / "model"))


def test_what_a_file_sets_at_import_holds_for_its_functions_alone(tiny, tmp_path):
    code = "import torch\ntorch.set_grad_enabled(False)\n"
    code += "def no_grad(completions):\n    return [not torch.is_grad_enabled()] * len(completions)\n"
    (tmp_path / "inference.py").write_text(code)
    rows = train(tiny(), tmp_path, {"function": f"{tmp_path}/inference.py:no_grad"})
    assert {row["reward"] for row in rows} == {1} and torch.is_grad_enabled()


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_pools_work_on_real_ranks_and_in_a_function_s_own_process(ranks, tiny, tmp_path, habits):
    rewards = [{"function": f"{habits}:with_all_children", "process": own} for own in (False, True)]
    settings = live_settings(tiny(), tmp_path, rewards=rewards, train={"steps": 2}) | {"output_dir": "run"}
    recipe = write_recipe(tmp_path / "recipe.yaml", settings)
    status, said = finish(start(command("train", recipe, "--gpus", ranks), cwd=tmp_path))
    assert (status, said.count("a reward speaks")) == (0, 4), said
    rows = read_rows(tmp_path / "run" / "rollouts.jsonl")
    assert len(rows) == 32 and all(row["reward"] == 2 * len(row["response"]) for row in rows)


def test_a_forked_child_keeps_neither_the_lock_nor_the_server_after_a_kill(tiny, tmp_path, habits):
    settings = live_settings(
        tiny(), tmp_path, rewards=[{"function": f"{habits}:leaves_a_child"}, {"verifier": "format"}]
    )
    with start(command("train", write_recipe(tmp_path / "recipe.yaml", settings))) as trainer:
        try:
            eventually(habits.with_name("child").exists)
            child = psutil.Process(int(habits.with_name("child").read_text()))
            [server] = [one for one in psutil.Process(trainer.pid).children() if "reward_server" in one.cmdline()]
            trainer.kill()
            trainer.wait()
            with (tmp_path / "run" / ".lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
            assert child.status() == psutil.STATUS_SLEEPING
        finally:
            os.killpg(trainer.pid, signal.SIGKILL)


@pytest.mark.parametrize(("name", "calls"), [("batch", [8, 2, 2, 2, 2, 8, 8]), ("each", [1] * 24)])
def test_a_healthy_batch_that_outlasts_the_timeout_is_not_redone_at_every_step(name, calls, tiny, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW.format(word="", action="pass"))
    reward = {"function": f"{tmp_path}/slow.py:{name}", "process": True, "timeout": 1}
    rows = train(tiny(), tmp_path, reward, train={"steps": 3}, rollout={"samples_per_prompt": 2})
    assert list(map(int, (tmp_path / "slow.py.calls").read_text().split())) == calls
    assert all(row["reward"] for row in rows)


@pytest.mark.parametrize("action", ["time.sleep(600)", pytest.param("os._exit(1)", marks=pytest.mark.slow)])
def test_a_response_that_hangs_or_kills_a_function_ranks_last_and_costs_its_group_nothing(action, tiny, tmp_path):
    (tmp_path / "fine.py").write_text(SLOW.format(word="none", action="pass"))
    before = train(tiny(), tmp_path, {"function": f"{tmp_path}/fine.py:trips"}, output="fine", train={"steps": 1})
    culprit = max(before, key=lambda row: len(row["response"]))["response"]
    (tmp_path / "trap.py").write_text(SLOW.format(word=culprit, action=action))
    reward = {"function": f"{tmp_path}/trap.py:trips", "process": True, "timeout": 1}
    rows = train(tiny(), tmp_path, reward, train={"steps": 1})
    [failed] = [row for row in rows if row["response"] == culprit]
    others = [row for row in rows if row is not failed]
    assert [row["reward"] for row in others] == [-1 - len(row["response"]) for row in others]
    assert failed["reward"] <= min(row["reward"] for row in others if row["group"] == failed["group"])


def test_a_function_that_raises_stops_the_run_and_names_the_row_but_no_secret(tiny, tmp_path):
    def compute_score(solution_str):
        raise ConnectionError("no answer from http://me:hunter2-hunter2@grader/v1")

    with pytest.raises(rlhf.RunError, match=r"(?s)no answer from.*the response .*prompts\.jsonl") as raised:
        rlhf.train(rlhf.load_recipe(live_settings(tiny(), tmp_path)), [compute_score])
    assert "hunter2" not in str(raised.value)


def test_every_signature_may_take_truncated_and_group(tiny, tmp_path):
    seen = defaultdict(list)

    def trl(completions, factor, **columns):
        seen["trl"] += zip(completions, columns["truncated"], columns["group"], strict=True)
        return [factor * columns["group"].count(group) for group in columns["group"]]

    class Verl:
        async def __call__(self, solution_str, truncated, group):
            seen["verl"].append((solution_str, truncated, group))
            return 0

    def verl_batch(solution_strs, truncated, group):
        seen["batch"] += zip(solution_strs, truncated, group, strict=True)
        return [0] * len(group)

    settings = live_settings(tiny(), tmp_path, train={"steps": 1}, rollout={"max_new_tokens": 30})
    run = rlhf.train(rlhf.load_recipe(settings), [functools.partial(trl, factor=2), Verl(), verl_batch])
    rows = read_rows(run / "rollouts.jsonl")
    expected = [(row["response"], row["finish_reason"] == "length", row["group"]) for row in rows]
    assert {cut for _, cut, _ in expected} == {True, False}
    assert seen == dict.fromkeys(("trl", "verl", "batch"), expected)
    assert {row["reward"] for row in rows} == {2 * 4}


def test_a_row_s_own_group_column_is_kept(tiny, tmp_path):
    rows = write_rows(tmp_path / "own.jsonl", [{"prompt": f"w{5 + index}", "group": 70} for index in range(4)])
    settings = live_settings(tiny(), tmp_path, train={"steps": 1}, data={"train": rows})
    run = rlhf.train(rlhf.load_recipe(settings), [lambda completions, group: group])
    assert {row["reward"] for row in read_rows(run / "rollouts.jsonl")} == {70}


@pytest.mark.parametrize("verifier", ["math", "strict=math"])
def test_math_refuses_rows_without_an_answer_under_any_name(verifier, tiny, tmp_path):
    data = {"train": write_rows(tmp_path / "rows.jsonl", [{"prompt": "w5"}] * 4)}
    settings = live_settings(tiny(), tmp_path, data=data, rewards=[{"verifier": verifier}])
    status, said = run_command("train", write_recipe(tmp_path / "recipe.yaml", settings))
    assert status == 2 and "answer" in said, said
