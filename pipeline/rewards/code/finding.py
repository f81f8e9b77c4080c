"""Finds the code in a response."""

import re
import textwrap
from typing import NamedTuple

from rollq.pipeline.rewards.code.syntax import compiles
from rollq.pipeline.rewards.code.tests import AssertTests, CallTests, Tests
from rollq.pipeline.rewards.reasoning import after_reasoning

# An opening fence may follow text on its line.
OPENING_FENCE = re.compile(r"(?:^(?P<margin> *)|(?<!`))`{3,}[ \t]*(?P<language>[\w+#.-]*)\s*$")
PYTHON = re.compile(r"py(thon)?3?", re.IGNORECASE)
ANSWER_TAG = re.compile(r"</?answer>")
UNINDENTED_LINE = re.compile(r"^\S", re.MULTILINE)
# What LeetCode's problems, the usual ones with `fn_name`, take for granted.
USUAL_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from typing import *
from collections import *
"""


class Solution(NamedTuple):
    """A response's code, and what is run before it."""

    code: str
    preamble: str = ""


class _Block(NamedTuple):
    language: str
    lines: list[str]


def find_solution(response: str, tests: Tests) -> Solution | None:
    """Returns the code that follows a response's reasoning, or None if there is no valid code."""
    text = ANSWER_TAG.sub("", after_reasoning(response)).replace("\r\n", "\n")
    candidates = _candidates(text)
    # The last block is often an example of use.
    defining = [code for code in candidates if _defines(code, tests.functions)]
    code = (defining or candidates)[-1]
    if not code.strip():
        return None
    if isinstance(tests, AssertTests) and tests.prompt and not defining:
        return _continuing(tests.prompt, code)
    for whole in (code, textwrap.dedent(code), code.lstrip()):
        if compiles(whole):
            return Solution(whole, _preamble_for(tests))
    # A body may go on to define the function anew, or to call itself.
    return _continuing(tests.prompt, code) if isinstance(tests, AssertTests) else None


def _preamble_for(tests: Tests) -> str:
    if isinstance(tests, AssertTests):
        return tests.preamble
    return USUAL_IMPORTS if isinstance(tests, CallTests) else ""


def _candidates(text: str) -> list[str]:
    """Lists the blocks that are marked as Python, or else the unmarked, or else the bare text."""
    lines = text.split("\n")
    fences = [index for index, line in enumerate(lines) if "```" in line]
    # A single bare fence after some code closes a block that the prompt opened.
    if len(fences) == 1 and lines[fences[0]].strip() == "```":
        before = "\n".join(lines[: fences[0]])
        if before.startswith((" ", "\t", "\n")) or compiles(before):
            return [before if before.strip() else "\n".join(lines[fences[0] + 1 :])]
    blocks = _blocks(lines)
    marked = [block for block in blocks if PYTHON.fullmatch(block.language)]
    unmarked = [block for block in blocks if not block.language]
    return ["\n".join(block.lines) for block in marked or unmarked] or [text]


def _blocks(lines: list[str]) -> list[_Block]:
    """Lists the fenced blocks, without the margin of their fences. The last may be unclosed."""
    blocks: list[_Block] = []
    # That of the open block, if there is one.
    margin: str | None = None
    for line in lines:
        if margin is None:
            fence = OPENING_FENCE.search(line)
            if fence:
                margin = fence["margin"] or ""
                blocks.append(_Block(fence["language"], []))
        elif line.lstrip().startswith("```"):
            margin = None
        else:
            blocks[-1].lines.append(line.removesuffix("```").removeprefix(margin))
            margin = None if line.endswith("```") else margin
    return blocks


def _defines(code: str, functions: tuple[str, ...]) -> bool:
    return any(re.search(rf"\bdef +{name} *\(", code) for name in functions)


def _continuing(prompt: str, body: str) -> Solution | None:
    """Joins a prompt that ends in a function's head with the body that the response gives it."""
    if not prompt:
        return None
    is_indented = body.lstrip("\n").startswith((" ", "\t"))
    if is_indented:
        # A base model may run on after the function, until it is cut off.
        bodies = [body, UNINDENTED_LINE.split(body)[0]]
    else:
        # A chat model may leave out the margin, or only that of its first line.
        bodies = [textwrap.indent(body, "    "), f"    {body}", body]
    head = prompt.rstrip() + "\n"
    return next((Solution(head + one) for one in bodies if compiles(head + one)), None)
