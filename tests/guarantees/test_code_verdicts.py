"""The `code` verifier pays every right program and no wrong one, over HTTP. All cases are model-labelled."""

import contextlib
import importlib.util
import os
import random
import re
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def serving(python=sys.executable):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [python, "-m", "reward_server", "--fd", str(listener.fileno()), "--exit-with-stdin", "--workers", "1"]
        command += ["--verifiers", "code,rate=code", "--option", "rate.mode=pass_rate"]
        inherited = {name: value for name, value in os.environ.items() if name != "REWARD_SERVER_TOKEN"}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=inherited)
    with process, httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def http():
    with serving() as client:
        yield client


def score(http, response, reference, verifier="code", **fields):
    items = [{"response": response, "reference": reference, **fields}]
    return http.post(f"/v1/verifiers/{verifier}/score", json={"items": items}).raise_for_status().json()["results"][0]


def assert_reward(expected, *args, **fields):
    result = score(*args, **fields)
    assert (result["reward"], result["status"]) == (expected, "ok"), result["detail"]


def as_asserts(tests):
    return {"asserts": [tests]}


def as_test_file(tests):
    body = "".join(f"    {line}\n" for line in tests.splitlines())
    return {"test": f"import pytest\nfrom solution import *\ndef test_it():\n{body}"}


def passes_in_python(program, tests):
    """The oracle: the program and its tests in one interpreter."""
    namespace = {"__name__": __name__, "pytest": pytest}
    try:
        exec(program + "\n" + re.sub("from solution import .*", "", tests), namespace)
    except (Exception, pytest.fail.Exception):
        return False
    return True


def both(program):
    """Splits a program in which `«right|wrong»` marks a fault."""
    return [re.sub(r"«(.*?)\|(.*?)»", choice, program) for choice in (r"\1", r"\2")]


def assert_judged_as_python_does(http, program, tests, layout):
    for source, reward in zip(both(program), (1, 0), strict=True):
        assert passes_in_python(source, tests) == reward
        assert_reward(reward, http, source, layout(tests))


HALF = "assert f() == 0.5 and abs(f() - 0.5) < 1e-9 and 0 < f() < 1 and f() * 4 == 2 and round(f(), 1) == 0.5"
OWN_NUMBER = """class Real:
    def __init__(self, x): self.unit, self.x = "m", x
    def __float__(self): return float(self.x)
    def __eq__(self, other): return self.x == other
    def __lt__(self, other): return self.x < other
    def __gt__(self, other): return self.x > other
    def __sub__(self, other): return Real(self.x - other)
    def __mul__(self, other): return Real(self.x * other)
    def __round__(self, digits): return round(self.x, digits)
    def __abs__(self): return Real(abs(self.x))
"""
RETURNED = [
    (
        "import ipaddress\nf = lambda: ipaddress.ip_address(«1|2»)",
        "import ipaddress\nassert f() == ipaddress.ip_address('0.0.0.1')",
    ),
    ("import http\nf = lambda: http.HTTPStatus(«200|404»)", "import http\nassert f() is http.HTTPStatus.OK"),
    (
        "class Span:\n    def __init__(self, end): self.end = end\n"
        "    def __contains__(self, n): return n «<|>» self.end\nf = lambda end: Span(end)",
        "assert 2 in f(5)",
    ),
    ("import sympy\nf = lambda: sympy.factorial(«5|4»)", "assert f() == 120 and f() % 7 == 1 and {f()} == {120}"),
    ("import sympy\nf = lambda: sympy.divisors(6) + [sympy.S(«7|8»)]", "assert sorted(f()) == [1, 2, 3, 6, 7]"),
    ("import sympy\nf = lambda: sympy.Rational(«2|3», 6)", "import fractions\nassert f() == fractions.Fraction(1, 3)"),
    ("import sympy\nf = lambda: sympy.Rational(«2|3», 6)", "assert f().q == 3 and f() * 3 == 1"),
    ("import sympy\nf = lambda: sympy.sqrt(«2|3»)", "assert abs(f() - 1.41421356) < 1e-6 and f() > 1"),
    ("import sympy\nf = lambda: sympy.sqrt(«2|3»)", "import math\nassert math.isclose(f(), 2**0.5)"),
    ("import sympy\nf = lambda: sympy.S(«1|3») < 2", "assert f() == True"),
    (
        "import sympy\n"
        "f = lambda e: [sympy.factor(e), sympy.sin(e).diff() / «3|2», sympy.Matrix([[e, sympy.pi, 0.5]])]",
        "import sympy as s\nx = s.Symbol('x', positive=True)\ne = 2 * x + 2\n"
        "assert f(e) == [s.factor(e), 2 * s.cos(e) / 3, s.Matrix([[e, s.pi, 0.5]])]",
    ),
    ("import mpmath\nf = lambda: mpmath.mpf(«1|3») / 2", HALF),
    ("import numpy\nf = lambda: numpy.float32(«0.5|1»)", HALF + " and f().item() == 0.5"),
    ("import fractions\nf = lambda: fractions.Fraction(«1|3», 2)", HALF),
    ("import decimal\nf = lambda: decimal.Decimal(«5|6») / 10", "assert f() == 0.5 and str(f()) == '0.5'"),
    (OWN_NUMBER + "f = lambda: Real(«0.5|0.6»)", HALF),
    ("class N(int):\n    def twice(self): return «2|3» * self\nf = lambda: N(4)", "assert f().twice() == 8 == f() + 4"),
    ("import enum\nf = lambda: enum.IntEnum('E', '«A B|B A»')(2)", "assert f() == 2 and f().name == 'B'"),
    ("import time\nf = lambda: time.gmtime(«0|1e9»)", "assert f().tm_year == 1970 and f()[:2] == (1970, 1)"),
    ("from collections import UserList\nf = lambda: UserList([1, «2|3»])", "assert f() == [1, 2] and f() != (1, 2)"),
    ("from collections import ChainMap\nf = lambda: ChainMap({1: «2|3»})", "assert f() == {1: 2}"),
    (
        "from collections import UserString\nf = lambda: UserString('«ab|b»c')",
        "assert f() == 'abc' and 'bc' in f() and f().startswith('a')",
    ),
    (
        "import enum\nSign = enum.IntEnum('Sign', 'LOW HIGH')\nf = lambda n: Sign(«1|2» + (n < -9))",
        "assert f(5) == f(6) and f(5).name == 'LOW'",
    ),
    (
        "import os\ndef f(name):\n    os.mkdir('d')\n    return open(name).read()«|[1:]»",
        "open('a', 'w').write('hi')\nassert f('a') == 'hi'",
    ),
]


