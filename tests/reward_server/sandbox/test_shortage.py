"""A shortage on the machine leads to a retry or an error, never to a score of 0.

The kernel ends a process that it has no memory for with SIGKILL, so here the tests send that to the server's children.
The tests in tests/docker use the kernel's real limits.
"""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

RIGHT, WRONG, ERROR = (1, "ok"), (0, "ok"), (None, "error")
PRINTS_ONE = {"inputs": [""], "outputs": ["1"]}
QUICK = {"response": "print(1)", "reference": PRINTS_ONE}
# Each waits until the test, which sees its folder, lets it go on.
WAIT = "import os, time\nopen('waiting', 'w').close()\nwhile os.path.exists('waiting'): time.sleep(0.01)\n"
WAITING = {
    "script": {"response": WAIT + "print(1)", "reference": PRINTS_ONE},
    "function": {"response": WAIT + "def f(): return 1", "reference": {"asserts": ["assert f() == 1"]}},
}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch").resolve()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "stderr"


@pytest.fixture(scope="module")
def service(serve, scratch, log):
    program = ("sh", "-c", f'exec "$0" -m reward_server "$@" 2>{log}', sys.executable)
    with serve("code", options=["code.timeout=60"], env={"TMPDIR": str(scratch)}, program=program) as server:
        yield server


@pytest.mark.parametrize("kind", WAITING)
@pytest.mark.parametrize(("kills", "expected"), [(1, RIGHT), (2, RIGHT), (3, ERROR)])
def test_a_killed_program_runs_again_or_is_an_error(service, scratch, log, eventually, kind, kills, expected):
    seen, logged_before = set(), len(log.read_text())

    def next_flag():
        [flag] = eventually(lambda: set(scratch.glob("*/*/waiting")) - seen)
        seen.add(flag)
        return flag

    with ThreadPoolExecutor() as clients:
        reply = clients.submit(service.verdicts, "code", WAITING[kind])
        for _ in range(kills):
            in_folder = service.programs(next_flag().parent)  # a function's tests work there too, and start after it
            min(in_folder, key=lambda process: (process.create_time(), process.pid)).kill()
        if expected == RIGHT:
            next_flag().unlink()
        assert reply.result() == [expected]
    assert log.read_text()[logged_before:].count("was killed, most likely for lack of memory") == kills


@pytest.mark.parametrize(
    "ending",
    [
        "raise OSError(28, 'No space left on device')",
        'raise RuntimeError("can\'t start new thread")',
        "import os; os._exit(9)",
        "import os; os._exit(137)",
        "import os; os.kill(os.getpid(), 9)",
    ],
)
def test_a_program_cannot_feign_a_shortage(service, ending):
    function = {"response": f"def f():\n    {ending}", "reference": WAITING["function"]["reference"]}
    assert service.verdicts("code", {"response": ending, "reference": PRINTS_ONE}, function) == [WRONG] * 2


def test_the_service_outlives_a_cleaning_of_the_temporary_folder(service, scratch):
    assert service.verdicts("code", *[QUICK] * 4) == [RIGHT] * 4
    for folder in scratch.iterdir():
        shutil.rmtree(folder)
    assert service.verdicts("code", *[QUICK] * 4) == [RIGHT] * 4


def test_a_killed_worker_is_an_error_for_its_own_item(server):
    items = [{"response": text} for text in ("a", "killed", "ccc")]
    assert server.verdicts("odd", *items) == [(1, "ok"), ERROR, (3, "ok")]


@pytest.mark.integration
def test_while_no_worker_can_be_forked_items_are_errors_and_health_says_so(serve, eventually, tmp_path):
    flag = tmp_path / "refuse"
    (tmp_path / "mine.py").write_text(f"""
import os
def refusing_fork(fork=os.fork):
    if os.path.exists({str(flag)!r}):
        raise BlockingIOError(11, "Resource temporarily unavailable")
    return fork()
os.fork = refusing_fork  # root is not bound by RLIMIT_NPROC
def verify(response):
    return 1
""")
    with serve("mine=mine.py:verify", cwd=tmp_path) as server:
        [template] = psutil.Process(server.process.pid).children()
        first, second = template.children()
        flag.touch()
        first.kill()
        assert server.verdicts("mine", *[{"response": ""}] * 8) == [RIGHT] * 8
        assert server.http.get("/health").status_code == 200
        second.kill()
        assert server.verdicts("mine", {"response": ""}) == [ERROR]
        assert eventually(lambda: server.http.get("/health").status_code == 503)
        assert "cannot fork" in server.http.get("/health").text
        flag.unlink()
        assert eventually(lambda: server.http.get("/health").status_code == 200)
        assert server.verdicts("mine", {"response": ""}) == [RIGHT]
        assert template.is_running()


@pytest.mark.integration
def test_a_python_without_the_newer_calls(serve, tmp_path):
    """Conda's builds lack these names, and so do some of uv's."""
    (tmp_path / "sitecustomize.py").write_text("""
import os, signal
for module in (os, os.sys.modules["posix"], signal):
    for name in dir(module):
        if any(part in name.lower() for part in ("memfd", "mfd_", "pidfd", "eventfd", "copy_file_range", "getrandom")):
            delattr(module, name)
open(__file__ + ".ran", "w").close()
""")
    function = {"response": "def f(): return 1", "reference": WAITING["function"]["reference"]}
    with serve("code", env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.verdicts("code", QUICK, function) == [RIGHT] * 2
    assert (tmp_path / "sitecustomize.py.ran").exists()
