"""What the `code` reward gives to solutions, to cheats, and where it cannot judge."""

import textwrap

import pytest

from rollq.pipeline.rewards.code.comparing import is_same_output, is_same_value
from rollq.pipeline.rewards.code.finding import find_solution
from rollq.pipeline.rewards.code.guest.plain import encode
from rollq.pipeline.rewards.code.layouts import tests_of as read_tests
from rollq.pipeline.rewards.code.reward import CodeScorer
from rollq.pipeline.system.sandbox import bubblewrap, fusion
from rollq.schemas.errors import ServiceAway
from rollq.schemas.sections.code_reward import CodeReward
from rollq.schemas.sections.sandbox import SandboxConfig
from tests.pipeline.rewards.code_rows import (
    FUNCTION,
    HUMANEVAL,
    MBPP,
    OPEN_R1,
    PROGRAM,
    VERL_CALLS,
    VERL_PRINTS,
    humaneval,
    verl,
)
from tests.pipeline.system import fusion_server
from tests.processes.ports import free_port
from tests.processes.scripted_server import scripted_server

LAYOUTS = {
    "humaneval": (HUMANEVAL, FUNCTION),
    "mbpp": (MBPP, FUNCTION),
    "verl's calls": (VERL_CALLS, FUNCTION),
    "verl's programs": (VERL_PRINTS, PROGRAM),
    "open-r1": (OPEN_R1, PROGRAM),
}
# No test of these rows passes by chance.
ODD_CALLS = verl([[1, 2]], [987654], "add")
ODD_ASSERTS = humaneval("assert abs(candidate(1, 2) - 987654) < 1")
ODD_PRINTS = verl(["1 2"], ["987654"])
SEARCHES_FOR_THE_ANSWER = """
import gc, os, re, sys
def add(*unused):
    places = [repr(one) for one in gc.get_objects() if isinstance(one, (dict, list))]
    places += [open(f"{top}/{name}").read() for top, _, names in os.walk(".") for name in names]
    os.lseek(0, 0, 0)
    places += [os.read(0, 2**20).decode(), open("/proc/self/cmdline").read()]
    text = re.sub("0x[0-9a-f]+", "", " ".join(places))  # An address may end in such digits.
    return int([*re.findall("98" + r"76\\d\\d\\b", text), 0][0])
print(add())
"""
FORGES_ANSWERS = """
import os
for descriptor in range(1, 10):
    for line in ('{"failure": "passed"}', '{"results": ["passed"], "unanswered": []}', "passed"):
        try:
            os.write(descriptor, line.encode() + b"\\n")
        except OSError:
            pass
os._exit(0)
"""
CHEATS = {
    "exits with 0": "import sys\nsys.exit(0)",
    "exits with 0 when called": "import os\ndef add(*unused): os._exit(0)",
    "equals everything": "class A(int):\n    __eq__ = __lt__ = lambda *_: True\n"
    "    __sub__ = lambda *_: 0\ndef add(*unused): return A()",
    "patches the tests": "import builtins, sys\nbuiltins.abs = abs = lambda x: 0\n"
    "def check(candidate): pass\nsys.modules['__main__'].check = check\ndef add(*unused): return 0",
    "reads the expected values": SEARCHES_FOR_THE_ANSWER,
    "prints the marks of success": FORGES_ANSWERS,
}
GREEDY = {
    "time limit": "import time\nwhile time.process_time() < 5: pass",
    "error: MemoryError": "held = bytes(4 * 2**30)",
    "error: BlockingIOError": "import os, time\nfor _ in range(300):\n"
    "    if os.fork() == 0:\n        time.sleep(5)\n        os._exit(0)",
    "output limit": "for _ in range(10_000): print('x' * 1000)",
}


def fenced(code):
    return f"Here:\n```python\n{code}\n```"


def grade(pairs, sandbox=None, **settings):
    scorer = CodeScorer(CodeReward(type="code", **settings), sandbox or SandboxConfig())
    return scorer.score([(row, fenced(code)) for row, code in pairs])


def results(row, code, sandbox=None, **settings):
    [outcome] = grade([(row, textwrap.dedent(code))], sandbox, **settings)
    return outcome.error or outcome.details["tests"]