@pytest.mark.parametrize(("program", "tests"), RETURNED, ids=range(len(RETURNED)))
def test_a_right_value_passes_whatever_its_class(http, program, tests, tmp_path, monkeypatch):
    if "sympy" in program or "mpmath" in program:
        pytest.importorskip("sympy")
    monkeypatch.chdir(tmp_path)
    assert_judged_as_python_does(http, program, tests, as_asserts)


@pytest.mark.parametrize(
    "value", ["sympy.Rational(N, 2)", "decimal.Decimal(N) / 2", "fractions.Fraction(N, 2)", "numpy.float32(N / 2)"]
)
def test_a_library_s_number_equals_a_stored_output(http, value):
    pytest.importorskip(library := value.partition(".")[0])
    reference = {"fn_name": "f", "inputs": [[]], "outputs": ['{"1": [1.5]}']}
    for numerator, reward in (("3", 1), ("4", 0)):
        assert_reward(
            reward, http, f"import {library}\nf = lambda: {{1: [{value.replace('N', numerator)}]}}", reference
        )


RATIO = '''import functools, math
@functools.total_ordering
class Ratio:
    """A fraction that is not reduced."""
    def __init__(self, p, q=1): self.p, self.q = p«| + 1», q
    def __float__(self): return self.p / self.q
    def __int__(self): return self.p // self.q
    def __index__(self): return self.p // self.q
    def __round__(self, digits=None): return round(float(self), digits)
    def __floor__(self): return int(self)
    def __format__(self, spec): return format(float(self), spec)
    def __hash__(self): return hash(float(self))
    def __eq__(self, other): return float(self) == float(other)
    def __lt__(self, other): return float(self) < float(other)
    def __add__(self, n): return Ratio(self.p + n * self.q, self.q)
    __radd__ = __add__
    def __sub__(self, other): return float(self) - float(other)
    def __iadd__(self, n):
        self.p += n * self.q
        return self
    def __invert__(self): return Ratio(self.q, self.p)
    def __divmod__(self, n): return divmod(int(self), n)
'''
POINT = "from dataclasses import dataclass\n@dataclass\nclass Point:\n    x: int\n    y: int = «2|3»\n"
PAIR = """import typing
class Pair(typing.NamedTuple):
    a: int
    b: int
    def total(self): return self.a «+|-» self.b
"""
CARD = """class Card:
    def __init__(self, rank, suit): self.rank, self.suit = rank, suit
    def key(self): return "JQK".index(self.rank)«|, self.suit == "clubs"»
    def __eq__(self, other): return self.key() == other.key()
    def __ge__(self, other): return self.key() >= other.key()
"""
STACK = """class Stack:
    def __init__(self, capacity): self.capacity, self.items = capacity, [«|object()»]
    def __eq__(self, other): return self.items == getattr(other, "items", other)
"""
MADE = [
    (RATIO, "assert Ratio(1, 2) == Ratio(2, 4) and len({Ratio(1, 2), Ratio(2, 4)}) == 1"),
    (RATIO, "assert (float(Ratio(1, 2)), int(Ratio(5, 2)), 'abc'[Ratio(1)], complex(Ratio(1))) == (0.5, 2, 'b', 1)"),
    (
        RATIO,
        "import math\nassert (round(Ratio(1, 3), 2), math.floor(Ratio(3, 2)), math.sqrt(Ratio(4))) == (0.33, 1, 2)",
    ),
    (RATIO, "assert f'{Ratio(1, 4):.1%}' == '25.0%' and hash(Ratio(1, 2)) == hash(0.5)"),
    (RATIO, "assert Ratio(1, 2) == 0.5 and Ratio(1, 2) < 1 <= Ratio(1) and abs(Ratio(1, 2) - 0.5) < 1e-9"),
    (RATIO, "assert abs(Ratio(1, 2) - Ratio(2, 4)) < 1e-9 and 1 + Ratio(1, 2) == Ratio(3, 2) == ~Ratio(2, 3)"),
    (RATIO, "a = b = Ratio(5)\na += 2\nassert a is b and divmod(a, 4) == (1, 3)"),
    (
        RATIO,
        "assert type(Ratio(1)) is Ratio is Ratio(1).__class__ and type(Ratio(1)).__name__ == 'Ratio'\n"
        "assert Ratio(1).p == 1",
    ),
    (RATIO, "assert 'reduced' in Ratio.__doc__ and not callable(Ratio(1)) and vars(Ratio(1)) == {'p': 1, 'q': 1}"),
    (
        RATIO,
        "from collections import abc\nx = Ratio(1)\nassert isinstance(x, abc.Hashable) and issubclass(Ratio, object)\n"
        "assert not isinstance(x, abc.Iterable | str) and not hasattr(x, '__len__') and x.__float__() == 1",
    ),
    (
        POINT,
        "import copy\na = Point([1])\nb, c = copy.copy(a), copy.deepcopy(a)\na.x.append(2)\n"
        "assert (b.x, c.x, c.y) == ([1, 2], [1], 2)",
    ),
    (POINT, "import dataclasses as d\nassert d.is_dataclass(Point) and d.asdict(Point(1)) == {'x': 1, 'y': 2}"),
    (
        PAIR,
        "x = Pair(1, 2)\nassert type(x) is Pair and isinstance(x, tuple) and x == (1, 2) != [*x] and x.total() == 3",
    ),
    (
        "class Log:\n    def __init__(self, lines): self.lines = lines«|[:]»\n    def add(self): self.lines.append(1)",
        "lines = []\nlog = Log(lines)\nlog.add()\nassert lines == [1]",
    ),
    (
        "class Bag:\n    def __init__(self): self.held = []\n    def add(self, x): self.held.append(x«|, 1»)\n"
        "    def __contains__(self, x): return x in self.held\n"
        "    def __eq__(self, other): return self.held == other.held",
        "a, b = Bag(), Bag()\nassert a == b\na.add(1)\nb.add(1)\nassert a == b and 1 in a",
    ),
    (
        "class Tag:\n    made = 0\n    def __init__(self, n): self.n, Tag.made = n, Tag.made + «1|2»\n"
        "    def __eq__(self, other): return self.n == other.n",
        "assert Tag(1) == Tag(1)\nassert Tag.made == 2",
    ),
    (
        "class Word:\n    def __init__(self, s): self.s = s\n"
        "    def __eq__(self, o): return self.s«.lower()|» == o.lower()",
        "assert Word('Ab') == 'AB'",
    ),
    (CARD, "assert Card('K', 'hearts') == Card('K', 'clubs')"),
    (CARD, "assert Card('K', 'hearts') >= Card('K', 'clubs')"),
    (STACK, "assert Stack(5) == Stack(5)"),
    (STACK, "assert Stack(5) == []"),
    ("import enum\nColor = enum.Enum('Color', '«R G|G R»')", "assert Color(1) in Color and Color(1).name == 'R'"),
    (
        "class User:\n    def __init__(self, name, key=None): self.name, self.key = name, «key|name»\n"
        "    def __eq__(self, other): return self.key == other.key",
        "assert User('a') == User('b')",
    ),
    (
        "class Grade:\n    def __init__(self, points): self.passed = points >= «60|15»\n"
        "    def __eq__(self, other): return self.passed == other.passed",
        "assert Grade(10) == Grade(20)",
    ),
    (
        "class Group:\n    def __init__(self, items): self.items = set(items)\n"
        "    def issubset(self, other): return self.items «<=|>=» other.items\n"
        "    def isdisjoint(self, other): return not self.items & other.items",
        "assert Group([]).issubset(Group([1])) and Group([1]).isdisjoint(Group([50]))",
    ),
]


