"""The three kinds of tests that a row may have, whatever its layout."""

from dataclasses import dataclass
from typing import Any


class UnusableTests(Exception):
    """A row's tests cannot judge a response. The message is the rest of a sentence on the row."""


@dataclass(frozen=True)
class PrintTests:
    """Tests that run the code as a program, each with an input and what it must print."""

    inputs: list[str]
    outputs: list[str]

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def functions(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class CallTests:
    """Tests that call one function, each with arguments and the JSON values that it may return."""

    function: str
    arguments: list[list[Any]]
    accepted: list[list[Any]]

    def __len__(self) -> int:
        return len(self.arguments)

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.function,)


@dataclass(frozen=True)
class AssertTests:
    """Tests that are Python code, which calls the response's `functions`."""

    functions: tuple[str, ...]
    set_up: str
    tests: tuple[str, ...]
    # The code that the prompt shows, which ends in the function to write.
    prompt: str = ""
    # The same, completed so that it runs.
    preamble: str = ""

    def __len__(self) -> int:
        return len(self.tests)


Tests = PrintTests | CallTests | AssertTests
