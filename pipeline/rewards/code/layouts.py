"""Finds a row's tests and its reference solution by the names of their columns."""

import ast
import contextlib
import json
from typing import Any

from rollq.pipeline.data.columns import Row, value_or_none
from rollq.pipeline.data.prompt_parts import is_empty
from rollq.pipeline.rewards.code.asserts import humaneval_tests, mbpp_tests
from rollq.pipeline.rewards.code.syntax import NOT_PYTHON
from rollq.pipeline.rewards.code.tests import CallTests, PrintTests, Tests, UnusableTests

# The last is that of APPS and TACO, from which verl's layout comes.
GROUND_TRUTH_COLUMNS = ("reward_model.ground_truth", "ground_truth", "input_output")
SOLUTION_COLUMNS = ("canonical_solution", "code", "gold_standard_solution", "solution", "solutions")
LAYOUTS = (
    "`test` and `entry_point` (HumanEval), `test_list` (MBPP), `reward_model.ground_truth` with "
    "`inputs` and `outputs` (verl), or `verification_info.test_cases` (open-r1)"
)


def tests_of(row: Row) -> Tests:
    """Returns a row's tests, or raises UnusableTests."""
    if _has(row, "test") and _has(row, "entry_point"):
        return _humaneval(row)
    if _has(row, "test_list"):
        return _mbpp(row)
    if _has(row, "verification_info"):
        return _open_r1(_structure(value_or_none(row, "verification_info")))
    for column in GROUND_TRUTH_COLUMNS:
        truth = _structure(value_or_none(row, column))
        if isinstance(truth, dict) and "inputs" in truth:
            return _cases(column, truth["inputs"], truth.get("outputs"), truth.get("fn_name"))
    raise UnusableTests(
        f"has no tests. Give it {LAYOUTS}, or leave such rows to another reward with `when`."
    )


def reference_solution(row: Row) -> str | None:
    """Returns a row's reference solution, if it has one."""
    for column in SOLUTION_COLUMNS:
        solution = value_or_none(row, column)
        if column == "solutions":
            several = _structure(solution)
            solution = several[0] if isinstance(several, list) and several else None
        if isinstance(solution, str) and solution.strip():
            return solution
    return None


def _humaneval(row: Row) -> Tests:
    test, entry_point = value_or_none(row, "test"), value_or_none(row, "entry_point")
    if not isinstance(test, str):
        raise UnusableTests("has a 'test' that is no text. Write Python code in it.")
    entry_point = _function_name(entry_point, "entry_point")
    prompt = value_or_none(row, "prompt")
    return humaneval_tests(prompt if isinstance(prompt, str) else "", test, entry_point)


def _mbpp(row: Row) -> Tests:
    tests = _structure(value_or_none(row, "test_list"))
    if not _is_list_of_texts(tests) or not all(test.strip() for test in tests):
        raise UnusableTests(
            "has a 'test_list' that is not like [\"assert f(1) == 2\"]. Make it so."
        )
    set_up = [
        _lines(_structure(value_or_none(row, column)), column)
        for column in ("test_imports", "test_setup_code")
        if _has(row, column)
    ]
    return mbpp_tests([test.strip() for test in tests], "\n".join(set_up))


def _open_r1(info: Any) -> Tests:
    column = "verification_info.test_cases"
    cases = _structure(info.get("test_cases")) if isinstance(info, dict) else None
    if not isinstance(cases, list) or not all(isinstance(case, dict) for case in cases):
        raise UnusableTests(f"has no list of {{input, output}} in '{column}'. Add one.")
    language = str(info.get("language") or "python")
    if not language.lower().startswith("py"):
        raise UnusableTests(f"is for {language}, and only Python is run. Remove such rows.")
    inputs, outputs = ([case.get(key) for case in cases] for key in ("input", "output"))
    return _cases(column, inputs, outputs, cases[0].get("fn_name") if cases else None)


def _cases(column: str, inputs: Any, outputs: Any, function: Any) -> Tests:
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        raise UnusableTests(f"lacks one output for each input in '{column}'. Give it two lists.")
    if not inputs:
        raise UnusableTests(f"has no test in '{column}'. Add one, or remove the row.")
    if not function:
        return PrintTests(
            [_lines(one, column) for one in inputs], [_lines(one, column) for one in outputs]
        )
    function = _function_name(function, "fn_name")
    if all(isinstance(one, list) for one in inputs):
        # APPS and TACO wrap each output of some problems in a list.
        may_be_wrapped = all(isinstance(one, list) and len(one) == 1 for one in outputs)
        accepted = [[one, one[0]] if may_be_wrapped else [one] for one in outputs]
        return CallTests(function, inputs, accepted)
    try:
        arguments = [[json.loads(line) for line in one.split("\n") if line] for one in inputs]
        return CallTests(function, arguments, [[_json_if_text(one)] for one in outputs])
    except (ValueError, AttributeError, RecursionError):
        raise UnusableTests(
            f"has a test of {function} in '{column}' that cannot be read. Write each input as a "
            "list of arguments, or as text with one in JSON on each line and its output in JSON."
        ) from None


def _has(row: Row, column: str) -> bool:
    return not is_empty(value_or_none(row, column))


def _structure(value: Any) -> Any:
    """Reads a list or an object that is written as JSON or as Python, as in a CSV file."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            with contextlib.suppress(*NOT_PYTHON, TypeError):
                return read(value.strip())
    return value


def _json_if_text(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(one, str) for one in value)


def _lines(value: Any, column: str) -> str:
    """Returns as one text what may be a text, a number or a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnusableTests(
            f"has {json.dumps(value, default=str)[:50]} in '{column}', where text is needed. "
            "Write text, or for the arguments of a function name it in `fn_name`."
        )
    return "\n".join(map(str, lines))


def _function_name(value: Any, key: str) -> str:
    if not isinstance(value, str) or not value.strip().isidentifier():
        raise UnusableTests(f"has {value!r:.50} as '{key}'. Write the name of a function.")
    return value.strip()
