"""Templates in which `{name}` stands for a value. Any other brace, as in \\boxed{}, is text."""

import re
from collections.abc import Callable

_NAME = r"[^\W\d](?:[\w. -]*\w)?"
# Either `{{name}}`, which is the text `{name}`, or the field `{name}`.
_FIELD = re.compile(rf"\{{(?P<escaped>\{{{_NAME}\}})\}}|\{{(?P<name>{_NAME})\}}")


def fields_of(template: str | None) -> list[str]:
    """Returns the names of a template's fields, each once, in the order of their first use."""
    names = [found["name"] for found in _FIELD.finditer(template or "") if found["name"]]
    return list(dict.fromkeys(names))


def fill(template: str, text_of: Callable[[str], str]) -> str:
    """Replaces each `{name}` with `text_of(name)`, and each `{{name}}` with `{name}`.

    It makes one pass, so that braces in a value stay text.
    """
    return _FIELD.sub(lambda found: found["escaped"] or text_of(found["name"]), template)
