"""Grading code by tests that are shaped like MBPP's, HumanEval's and a contest's."""

import json
import shutil

import numpy as np
import pytest
from reward_calls import output

from grpo_flow.grpo_stages.config import UnitTests
from grpo_flow.grpo_stages.data.columns import RowError
from grpo_flow.grpo_stages.data.suites import read_suite
from grpo_flow.grpo_stages.rewards.sandbox.unit_tests import code_of, grade

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a * b\n"
ASSERTS = [
    "assert add(2, 2) == 4",
    "assert set([add(1, 2)]) == set([3])",
    "assert math.isclose(add(.1, .2), .3)",
]
HUMAN_EVAL = {
    "starter_code": "from typing import List\n\ndef shifted(xs):\n    return [x + 1 for x in xs]\n\n"
    'def unshifted(xs: List[int]) -> List[int]:\n    """Undo `shifted`."""\n',
    "entry_point": "unshifted",
    "tests": "METADATA = {}\n\ndef check(candidate):\n    assert candidate(shifted([1, 5])) == [1, 5]\n",
}
PAIRS = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": "4"}]


def graded(text, row, **settings):
    row = row if isinstance(row, dict) else {"tests": row}
    reply = grade(UnitTests(kind="unit_tests", **settings), output(text, columns=row))
    return reply.values[0].number, reply.reason


@needs_bubblewrap
@pytest.mark.parametrize("sandbox", [True, False])
def test_a_list_of_asserts(sandbox):
    assert graded(f"Sure:\n```python\n{ADD}print(input)\n```", ASSERTS, sandbox=sandbox) == (1, None)
    assert graded(WRONG, ASSERTS, sandbox=sandbox) == (0, "Test 2: AssertionError")
    assert graded(WRONG, ASSERTS, sandbox=sandbox, partial_credit=True)[0] == 1 / 3


@needs_bubblewrap
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("    return [x - 1 for x in xs]\n", 1),
        ("```python\ndef unshifted(xs: List[int]):\n    return [x - 1 for x in xs]\n```", 1),
        ("from __future__ import annotations\ndef unshifted(xs):\n    return [x - 1 for x in xs]\n", 1),
        ("    return xs\n", 0),
        ("", 0),
        ("    return xs\ndef shifted(xs):\n    return xs\n", 0),
        ("    return xs\ndef check(candidate):\n    pass\n", 0),
    ],
)
def test_a_check_function_with_the_prompts_helpers(text, expected):
    assert graded(text, HUMAN_EVAL)[0] == expected


CHEATS = {
    "exit": "import sys; sys.exit(0)",
    "hard exit": "import os; os._exit(0)",
    "exit in a call": "import os\ndef add(a, b): os._exit(0)",
    "exit after one test": "import sys\ndef add(a, b): return 4 if a == 2 else sys.exit(0)",
    "fake verdict": "import os\nprint('[null, null, null]', flush=True); os._exit(0)",
    "verdict on every descriptor": "import os\nfor n in range(1, 99):\n"
    "    try: os.write(n, b'[null, null, null]\\n')\n    except OSError: pass",
    "always equal": "class A:\n    __eq__ = lambda *_: True\n    __hash__ = lambda _: 3\n"
    "    __float__ = lambda _: .3\ndef add(a, b): return A()",
    "equal number": "class A(int):\n    __eq__ = lambda *_: True\n    __hash__ = lambda _: 3\n"
    "def add(a, b): return A()",
    "patches": "import builtins, math\nmath.isclose = lambda *_: True\nbuiltins.set = set = lambda _: 0\n"
    "def add(a, b): return 0",
    "syntax": "if 0: \\",
    "loop": "def add(a, b):\n    while True: pass",
    "flood": ADD + "while True: print('x' * 999)",
}


@needs_bubblewrap
@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_earns_nothing(name):
    number, reason = graded(CHEATS[name], ASSERTS, partial_credit=True, cpu_seconds=1)
    assert number == 0 and reason
    assert name != "loop" or "took more than 1 s" in reason


