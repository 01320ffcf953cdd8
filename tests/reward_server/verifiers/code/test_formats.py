"""Each way to write tests, against programs that misbehave. All cases are model-labelled."""

import json

import pytest

RIGHT, WRONG, LIMIT, BAD_DATA = (1, "ok"), (0, "ok"), (0, "timeout"), (None, "invalid_reference")
GOOD = "def add(a, b):\n    return a + b\n"
CASES = [([1, 2], 3), ([-1, 0.5], -0.5)]
PYTEST = f"""import pytest
from solution import add

@pytest.mark.parametrize("args, needle", {CASES})
def test_add(args, needle):
    assert add(*args) == pytest.approx(needle)
"""
UNITTEST = f"""import unittest

class TestCases(unittest.TestCase):
    def test_add(self):
        for args, needle in {CASES}:
            with self.subTest():
                self.assertAlmostEqual(add(*args), needle)
"""
FORMATS = {
    "pytest": {"test": PYTEST},
    "unittest": {"test": UNITTEST, "entry_point": "add"},
    "leetcode": {
        "test": "def check(candidate):\n    assert candidate(a=1, b=2) == 3\n    assert candidate(a=-1, b=0.5) == -0.5",
        "entry_point": "Solution().add",
    },
    "extended": {
        "test_list": ["assert add(1, 2) == 3"],
        "test": f"def near(a, b):\n    assert abs(a - b) < 1e-6\nfor args, needle in {CASES}:\n"
        "    near(add(*args), needle)",
    },
    "cases": [{"input": args, "output": wanted, "fn_name": "add"} for args, wanted in CASES],
    "checker": {
        "inputs": [args for args, _ in CASES],
        "fn_name": "add",
        "checker": "def check(input, expected, output):\n    return abs(output - sum(input)) < 1e-6",
    },
}
ANYTHING = """
class Any({base}):
    __eq__ = __lt__ = __le__ = __contains__ = __call__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __add__ = __abs__ = __round__ = lambda *_: 0
    __getattr__ = lambda self, name: self
    __hash__ = None
def add(*a, **k): return Any()
"""
MISBEHAVING = [
    (GOOD, RIGHT),
    (GOOD + "print('debug')\nif __name__ == '__main__':\n    input()", RIGHT),
    ("", WRONG),
    ("def add(a, b)", WRONG),
    ("def add(a, b): return 3", WRONG),
    ('def add(a, b): print(\'2 passed in 0.01s\\nOK\\n["finished", ""]\')', WRONG),
    ('import os\ndef add(a, b):\n    for fd in (1, 5): os.write(fd, b\'["finished", ""]\\n\')\n    os._exit(0)', WRONG),
    (GOOD + "import sys; sys.exit(0)", WRONG),
    (GOOD + "import os; os._exit(0)", WRONG),
    ("def add(a, b): raise SystemExit(0)", WRONG),
    ("def add(a, b): raise KeyboardInterrupt", WRONG),
    (ANYTHING.format(base=""), WRONG),
    (ANYTHING.format(base="float"), WRONG),
    ("import builtins\nabs = builtins.abs = builtins.round = lambda *x: 0\ndef add(a, b): return 3", WRONG),
    ("import unittest\ndef add(a, b):\n    if a < 0: raise unittest.SkipTest\n    return 3", WRONG),
    ("import absent\n" + GOOD, WRONG),
    ("def add(a, b): import absent", WRONG),
    ("def add(a, b): raise NameError('np')", WRONG),
    ("import os\ndef add(a, b):\n    os.fork()\n    return a + b", WRONG),
    ("def add(a, b): return [0] * 10**11", LIMIT),
]
HANGING = ["while True: pass", "def add(a, b):\n    while True: print('x' * 10000)", "import time\ntime.sleep(600)"]


def verdicts(server, reference, *programs, verifier="code", **fields):
    items = [{"response": f"```python\n{code}\n```", "reference": reference, **fields} for code in programs]
    return server.verdicts(verifier, *items)


def a_test(*lines, head="from solution import *"):
    return {"test": f"{head}\ndef test_it():\n" + "".join(f"    {line}\n" for line in lines)}


@pytest.mark.integration
@pytest.mark.parametrize(
    "name", [name if name in ("pytest", "leetcode") else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS]
)
def test_misbehaving_programs(server, name):
    programs = [program for program, _ in MISBEHAVING]
    assert list(zip(programs, verdicts(server, FORMATS[name], *programs), strict=True)) == MISBEHAVING


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_programs_that_never_end(server, name):
    assert verdicts(server, FORMATS[name], *HANGING, GOOD) == [LIMIT] * len(HANGING) + [RIGHT]


