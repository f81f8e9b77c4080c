"""Keeps credentials out of any text that is shown or stored."""

import os
import re
from collections.abc import Mapping
from urllib.parse import unquote

IN_URL = re.compile(r"(://[^/\s:@]*:)([^/\s]+)(?=@)|([?&]\w*password=)([^&\s'\"]+)")
SECRET_NAME = re.compile(r"SECRET|PASSWORD|TOKEN$|KEY$")
# A shorter value, such as 1 or true, would be found all over an ordinary message.
MIN_LENGTH = 6
MASK = "***"


def passwords_in(environment: Mapping[str, str]) -> set[str]:
    secrets = set()
    for name, value in environment.items():
        if SECRET_NAME.search(name.upper()):
            secrets.add(value)
        for found in IN_URL.finditer(value) if "://" in value else ():
            secrets |= {found[2] or found[4], unquote(found[2] or found[4])}
    return {secret for secret in secrets if len(secret) >= MIN_LENGTH}


def redact(text: str) -> str:
    """Masks the passwords in URLs, and the secrets in this process's environment."""
    for secret in sorted(passwords_in(os.environ), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return IN_URL.sub(lambda found: (found[1] or found[3]) + MASK, text)
