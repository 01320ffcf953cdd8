"""Problems written after the layouts of KodCode, BigCodeBench and LeetCodeDataset. All are model-labelled.

Each has a right answer, in which `«right|wrong»` marks the fault that makes it a wrong one.
"""

import re
import textwrap

import pytest

QUICK = 3  # of each layout


def judged(server, answer, prompt, row):
    programs = [re.sub("«(.*?)\\|(.*?)»", choice, answer, flags=re.DOTALL) for choice in (r"\1", r"\2")]
    items = [{"prompt": prompt, "response": f"```python\n{code}\n```", "metadata": row} for code in programs]
    right, wrong = server.score("patient", *items)
    assert (right["reward"], wrong["reward"], wrong["status"]) == (1, 0, "ok"), (right["detail"], wrong["detail"])


def problems(*cases):
    marks = [[]] * QUICK + [[pytest.mark.slow]] * (len(cases) - QUICK)
    return [pytest.param(*case, marks=mark, id=name) for (name, *case), mark in zip(cases, marks, strict=True)]


KODCODE = problems(
    (
        "a class",
        """import pytest
from solution import Stack, EmptyError
@pytest.fixture
def stack():
    made = Stack()
    made.push(1)
    return made
def test_order(stack):
    stack.push(2)
    assert (len(stack), stack.items, 2 in stack) == (2, [1, 2], True)
    assert stack.pop() == 2 and isinstance(stack, Stack)
def test_empty():
    with pytest.raises(EmptyError, match="nothing"):
        Stack().pop()""",
        """class EmptyError(IndexError): pass
class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def __contains__(self, item): return item in self.items
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise «EmptyError|IndexError»("nothing left")
        return self.items.pop()""",
    ),
    (
        "input and print",
        """from solution import greet
def test_greet(monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda _: "Ada")
    greet()
    assert capsys.readouterr().out == "Hello, Ada\\n" """,
        "def greet(): print('Hello,', input('Name: ')«|.lower()»)",
    ),
    (
        "the program's nodes",
        """from solution import Tree, total
def test_total():
    root = Tree(1)
    root.children.append(Tree(2))
    root.children[0].children = [Tree(4)]
    assert total(root) == 7""",
        """class Tree:
    def __init__(self, value): self.value, self.children = value, []
def total(tree): return tree.value + sum(«total(child)|child.value» for child in tree.children)""",
    ),
    (
        "parametrize",
        """import pytest
from solution import clamp
@pytest.mark.parametrize("x, wanted", [(-1, 0), (3, 3), (12, 9)])
def test_clamp(x, wanted):
    assert clamp(x, high=9) == wanted""",
        "def clamp(x, high): return min(«max(x, 0)|x», high)",
    ),
    (
        "approx",
        "from solution import shares\ndef test_shares():\n"
        "    assert shares([1, 2]) == pytest.approx([0.3333333, 0.6666667])",
        "def shares(xs): return [round(x / sum(xs), «9|2») for x in xs]",
    ),
    (
        "an exception's text",
        """import pytest
from solution import find
def test_missing():
    with pytest.raises(KeyError) as caught:
        find({}, "a")
    assert caught.type is KeyError and str(caught.value) == "'a'" """,
        "def find(table, key): return table«[key]|.get(key)»",
    ),
    (
        "no import",
        "def test_odd():\n    assert odd(3) is True\n    assert odd(4) is False",
        "def odd(n): return n % 2« == 1|»",
    ),
    (
        "a constant",
        "import solution\ndef test_days():\n    assert solution.DAYS == 7 and solution.weeks(15) == 2",
        "DAYS = «7|6»\ndef weeks(n): return n // DAYS",
    ),
    (
        "a generator",
        """import types
from solution import evens
def test_evens():
    made = evens(5)
    assert isinstance(made, types.GeneratorType) and next(made) == 0 and list(made) == [2, 4]""",
        "def evens(n): yield from range(0, n« |- 1», 2)",
    ),
    (
        "a decorator",
        """from solution import remember
def test_once():
    calls = []
    @remember
    def square(x):
        calls.append(x)
        return x * x
    assert [square(3), square(3)] == [9, 9] and calls == [3] and square.__name__ == "square" """,
        "import functools\ndef remember(f): return functools.lru_cache(«9|0»)(f)",
    ),
    (
        "an argument left alone",
        "from solution import ordered\ndef test_it():\n    xs = [2, 1]\n"
        "    assert ordered(xs) == [1, 2] and xs == [2, 1]",
        "def ordered(xs): return «sorted(xs)|xs.sort() or xs»",
    ),
    (
        "tmp_path",
        """from solution import copy_upper
def test_copy(tmp_path):
    (tmp_path / "a").write_text("hi")
    copy_upper(tmp_path / "a", str(tmp_path / "b"))
    assert (tmp_path / "b").read_text() == "HI" """,
        "def copy_upper(a, b):\n    with open(b, 'w') as out: out.write(a.read_text().«upper|title»())",
    ),
    (
        "the tests' nodes",
        """from solution import longest
class Word:
    def __init__(self, text): self.text = text
    def size(self): return len(self.text)
def test_longest():
    words = [Word("a"), Word("abc")]
    assert longest(words) is words[1]""",
        "def longest(words): return «max|min»(words, key=lambda word: word.size())",
    ),
    (
        "operators",
        """from solution import Vector
class TestVector:
    def test_sum(self):
        assert Vector(1, 2) + Vector(3, 4) == Vector(2, 3) * 2
        assert Vector(1, 2) != Vector(2, 1) and repr(Vector(1, 2)) == "Vector(x=1, y=2)" """,
        """from dataclasses import dataclass
@dataclass
class Vector:
    x: int
    y: int
    def __add__(self, other): return Vector(self.x + other.x, self.y «+|-» other.y)
    def __mul__(self, k): return Vector(self.x * k, self.y * k)""",
    ),
    (
        "Solution",
        "from solution import Solution\ndef test_it():\n    assert Solution([1, 5]).above(2) == [5]",
        "class Solution:\n    def __init__(self, xs): self.xs = xs\n"
        "    def above(self, n): return [x for x in self.xs if x «>|<» n]",
    ),
    (
        "an enumeration",
        "from solution import Light, after\ndef test_it():\n"
        "    assert after(Light.RED) is Light.GREEN and Light.RED.value == 1",
        "import enum\nLight = enum.Enum('Light', 'RED GREEN')\ndef after(light): return Light(«3 - |»light.value)",
    ),
    (
        "a coroutine",
        "import asyncio\nfrom solution import later\ndef test_it():\n    assert asyncio.run(later(2)) == 4",
        "import asyncio\nasync def later(x): return await asyncio.sleep(0, x * «2|3»)",
    ),
    (
        "a context manager and an exit",
        """import pytest
from solution import Door, leave
def test_door():
    with Door() as door:
        assert door.is_open
    assert not door.is_open
def test_leave():
    with pytest.raises(SystemExit) as caught:
        leave()
    assert caught.value.code == 2""",
        """class Door:
    def __enter__(self):
        self.is_open = True
        return self
    def __exit__(self, *_): self.is_open = False
def leave(): raise SystemExit(«2|0»)""",
    ),
    (
        "replaced streams",
        """import io, sys
from solution import echo
def test_echo():
    sys.stdin, sys.stdout = io.StringIO("a\\nb\\n"), (out := io.StringIO())
    echo()
    sys.stdout = sys.__stdout__
    assert out.getvalue() == "b a\\n" """,
        "import sys\ndef echo():\n    first = input()\n    print(«sys.stdin.read().strip(), |»first)",
    ),
    (
        "dates and named tuples",
        """from datetime import date
from solution import span
def test_span():
    found = span([date(2020, 3, 1), date(2020, 2, 1)])
    assert found.first == date(2020, 2, 1) and found.length.days == 29""",
        """from collections import namedtuple
def span(days): return namedtuple("Span", "first length")(«min(days)|days[0]», max(days) - min(days))""",
    ),
)


