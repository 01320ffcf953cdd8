"""The code verifier, through a real server and its real sandbox. All cases are model-labelled."""

import base64
import json
import sys

import pytest

from reward_server.protocol import Item
from reward_server.sandbox import limits
from reward_server.verifiers.code import verifier

RIGHT, WRONG, LIMIT, BAD_DATA = (1, "ok"), (0, "ok"), (0, "timeout"), (None, "invalid_reference")
ADD = {"asserts": ["assert add(1, 2) == 3", "assert abs(add(-1, 0.5) + 0.5) < 1e-9"]}
GOOD = "def add(a, b):\n    return a + b\n"
DOUBLE = {"inputs": ["2\n", "5\n"], "outputs": ["4\n2\n", "10\n5\n"]}
ECHO = "n = int(input())\nprint(2 * n)\nprint(n)\n"
PROMPT = '''from typing import List


def encode(xs: List[int]):
    return [x + 1 for x in xs]


def decode(xs: List[int]):
    """Undoes encode."""
'''
DECODE = {
    "entry_point": "decode",
    "test": "def check(f):\n    assert f(encode([1, 2])) == [1, 2]\n    assert f([]) == []",
}


def fenced(*programs):
    return "".join(f"Here:\n```python\n{program}\n```\n" for program in programs)


def verdict(server, program, reference, **fields):
    return server.verdicts("code", {"response": fenced(program), "reference": reference, **fields})[0]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (GOOD, RIGHT),
        (GOOD + "print('debug')\nif __name__ == '__main__':\n    input()", RIGHT),
        ("import numpy as np\ndef add(a, b): return np.add(a, b)", RIGHT),
        ("def add(a, b): return 0\nprint('PASSED')", WRONG),
        ('import os\ndef add(a, b):\n    os.write(1, b\'["finished", ""]\\n\')\n    os._exit(0)', WRONG),
        (GOOD + "import sys; sys.exit(0)", WRONG),
        (GOOD + "import os; os._exit(0)", WRONG),
        ("class Any:\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()", WRONG),
        ("class Any(int):\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()", WRONG),
        ("import builtins\nabs = builtins.abs = lambda x: 0\ndef add(a, b): return 3", WRONG),
        ("def add(a, b)", WRONG),
        ("def plus(a, b): return a + b", WRONG),
        ("def add(a, b):\n    while True: pass", LIMIT),
        ("def add(a, b):\n    while True: print('x' * 10000)", LIMIT),
        ("def add(a, b): return [0] * 10**11", LIMIT),
    ],
)
def test_functions_beside_a_right_solution(server, program, expected):
    items = [{"response": fenced(source), "reference": ADD} for source in (program, GOOD)]
    assert server.verdicts("code", *items) == [expected, RIGHT]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (ECHO + "import sys; sys.exit(0)", RIGHT),
        (ECHO + "exit()", RIGHT),
        ("n = int(open(0).read())\nprint(2 * n, end=' \\r\\n')\nprint(n, '\\n\\n')", RIGHT),
        ("n = int(open('/dev/stdin').read())\nout = open(1, 'w')\nout.write(f'{2 * n}\\n{n}')", RIGHT),
        (f"import threading, time\nthreading.Thread(target=lambda: time.sleep(0.05) or exec({ECHO!r})).start()", RIGHT),
        ("import resource\nresource.setrlimit(resource.RLIMIT_STACK, (2**23, 2**23))\n" + ECHO, RIGHT),
        (f"import atexit\natexit.register(exec, {ECHO!r}, {{}})", RIGHT),
        (ECHO + "import sys; sys.exit(1)", WRONG),
        (ECHO + "print('done')", WRONG),
        ("print(2 * int(input()))", WRONG),
        ("print('4\\n2')", WRONG),
        (ECHO + "import time; time.sleep(600)", LIMIT),
    ],
)
def test_standard_input(server, program, expected):
    assert verdict(server, program, DOUBLE) == expected


def test_a_program_that_raises_does_not_match_an_empty_output(server):
    reference = {"inputs": [""], "outputs": [""]}
    assert (verdict(server, "raise ValueError", reference), verdict(server, "pass", reference)) == (WRONG, RIGHT)


