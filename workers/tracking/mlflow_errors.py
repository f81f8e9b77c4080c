"""Reads MLflow's errors: what they say, and whether another try may help."""

import re
from http import HTTPStatus

from rollq.schemas.errors import describe, printable
from rollq.schemas.redaction import MASK

# Room for any of MLflow's own messages, but not for a proxy's whole web page.
MAX_LENGTH = 2000
# An object's address would make each try's error look like a new one.
ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# What makes a presigned URL of an artifact store a credential.
SIGNATURE = re.compile(r"([?&][\w-]*(?:sig|signature|credential|token)=)[^&\s'\"]+", re.IGNORECASE)


def in_own_words(error: BaseException) -> str:
    """Returns an error's message as one sentence, without secrets."""
    text = SIGNATURE.sub(rf"\1{MASK}", ADDRESS.sub("", describe(error)))
    line = printable(" ".join(text.split()))
    return line[:MAX_LENGTH] + "…" if len(line) > MAX_LENGTH else line.removesuffix(".") + "."


def is_refusal(error: BaseException) -> bool:
    """Says whether an upload would surely fail in the same way again."""
    from mlflow.exceptions import MlflowException

    if isinstance(error, MlflowException):
        # A lost connection counts as a 500.
        return not is_passing(error.get_http_status_code())
    # Uploads through MLflow's server raise the errors of `requests`.
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status:
        return not is_passing(status)
    return isinstance(error, ModuleNotFoundError | PermissionError)


def is_passing(status: int) -> bool:
    """Says whether an HTTP status is of a trouble that may pass."""
    is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return is_busy or status >= HTTPStatus.INTERNAL_SERVER_ERROR