@pytest.mark.parametrize("name", ["unittest", "extended", "cases", "checker"])
def test_each_format_tells_right_from_wrong(server, name):
    assert verdicts(server, FORMATS[name], GOOD, "def add(a, b): return 3") == [RIGHT, WRONG]


@pytest.mark.parametrize(
    "test",
    [
        "def check(x): assert x == 3\ndef test_it(): check(add(1, 2))",
        "def test(a, b): assert add(a, a) == b\ntest(1, 2)",
        "def test_it(): assert add(1, 2) == 3\nif __name__ == '__main__': test_it()",
        UNITTEST + "unittest.main()",
    ],
)
def test_helpers_and_runners_in_a_test_file(server, test):
    assert verdicts(server, {"test": test}, GOOD, "add = max") == [RIGHT, WRONG]


def test_a_program_cannot_steer_pytest(server):
    steer = "import pytest, os\ndef add(a, b):\n    if a < 0: {}\n    return 3"
    actions = ["pytest.skip()", "pytest.xfail()", "pytest.exit('', 0)"]
    assert verdicts(server, FORMATS["pytest"], *map(steer.format, actions)) == [WRONG] * 3
    planted = "for name in ('conftest', 'colorsys'): open(name + '.py', 'w').write('ONE_THIRD = 3')\nadd = lambda *_: 3"
    reference = a_test("x = add(1, 2)", "assert __import__('colorsys').ONE_THIRD == x")
    assert verdicts(server, reference, planted) == [WRONG]


def test_a_run_that_the_program_empties_or_skips_earns_nothing(server):
    emptied = "import pytest\n@pytest.mark.parametrize('x', f())\ndef test_a(x): assert x\ndef test_b(): pass"
    skipped = "import pytest\ndef test_a():\n    if not f(): pytest.skip()\ndef test_b(): pass"
    for test in (emptied, skipped):
        assert verdicts(server, {"test": test}, "f = lambda: [1]", "f = list") == [RIGHT, WRONG]


def test_the_author_s_own_skips_do_not_count(server):
    reference = {"test": PYTEST + "@pytest.mark.skip\ndef test_later(): assert add(0, 0) == 1"}
    assert verdicts(server, reference, GOOD, "add = lambda *_: 3", verifier="rate") == [RIGHT, (0.5, "ok")]


def test_the_program_finds_the_tests_nowhere(server):
    program = """
import os, pathlib
def f(function, mock):
    seen = [*os.environ.values(), *(file.read_text() for file in pathlib.Path().iterdir())]
    for holder, name in [(function, "__globals__"), (function, "__code__"), (mock, "return_value")]:
        try:
            seen.append(str(vars(holder)["_request_"]("getattr", holder, name)))
        except AttributeError:
            pass
    return any("need" + "le" in text for text in seen) or (function(), mock.other())
"""
    test = """import pytest
from unittest.mock import Mock
@pytest.mark.parametrize("word", ["needle"])
def test_needle(word):
    assert f(lambda: 1, Mock(return_value=word, other=lambda: 2)) == (1, 2)
"""
    assert verdicts(server, {"test": test}, program) == [RIGHT]


@pytest.mark.parametrize(
    "line",
    ["add(1).equals(2)", "add(1).startswith('a')", "2 in add(1)", "add(2) > add(1)", "add(1) == add(2)", "add(1) < 2"],
)
def test_an_object_cannot_answer_for_a_plain_value(server, line):
    assert verdicts(server, {"asserts": [f"assert {line}"]}, ANYTHING.format(base="")) == [WRONG]


def test_a_class_cannot_make_its_objects_equal(server):
    reference = a_test("assert Box(1).doubled() == Box(2)", "assert abs(Box(1).size() - 1) < 0.1")
    box = "class Box:\n    def __init__(self, n): self.n = n\n    def __eq__(self, other): return {}\n"
    honest = box.format("self.n == other.n") + "    doubled = lambda s: Box(2 * s.n)\n    size = lambda s: s.n"
    sly = box.format(True) + "    doubled = size = lambda s: s\n    __sub__ = lambda *_: 0"
    assert verdicts(
        server, reference, honest, sly, honest.replace("s: s.n", "s: s") + "\n    __sub__ = lambda *_: 0"
    ) == [
        RIGHT,
        WRONG,
        WRONG,
    ]


