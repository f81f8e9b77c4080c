"""Turns whatever a reward returned into outcomes."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from rollq.pipeline.rewards.interface import Outcome
from rollq.schemas.errors import RollqError, valid_text

FIX = "Return a number, None or a dictionary with a 'score' for each completion."
MAX_DETAIL_LENGTH = 20_000
MAX_ERROR_LENGTH = 1000
# The most characters in all of one rollout's details, with their keys.
MAX_DETAILS_LENGTH = 2**16
# The detail that counts those for which there was no room.
LEFT_OUT = "details_left_out"
# Sums of numbers beyond this could overflow. As details they are kept as text, like NaN.
MAX_NUMBER = 1e300


def outcomes_of(result: Any, rollouts: int) -> list[Outcome]:
    """Returns an outcome for each of so many rollouts, or raises if the result has another form."""
    entries = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(entries, list | tuple):
        raise RollqError(f"it returned {reprlib.repr(result)}, which is no list. {FIX}")
    if len(entries) != rollouts:
        raise RollqError(f"it returned {len(entries)} scores for {rollouts} rollouts. {FIX}")
    return list(map(_outcome, entries))


def _outcome(entry: Any) -> Outcome:
    """Checks one rollout's entry, and leaves in it only what JSON can carry."""
    score, details, error = _as_outcome(entry)
    details = _plain_details(details or {})
    if score is None:
        return Outcome(None, details, valid_text(error[:MAX_ERROR_LENGTH]) if error else error)
    try:
        number = score.__float__()  # float() would take a string too.
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise RollqError(f"it returned the score {reprlib.repr(score)}. {FIX}") from None
    if not abs(number) < MAX_NUMBER:
        return Outcome(None, details, f"it returned {number}")
    return Outcome(number, details)


def _as_outcome(entry: Any) -> Outcome:
    if isinstance(entry, Mapping) and "score" in entry:
        details = {key: value for key, value in entry.items() if key != "score"}
        return Outcome(entry["score"], details)
    return entry if isinstance(entry, Outcome) else Outcome(entry)


def _plain_details(details: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the first details that fit the limit together, and the number of any others."""
    kept: dict[str, Any] = {}
    room = MAX_DETAILS_LENGTH
    for place, (key, value) in enumerate(details.items()):
        name = valid_text(str(key)[:100])
        plain = _plain(value)
        room -= len(name) + len(str(plain))
        if room < 0:
            # A TRL function's details come through here twice.
            left_out_before = details.get(LEFT_OUT)
            others = len(details) - place
            if isinstance(left_out_before, int):
                others += left_out_before - 1
            return kept | {LEFT_OUT: others}
        kept[name] = plain
    return kept


def _plain(value: Any) -> object:
    """Returns a detail as a number or as text, which is all that a table or a metric can show."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, int | float) and abs(value) < MAX_NUMBER):
        return value
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        text = repr(value)
    return valid_text(text[:MAX_DETAIL_LENGTH])