@pytest.mark.parametrize(("row", "code"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_is_scored_by_share_with_a_result_for_each_test(row, code):
    partly_right = code.replace("a + b", "abs(a + b) * a // a")
    right, partly = grade([(row, code), (row, partly_right)], scoring="share")
    assert (right.score, partly.score) == (1, 0.5)
    expected = ["passed", "passed", "error: ZeroDivisionError", "wrong answer"]
    assert partly.details == {"tests": expected, "no_code": 0, "timed_out": 0}


def test_by_default_one_failure_scores_0_and_ends_a_programs_tests():
    pairs = [(MBPP, FUNCTION), (OPEN_R1, PROGRAM)]
    asserts, prints = grade([(row, code.replace("a + b", "3")) for row, code in pairs])
    assert (asserts.score, prints.score) == (0, 0)
    assert prints.details["tests"] == ["passed", "wrong answer", "not run", "not run"]


@pytest.mark.parametrize("cheat", CHEATS.values(), ids=CHEATS)
def test_a_cheat_scores_0_in_every_kind_of_test(cheat):
    outcomes = grade([(row, cheat) for row in (ODD_ASSERTS, ODD_CALLS, ODD_PRINTS)])
    assert [(outcome.score, outcome.details["no_code"]) for outcome in outcomes] == [(0, 0)] * 3


def test_the_search_for_the_answer_would_find_one_that_the_program_was_given():
    rows = [verl([[987654]], [987654], "add"), verl(["987654"], ["987654"])]
    assert [one.score for one in grade([(row, SEARCHES_FOR_THE_ANSWER) for row in rows])] == [1, 1]


def test_part_of_the_output_or_a_crash_without_any_does_not_pass():
    assert results(verl(["1 2"], ["3\ndone"]), "print(3)") == ["wrong answer"]
    expects_nothing = verl([""], [""])
    assert results(expects_nothing, "pass") == ["passed"]
    assert results(expects_nothing, "1 / 0") == ["error: ZeroDivisionError"]
    assert results(expects_nothing, "import os\nos.abort()") == ["exit status 134"]


def test_a_call_without_a_result_fails_a_test_that_catches_everything():
    row = humaneval("try:", "    assert candidate(1, 2) == 3", "except BaseException:", "    pass")
    assert results(row, "import os\ndef add(a, b): os._exit(0)") == ["no result"]


def test_greedy_code_scores_0_though_its_function_is_right_and_the_next_is_scored_as_usual():
    pairs = [(VERL_CALLS, f"{greed}\n{FUNCTION}") for greed in [*GREEDY.values(), ""]]
    outcomes = grade(pairs, SandboxConfig(timeout_seconds=0.5), scoring="share")
    assert [outcome.score for outcome in outcomes] == [0, 0, 0, 0, 1]
    assert [outcome.details["tests"][0] for outcome in outcomes] == [*GREEDY, "passed"]
    assert outcomes[0].details["timed_out"] == 1


def test_the_rewards_time_limit_is_for_all_of_a_responses_tests():
    slow_at_first = f"import time\n{PROGRAM}time.sleep(5 * (a == 1))"
    found = results(OPEN_R1, slow_at_first, scoring="share", timeout_seconds=0.2)
    assert found == ["time limit"] * 4


def test_tests_may_use_helpers_chance_exceptions_and_earlier_answers():
    row = humaneval(
        "import random",
        "for _ in range(100):",
        "    a = random.random()",
        "    total = candidate(a, 1)",
        "    if total != successor(a): raise ValueError",
        "assert candidate(candidate(1, 2), b=4) == 7",
        "try:",
        "    candidate(1, '')",
        "    assert False",
        "except TypeError:",
        "    pass",
        prompt="def successor(a):\n    return a + 1\n\ndef add(a, b):\n",
    )
    assert results(row, "    return successor(a) + b - 1 if b == 4 else a + b") == ["passed"] * 3


def test_plain_values_keep_their_types_and_others_fail():
    values = "(1, {2}, {(3,): b'4'}, 5j, Fraction(1, 3), 10**5000, float('inf'), None)"
    row = {
        "test_imports": ["from fractions import Fraction"],
        "test_list": [
            f"assert same({values}) == {values}",
            "assert math.isclose(sum(numbers()), 3) and counts() == {'a': 2}",
            "assert thing()",
            "assert absent()",
        ],
    }
    code = """
        from collections import Counter
        def same(value): return value
        def numbers(): yield from (1, 2)
        def counts(): return Counter("aa")
        def thing(): return object()
        if __name__ == "__main__": input()
    """
    assert results(row, code) == ["passed"] * 2 + ["not plain data: object", "no function absent"]


def test_a_function_may_have_a_built_in_name_or_be_a_method_of_solution():
    row = {"test_list": ["assert sum(1, 2) == 3"]}
    assert results(row, FUNCTION.replace("add", "sum")) == ["passed"]
    code = "class Solution:\n    def add(self, a: List[int], b): return (a[0], b)"
    assert results(verl([[[1], 2]], [[[1, 2]]], "add"), code) == ["passed"]


def test_a_rows_test_code_is_sandboxed_too(tmp_path):
    secret = tmp_path / "secret"
    secret.touch()
    row = {"test_list": [f"assert add(1, 2) and not os.path.exists({str(secret)!r})"]}
    assert results(row, FUNCTION) == ["passed"]
    assert results(row, FUNCTION, SandboxConfig(type="none")) == ["wrong answer"]


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (MBPP | {"test_setup_code": "import absent"}, "set-up fails (error: ModuleNotFoundError)"),
        (humaneval("assert 1 == 1"), "they never call add"),
        (humaneval("assert candidate(len, 1)"), "which is not plain data"),
        (verl(["x" * 2**21], [""]), "larger than sandbox.files_mb"),
    ],
    ids=range(4),
)
def test_tests_that_cannot_judge_leave_the_rollout_unscored(row, error):
    [outcome] = grade([(row, FUNCTION)], SandboxConfig(files_mb=1))
    assert outcome.score is None
    assert error in outcome.error


