"""Templates in which `{name}` stands for a value. Any other brace, as in \\boxed{}, is text."""

import re
from collections.abc import Callable

_NAME = r"[^\W\d](?:[\w. -]*\w)?"
_FIELD = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


def fields_of(template: str | None) -> list[str]:
    return list(dict.fromkeys(filter(None, (f[2] for f in _FIELD.finditer(template or "")))))


def fill(template: str, text_of: Callable[[str], str]) -> str:
    """In one pass, so that braces in a value stay text. `{{name}}` gives `{name}`."""
    return _FIELD.sub(lambda found: found[1] or text_of(found[2]), template)