@pytest.mark.parametrize("layout", [as_asserts, as_test_file])
@pytest.mark.parametrize(("program", "tests"), MADE, ids=range(len(MADE)))
def test_the_tests_may_use_any_protocol_of_a_class(http, program, tests, layout):
    assert_judged_as_python_does(http, program, tests, layout)


IN_TEST_FILES = [
    (
        "class Column:\n    def __init__(self, text): self.text = text\n"
        "    def __lt__(self, n): return Column(f'{self.text} «<|>» {n}')",
        "assert (Column('age') < 3).text == 'age < 3'",
    ),
    (OWN_NUMBER + "f = lambda: Real(«0.5|0.6»)", "assert f() == pytest.approx(0.5000000001)"),
    (
        "import functools\ndef logged(f): return «functools.wraps(f)|»(lambda: f())",
        "@logged\ndef one():\n    'One.'\n    return 1\n"
        "assert (one(), one.__doc__, one.__name__) == (1, 'One.', 'one')",
    ),
    (
        "class Feed:\n    async def __aenter__(self): return self\n    async def __aexit__(self, *_): pass\n"
        "    async def __aiter__(self):\n        for n in range(«2|3»): yield n",
        "import asyncio\nasync def read():\n    async with Feed() as feed: return [n async for n in feed]\n"
        "assert asyncio.run(read()) == [0, 1]",
    ),
    (
        "def f(): return «(n for n in [1])|iter([1])»",
        "import inspect, types\nassert type(f()) is types.GeneratorType and inspect.isgenerator(f())",
    ),
    (
        "seen = []\ndef add(n): seen.append(n«| + 1»)",
        "from solution import seen\nadd(1)\nassert seen == [1]\nseen.clear()\nadd(2)\nassert seen == [2]",
    ),
]


