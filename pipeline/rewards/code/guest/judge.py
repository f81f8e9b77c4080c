"""Runs a row's test code, with stand-ins for the response's functions, and prints what it found.

A stand-in gives the answer that the response's code gave to the same call in another sandbox. A
call that has no answer yet is noted, and the statement that made it is skipped, so that one run
finds many calls. The results of a run count only if it noted none.
"""

from __future__ import annotations

import ast
import builtins
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .plain import NotPlain, decode, encode

PASSED = "passed"
WRONG = "wrong answer"
NO_RESULT = "no result"
SKIPPER = "__skipping_unanswered__"
# A loop may never end while its statements are skipped.
MAX_SKIPS = 50_000


class Unanswered(BaseException):
    """A call to which no answer has been fetched yet."""


class Failed(BaseException):
    """A call that gave neither a value nor an exception."""


class Judge:
    """One run of the tests. As a context manager, it skips a statement that lacks an answer."""

    def __init__(self, answers: dict[str, str]) -> None:
        self._answers = answers
        self._skips = 0
        # In the order in which they were made.
        self.unanswered: dict[str, None] = {}
        # Why the tests cannot judge any response.
        self.flaw: str | None = None
        # It is kept here too, as a test may catch any exception.
        self._failure: str | None = None
        self.scope: dict[str, Any] = {"__name__": "tests", SKIPPER: self}

    def stand_in(self, name: str) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            try:
                call = json.dumps([name, encode(list(args)), encode(kwargs)])
            except NotPlain as error:
                self.flaw = f"they give {name} a {error}, which is not plain data"
                raise
            if call not in self._answers:
                self.unanswered[call] = None
                raise Unanswered
            return self._replay(self._answers[call])

        function.__name__ = name
        return function

    def run(self, source: str) -> str:
        """Runs a piece of the test code, and returns its result."""
        self._failure = None
        try:
            tree: Any = ast.fix_missing_locations(_Skippable().visit(ast.parse(source)))
            exec(compile(tree, "tests.py", "exec", dont_inherit=True), self.scope)
        except AssertionError:
            return self._failure or WRONG
        except BaseException as error:
            return self._failure or f"error: {type(error).__name__}"
        return self._failure or PASSED

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *unused: object) -> bool:
        # After one skip any error may follow, as from a variable that was never set.
        if kind is None or not self.unanswered:
            return False
        self._skips += 1
        return self._skips < MAX_SKIPS

    def _replay(self, line: str) -> Any:
        try:
            [(kind, content)] = json.loads(line).items()
            if kind == "value":
                return decode(content)
        except Exception:
            kind, content = "failure", NO_RESULT
        if kind == "raised":
            raise _exception_named(str(content))
        self._failure = self._failure or failure_named(content)
        raise Failed


class _Skippable(ast.NodeTransformer):
    """Puts each statement in a `with` block of the judge."""

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node, ast.stmt) or isinstance(node, ast.ImportFrom):
            return node
        return ast.With([ast.withitem(ast.Name(SKIPPER, ast.Load()))], [node])


def failure_named(cause: object) -> str:
    """Returns the result of a call that failed. The response's code may have made up the cause."""
    return cause if isinstance(cause, str) and cause not in ("", PASSED) else NO_RESULT


def _exception_named(name: str) -> Exception:
    """Makes an exception that a test can catch, as it would have caught the code's own."""
    known = getattr(builtins, name, None)
    is_ordinary = isinstance(known, type) and issubclass(known, Exception)
    # StopIteration would quietly end a test's `map`.
    base = known if is_ordinary and known is not StopIteration else Exception
    kind: Any = type(name if name.isidentifier() else "Exception", (base,), {})  # type: ignore[arg-type]
    error: Exception = kind.__new__(kind)
    return error


def main() -> None:
    request = json.load(sys.stdin)
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the tests print must not mix with the report.

    judge = Judge(request["answers"])
    # A prompt's functions may be the tests' helpers. One that fails may still have defined those.
    judge.run(request["preamble"])
    judge.scope.update({name: judge.stand_in(name) for name in request["functions"]})
    set_up = judge.run(request["set_up"])
    if set_up != PASSED and not request["answers"] and not judge.unanswered:
        judge.flaw = f"their set-up fails ({set_up})"
    results = [judge.run(test) if set_up == PASSED else set_up for test in request["tests"]]
    found = {"unanswered": list(judge.unanswered), "results": results, "flaw": judge.flaw}
    print(json.dumps(found), file=report, flush=True)
    os._exit(0)