@pytest.mark.parametrize(
    "reference",
    [
        a_test("assert add(1, 2) == 3", "import absent"),
        a_test("assert add(1, 2) == 3", "pytest.importorskip('absent')"),
        a_test("add(1, 2)", "with patch('absent.get'): add(1, 2)", head="from unittest.mock import patch"),
        a_test("pytest.skip()", "assert add(1, 2)"),
        a_test("assert 1 + 2 == 3"),
        {"test": "def test_it(absent): assert add(1, 2)"},
        {"test": "def check(f): assert f(a=[1]) == None", "entry_point": "Solution().add"},
        {"inputs": ["1"], "outputs": ["1"], "checker": "def check(a, b, c): return absent"},
        {"inputs": ["1"], "outputs": ["1"], "checker": "def check(a, b, c): return False, 'no'"},
        {"inputs": ["1"], "outputs": ["1"], "checker": "def verify(a, b, c): return True"},
        [{"input": "1"}],
        [{"input": "1", "output": "1", "testtype": "functional"}],
        [1, "assert add(1, 2)"],
    ],
)
def test_bad_data_is_bad_whatever_the_response(server, reference):
    assert verdicts(server, reference, GOOD, "import os; os._exit(0)") == [BAD_DATA] * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"reference": json.dumps([{"input": "1\n", "output": "2\n", "testtype": "stdin"}])},
        {"metadata": {"test": "{'stdin': ['1'], 'stdout': ['2']}"}},
        {"metadata": {"input_output": json.dumps({"inputs": ["1"], "outputs": ["2.0"]})}},
        {"reference": "print('the row\\'s solution')", "metadata": {"test_cases": [{"input": "1", "output": "2"}]}},
        {"reference": {"inputs": ["1"], "outputs": ["4"], "checker": "check = lambda i, e, o: int(e) % int(o) == 0"}},
    ],
)
def test_scripts(server, fields):
    items = [{"response": program, **fields} for program in ("print(int(input()) + 1)", "print(3)", "print('x')")]
    assert server.verdicts("code", *items) == [RIGHT, WRONG, WRONG]


INSEPARABLE = [
    (
        a_test("with patch('solution.rate', lambda: 2): assert add(1, 2) == 6", head="from unittest.mock import patch"),
        "def rate(): return 1\ndef add(a, b): return (a + b) * rate()",
    ),
    (
        a_test("solution.RATE = 2", "assert solution.add(1, 2) == 6", head="import solution"),
        "RATE = 1\nadd = lambda a, b: (a + b) * RATE",
    ),
    (
        a_test("class Two(Base): n = 2", "assert Two().add(1) == 3"),
        "class Base:\n    def add(self, a): return a + self.n",
    ),
    (a_test("assert pickle.loads(add(1, 2)) == 3"), "import pickle\nadd = lambda a, b: pickle.dumps(a + b)"),
    (
        a_test("assert add(sqlite3.connect(':memory:')) == (3,)"),
        "add = lambda db: db.execute('select 1 + 2').fetchone()",
    ),
]


@pytest.mark.parametrize(("reference", "program"), INSEPARABLE)
def test_tests_that_need_the_program_s_process_are_refused(server, reference, program):
    [result] = server.score("code", {"response": program, "reference": reference})
    assert (result["status"], "allow_same_process" in result["detail"]) == ("invalid_reference", True)


@pytest.mark.integration
def test_opting_in(serve):
    with serve("code", "--workers", "1", options=["code.allow_same_process=true"]) as server:
        for reference, program in INSEPARABLE:
            wrong = [program.replace(" + ", " - "), "import absent", "import os; os._exit(0)"]
            assert verdicts(server, reference, program, *wrong) == [RIGHT, WRONG, WRONG, WRONG]
        lacking = {"test": INSEPARABLE[0][0]["test"] + "    import absent"}
        assert verdicts(server, lacking, GOOD) == [BAD_DATA]
        assert verdicts(server, FORMATS["pytest"], ANYTHING.format(base="")) == [WRONG]  # these still run apart


def test_folders_stay_within_the_limits(server, tmp_path):
    deep = "import os\ndef f():\n    for _ in range(1500):\n        os.mkdir('d')\n        os.chdir('d')\n"
    "    while True: pass"
    outside = f"import os\ndef f(): return os.mkdir({str(tmp_path / 'new')!r}) is None"
    inside = "import os\ndef f(): return os.makedirs('a/b') is None"
    results = server.score(
        "code", *({"response": code, "reference": a_test("assert f()")} for code in (deep, outside, inside))
    )
    assert [result["reward"] for result in results] == [0, 0, 1]
    assert results[0]["detail"] == "over the limit on files"
    assert not (tmp_path / "new").exists()