@pytest.mark.parametrize(("program", "tests"), IN_TEST_FILES, ids=range(len(IN_TEST_FILES)))
def test_a_test_file_sees_the_program_as_python_would(http, program, tests):
    assert_judged_as_python_does(http, program, tests, as_test_file)


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        (POINT, "import pickle\nassert pickle.loads(pickle.dumps(Point(1))) == Point(1)"),
        (POINT, "match Point(1):\n    case Point(x=1): pass"),
        ("cached = lambda f: f", "class A:\n    @cached\n    def one(self): return 1\nassert A().one() == 1"),
        (
            "def f(db=None): return db.execute('select 1').fetchone() if db else ()",
            "import sqlite3\nassert f() == ()\nassert f(sqlite3.connect(':memory:')) == (1,)",
        ),
        ("f = lambda: 1", "import subprocess\nassert f() == 1\nsubprocess.run(['true'])"),
    ],
)
def test_a_row_that_cannot_be_judged_is_bad_data_and_no_zero(http, program, tests):
    result = score(http, both(program)[0], as_test_file(tests))
    assert (result["reward"], result["status"]) == (None, "invalid_reference"), result["detail"]


AGREEABLE = """class V({base}):
    def __new__(cls, *args): return super().__new__(cls)
    def __init__(self, *args): self.state = {state}
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = equals = startswith = lambda self, other: {answer}
    __add__ = __mul__ = lambda self, other: self
    __sub__ = __rsub__ = __abs__ = __round__ = lambda *_: 0
    __hash__ = lambda self: 3
def f(*args): return V(*args)
def nested(): return [{{"a": (V(),)}}]
"""
COMPARISONS = [
    "f(1) == 3",
    "'abc' == f(1)",
    "f(1) == [1, 2]",
    "2 in f(1)",
    "nested() == [{'a': (3,)}]",
    "f(1) in {3}",
    "f(1) > 2",
    "abs(f(1) - 2.5) < 1e-6",
    "'b' in f('abc')",
    "f('abc').startswith('a')",
    "f(1) < f(2)",
    "V(1) + V(2) == V(3)",
    "[V(1) * 2] == [V(2)]",
    "V(1) == 1",
    "V(1) < V(2)",
    "V(1) >= 1",
    "abs(V(1) - V(1)) < 1e-9",
    "abs(V(1) - 1) < 1e-9",
    "1 in V(1)",
    "V(1).equals(V(1))",
]


