"""Turns whatever a reward returned into outcomes."""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from rollq.pipeline.rewards.interface import Outcome
from rollq.schemas.errors import RollqError

FIX = "Return a number, None or a dictionary with a 'score' for each completion."
MAX_DETAIL_LENGTH = 20_000
# Any number beyond this is kept as text, and so are NaN and the infinities.
MAX_DETAIL_NUMBER = 1e300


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
    details = {str(key)[:100]: _plain(value) for key, value in (details or {}).items()}
    if score is None:
        return Outcome(None, details, _valid_text(error) if error else error)
    try:
        number = score.__float__()  # float() would take a string too.
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise RollqError(f"it returned the score {reprlib.repr(score)}. {FIX}") from None
    if not math.isfinite(number):
        return Outcome(None, details, f"it returned {number}")
    return Outcome(number, details)


def _as_outcome(entry: Any) -> Outcome:
    if isinstance(entry, Mapping) and "score" in entry:
        details = {key: value for key, value in entry.items() if key != "score"}
        return Outcome(entry["score"], details)
    return entry if isinstance(entry, Outcome) else Outcome(entry)


def _plain(value: Any) -> object:
    """Returns a detail as a number or as text, which is all that a table or a metric can show."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, int | float) and abs(value) < MAX_DETAIL_NUMBER):
        return value
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        text = repr(value)
    return _valid_text(text[:MAX_DETAIL_LENGTH])


def _valid_text(text: str) -> str:
    """Replaces the lone surrogates in a text, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
