"""Gives a solution a result for each test, and a score. Nothing is judged in its own sandbox."""

import dataclasses
import functools
import json
from typing import NamedTuple

from rollq.pipeline.rewards.code.attempt import TIME_LIMIT, Attempt, failure_of, guest_program
from rollq.pipeline.rewards.code.comparing import is_same_output, is_same_value
from rollq.pipeline.rewards.code.finding import Solution
from rollq.pipeline.rewards.code.guest.judge import NO_RESULT, PASSED, WRONG, failure_named
from rollq.pipeline.rewards.code.guest.plain import encode
from rollq.pipeline.rewards.code.tests import (
    AssertTests,
    CallTests,
    PrintTests,
    Tests,
    UnusableTests,
)
from rollq.pipeline.rewards.interface import Outcome
from rollq.pipeline.system.sandbox.sandbox import Sandbox
from rollq.schemas.sections.code_reward import CodeReward

NO_CODE = "no code"
NOT_RUN = "not run"
MAX_RESULT_LENGTH = 60
# The longest chain of calls in which each takes what the one before it returned.
MAX_ROUNDS = 32
ROWS_TO_REMEMBER = 64


class _Report(NamedTuple):
    """What one run of `guest.judge` found."""

    unanswered: list[str]
    results: list[str]
    flaw: str | None


class Grader:
    """One `code` reward with its sandbox. It may be used from several threads."""

    def __init__(self, reward: CodeReward, sandbox: Sandbox) -> None:
        self._reward = reward
        self._sandbox = sandbox
        # The rollouts of a row all start with the same calls.
        self._first_calls = functools.lru_cache(ROWS_TO_REMEMBER)(self._find_first_calls)

    def grade(self, tests: Tests, solution: Solution | None) -> Outcome:
        """Scores a solution. A fault of the tests or of the sandbox is raised, and is never a 0."""
        results = self._results(tests, solution) if solution else [NO_CODE] * len(tests)
        share = results.count(PASSED) / len(tests)
        details = {
            "tests": [result[:MAX_RESULT_LENGTH] for result in results],
            "no_code": int(solution is None),
            "timed_out": int(TIME_LIMIT in results),
        }
        return Outcome(share if self._reward.scoring == "share" else float(share == 1), details)

    def _results(self, tests: Tests, solution: Solution) -> list[str]:
        attempt = Attempt(self._sandbox, solution, self._reward.timeout_seconds)
        if isinstance(tests, PrintTests):
            return self._of_print_tests(tests, attempt)
        if isinstance(tests, CallTests):
            return _of_call_tests(tests, attempt)
        return self._of_assert_tests(tests, attempt)

    def _of_print_tests(self, tests: PrintTests, attempt: Attempt) -> list[str]:
        results: list[str] = []
        for stdin, expected in zip(tests.inputs, tests.outputs, strict=True):
            run = attempt.run(stdin)
            result = failure_of(run) or (PASSED if is_same_output(run.stdout, expected) else WRONG)
            results.append(result)
            if result != PASSED and self._reward.scoring == "all_or_nothing":
                break
        return results + [NOT_RUN] * (len(tests) - len(results))

    def _of_assert_tests(self, tests: AssertTests, attempt: Attempt) -> list[str]:
        """Runs the solution and the tests in turn, until the tests have every answer they need."""
        answers: dict[str, str] = {}
        calls = self._first_calls(tests)
        for _ in range(MAX_ROUNDS):
            answers.update(zip(calls, attempt.call(calls), strict=True))
            report = self._judge(tests, answers)
            calls = report.unanswered
            if not calls:
                return report.results
        raise UnusableTests(
            f"has tests that still make new calls after {MAX_ROUNDS} runs. Give them fixed inputs."
        )

    def _find_first_calls(self, tests: AssertTests) -> list[str]:
        report = self._judge(tests, {})
        calls_none = f"they never call {tests.functions[0]} ({report.results[0]})"
        flaw = report.flaw or (None if report.unanswered else calls_none)
        if flaw:
            raise UnusableTests(f"has tests that cannot be used, as {flaw}. Correct them.")
        return report.unanswered

    def _judge(self, tests: AssertTests, answers: dict[str, str]) -> _Report:
        request = dataclasses.asdict(tests) | {"answers": answers}
        run = self._sandbox.run(guest_program("judge", request))
        failure = failure_of(run) or (None if run.stdout else NO_RESULT)
        if failure is None:
            return _Report(**json.loads(run.stdout))
        # If they ran without the solution's answers, those are to blame.
        return _Report([], [failure] * len(tests), f"they do not run to their end ({failure})")


def _of_call_tests(tests: CallTests, attempt: Attempt) -> list[str]:
    calls = [json.dumps([tests.function, encode(one), encode({})]) for one in tests.arguments]
    return list(map(_result_of_call, attempt.call(calls), tests.accepted))


def _result_of_call(answer: str, accepted: list[object]) -> str:
    try:
        [(kind, content)] = json.loads(answer).items()
    except (ValueError, AttributeError, RecursionError):
        return NO_RESULT
    if kind == "value":
        return PASSED if any(is_same_value(content, one) for one in accepted) else WRONG
    return f"error: {content}" if kind == "raised" else failure_named(content)