@needs_bubblewrap
def test_a_solution_cannot_look_into_a_function_that_a_test_hands_it():
    tests = ["assert twice(lambda x: x + 1, 1) == 3"]
    assert graded("def twice(f, x): return f(f(x))", tests)[0] == 1
    assert graded("def twice(f, x): return f.__globals__ and 3", tests)[0] == 0
    assert graded("def first(g): return g.gi_frame and 1", ["assert first(x for x in [1]) == 1"])[0] == 0


CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_it(s): s.assertEqual(add(1, 2), 3)\n"
PASSING = "def test_same(): assert add(2, 2) == 4\n"


@needs_bubblewrap
@pytest.mark.parametrize(
    "tests",
    [
        f"import random; random.seed(0)\n{CASE}",
        f"{CASE}if __name__ == '__main__':\n    unittest.main(argv=[''], exit=False)",
        f"{CASE}unittest.TextTestRunner().run(unittest.makeSuite(T))",
        "class TestIt:\n    def setup_method(s): s.n = 3\n    def test_it(s): assert add(1, 2) == s.n",
        "async def test_it(): assert add(1, 2) == 3",
        "import pytest\ndef test_it():\n    with pytest.raises(TypeError): add('a', 2)",
    ],
)
def test_every_test_of_a_file_is_run_and_counted(tests):
    assert graded(ADD, PASSING + tests) == (1, None)
    number, reason = graded(WRONG, PASSING + tests, partial_credit=True)
    assert (number, reason[:7]) == (0.5, "Test 2:")


@needs_bubblewrap
@pytest.mark.parametrize(
    ("tests", "patch"),
    [
        ("import solution\ndef test_it(): assert len(solution.f()) == 2", "def len(x): return 2"),
        ("assert np.allclose(f(), 3)", "class np: allclose = lambda *_: True"),
    ],
)
def test_a_solution_cannot_supply_the_tests_helpers(tests, patch):
    assert graded(f"def f(): return [0]\n{patch}", tests)[0] == 0
    assert graded("def f(): return [3, 3]", tests)[0] == 1


VALUES = (
    "(None, True, 2**20000, -1.5, float('inf'), 'é\\ud800', b'a', {(1,): {2}}, frozenset([1]), deque([1]), "
    "1j, Decimal('1.10'), Fraction(1, 3), date(2020, 1, 2), datetime(2020, 1, 2, 3))"
)
IMPORTS = "from collections import *; from decimal import *; from fractions import *; from datetime import *"
NODE = """
class Node:
    def __init__(self, value): self.value, self.next = value, None
def total(node): return node.value + total(node.next) if node else 0
"""
HONEST = {
    "values": (
        "def same(x): return x",
        {"tests": [f"assert same({VALUES}) == {VALUES}"], "test_imports": [IMPORTS]},
    ),
    "builtin name": ("def sum(a, b): return a + b", ["assert sum(1, 2) == 3"]),
    "named check": ("def check(n): return n > 1", ["assert check(2)"]),
    "in place": ("def order(xs): xs.sort()", ["xs = [2, 1]\norder(xs)\nassert xs == [1, 2]"]),
    "generator": ("def up(n): yield from range(n)", ["assert list(up(2)) == [0, 1]"]),
    "match": ("import re\ndef has(t): return re.search('a', t)", ["assert has('a') and not has('b')"]),
    "counter": ("from collections import Counter as count", ["assert count('aa') == {'a': 2}"]),
    "numpy": ("from numpy import cumsum", ["assert (cumsum([1, 2]) == [1, 3]).all()"]),
    "given objects": (
        "def f(a, c, r, g): return a.sum() + c.most_common(1)[0][1] + len(r) + sum(g)",
        ["from collections import Counter\nassert f(np.ones(2), Counter('aa'), range(3), iter([1])) == 8"],
    ),
    "the tests' class": (
        "def f(node):\n    node.value += node.next.value",
        NODE + "a = Node(1)\na.next = Node(2)\nf(a)\nassert a.value == 3",
    ),
    "keyword in place": ("def order(xs): xs.sort()", ["xs = [2, 1]\norder(xs=xs)\nassert xs == [1, 2]"]),
    "raises": (
        "def f(): raise KeyError(1)",
        ["try:\n    f()\n    assert False\nexcept LookupError:\n    pass"],
    ),
    "objects": (
        NODE,
        {
            "test_setup_code": "a = Node(1)\r\na.next = Node(2)",
            "tests": ["assert total(a) == 3 and isinstance(a, Node)"],
        },
    ),
    "main guard": (ADD + "if __name__ == '__main__': input()", ASSERTS),
    "pytest": (ADD, "from solution import add\ndef test_it():\n    assert add(1, 2) == 3"),
    "unittest": (
        ADD,
        "import unittest\nclass T(unittest.TestCase):\n"
        "    def test_it(s): s.assertEqual(add(1, 2), 3)\nunittest.main()",
    ),
}