@pytest.mark.parametrize(("test", "answer"), KODCODE)
def test_kodcode(server, test, answer):
    judged(server, answer, "Solve the task.", {"test": test, "solution": "pass"})


NUMPY, PANDAS = "import numpy as np", "import pandas as pd"
BIGCODEBENCH = problems(
    (
        "a patched library",
        "import random",
        "n",
        "return [random.randint(1, «6|5») for _ in range(n)]",
        """with patch("random.randint", side_effect=[4, 2]) as roll:
    self.assertEqual(task_func(2), [4, 2])
roll.assert_called_with(1, 6)""",
    ),
    (
        "a frame",
        PANDAS,
        "df",
        "return df.groupby('k', as_index=False).«sum|max»()",
        """result = task_func(pd.DataFrame({"k": ["a", "b", "a"], "v": [1, 2, 3]}))
pd.testing.assert_frame_equal(result, pd.DataFrame({"k": ["a", "b"], "v": [4, 2]}))""",
    ),
    (
        "folders",
        "import os\nimport shutil",
        "source, target",
        "os.makedirs(target)\nfor name in os.listdir(source): shutil.«copy|move»(os.path.join(source, name), target)",
        """with tempfile.TemporaryDirectory() as root:
    os.mkdir(root + "/a")
    open(root + "/a/x", "w").close()
    task_func(root + "/a", root + "/b/c")
    self.assertEqual(os.listdir(root + "/a") + os.listdir(root + "/b/c"), ["x", "x"])""",
    ),
    (
        "an array",
        NUMPY,
        "a",
        "return a - a.mean(axis=«0|1»)",
        "np.testing.assert_allclose(task_func(np.array([[1, 2], [3, 6]])), [[-1, -2], [1, 2]])",
    ),
    (
        "an array in place",
        NUMPY,
        "a",
        "«a[a < 0] = 0|a = a.clip(0)»",
        "a = np.array([-1.0, 2.0])\ntask_func(a)\nself.assertEqual(a.tolist(), [0, 2])",
    ),
    (
        "a frame in place",
        PANDAS,
        "df",
        "«|df = df.copy()»\ndf['b'] = df.a * 2\nreturn df",
        "df = pd.DataFrame({'a': [1]})\nself.assertIs(task_func(df), df)\nself.assertEqual(df.b.tolist(), [2])",
    ),
    (
        "a scalar's type",
        NUMPY,
        "xs",
        "return np.sum(xs)«|.item()»",
        "self.assertIsInstance(task_func([1, 2]), np.integer)",
    ),
    (
        "a series by date",
        PANDAS,
        "start",
        "return pd.Series([1, 2], pd.date_range(start, periods=2, freq='«D|h»'))",
        """result = task_func("2021-05-01")
self.assertTrue(result.equals(pd.Series([1, 2], pd.to_datetime(["2021-05-01", "2021-05-02"]))))""",
    ),
    (
        "a seed",
        "import random",
        "",
        "return random.«random()|uniform(0, 2)»",
        "for _ in range(2):\n    random.seed(7)\n    self.assertEqual(task_func(), random.Random(7).random())",
    ),
    (
        "numpy's seed",
        NUMPY,
        "",
        "return np.random.«rand|randn»(2)",
        "np.random.seed(7)\nnp.testing.assert_array_equal(task_func(), np.random.RandomState(7).rand(2))",
    ),
    (
        "a plot",
        "import matplotlib.pyplot as plt",
        "ys",
        "ax = plt.subplots()[1]\nax.plot(ys)\nax.set_«title|xlabel»('Sales')\nreturn ax",
        """ax = task_func([3, 1])
self.assertIsInstance(ax, plt.Axes)
self.assertEqual((ax.get_title(), len(ax.lines), ax.lines[0].get_ydata().tolist()), ("Sales", 1, [3, 1]))""",
    ),
    (
        "mock_open",
        "import json",
        "path",
        "with open(path) as file: return json.load(file)«['a']|»",
        """with patch("builtins.open", mock_open(read_data='{"a": 1}')) as opened:
    self.assertEqual(task_func("x.json"), 1)
opened.assert_called_once_with("x.json")""",
    ),
    (
        "a mock's attributes",
        "import subprocess",
        "command",
        "done = subprocess.run(command)\nreturn done.stdout.strip() if done.returncode «==|!=» 0 else None",
        """with patch("subprocess.run", return_value=MagicMock(returncode=0, stdout="ok ")):
    self.assertEqual(task_func(["ls"]), "ok")""",
    ),
    (
        "a mock that raises",
        "import urllib.request\nimport urllib.error",
        "url",
        "try: urllib.request.urlopen(url)\nexcept «urllib.error.URLError|KeyError» as error: return error.reason",
        """with patch("urllib.request.urlopen", side_effect=urllib.error.URLError("down")):
    self.assertEqual(task_func("page"), "down")""",
    ),
    (
        "a library's exception",
        "import json",
        "text",
        "return «json.loads|int»(text)",
        "self.assertRaises(json.JSONDecodeError, task_func, '{')",
    ),
    (
        "the prompt's constant",
        "from collections import Counter\nVOWELS = 'aeiou'",
        "text",
        "return «Counter|dict.fromkeys»(c for c in text if c in VOWELS)",
        "self.assertEqual(task_func(VOWELS + 'ex').most_common(1), [('e', 2)])",
    ),
    (
        "the environment",
        "import os",
        "",
        "return os.environ.get('«CITY|TOWN»')",
        "with patch.dict(os.environ, CITY='Oslo'):\n    self.assertEqual(task_func(), 'Oslo')\n"
        "self.assertIsNone(task_func())",
    ),
    (
        "patch.object",
        "import os\nimport time",
        "path",
        "return time.time() «-|+» os.path.getmtime(path)",
        """with patch.object(time, "time", return_value=9), patch.object(os.path, "getmtime", lambda _: 4):
    self.assertEqual(task_func("x"), 5)""",
    ),
    (
        "a written file",
        PANDAS,
        "rows",
        "pd.DataFrame(rows).to_csv('out.csv', index=«False|True»)\nreturn 'out.csv'",
        "self.assertEqual(pd.read_csv(task_func([{'a': 1}])).to_dict('list'), {'a': [1]})",
    ),
    (
        "a pattern and a match",
        "import re",
        "pattern, text",
        "return pattern.«search|match»(text)",
        "self.assertEqual(task_func(re.compile('[0-9]+'), 'a12').group(0), '12')",
    ),
)