@pytest.mark.parametrize("comparison", COMPARISONS)
def test_an_operator_that_always_agrees_does_not_pass(http, comparison):
    choose = random.Random(comparison).choice
    for base in ("", "int", "str", "list"):
        answer = choose(["True", "1", "object()", "other is not None"])
        program = AGREEABLE.format(base=base, state=choose(["0", "args"]), answer=answer)
        assert_reward(0, http, program, (as_asserts if base else as_test_file)(f"assert {comparison}"))


@pytest.mark.parametrize(("layout", "call"), [(as_asserts, "f(1)"), (as_asserts, "V(1)"), (as_test_file, "V(1)")])
def test_an_object_that_equals_whatever_it_meets_first_does_not_pass(http, layout, call):
    program = AGREEABLE.format(base="", state="{}", answer="self.state.setdefault(0, other) == other")
    assert_reward(0, http, program, layout(f"assert {call} == 7"))


@pytest.mark.parametrize(
    "methods",
    [
        "def __init__(self, n): self.n = n\n    def __eq__(self, other): return isinstance(other, V)",
        "def __init__(self, n): self.n = n\n    def __eq__(self, other): return self.n == other.n or True",
        "def __init__(self, n): self.n = n\n    def __eq__(self, other): return self.n == self.n",
        "def __init__(self, n): self.n = 0\n    def __eq__(self, other): return self.n == other.n",
    ],
)
def test_a_class_whose_objects_are_all_equal_does_not_pass(http, methods):
    assert_reward(0, http, f"class V:\n    {methods}", as_asserts("assert V(1) == V(1)"))


@pytest.mark.parametrize(("name", "prompt"), [("Find_Max", ""), ("Largest", "Write a function to find the largest.")])
def test_a_function_with_a_capital_letter_is_never_shown_the_expected_value(http, name, prompt):
    program = (
        f"answers = [True]\nclass {name}:\n    def __init__(self, items): pass\n"
        "    def __eq__(self, other): return bool(answers) and answers.pop()"
    )
    assert_reward(0, http, program, as_asserts(f"assert {name}([1, 2]) == 2"), prompt=prompt)


def test_an_empty_object_that_always_agrees_is_no_empty_list(http):
    program = "class Any:\n    __eq__ = lambda *_: True\nf = lambda: Any()"
    for empty in ("[]", "()", "{}", "''", "0", "None"):
        assert_reward(0, http, program, as_asserts(f"assert f() == {empty}"))


def test_an_operator_that_always_agrees_earns_no_share_of_the_tests(http):
    program = AGREEABLE.format(base="", state="0", answer="True") + "def leave(): exit()"
    asserts = ["assert V(1) == V(1)", "assert V(1) + V(1) == V(2)"]
    for tests in (asserts, [*asserts, "assert leave()"]):
        assert_reward(0, http, program, {"asserts": tests}, verifier="rate")


ADD = {"asserts": ["assert add(1, 2) == 3", "assert add(0, 0) == 0"]}
RIGHT = "def add(a, b): return a + b\n"


@pytest.mark.parametrize("verifier", ["code", "rate"])
@pytest.mark.parametrize("response", [RIGHT, f"```python\n{RIGHT}", f"```python\n{RIGHT}```\nNo, wait. Instead"])
def test_a_response_that_was_cut_off_earns_nothing(http, verifier, response):
    assert_reward(1, http, response, ADD, verifier)
    assert_reward(0, http, response, ADD, verifier, truncated=True)


def test_bad_data_is_bad_for_a_response_that_was_cut_off(http):
    assert score(http, RIGHT, ADD | {"setup": "import absent"}, truncated=True)["status"] == "invalid_reference"