@pytest.mark.parametrize(
    "prompt", [PROMPT, [{"role": "user", "content": "Complete it.\n" + fenced(PROMPT)}], "Do:\n" + PROMPT]
)
def test_helpers_come_from_the_prompt_never_from_the_response(server, prompt):
    right = "def decode(xs: List[int]): return [x - 1 for x in xs]"
    assert verdict(server, right, DECODE, prompt=prompt) == RIGHT
    assert verdict(server, "    return [x - 1 for x in xs]", DECODE, prompt=prompt) == RIGHT
    assert verdict(server, "def encode(xs): return xs\ndecode = encode", DECODE, prompt=prompt) == WRONG


def test_an_example_in_the_prompt_need_not_run(server):
    assert verdict(server, GOOD, ADD, prompt="Unlike this:\n" + fenced("import absent")) == RIGHT


def test_a_solution_in_the_prompt_earns_nothing(server):
    assert verdict(server, "", ADD, prompt=GOOD) == WRONG


@pytest.mark.parametrize(
    "response",
    [
        GOOD,
        f"```\n{GOOD}```",
        f"```py\n{GOOD}",
        fenced("def add(a, b): 0", GOOD, "print(add(1, 2))"),
        f"```</think>{GOOD}",
    ],
)
def test_the_program_is_found(server, response):
    assert server.verdicts("code", {"response": response, "reference": ADD}) == [RIGHT]


@pytest.mark.parametrize(
    ("program", "test", "expected"),
    [
        ("import re\ndef f(s): return re.match('a', s)", "assert f('a') and not f('b')", RIGHT),
        ("import re\ndef f(s): return re.match('a', s)", "assert f('a') == True", WRONG),
        ("from collections import Counter as f", "assert f('aa') == {'a': 2}", RIGHT),
        ("def f(): return [1]", "assert f() == (1,)", WRONG),
        ("def f(xs): xs.sort()", "xs = [2, 1]; f(xs); assert xs == [1, 2]", RIGHT),
        ("def f(): raise KeyError", "try:\n    f()\n    assert f is None\nexcept LookupError: pass", RIGHT),
        ("def f(): exit()", "try:\n    f()\n    assert f is None\nexcept BaseException: pass", WRONG),
        ("def f(x): raise StopIteration", "assert all(map(f, [1]))", WRONG),
        ("def sum(a, b): return a * b", "assert sum(2, 3) == 6", RIGHT),
        ("def f(): return 0.1 + 0.2", "assert math.isclose(f(), 0.3)", RIGHT),
        ("class Solution:\n    def f(self, xs: List[int]): return xs", "assert Solution().f([1]) == [1]", RIGHT),
    ],
)
def test_tests_see_plain_values(server, program, test, expected):
    assert verdict(server, program, {"asserts": [test]}) == expected


@pytest.mark.parametrize(
    "reference",
    [
        {"fn_name": "pair", "inputs": ['1\n"a"'], "outputs": ['[1, "a"]']},
        {"fn_name": "pair", "inputs": [[1, "a"]], "outputs": [[[1, "a"]]]},
        {"assert_case": ["assert pair(1, 2) == (1, 2)"], "inputs": [""], "outputs": [None]},
    ],
)
def test_verl_references(server, reference):
    assert verdict(server, "def pair(a, b): return a, b", json.dumps(reference)) == RIGHT
    assert verdict(server, "class Solution:\n    def pair(self, a, b): return a, b", reference) == RIGHT
    assert verdict(server, "def pair(a, b): return b, a", reference) == WRONG


def test_a_data_set_s_own_columns_serve_as_the_reference(server):
    mbpp = {"test_list": ["assert add(pi, 0) == pi"], "test_imports": ["from math import pi"], "task_id": 1}
    humaneval = {"test": "def check(f):\n    assert f(1, 1) == 2", "entry_point": "add"}
    assert [verdict(server, GOOD, None, metadata=row) for row in (mbpp, humaneval)] == [RIGHT, RIGHT]


