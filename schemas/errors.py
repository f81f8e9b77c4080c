"""Errors whose message is written for the user, and is shown without a traceback."""

import difflib
import re
from collections.abc import Iterable

from rollq.schemas.redaction import redact

MAX_LISTED_CHOICES = 30
# Control characters but tab and line feed, changes of the text's direction, and lone surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class RollqError(Exception):
    """An error whose message is written for the user, and names the cause and the fix."""


class InputError(RollqError):
    """An error in what the user gave: a job file, an argument or a setting."""


class ServiceAway(RollqError):
    """An error that is waited out: a server that the work needs does not answer."""


class RewardFailing(RollqError):
    """An error that pauses the job: a reward fails on too many rollouts to train on the rest."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the choice nearest to a word, or else lists the choices."""
    options = sorted(choices)
    by_lower_case = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(options[:MAX_LISTED_CHOICES])}."


def printable(text: str) -> str:
    """Spells out the control characters in a text, which a terminal would act on."""
    return UNPRINTABLE.sub(lambda found: repr(found[0]).strip("'"), text)


def valid_text(text: str) -> str:
    """Replaces the lone surrogates in a text, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    """Returns an error as one message, without secrets.

    A `RollqError` explains itself. Any other error needs the name of its type.
    """
    if isinstance(error, RollqError):
        return redact(str(error))
    return redact(f"{type(error).__name__}: {error}")
