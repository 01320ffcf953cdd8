"""Workers that hang, crash or eat memory, and processes that must not be left."""

import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.processes import alive

pytestmark = pytest.mark.integration

ENDLESS_PROGRAM = {"response": "while True: pass", "reference": {"inputs": [""], "outputs": ["1"]}}


@pytest.mark.parametrize("fault", ["spin", "sleep", "crash", "exit", "eat"])
def test_a_fault_costs_only_its_own_item(server, fault):
    server.score("odd", *[{"response": "warm"}] * 64)  # so that items travel in chunks
    items = [{"response": text} for text in ("a", "bb", fault, "ccc", "dddd")]
    assert server.verdicts("odd", *items) == [(1, "ok"), (2, "ok"), (0, "timeout"), (3, "ok"), (4, "ok")]


def test_a_crash_is_retried_once(server, tmp_path):
    assert server.verdicts("odd", {"response": "crash once", "reference": str(tmp_path / "flag")}) == [(10, "ok")]


def test_more_stuck_answers_than_workers_then_an_easy_one(serve):
    stuck = {"response": r"\boxed{\sum_{k=1}^{1000000000} \frac{1}{k^{k}+\sqrt{k}}}", "reference": "7"}
    with serve("math", options=["math.timeout=0.3"]) as server:
        before = len(server.descendants())
        verdicts = server.verdicts("math", *[stuck] * 3, {"response": "7", "reference": "7"})
        assert verdicts == [(0, "timeout")] * 3 + [(1, "ok")]
        assert (
            server.verdicts("math", *[{"response": r"\boxed{9^{9^{9^{9}}}}", "reference": "7"}] * 2) == [(0, "ok")] * 2
        )
        assert len(server.descendants()) <= before


def test_a_verifier_that_raises_is_an_error_that_is_counted_and_logged(serve, capfd):
    with serve("odd") as server:
        items = [{"response": text} for text in ("raise", "nan", "none", "bad data", "")]
        assert server.verdicts("odd", *items) == [(None, "error")] * 3 + [(None, "invalid_reference"), (0, "ok")]
        assert 'reward_items_total{status="error",verifier="odd"} 3.0' in server.http.get("/metrics").text
    _, *after_the_start = capfd.readouterr().err.splitlines()
    assert after_the_start == ["reward-server: odd failed on 3 of 5 items: \"KeyError: 'oops'\""]


def test_a_verifier_may_use_multiprocessing_and_names_that_exist_only_for_type_checkers(serve, tmp_path):
    """Python 3.14 changes the default start method, and evaluates annotations late."""
    annotation = "Absent" if sys.version_info >= (3, 14) else "'Absent'"
    (tmp_path / "mine.py").write_text(f"""
import multiprocessing
def verify(response: {annotation}):
    child = multiprocessing.Process(target=lambda: exit(len(response)))
    child.start()
    child.join()
    return child.exitcode
""")
    checker = f"def check(input, expected, output: {annotation}): return int(output) == 1"
    with serve(f"code,mine={tmp_path}/mine.py:verify") as server:
        assert server.verdicts("mine", {"response": "abc"}) == [(3, "ok")]
        checked = {"response": "print(1)", "reference": {"inputs": [""], "checker": checker}}
        assert server.verdicts("code", checked) == [(1, "ok")]


@pytest.mark.parametrize("depth", [1, 2, 3], ids=["template", "workers", "launchers"])
def test_the_service_recovers_when_its_processes_are_killed(serve, eventually, tmp_path, depth):
    right = {"response": "print(1)", "reference": ENDLESS_PROGRAM["reference"]}
    with serve("code", env={"TMPDIR": str(tmp_path)}) as server:
        assert server.verdicts("code", *[right] * 8) == [(1, "ok")] * 8
        victims = [psutil.Process(server.process.pid)]
        for _ in range(depth):
            victims = [child for victim in victims for child in victim.children()]
        # The template's workers die a moment after it, and an item that meets two dying workers is an error.
        followers = victims[0].children() if depth == 1 else []
        for victim in victims:
            victim.kill()
        assert eventually(lambda: victims and not alive([*victims, *followers]))
        assert server.verdicts("code", *[right] * 8) == [(1, "ok")] * 8