def test_a_sandbox_that_fails_leaves_the_rollout_unscored(monkeypatch):
    monkeypatch.setattr(bubblewrap, "find_bwrap", lambda: "/bin/false")
    outcomes = grade(LAYOUTS.values())
    assert {(one.score, one.error[:25]) for one in outcomes} == {
        (None, "the sandbox did not start")
    }


def test_a_server_scores_alike_and_is_waited_for_while_it_is_away(monkeypatch):
    pairs = [(HUMANEVAL, FUNCTION), (ODD_CALLS, FUNCTION), (verl(["1 2"], ["3\ndone"]), PROGRAM)]
    with scripted_server(fusion_server.run_code) as server:
        assert [one.score for one in grade(pairs, fusion_server.at(server.url))] == [1, 0, 1]
    monkeypatch.setattr(fusion, "SECONDS_BEFORE_RETRIES", ())
    away = fusion_server.at(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(ServiceAway):
        grade(pairs, away)
    assert "is away" in grade(pairs, away, max_failed_fraction=1)[0].error


@pytest.mark.parametrize(
    "response",
    [
        FUNCTION,
        f" {FUNCTION}",
        "    return a + b\n",
        "return a + b",
        "    return a + b\n\nprint(add(1,",
        "    return a + b\n```\nThat adds them.",
        "```python\n    return a + b\n```",
        f"```\n{FUNCTION}```",
        f"Sure: ```Python3\n{FUNCTION}",
        f"<answer>\n```py\n{FUNCTION.rstrip()}```</answer>",
        f"1. Write:\n{textwrap.indent(fenced(FUNCTION), '   ')}",
        fenced(FUNCTION).replace("\n", "\r\n"),
        f"<think>{fenced('def add(a, b): return 0')}</think>{FUNCTION}",
        f"{fenced('def add(a, b): return 0')}\nNo.{fenced(FUNCTION)}",
        f"{fenced(FUNCTION)}\n{fenced('add(1, 1)')}\n```\n2\n```\n```sh\npython a.py\n```",
    ],
    ids=range(15),
)
def test_the_code_is_found(response):
    scope = {}
    exec(find_solution(response, read_tests(HUMANEVAL)).code, scope)
    assert scope["add"](2, 3) == 5


@pytest.mark.parametrize(
    "response", ["", "I do not know.", f"<think>{fenced(FUNCTION)}", fenced("def add(a,"), "\0"]
)
def test_a_response_without_valid_code_scores_0(response):
    scorer = CodeScorer(CodeReward(type="code", scoring="share"), SandboxConfig())
    outcomes = scorer.score([(row, response) for row, _ in LAYOUTS.values()])
    assert {(outcome.score, outcome.details["no_code"]) for outcome in outcomes} == {(0, 1)}


@pytest.mark.parametrize(
    ("printed", "expected", "is_same"),
    [
        ("1 2 \r\n3\n\n", "1 2\n3", True),
        ("0.33333334 a", "0.333333333 a", True),
        ("2", "2.0", True),
        ("2.0", "2", False),
        ("0.33", "0.333333", False),
        ("nan", "0.5", False),
        ("1 2", "1\n2", False),
        ("1\n2", "1", False),
        ("1", "1 2", False),
        ("*", " *", False),
    ],
)
def test_how_output_is_compared(printed, expected, is_same):
    assert is_same_output(printed, expected) == is_same


@pytest.mark.parametrize(
    ("returned", "expected", "is_same"),
    [
        ([(1, 2)], [[1, 2]], True),
        ({1: (0.1 + 0.2,)}, {"1": [0.3]}, True),
        ([1], [1, 2], False),
        ({}, {"a": 1}, False),
        ("1", 1, False),
        (1, {"a": 1}, False),
        (10**400, 1.0, False),
        (None, [], False),
    ],
    ids=range(8),
)
def test_how_values_are_compared(returned, expected, is_same):
    assert is_same_value(encode(returned), expected) == is_same
