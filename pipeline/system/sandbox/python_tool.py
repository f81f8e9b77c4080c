"""The built-in tool with which a model runs Python code."""

import re
from collections.abc import Callable

from rollq.pipeline.system.sandbox.interpreter import PACKAGES, STANDARD_LIBRARY
from rollq.pipeline.system.sandbox.program import Program, Result, describe_limit
from rollq.pipeline.system.sandbox.sandbox import Sandbox
from rollq.schemas.sections.sandbox import SandboxConfig

ADDRESS = re.compile(r"(?<= at )0x[0-9a-f]{6,}")


def python_tool(config: SandboxConfig) -> Callable[[str], str]:
    """Returns the tool. It and all forks of this process share the sandbox's `concurrency`."""
    sandbox = Sandbox(config)

    def python(code: str) -> str:
        """Runs a Python program and returns what it prints. Nothing is kept between calls.

        Args:
            code: The program's source code.
        """
        if not isinstance(code, str):
            raise TypeError("code must be a string")
        return _for_the_model(sandbox.run(Program(code, shows_last_value=True)), config)

    return python


def _for_the_model(result: Result, config: SandboxConfig) -> str:
    """Puts a result into words that are the same on every worker and in every run."""
    if result.limit:
        # How far a program got before it was stopped is a matter of timing.
        return f"The program was stopped at {describe_limit(result.limit, config)}."
    parts = [_without_local_facts(text) for text in (result.stdout, result.stderr)]
    if result.stderr.endswith("MemoryError\n"):
        parts.append(f"The program ran into {describe_limit('memory', config)}.")
    elif result.status and not result.stderr:
        parts.append(f"The program ended with status {result.status}.")
    return "\n".join(filter(None, parts)) or "The program printed nothing."


def _without_local_facts(text: str) -> str:
    for folder in PACKAGES:
        text = text.replace(folder, "<packages>")
    return ADDRESS.sub("0x...", text.replace(STANDARD_LIBRARY, "<python>")).rstrip()
