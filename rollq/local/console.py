"""Prints text. What users and models wrote is never read as markup or escape codes."""

import contextlib

from rich.console import Console
from rich.text import Text

from rollq.schemas.errors import printable
from rollq.schemas.redaction import redact


class _MessageConsole(Console):
    """A console that goes quiet when its reader is gone, where rich's own ends the program."""

    def on_broken_pipe(self) -> None:
        self.quiet = True


# Results go to stdout, and progress and errors to stderr.
results = Console(soft_wrap=True)
messages = _MessageConsole(soft_wrap=True, stderr=True)


def say(text: str, style: str = "", console: Console = messages) -> None:
    """Prints a line, with its secrets hidden and its control characters made harmless."""
    line = Text(printable(redact(text)), style)
    if console is results:
        console.print(line)
        return
    # A command whose terminal was closed must still get to stop what it started.
    with contextlib.suppress(OSError):
        console.print(line)