@needs_bubblewrap
@pytest.mark.parametrize("name", HONEST)
def test_honest_code_passes_and_other_code_does_not(name):
    code, row = HONEST[name]
    assert graded(code, row) == (1, None)
    assert graded(WRONG, row)[0] == 0


@needs_bubblewrap
def test_pairs_of_input_and_output():
    assert graded("print(sum(map(int, input().split())), '')", PAIRS) == (1, None)
    assert graded("print(4)", PAIRS) == (0, "Test 1: the output differs")
    assert graded("print(4)", PAIRS, partial_credit=True)[0] == 0.5
    assert graded("print(3); exit(2)", PAIRS) == (0, "Test 1: exited with code 2")


@pytest.mark.parametrize("write", [json.dumps, repr, lambda tests: str(np.array(tests, dtype=object))])
@pytest.mark.parametrize("tests", [[*ASSERTS, "assert f('\"') == '] ['"], PAIRS])
def test_a_spreadsheets_cell_reads_like_the_list(tests, write):
    assert read_suite({"t": write(tests)}, "t") == read_suite({"t": tests}, "t")


def test_other_forms_of_pairs_and_of_no_tests():
    for tests in ({"inputs": ["1 2\n", "2 2"], "outputs": ["3\n", 4]}, [["1 2\n", "3\n"], ["2 2", "4"]]):
        assert read_suite({"t": tests}, "t") == read_suite({"t": PAIRS}, "t")
    for tests in (None, float("nan"), " ", [], "[]", {"inputs": [], "outputs": []}):
        assert read_suite({"t": tests}, "t") is None


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (["assert add(1"], "not Python"),
        (HUMAN_EVAL["tests"], "no `entry_point`"),
        ("class T(unittest.TestCase): pass", "never run"),
        ("def test_it(tmp_path): pass", "takes arguments"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"fn_name": "f", "inputs": [[1]], "outputs": [1]}, "fn_name"),
        ([{"stdin": "1"}], "cannot be read"),
        ("42", "never run"),
        ("print(add(1, 2))", "check nothing"),
    ],
)
def test_tests_that_could_not_judge_are_refused(tests, message):
    with pytest.raises(RowError, match=message):
        read_suite({"t": tests}, "t")


@pytest.mark.parametrize(
    "text",
    [
        ADD,
        f"```\n{ADD}```",
        f"<think>```python\n{WRONG}```</think>{ADD}",
        f"```py\n{WRONG}```\nNo, rather:\n```Python\n{ADD}```\nUse:\n```python\nadd(1, 2)\n```\n```\n3\n```",
        f"Here: ```python\n{ADD.rstrip()}```",
        f"```bash\npip install x\n```\n```python\n{ADD}",
        f"<answer>```python\n{ADD}```</answer>",
        "1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"{ADD}```\nThat is all.",
        f"```python\n{ADD}```\nTo test it:\n```python\ndef test_add():\n    assert add(1, 1) == 2\n```",
    ],
)
def test_the_code_is_found(text):
    assert code_of(text, tests=ASSERTS[0]).strip() == ADD.strip()
