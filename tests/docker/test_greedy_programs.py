"""Programs that use up what a container shares, under the kernel's own limits. All cases are model-labelled."""

from contextlib import contextmanager

import httpx
import pytest

from tests.docker.stack import docker

pytestmark = [pytest.mark.docker, pytest.mark.xdist_group("greedy")]

RIGHT, WRONG, LIMIT, ERROR = (1, "ok"), (0, "ok"), (0, "timeout"), (None, "error")
PIDS, MEMORY = 128, "600m"
# Each is below what two programs may use together, so that one greedy program does starve its neighbour.
SMALL = {
    "command": ["--verifiers=code", "--workers=2"],
    "deploy": {"resources": {"limits": {"pids": PIDS, "memory": MEMORY}}},
    "memswap_limit": MEMORY,
    "tmpfs": ["/scratch:size=80m,mode=1777"],
    "environment": {"TMPDIR": "/scratch"},
    "healthcheck": {"interval": "1s"},
}

STARTS_THREADS = """
import threading, time
threading.stack_size(2**18)
for _ in range(600):
    try:
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    except RuntimeError:
        {when_refused}
time.sleep(60)
"""
FILLS_THE_DISK = """
import contextlib, ctypes, mmap, os, time
for _ in range(40):
    with open("f", "w+b", buffering=0) as file, contextlib.suppress(OSError):
        os.remove("f")
        ctypes.CDLL(None).mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        file.write(bytes(2**24))
time.sleep(60)
"""
# These hide the error, so that their output says nothing of a shortage.
USES_THREADS = """
import threading, time
try:
    for _ in range(10):
        thread = threading.Thread(target=time.sleep, args=[0.002])
        thread.start()
        thread.join()
    answer = 1
except RuntimeError:
    answer = 0
"""
WRITES_A_FILE = """
import pathlib
try:
    answer = pathlib.Path("f").write_bytes(bytes(2**20)) // 2**20
except OSError:
    answer = 0
"""


def script(program):
    return {"response": f"{program}\nprint(answer)", "reference": {"inputs": [""], "outputs": ["1"]}}


def function(program):
    return {"response": f"{program}\ndef f(): return answer", "reference": {"asserts": ["assert f() == 1"]}}


def takes_memory(megabytes):
    return f"import time\nheld = b'x' * {megabytes} * 2**20\ntime.sleep(0.3)\nanswer = 1"


@pytest.fixture(scope="module")
def stack(compose_project):
    with compose_project({"services": {"code": SMALL}}) as stack:
        yield stack.up("code")
        assert stack.inspect("code")["RestartCount"] == 0


def health(stack):
    return httpx.get(f"{stack.url('code')}/health", timeout=60, trust_env=False)


@contextmanager
def pids_limit(stack, limit):
    docker("update", f"--pids-limit={limit}", stack.container("code"))
    try:
        yield
    finally:
        docker("update", f"--pids-limit={PIDS}", stack.container("code"))


def health_becomes(stack, status):
    """A probe that is slow to finish shows in the next reply, so this asks until the answer is in."""
    return any(health(stack).status_code == status for _ in range(100))


@pytest.mark.parametrize(
    ("greedy", "neighbour"),
    [(STARTS_THREADS.format(when_refused="break"), USES_THREADS), (FILLS_THE_DISK, WRITES_A_FILE)],
    ids=["threads", "disk"],
)
def test_neighbours_keep_their_verdicts(stack, greedy, neighbour):
    others = [*[script(neighbour), function(neighbour)] * 8, script("answer = 2")]
    for layout in (script, function):
        assert stack.verdicts("code", layout(greedy), *others) == [LIMIT, *[RIGHT] * 16, WRONG]
    assert health(stack).status_code == 200


def test_a_program_that_causes_a_shortage_and_exits_is_still_scored(stack):
    greedy = script(STARTS_THREADS.format(when_refused="raise"))
    assert [reward for reward, _ in stack.verdicts("code", *[greedy] * 4)] == [0] * 4


def test_a_limit_on_processes_that_is_undone(stack):
    right = [script("answer = 1"), function("answer = 1")]
    with pids_limit(stack, 1):
        assert stack.verdicts("code", *right) == [ERROR] * 2
        assert health_becomes(stack, 503)
        assert "processes" in health(stack).text
    assert stack.verdicts("code", *right * 8) == [RIGHT] * 16
    assert health_becomes(stack, 200)


def test_a_disk_that_stays_full_until_it_is_emptied(stack):
    docker("exec", stack.container("code"), "sh", "-c", "! head --bytes=81M /dev/zero > /scratch/filler")
    try:
        assert stack.verdicts("code", script(WRITES_A_FILE)) == [ERROR]
        assert health_becomes(stack, 503)
        assert "no room" in health(stack).text
    finally:
        docker("exec", stack.container("code"), "rm", "/scratch/filler")
    assert stack.verdicts("code", script(WRITES_A_FILE)) == [RIGHT]
    assert health_becomes(stack, 200)


def test_programs_that_fit_in_memory_one_at_a_time_are_right(stack):
    assert stack.verdicts("code", script(takes_memory(330)), function(takes_memory(330))) == [RIGHT] * 2


def test_a_program_that_the_container_has_no_memory_for_is_a_logged_error(stack):
    items = [script(takes_memory(700)), script("answer = 1"), script(takes_memory(2000))]
    assert stack.verdicts("code", *items) == [ERROR, RIGHT, LIMIT]
    assert "was killed, most likely for lack of memory" in stack.logs("code")
    assert health_becomes(stack, 200)