@pytest.mark.parametrize("ending", ["kill", "stdin"])
def test_nothing_outlives_the_server(serve, eventually, tmp_path, ending):
    options = ["odd.timeout=600", "code.timeout=600"]
    with serve("odd,code", options=options, env={"TMPDIR": str(tmp_path)}) as server:
        for verifier, item in (("odd", {"response": "sleep"}), ("code", ENDLESS_PROGRAM)):
            with pytest.raises(httpx.ReadTimeout):
                server.http.post(f"/v1/verifiers/{verifier}/score", json={"items": [item]}, timeout=0.5)
        assert eventually(lambda: server.programs(tmp_path))
        assert eventually(lambda: "sleep" in [child.name() for child in server.descendants()])
        family = [psutil.Process(server.process.pid), *server.descendants()]
        server.process.kill() if ending == "kill" else server.process.stdin.close()
        assert eventually(lambda: not alive(family))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_answers_the_requests_in_flight(serve, eventually, tmp_path, capfd, number):
    def is_listening():
        return any(each.status == "LISTEN" for each in psutil.Process(server.process.pid).net_connections())

    flag = tmp_path / "held"
    with serve("odd", options=["odd.timeout=60"]) as server, ThreadPoolExecutor() as clients:
        held = clients.submit(server.verdicts, "odd", {"response": "hold", "reference": str(flag)})
        assert eventually(flag.exists)
        server.process.send_signal(number)
        assert eventually(lambda: not is_listening())
        flag.unlink()
        assert (held.result(), server.process.wait()) == ([(4, "ok")], 0)
    out, err = capfd.readouterr()
    assert (out, err.splitlines()[1:]) == ("", [])  # only the line that says what it serves


def storm(fraction_of_faults, rounds):
    """Each client's requests: a verifier, an item, and the verdict that it gets when the service is idle."""
    draw = random.Random(0)
    reference = {"asserts": ["assert f(100000) == 4999950000"]}
    usual = [
        ("math", {"response": r"\boxed{\sqrt{8}}", "reference": r"2\sqrt2"}, (1, "ok")),
        ("math", {"response": r"\boxed{(x+1)^2}", "reference": "x^2+1"}, (0, "ok")),
        ("code", {"response": "def f(n): return sum(range(n))", "reference": reference}, (1, "ok")),
        ("code", {"response": "def f(n): return n", "reference": reference}, (0, "ok")),
        ("odd", {"response": "abc"}, (3, "ok")),
    ]
    faults = [("odd", {"response": fault}, (0, "timeout")) for fault in ("spin", "sleep", "crash", "eat")]
    for program in ("while True: pass", "import time; time.sleep(600)", "x = bytearray(2**40)"):
        faults.append(("code", {"response": program, "reference": reference}, (0, "timeout")))
    faults.append(("code", {"response": "import ctypes; ctypes.string_at(0)", "reference": reference}, (0, "ok")))
    return [draw.choice(faults if draw.random() < fraction_of_faults else usual) for _ in range(64 * rounds)]


@pytest.mark.parametrize("rounds", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_64_clients_with_one_bad_item_in_twenty(serve, eventually, rounds):
    def run(requests):
        with ThreadPoolExecutor(64) as clients:
            verdicts = list(clients.map(lambda request: server.verdicts(*request[:2])[0], requests))
        assert verdicts == [expected for _, _, expected in requests]
        family = alive([psutil.Process(server.process.pid), *server.descendants()])
        return family, sum(process.memory_full_info().pss for process in family)

    options = ["code.timeout=0.5", "odd.timeout=0.3", "odd.memory_mb=128"]
    with serve("math,code,odd", options=options) as server:
        calm_family, calm_memory = run(storm(0, 2))
        run(storm(1 / 20, rounds))
        family, memory = run(storm(0, 1))
        assert len(family) == len(calm_family)
        assert memory < 1.2 * calm_memory
    assert eventually(lambda: not alive(family))
