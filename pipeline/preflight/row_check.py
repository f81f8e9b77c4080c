"""Checks each row for all that the job will read of it, and finds the columns that it left open."""

import datetime
import decimal
import json
import math
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollq.pipeline.data import columns
from rollq.pipeline.data.columns import NoColumn, Row, Usual, matches, text_of, value_at
from rollq.pipeline.data.conversation import check_prompt
from rollq.pipeline.rewards.interface import Needs
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.job import Job
from rollq.schemas.limits import MAX_NESTING, MAX_ROW_BYTES, too_deep, too_large
from rollq.schemas.template import fields_of

PROMPT_KEY = "data.prompt_column"
# Kept to suggest one, or to try the chat template on.
MAX_EXAMPLES = 100


class RowCheck:
    def __init__(self, job: Job, needs: Sequence[Needs]) -> None:
        self._job, self._needs = job, needs
        self._fields = [name for name in fields_of(job.data.prompt_template) if name != "prompt"]
        self._reads_prompt = job.data.reads_prompt_column
        # By the job's key, the columns that it names or that were found for it.
        self.resolved: dict[str, str] = {}
        self.columns: set[str] = set()
        self.null_golds: Counter[str] = Counter()
        # A row for each order of roles that the prompts have.
        self.examples: dict[tuple[str, ...], tuple[str, Row]] = {}
        # The rewards that some row goes to.
        self._scored: set[int] = set()
        self._source_scored: set[int] = set()
        self._source_columns: set[str] = set()
        self._routed: dict[str, set[str]] = {c: set() for r in job.rewards for c in r.when}

    def __call__(self, place: str, row: Row) -> bytes:
        """The row as JSON."""
        text = _encode(row, place)
        self._source_columns.update(row)
        self._check_prompt(place, row)
        for column, seen in self._routed.items():
            if len(seen) < MAX_EXAMPLES:
                seen.add(text_of(columns.value_or_none(row, column))[:100])
        scoring = [i for i, r in enumerate(self._job.rewards) if matches(row, r.when)]
        if not scoring:
            values = {column: columns.value_or_none(row, column) for column in self._routed}
            raise InputError(
                f"{place}: no reward's `when` fits this row, which has {text_of(values)[:200]}. "
                "Add it to one, or add a reward without `when`."
            )
        for index in scoring:
            self._check_reward(index, place, row)
        return text

    def finish_source(self, key: str) -> None:
        """After the training rows, and again after the held-out ones."""
        plain = set(map(columns.plain_name, self._source_columns))
        for index in sorted(self._source_scored):
            for name in self._needs[index].in_some_row:
                if columns.plain_name(name) not in plain:
                    fix = suggest(name, ["prompts", "completions", *self._source_columns])
                    raise InputError(
                        f"rewards.{index}.function: it takes '{name}', which is no column of "
                        f"{key}. {fix}"
                    )
        self.columns |= self._source_columns
        self._scored |= self._source_scored
        self._source_columns, self._source_scored = set(), set()

    def finish(self) -> None:
        """Once every row has been seen."""
        for index, reward in enumerate(self._job.rewards):
            if index not in self._scored:
                column, wanted = next(iter(reward.when.items()))
                first = wanted[0] if isinstance(wanted, list) and wanted else wanted
                known = self._routed[column] - {"null"}
                fix = suggest(text_of(first), known) if known else suggest(column, self.columns)
                raise InputError(f"rewards.{index}.when: no row fits it. {fix}")

    def _check_prompt(self, place: str, row: Row) -> None:
        prompt: Any = ""
        if self._reads_prompt:
            column = self._column(
                PROMPT_KEY, self._job.data.prompt_column, columns.PROMPT, place, row
            )
            if problem := check_prompt(prompt := _value(PROMPT_KEY, place, row, column)):
                raise InputError(f"{place}: '{column}' {problem}.")
        for name in self._fields:
            if _value("data.prompt_template", place, row, name, _LITERAL) is None:
                raise InputError(f"{place}: '{name}' is null. Fill it in or remove the row.")
        roles = tuple(message["role"] for message in prompt) if isinstance(prompt, list) else ()
        if roles not in self.examples and len(self.examples) < MAX_EXAMPLES:
            self.examples[roles] = place, row

    def _check_reward(self, index: int, place: str, row: Row) -> None:
        self._source_scored.add(index)
        reward, needs = self._job.rewards[index], self._needs[index]
        for name in needs.in_every_row:
            _value(f"rewards.{index}.template", place, row, name, _LITERAL)
        if needs.gold:
            key = f"rewards.{index}.answer_column"
            column = self._column(key, getattr(reward, "answer_column"), columns.GOLD, place, row)  # noqa: B009
            gold = _value(key, place, row, column)
            if reward.type == "python":
                return  # Any value may mean something to it.
            if gold is None:
                self.null_golds[self._job.reward_names[index]] += 1
            elif _is_blank(gold) or (isinstance(gold, dict) and reward.type != "judge"):
                problem = "holds keys" if isinstance(gold, dict) else "is empty"
                raise InputError(
                    f"{place}: the gold '{column}' {problem}. Fill it in, or set {key} to another "
                    "column or a dotted path."
                )

    def _column(self, key: str, named: str | None, usual: Usual, place: str, row: Row) -> str:
        if key not in self.resolved:
            try:
                self.resolved[key] = named or columns.find_column(row, usual)
            except NoColumn as error:
                raise InputError(f"{key}: {place} {error}{_wrapper_hint(row)}") from None
        return self.resolved[key]


_LITERAL = " For text in braces, double them: {{text}}."


def _value(key: str, place: str, row: Row, column: str, hint: str = "") -> Any:
    try:
        return value_at(row, column)
    except NoColumn as error:
        raise InputError(f"{key}: {place} {error}{hint}") from None


def _wrapper_hint(row: Row) -> str:
    lists = [key for key, v in row.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return f" If the rows are those in '{lists[0]}', save that array alone." if lists else ""


def _is_blank(gold: object) -> bool:
    if isinstance(gold, str):
        return not gold.strip()
    return gold == [] or (isinstance(gold, float) and math.isnan(gold))


def _as_text(value: object) -> str:
    """For those of Parquet's types that JSON lacks."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise TypeError("binary data") from None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID):
        return str(value)
    raise TypeError(f"a {type(value).__name__}")


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_as_text)


def _encode(row: Row, place: str) -> bytes:
    try:
        text = _ENCODER.encode(row).encode()
    except UnicodeError:
        raise InputError(
            f"{place}: this is not UTF-8 text. Save the file as UTF-8, or set data.encoding."
        ) from None
    except TypeError as error:
        raise InputError(f"{place}: a column holds {error}, not text. Remove it.") from None
    except RecursionError:
        raise too_deep(place) from None
    if len(text) > MAX_ROW_BYTES:
        raise too_large(place)
    if text.count(b"[") + text.count(b"{") > MAX_NESTING:
        level: list[Any] = [row]
        for _ in range(MAX_NESTING):
            inner = (
                v for node in level for v in (node.values() if isinstance(node, dict) else node)
            )
            level = [value for value in inner if isinstance(value, dict | list)]
        if level:
            raise too_deep(place)
    return text