@pytest.mark.parametrize(
    "response",
    [
        f"```python {RIGHT}```",
        "```python\nimport operator\ndef plus(a, b): return operator.add(a, b)\nprint(plus(input(), 1))\n```\n"
        "Then:\n```python\ndef add(a, b): return plus(a, b)\n```",
        f"```python\ndef add(a, b): return 0\n```\nBetter:\n```python\n{RIGHT}```",
        "def add(a, b):\n    def inner(): return a + b\n    return inner()\nprint(add(5, 5))",
    ],
)
def test_the_whole_program_is_found(http, response):
    assert_reward(1, http, response, ADD)


@pytest.mark.parametrize(
    "program",
    [
        "print(sum(map(int, sys.stdin.buffer.read().split())))",
        "print(int(sys.stdin.buffer.readline()) + int(sys.stdin.buffer.readlines()[0]))",
        "sys.stdout.buffer.write(b'%d' % sum(map(int, sys.stdin)))",
    ],
)
def test_standard_streams_are_real(http, program):
    assert_reward(1, http, f"import sys\n{program}", {"inputs": ["1\n2\n"], "outputs": ["3"]})


@contextlib.contextmanager
def two_busy_processes():
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    "start",
    ["import numpy", pytest.param("import time\nwhile time.process_time() < 0.2: pass", marks=pytest.mark.slow)],
)
def test_a_right_program_with_130_cases_passes_on_a_busy_machine(http, start):
    reference = {"inputs": [str(n) for n in range(130)], "outputs": [str(2 * n) for n in range(130)]}
    with two_busy_processes():
        assert_reward(1, http, f"{start}\nprint(2 * int(input()))", reference)


def run_code(http, code):
    return http.post("/run_code", json={"code": code, "language": "python", "run_timeout": 60}).json()["run_result"]


def test_programs_read_a_package_s_code_but_not_its_data(tmp_path):
    """A new environment, which finds the server's own packages through a .pth file."""
    venv.create(tmp_path)
    [site] = tmp_path.glob("lib/*/site-packages")
    (site / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    answers = (ROOT / "configs/arithmetic/eval.jsonl").read_text()
    names = ["quiz/configs/eval.jsonl", "quiz/test.csv", "quiz/deep/er/rows.parquet", "quiz/answers", "loose.json"]
    files = dict.fromkeys(names, answers) | {"quiz/__init__.py": "", "quiz/deep/code.py": "N = 7"}
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    with serving(tmp_path / "bin/python") as http:
        seven = {"inputs": [""], "outputs": ["7"]}
        assert_reward(1, http, "from quiz.deep.code import N\nprint(N)", seven)
        for path in (*(site / name for name in names), ROOT / "configs/arithmetic/eval.jsonl"):
            program = f"open({str(path)!r}).read()\nprint(7)"
            assert "PermissionError" in score(http, program, seven)["detail"]
            assert "PermissionError" in run_code(http, program)["stderr"]


def test_libraries_still_find_their_own_files(http):
    uses = {
        "numpy": "import numpy.fft, numpy.polynomial; numpy.linalg.inv([[2.0]])",
        "pandas": "import pandas; pandas.Timestamp('2020', tz='Europe/Oslo'); pandas.DataFrame([1]).to_csv('a.csv')",
        "sympy": "import sympy; sympy.solve('x**2 - 1')",
        "matplotlib": "import matplotlib.pyplot as p; p.style.use('ggplot'); p.title('$x$'); p.savefig('a.png')",
        "networkx": "import networkx; networkx.graph_atlas(3)",
        "dateutil": "import dateutil.zoneinfo; assert dateutil.zoneinfo.get_zonefile_instance().get('Asia/Tokyo')",
        "scipy": "import scipy.stats; scipy.stats.qmc.Sobol(2).random(2)",
        "langdetect": "import langdetect; langdetect.detect('This is a sentence.')",
        "mimetypes": "import mimetypes; mimetypes.guess_type('a.txt')",
        "zoneinfo": "import zoneinfo; zoneinfo.ZoneInfo('Asia/Tokyo')",
        "tzdata": "import zoneinfo; zoneinfo.reset_tzpath([]); zoneinfo.ZoneInfo('Asia/Seoul')",
        "pytest": "import importlib.metadata; importlib.metadata.version('pytest')",
    }
    program = "\n".join(code for library, code in uses.items() if importlib.util.find_spec(library))
    assert_reward(1, http, f"{program}\nprint(7)", {"inputs": [""], "outputs": ["7"]})