@pytest.mark.parametrize(("imports", "parameters", "body", "test"), BIGCODEBENCH)
def test_bigcodebench(server, imports, parameters, body, test):
    for library in {"pandas", "matplotlib"} & set(re.findall(r"\w+", imports)):
        pytest.importorskip(library)
    start = f"{imports}\ndef task_func({parameters}):\n"
    head = "import tempfile\nimport unittest\nfrom unittest.mock import MagicMock, mock_open, patch\n"
    test = f"{head}class TestCases(unittest.TestCase):\n    def test_case_1(self):\n{textwrap.indent(test, ' ' * 8)}"
    row = {"code_prompt": start, "test": test, "entry_point": "task_func"}
    judged(server, start + textwrap.indent(body, "    "), f"Write code that starts with:\n```\n{start}```", row)


HELPERS = """from typing import *
from collections import *
from heapq import *
from math import *

class ListNode:
    def __init__(self, val=0, next=None):
        self.val, self.next = val, next

class TreeNode:
    def __init__(self, val=0, left=None, right=None):
        self.val, self.left, self.right = val, left, right

def list_node(values):
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head

def tree_node(values, at=0):
    if at < len(values) and values[at] is not None:
        return TreeNode(values[at], tree_node(values, 2 * at + 1), tree_node(values, 2 * at + 2))

def is_same_list(a, b):
    while a and b and a.val == b.val:
        a, b = a.next, b.next
    return a is b is None

def is_same_tree(a, b):
    if not (a and b):
        return a is b
    return a.val == b.val and is_same_tree(a.left, b.left) and is_same_tree(a.right, b.right)
"""
REVERSE = "last = None\nwhile head: head.next, last, head = last, head, head.next\nreturn last«|.next»"
LEETCODE = problems(
    (
        "nodes",
        "head: Optional[ListNode]",
        REVERSE,
        "assert is_same_list(candidate(head = list_node([1,2,3])), list_node([3,2,1]))",
    ),
    (
        "in place with a result",
        "nums: List[int]",
        "«nums[:]|nums» = sorted(set(nums))\nreturn len(nums)",
        "nums = [1,1,2]\nassert candidate(nums = nums) == 2 and nums[:2] == [1,2]",
    ),
    (
        "a float",
        "nums",
        "return sum(«x|round(x)» / 10 for x in nums)",
        "assert candidate(nums = [1,1.5,0.5,0.4]) == 0.3400000001",
    ),
    ("inf", "nums", "return min(nums, default=«inf|0»)", "assert candidate(nums = []) == inf"),
    (
        "a pair",
        "nums, k",
        "return [i for i, x in enumerate(nums«|, 1») if k - x in nums]",
        "assert candidate(nums = [2,9,7],k = 9) == [0,2]",
    ),
    ("a modulus", "n", "return pow(2, n«, 10**9 + 7|»)", "assert candidate(n = 31) == 147483634"),
    ("a large integer", "n", "return n * n«| + 1»", "assert candidate(n = 100000) == 10000000000"),
    ("usual imports", "s", "return len(list(«groupby|pairwise»(s)))", "assert candidate(s = 'aabbb') == 2"),
    ("a heap", "nums", "heapify(nums)\nreturn «heappop(nums)|nums.pop()»", "assert candidate(nums = [3,1,2]) == 1"),
    ("text", "s", "return ' '.join(s.split(«|' '»)[::-1])", "assert candidate(s = 'a  é') == 'é a'"),
    (
        "a long list",
        "head",
        REVERSE,
        "assert is_same_list(candidate(list_node(range(5000))), list_node(range(4999, -1, -1)))",
    ),
    (
        "an empty list",
        "head",
        "return head and head.next« or None| or ListNode()»",
        "assert candidate(head = list_node([1])) == None\nassert candidate(list_node([1,2])).val == 2",
    ),
    (
        "a node class of its own",
        "n",
        "class ListNode:\n    def __init__(self, val): self.val, self.next = val, None\nreturn ListNode(«n|0»)",
        "assert is_same_list(candidate(n = 4), list_node([4]))",
    ),
    (
        "a cycle",
        "head",
        "seen = set()\nwhile head not in seen:\n    seen.add(head)\n    head = head.next\n"
        "return «head|ListNode(head.val)»",
        "head = list_node([1,2,3])\nhead.next.next.next = head.next\nassert candidate(head) is head.next",
    ),
    (
        "a node in place",
        "node",
        "node.val«, node.next|, _» = node.next.val, node.next.next",
        "head = list_node([1,2,3])\ncandidate(head.next)\nassert is_same_list(head, list_node([1,3]))",
    ),
    (
        "a list of lists",
        "lists",
        "return list_node(«sorted|list»(head.val for head in lists if head))",
        "assert is_same_list(candidate(lists = [list_node([2]), None, list_node([1])]), list_node([1,2]))",
    ),
    (
        "a tree's depth",
        "root: Optional[TreeNode]",
        "return 1 + «max|min»(self.solve(root.left), self.solve(root.right)) if root else 0",
        "assert candidate(root = tree_node([1,2,3,None,4])) == 3",
    ),
    (
        "a new tree",
        "root",
        "return root and TreeNode(root.val, *map(self.solve, «(root.right, root.left)|(root.left, root.right)»))",
        "assert is_same_tree(candidate(root = tree_node([1,2,3])), tree_node([1,3,2]))",
    ),
    (
        "shared nodes",
        "root, p",
        "return root.right if root.left «is|is not» p else root.left",
        "root = tree_node([1,2,2])\nassert candidate(root, root.left) == root.right",
    ),
    (
        "a matrix in place",
        "matrix",
        "for row in matrix: «row.reverse()|row = row[::-1]»",
        "matrix = [[1,2],[3,4]]\nfirst = matrix[0]\ncandidate(matrix = matrix)\n"
        "assert matrix == [[2,1],[4,3]] and first == [2,1]",
    ),
)


