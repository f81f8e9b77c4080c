"""Reads whatever a reward returned."""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from rollq.pipeline.rewards.interface import Outcome
from rollq.schemas.errors import RollqError

FIX = "Return a number, None or a dictionary with a 'score' for each completion."
MAX_DETAIL_LENGTH = 20_000


def outcomes_of(result: Any, rollouts: int) -> list[Outcome]:
    entries = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(entries, list | tuple):
        raise RollqError(f"it returned {reprlib.repr(result)}, which is no list. {FIX}")
    if len(entries) != rollouts:
        raise RollqError(f"it returned {len(entries)} scores for {rollouts} rollouts. {FIX}")
    return list(map(_outcome, entries))


def _outcome(entry: Any) -> Outcome:
    if isinstance(entry, Mapping) and "score" in entry:
        entry = Outcome(entry["score"], {k: v for k, v in entry.items() if k != "score"})
    score, details, error = entry if isinstance(entry, Outcome) else Outcome(entry)
    details = {str(key)[:100]: _plain(value) for key, value in (details or {}).items()}
    if score is None:
        return Outcome(None, details, error and error.encode(errors="replace").decode())
    try:
        number = score.__float__()
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise RollqError(f"it returned the score {reprlib.repr(score)}. {FIX}") from None
    if not math.isfinite(number):
        return Outcome(None, details, f"it returned {number}")
    return Outcome(number, details)


def _plain(value: Any) -> object:
    """A number or some text, which is all that a table or a metric can show."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, int | float) and abs(value) < 1e300):
        return value
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        text = repr(value)
    return text[:MAX_DETAIL_LENGTH].encode(errors="replace").decode()
