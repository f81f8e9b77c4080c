"""Prints text. What users and models wrote is never read as markup or escape codes."""

from rich.console import Console
from rich.text import Text

from rollq.schemas.errors import printable
from rollq.schemas.redaction import redact

# Results go to stdout, and progress and errors to stderr.
results = Console(soft_wrap=True)
messages = Console(soft_wrap=True, stderr=True)


def say(text: str, style: str = "", console: Console = messages) -> None:
    """Prints a line, with its secrets hidden and its control characters made harmless."""
    console.print(Text(printable(redact(text)), style))
