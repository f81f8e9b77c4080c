"""Loads a response's code, calls its functions, and prints a line of JSON for each call.

It is given no expected value, so code that takes it over can claim only what it could return.
A line is `{"value": …}`, `{"raised": NAME}` or `{"failure": WHY}`.
"""

from __future__ import annotations

import json
import os
import sys
import types
from typing import Any

from .plain import NotPlain, decode, encode


def main() -> None:
    request = json.load(sys.stdin)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the code prints must not mix with the answers.
    pid = os.getpid()

    # Not `__main__`, so that the examples under `if __name__ == "__main__"` do not run.
    solution = sys.modules["solution"] = types.ModuleType("solution")
    for source in (request["preamble"], request["code"]):
        exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(solution))
    for call in request["calls"]:
        answer = _answer(solution, *json.loads(call))
        if os.getpid() != pid:
            break  # The code has forked.
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # Without waiting for the code's threads.


def _answer(solution: types.ModuleType, name: str, args: Any, kwargs: Any) -> dict[str, Any]:
    # LeetCode's problems ask for a method of this class.
    holder = getattr(solution, "Solution", None)
    is_method = hasattr(holder, name)
    if not is_method and not hasattr(solution, name):
        return {"failure": f"no function {name}"}
    try:
        function = getattr(holder() if holder and is_method else solution, name)
        return {"value": encode(function(*decode(args), **decode(kwargs)))}
    except NotPlain as error:
        return {"failure": f"not plain data: {error}"}
    except Exception as error:
        return {"raised": type(error).__name__}
