"""Keeps credentials out of any text that is shown or stored."""

import os
import re
from collections.abc import Mapping
from urllib.parse import unquote

# A password in a URL: either `://user:PASSWORD@host`, or `?password=PASSWORD` in its query.
URL_PASSWORD = re.compile(
    r"(?P<user>://[^/\s:@]*:)(?P<user_password>[^/\s]+)(?=@)"
    r"|(?P<parameter>[?&]\w*password=)(?P<parameter_password>[^&\s'\"]+)"
)
SECRET_NAME = re.compile(r"SECRET|PASSWORD|WEBHOOK|TOKEN$|KEY$")
# A shorter value, such as 1 or true, would be found all over an ordinary message.
MIN_LENGTH = 6
MASK = "***"


def passwords_in(environment: Mapping[str, str]) -> set[str]:
    """Returns the values of variables with a secret's name, and the passwords in any URLs."""
    secrets = set()
    for name, value in environment.items():
        if SECRET_NAME.search(name.upper()):
            secrets.add(value)
        if "://" not in value:
            continue
        for found in URL_PASSWORD.finditer(value):
            password = found["user_password"] or found["parameter_password"]
            secrets.add(password)
            secrets.add(unquote(password))
    return {secret for secret in secrets if len(secret) >= MIN_LENGTH}


def redact(text: str) -> str:
    """Masks the passwords in a text's URLs, and any secret of this process's environment."""
    # The longest first, as one secret may contain another.
    for secret in sorted(passwords_in(os.environ), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return URL_PASSWORD.sub(_mask_password, text)


def _mask_password(found: re.Match[str]) -> str:
    before_password = found["user"] or found["parameter"]
    return before_password + MASK
