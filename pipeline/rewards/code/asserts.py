"""Cuts the test code of HumanEval's and MBPP's layouts into tests, and finds what they call."""

import ast
import builtins
import sys
from collections.abc import Sequence

from rollq.pipeline.rewards.code.syntax import NOT_PYTHON, compiles, parse
from rollq.pipeline.rewards.code.tests import AssertTests, UnusableTests

CHECK = "check"
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)


def humaneval_tests(prompt: str, test: str, entry_point: str) -> AssertTests:
    """Makes a test of each statement in `check` that checks something, with those before it."""
    module = _parsed(test, "test")
    checks = [one for one in module.body if isinstance(one, ast.FunctionDef) and one.name == CHECK]
    if not checks or len(checks[-1].args.args) != 1:
        raise UnusableTests("has no `def check(candidate)` in 'test'. Put its asserts in one.")
    check = checks[-1]
    candidate = check.args.args[0].arg
    # Some data sets end their test code with the call of `check`.
    outside = [one for one in module.body if one is check or CHECK not in _names_read(one)]
    set_up = f"{_source(outside)}\n{candidate} = {entry_point}"

    groups = _cut_after_checks(check.body, {candidate, entry_point})
    if not groups:
        raise UnusableTests("has a `check` in 'test' that checks nothing. Add an assert to it.")
    tests = tuple(map(_source, groups))
    if not all(map(compiles, tests)):
        tests = (f"{CHECK}({entry_point})",)  # It has a `return`, so it can only run whole.
    # A function that has no docstring lacks a body.
    runnable = [text for text in (prompt, f"{prompt}\n    pass") if compiles(text)]
    if not runnable or f"def {entry_point}" not in prompt:
        return AssertTests((entry_point,), set_up, tests)
    return AssertTests((entry_point,), set_up, tests, prompt, preamble=runnable[0])


def mbpp_tests(tests: Sequence[str], set_up: str) -> AssertTests:
    """Takes each name that the tests use but do not define for one of the response's functions."""
    trees = [_parsed(test, "test_list") for test in tests]
    whole = ast.Module([*_parsed(set_up, "test_setup_code").body, *_statements_of(trees)], [])
    undefined = _names_read(whole) - _names_bound(whole)
    calls = [node.func for node in ast.walk(whole) if isinstance(node, ast.Call)]
    called = [function.id for function in calls if isinstance(function, ast.Name)]
    # The tests often use a module that only the reference solution imports.
    modules = (undefined & sys.stdlib_module_names) - set(called)
    functions = sorted(undefined - modules - set(vars(builtins)))
    if not functions:
        # The function to write may be named as a built-in one is, such as `sum`.
        functions = [name for name in called if name in undefined][:1]
    if not functions:
        raise UnusableTests("has a 'test_list' that calls no function. Write `assert f(1) == 2`.")
    imports = "".join(f"import {module}\n" for module in sorted(modules))
    return AssertTests(tuple(functions), imports + set_up, tuple(tests))


def _cut_after_checks(body: list[ast.stmt], functions: set[str]) -> list[list[ast.stmt]]:
    groups: list[list[ast.stmt]] = []
    waiting: list[ast.stmt] = []
    for statement in body:
        waiting.append(statement)
        if isinstance(statement, ast.FunctionDef) and functions & _names_read(statement):
            functions = functions | {statement.name}  # A helper that calls the candidate.
        if _checks_something(statement, functions):
            groups.append(waiting)
            waiting = []
    if groups:
        groups[-1] += waiting
    return groups


def _checks_something(statement: ast.stmt, functions: set[str]) -> bool:
    if isinstance(statement, DEFINITIONS + ASSIGNMENTS):
        return False
    # HumanEval has many an `assert True`, which must earn no share.
    asserts = [node for node in ast.walk(statement) if isinstance(node, ast.Assert)]
    has_real_assert = any(not isinstance(node.test, ast.Constant) for node in asserts)
    return has_real_assert or bool(functions & _names_read(statement))


def _parsed(source: str, column: str) -> ast.Module:
    try:
        return parse(source)
    except NOT_PYTHON as error:
        raise UnusableTests(f"has invalid Python in '{column}': {error}. Correct it.") from None


def _source(statements: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _statements_of(trees: Sequence[ast.Module]) -> list[ast.stmt]:
    return [statement for tree in trees for statement in tree.body]


def _names_read(tree: ast.AST) -> set[str]:
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _names_bound(tree: ast.AST) -> set[str]:
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) and node.name:
            bound.add(node.name)
    return bound