@pytest.mark.parametrize(("parameters", "body", "test"), LEETCODE)
def test_leetcode(server, parameters, body, test):
    start = f"class Solution:\n    def solve(self, {parameters}):\n"
    row = {
        "prompt": HELPERS,
        "entry_point": "Solution().solve",
        "test": "def check(candidate):\n" + textwrap.indent(test, "    "),
    }
    judged(server, start + textwrap.indent(body, " " * 8), f"Solve the task.\n```python\n{start}```", row)


def test_a_library_that_the_row_s_code_needs_is_the_data_s_fault(server):
    row = {
        "code_prompt": "import absent\ndef task_func():\n",
        "entry_point": "task_func",
        "test": "def test(): task_func()",
    }
    assert server.verdicts("code", {"response": "import absent", "metadata": row}) == [(None, "invalid_reference")]


@pytest.mark.parametrize(
    "row",
    [
        {"test": "def check(candidate):\n    xs = [2, 1]\n    assert candidate(xs) == sorted(xs)", "entry_point": "f"},
        {"test": "from solution import f\ndef test_it():\n    xs = [1, 2]\n    assert xs == f(xs)"},
        {
            "test": "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n        self.xs = [2, 1]\n"
            "        self.assertEqual(f(self.xs), sorted(self.xs))",
            "entry_point": "f",
        },
    ],
)
def test_a_program_cannot_change_what_a_comparison_expects(server, row):
    judged(server, "def f(xs):\n    xs.«sort|clear»()\n    return xs", "Sort it.", row)


@pytest.mark.parametrize("later", ["def test_b(mocker):", "async def test_b():"])
def test_a_later_test_that_needs_a_plugin_is_bad_data(server, later):
    test = f"from solution import f\ndef test_a():\n    assert f() == 1\n{later}\n    assert f() == 1"
    [result] = server.score("patient", {"response": "def f(): return 1", "metadata": {"test": test}})
    assert result["status"] == "invalid_reference" and "plugin" in result["detail"]


def test_a_usage_example_does_not_replace_the_definition(server):
    response = "```python\ndef total(a): return sum(a)\n```\n```python\ntotal = total([1])\n```"
    assert (
        server.score("patient", {"response": response, "metadata": {"test_list": ["assert total([1, 2]) == 3"]}})[0][
            "reward"
        ]
        == 1
    )
