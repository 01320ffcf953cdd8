"""What a program cannot do. Each try is aimed at a file, socket or process that the test itself made."""

import socket
import subprocess

import pytest


@pytest.fixture
def run(server):
    def run_code(code):
        reply = server.http.post("/run_code", json={"code": code, "language": "python", "run_timeout": 20}).json()
        return reply["run_result"] | {"limit": reply["message"]}

    return run_code


@pytest.mark.parametrize(
    "statement",
    [
        "open(path).read()",
        "open(path, 'a')",
        "open(path + '.new', 'w')",
        "os.listdir(os.path.dirname(path))",
        "os.remove(path)",
        "os.truncate(path, 0)",
        "os.chmod(path, 0o777)",
        "os.symlink(path, 'link')",
        "os.listdir('..')",
    ],
)
def test_no_access_to_the_host_s_files(run, tmp_path, statement):
    (file := tmp_path / "private").write_text("kept")
    assert "PermissionError" in run(f"import os\npath = {str(file)!r}\n{statement}")["stderr"]
    assert file.read_text() == "kept"


def test_no_network(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "PermissionError" in run(f"import socket\nsocket.socket().connect({listener.getsockname()})")["stderr"]


def test_no_signal_or_limit_reaches_another_process(run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        for statement in ("os.kill(pid, 9)", "resource.prlimit(pid, 0, (0, 0))", "open(f'/proc/{pid}/environ')"):
            assert "PermissionError" in run(f"import os, resource\npid = {other.pid}\n{statement}")["stderr"]
        assert other.poll() is None


def test_no_view_of_the_environment_or_of_open_files(run):
    assert "hunter2" not in (printed := run("import os; print(os.environ)")["stdout"])
    assert "HOME" in printed
    assert run("import os; print([fd for fd in range(99) if os.path.exists(fd)])")["stdout"] == "[0, 1, 2]\n"


def test_the_expected_values_are_not_in_the_program_s_memory(server):
    program = """
import gc, sys
def f():
    frames = [sys._getframe()]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    holders = gc.get_objects() + [frame.f_locals for frame in frames]
    return any(isinstance(x, str) and "need" + str("le") in x for x in gc.get_referents(*holders))
"""
    reference = {"asserts": ["assert f() is False, 'needle'"]}
    finds_its_own = {"response": program + "mine = 'needle'", "reference": reference}
    assert server.verdicts("code", {"response": program, "reference": reference}, finds_its_own) == [
        (1, "ok"),
        (0, "ok"),
    ]


def test_a_program_cannot_leave_a_sleeping_child(server):
    program = "import subprocess\nprint(1)\nsubprocess.run(['sleep', '600'])"
    [result] = server.score("code", {"response": program, "reference": {"inputs": [""], "outputs": ["1"]}})
    assert (result["reward"], "PermissionError" in result["detail"]) == (0, True)
    assert "sleep" not in [process.name() for process in server.descendants()]


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("while True: print('x' * 10**5)", "over the output limit"),
        ("bytearray(2**30)", "over the memory limit"),
        ("import time\nfor n in range(300): open(str(n), 'w')\ntime.sleep(30)", "over the limit on files"),
        (
            "import os, time\nheld = []\nfor _ in range(5):\n    held.append(open('f', 'wb'))\n    os.remove('f')\n"
            "    held[-1].truncate(15 * 2**20)\ntime.sleep(30)",
            "over the limit on files",
        ),
        ("import time\nheld = [open(n, 'wb') for n in 'abcd']\nfor f in held: f.truncate(2**24)\ntime.sleep(0.3)", ""),
        (
            "import threading, time\nthreading.stack_size(2**16)\n"
            "for _ in range(80): threading.Thread(target=time.sleep, args=[30]).start()",
            "over the limit on threads",
        ),
    ],
)
def test_limits(run, code, limit):
    assert run(code)["limit"] == limit


@pytest.mark.parametrize("main_thread", ["stays", "exits"])
def test_deleted_files_that_are_only_mapped_count(run, main_thread):
    code = f"""
import ctypes, mmap, os, threading, time
libc = ctypes.CDLL(None)
def hoard():
    for _ in range(5):
        with open("f", "w+b") as file:
            file.truncate(2**24)
            libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        os.remove("f")
    time.sleep(30)
threading.Thread(target=hoard).start()
if {main_thread == "exits"}:
    libc.pthread_exit(None)
"""
    assert run(code)["limit"] == "over the limit on files"


def test_small_temporary_files_may_be_mapped(run):
    code = """
import mmap, tempfile, time
maps = []
for _ in range(8):
    with tempfile.TemporaryFile() as file:
        file.truncate(4096)
        maps.append(mmap.mmap(file.fileno(), 0))
time.sleep(0.3)
"""
    result = run(code)
    assert (result["return_code"], result["limit"]) == (0, "")


def test_a_thread_cannot_have_open_files_of_its_own(run):
    close_range, unshare = 436, 2
    call = f"import ctypes; print(ctypes.CDLL(None).syscall({close_range}, 99, 99, {{}}))"
    assert [run(call.format(flags))["stdout"] for flags in (0, unshare)] == ["0\n", "-1\n"]


def test_the_standard_library_finds_its_shared_libraries_and_data(run):
    """In conda's Python they lie under its own prefix."""
    code = """
import bz2, ctypes, datetime, hashlib, lzma, sqlite3, ssl, xml.parsers.expat, zoneinfo
sqlite3.connect("db").executescript("create table t (x); insert into t values (42)")
print(sqlite3.connect("db").execute("select x from t").fetchall(), len(hashlib.pbkdf2_hmac("sha256", b"", b"", 1)))
print(datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")).utcoffset())
"""
    result = run(code)
    assert (result["stdout"], result["stderr"]) == ("[(42,)] 32\n9:00:00\n", "")


def test_a_limit_cannot_be_raised(run):
    assert "ValueError" in run("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")["stderr"]


def test_ordinary_programs_work_and_repeat_themselves(run):
    code = """
import asyncio, dataclasses, datetime, decimal, hashlib, pickle, random, tempfile, uuid, zlib
@dataclasses.dataclass
class Point:
    x: int
with tempfile.TemporaryFile() as file:
    pickle.dump(Point(1), file)
print(asyncio.run(asyncio.sleep(0, "é")), random.random(), list({"a", "b", "c", "d"}))
"""
    first, second = run(code), run(code)
    assert (first["stderr"], first["stdout"][:4]) == ("", "é 0.")
    assert first["stdout"] == second["stdout"]
