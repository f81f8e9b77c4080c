"""Picks from a data row what a reader wants beside a response: the question, and its answer."""

import contextlib
from collections.abc import Sequence

from rollq.pipeline.data.columns import (
    REFERENCE_ANSWER,
    NoColumn,
    Row,
    find_column,
    matches,
    text_of,
    value_at,
)
from rollq.pipeline.data.demonstration import prompt_of
from rollq.pipeline.data.turns import Message
from rollq.schemas.errors import valid_text
from rollq.schemas.job import Job

ROW_TEXTS = ("last_user_turn", "reference_answer")
# Every step stores these again, and a reference answer may be megabytes of tests.
MAX_LENGTH = 4000


def texts_of(job: Job, row: Row) -> dict[str, str]:
    """Returns a row's text for each of the columns in ROW_TEXTS. One that it lacks is empty."""
    turn = last_user_turn(prompt_of(job, row).messages)
    answer = reference_answer(job, row) or ""
    return dict(zip(ROW_TEXTS, map(_to_store, (turn, answer)), strict=True))


def _to_store(text: str) -> str:
    excess = len(text) - MAX_LENGTH
    ending = f"\n[{excess:,} more characters are left out here.]" if excess > 0 else ""
    return valid_text(text[:MAX_LENGTH]) + ending


def last_user_turn(messages: Sequence[Message]) -> str:
    """Returns the text of the last message from the user, which is empty if there is none."""
    turns = [message for message in messages if message["role"] == "user"]
    return text_of(turns[-1].get("content") or "") if turns else ""


def reference_answer(job: Job, row: Row) -> str | None:
    """Returns the reference answer of the first of the row's rewards that reads one.

    Without such a reward it goes by the usual names, as a function may take any column.
    """
    rewards = [reward for reward in job.rewards if matches(row, reward.when)]
    columns = (getattr(reward, "answer_column", None) for reward in rewards)
    column = next(filter(None, columns), None)
    with contextlib.suppress(NoColumn):
        answer = value_at(row, column or find_column(row, REFERENCE_ANSWER))
        return None if answer is None else text_of(answer)
    return None