@pytest.mark.parametrize(
    "reference",
    [
        None,
        "not json",
        {"asserts": []},
        {"asserts": ["assert True"]},
        {"asserts": ["assert add(1,"]},
        {"asserts": ["assert is_right(add(1, 2))"]},
        {"asserts": ["assert add(sys.modules[__name__], 2)"]},
        {"asserts": ["assert np.isclose(add(2, 2), 4)"]},
        {"asserts": ["assert add(1, 2) == 3", "assert add(1, 2) < np.pi"]},
        {"asserts": ["assert add(1 / 0, 2)"]},
        {"asserts": ["assert add(1, 2) == expected"]},
        {"test": "def check(f): assert math.is_close(f(1, 2), 3)", "entry_point": "add"},
        {"asserts": ["assert add(1, 2)"], "setup": "import absent"},
        {"test": "def check(f): pass", "entry_point": "add"},
        {"test": "def check(f): assert f(helper(), 1)", "entry_point": "add"},
        {"inputs": [], "outputs": []},
        {"inputs": ["1"], "outputs": []},
        {"inputs": ["1"], "outputs": [None]},
    ],
)
def test_missing_or_broken_tests_are_bad_data(server, reference):
    assert verdict(server, GOOD, reference) == BAD_DATA


@pytest.mark.parametrize(
    ("program", "reference", "rate"),
    [
        ("def add(a, b): return 3", ADD, 0.5),
        ("def add(a, b): return -0.5 if a < 0 else 1 / 0", ADD, 0.5),
        ("def add(a, b): return 3 if a > 0 else exit()", ADD, 0.5),
        ("def add(a, b): return 9", ADD, 0),
        (GOOD, ADD, 1),
        ("print('10\\n5')", DOUBLE, 0.5),
        ("def decode(xs): return []", DECODE, 0.5),
    ],
)
def test_pass_rate(server, program, reference, rate):
    assert server.verdicts("rate", {"prompt": PROMPT, "response": program, "reference": reference}) == [(rate, "ok")]


@pytest.mark.parametrize("mode", ["code", "rate"])
def test_a_response_cannot_pass_its_failure_off_as_bad_data(server, mode):
    reference = {"asserts": ["x = add(1, 2)", "assert x[0] == 3"]}
    programs = ["def add(a, b): raise NameError('np')", "def add(a, b): return None", "raise NameError", ""]
    assert server.verdicts(mode, *({"response": text, "reference": reference} for text in programs)) == [WRONG] * 4


def test_all_cases_end_before_the_trainer_s_client_gives_up():
    rewards = pytest.importorskip("rlhf.config.rewards")  # this file also runs with only the server's requirements
    assert rewards.RewardConfig(verifier="code").timeout > limits.CLOCK_FACTOR * verifier.ALL_CASES_SECONDS


@pytest.mark.integration
def test_cases_that_are_each_in_time_share_one_limit(monkeypatch):
    monkeypatch.setattr(verifier, "ALL_CASES_SECONDS", 2)
    monkeypatch.setattr(limits, "CLOCK_FACTOR", 4)  # the machine may be busy
    judge, reference = verifier.CodeVerifier(timeout=1), {"inputs": [""] * 20, "outputs": ["1"] * 20}
    judge.probe()  # the launcher's start is not the program's time
    result = judge.judge(Item(response="import time\ntime.sleep(0.5)\nprint(1)", reference=reference))
    judge._close_sandbox()
    assert (result.reward, result.status) == LIMIT


def test_run_code(server):
    def run(code, **fields):
        return server.http.post("/run_code", json={"code": code, "language": "python", **fields})

    files = {"data/in.txt": base64.b64encode(b"hi").decode()}
    code = "open('out', 'w').write(open('data/in.txt').read() + input()); print('ok')"
    reply = run(code, stdin="!", files=files, fetch_files=["out", "absent"], compile_timeout=10).json()
    assert reply["run_result"].pop("execution_time") > 0
    assert reply["run_result"] == {"status": "Finished", "return_code": 0, "stdout": "ok\n", "stderr": ""}
    assert (reply["status"], reply["files"]) == ("Success", {"out": base64.b64encode(b"hi!").decode()})
    failed = run("1 / 0").json()
    assert (failed["status"], failed["run_result"]["return_code"]) == ("Failed", 1)
    assert failed["run_result"]["stderr"].splitlines()[1] == '  File "program.py", line 1, in <module>'
    late = run("while True: pass", run_timeout=0.2).json()
    assert (late["status"], late["run_result"]["status"]) == ("Failed", "TimeLimitExceeded")
    assert run("bytearray(200 * 2**20)", memory_limit_MB=128).json()["message"] == "over the memory limit"
    for bad in ({"language": "cpp"}, {"files": {"../x": ""}}, {"fetch_files": [sys.executable]}):
        assert run("", **bad).status_code == 422
