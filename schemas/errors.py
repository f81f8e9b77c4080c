"""Errors whose message is written for the user, and is shown without a traceback."""

import difflib
import re
from collections.abc import Iterable

from rollq.schemas.redaction import redact


class RollqError(Exception):
    """Trying again would fail in the same way. The message names the cause and the fix."""


class InputError(RollqError):
    """A job file, argument or setting is wrong."""


class RewardFailing(RollqError):
    """A reward fails on too many rollouts to train on the rest. The job pauses."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    options = sorted(choices)
    by_lower_case = {option.lower(): option for option in options}
    if nearest := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(options[:30])}."


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would act on."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: repr(found[0])[1:-1], text)


def describe(error: BaseException) -> str:
    """An error as one message. Ours explain themselves; others need their type."""
    kind = "" if isinstance(error, RollqError) else f"{type(error).__name__}: "
    return redact(f"{kind}{error}")
