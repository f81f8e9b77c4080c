"""Checks each row for all that the job will read of it, and finds the columns that it left open."""

import json
import math
from collections import Counter
from collections.abc import Sequence

from rollq.pipeline.data.columns import (
    CHAT_COLUMNS,
    PROMPT,
    REFERENCE_ANSWER,
    Ambiguous,
    NoColumn,
    Row,
    UsualNames,
    find_column,
    matches,
    plain_name,
    text_of,
    value_or_none,
)
from rollq.pipeline.data.conversation import Conversation
from rollq.pipeline.preflight.rows.code_check import check_tests
from rollq.pipeline.preflight.rows.demonstration_check import check_demonstration
from rollq.pipeline.preflight.rows.layout_check import LayoutCheck, without_media_bytes
from rollq.pipeline.preflight.rows.row_json import encode_row
from rollq.pipeline.preflight.rows.source_columns import SourceColumns, Wanted, required_value
from rollq.pipeline.rewards.interface import Needs
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.job import Job
from rollq.schemas.template import fields_of

PROMPT_KEY = "data.prompt_column"
# The most values that are kept to suggest one, and the most rows to try the chat template on.
MAX_EXAMPLES = 100
# Those of MBPP and of open-r1's coding problems.
CODE_PROMPT_COLUMNS = ("text", "problem_statement")
BRACES_HINT = " For text in braces, double them: {{text}}."


class RowCheck:
    """A check of a job's rows, one at a time, which keeps what it learns about them.

    A source is the training rows or the held-out rows. Call `check_and_encode` for each row,
    `finish_source` after each source, and `finish` at the end.
    """

    def __init__(self, job: Job, needs: Sequence[Needs]) -> None:
        self._job = job
        self._needs = needs
        template_fields = fields_of(job.data.prompt_template)
        self._template_columns = [name for name in template_fields if name != "prompt"]
        ignored = set(map(plain_name, job.data.ignore_columns))
        # Data for fine-tuning often has its first question as `prompt`, beside the whole chat.
        chat_first = PROMPT._replace(preferred=(*CHAT_COLUMNS, *PROMPT.preferred))
        usual = PROMPT if job.algorithm.samples_responses else chat_first
        if any(reward.type == "code" for reward in job.rewards):
            usual = usual._replace(last_resorts=(*usual.last_resorts, *CODE_PROMPT_COLUMNS))
        self._prompt_names = usual.without(ignored)
        self._reads_prompt = job.data.reads_prompt_column
        # By the job's key, the columns that it names or that were found for it.
        self.resolved: dict[str, str] = {}
        # Every column that any row has.
        self.columns: set[str] = set()
        # By the reward's name, how many rows have null as their reference answer.
        self.null_answers: Counter[str] = Counter()
        # A row's place and JSON, for each order of roles and set of variables that prompts have.
        self.examples: dict[tuple[str, ...], tuple[str, bytes]] = {}
        # Made at the first row, which decides the prompt's column.
        self._layout: LayoutCheck | None = None
        # The indices of the rewards that score some row.
        self._used_rewards: set[int] = set()
        self._source_rewards: set[int] = set()
        self._source_columns: set[str] = set()
        # The values seen in each column that some reward's `when` names.
        self._when_values: dict[str, set[str]] = {
            column: set() for reward in job.rewards for column in reward.when
        }

    @property
    def layout(self) -> LayoutCheck:
        """What has been found out about the prompts. There must have been a row."""
        assert self._layout
        return self._layout

    def check_and_encode(self, place: str, row: Row, own: SourceColumns | None = None) -> bytes:
        """Checks one row, and returns it as JSON. `own` has the columns of a named source."""
        row = without_media_bytes(row)
        if own:
            row = self._with_the_jobs_columns(place, row, own)
        encoded = encode_row(row, place)
        self._source_columns.update(row)
        conversation = self._check_prompt(place, row, encoded)
        if not self._job.algorithm.samples_responses:
            self._check_demonstration(place, encoded)
        for index in self._rewards_for(place, row):
            self._check_reward(index, place, row)
            if self._job.rewards[index].type == "code":
                check_tests(f"rewards.{index}", place, row, conversation, self.layout.notes)
        return encoded

    def finish_source(self, key: str) -> None:
        """Checks that the source under the job's `key` had the columns that its rewards take."""
        plain_names = set(map(plain_name, self._source_columns))
        for index in sorted(self._source_rewards):
            for name in self._needs[index].in_some_row:
                if plain_name(name) not in plain_names:
                    fix = suggest(name, ["prompts", "completions", *self._source_columns])
                    raise InputError(
                        f"rewards.{index}.function: it takes '{name}', which is no column of "
                        f"{key}. {fix}"
                    )
        self.columns.update(self._source_columns)
        self._used_rewards.update(self._source_rewards)
        self._source_columns = set()
        self._source_rewards = set()

    def finish(self) -> None:
        """Checks that the prompt's columns are all there, and that every reward scores some row."""
        self.layout.finish(self.columns)
        for index, reward in enumerate(self._job.rewards):
            # Held-out rows alone need not have every kind of row that the job trains on.
            if index in self._used_rewards or self._job.only_evaluates:
                continue
            column, wanted = next(iter(reward.when.items()))
            first_wanted = wanted[0] if isinstance(wanted, list) and wanted else wanted
            seen = self._when_values[column] - {"null"}
            fix = suggest(text_of(first_wanted), seen) if seen else suggest(column, self.columns)
            raise InputError(f"rewards.{index}.when: no row fits it. {fix}")

    def _with_the_jobs_columns(self, place: str, row: Row, own: SourceColumns) -> Row:
        job = self._job
        row = own.with_name(row)
        if self._reads_prompt:
            wanted = Wanted(PROMPT_KEY, job.data.prompt_column, self._prompt_names)
            own.copy_prompt(place, row, wanted)
        for index, reward in enumerate(job.rewards):
            if self._needs[index].reference_answer != "no" and matches(row, reward.when):
                named = getattr(reward, "answer_column", None)
                key = f"rewards.{index}.answer_column"
                is_required = self._needs[index].reference_answer == "required"
                wanted = Wanted(key, named, self._answer_names(index), is_required)
                own.copy_answer(place, row, wanted)
        own.copy_response(place, row)
        return row

    def _check_demonstration(self, place: str, encoded: bytes) -> None:
        layout = self.layout
        job = self._job.model_copy(update={"data": layout.data})
        has_calls = check_demonstration(job, place, json.loads(encoded), layout.notes)
        self.examples.setdefault((f"calls: {has_calls}",), (place, encoded))

    def _check_prompt(self, place: str, row: Row, encoded: bytes) -> Conversation:
        if self._reads_prompt:
            named = self._job.data.prompt_column
            column = self._resolve_column(PROMPT_KEY, named, self._prompt_names, place, row)
            required_value(PROMPT_KEY, place, row, column)
        for name in self._template_columns:
            if required_value("data.prompt_template", place, row, name, BRACES_HINT) is None:
                raise InputError(f"{place}: '{name}' is null. Fill it in or remove the row.")
        if self._layout is None:
            data = self._job.data.model_copy(
                update={"prompt_column": self.resolved.get(PROMPT_KEY)}
            )
            self._layout = LayoutCheck(data, *self._columns_of_rewards())
        # As it will be read, with a date or a decimal as text.
        conversation = self._layout.check(
            place, json.loads(encoded) if self._template_columns else row
        )
        shape = (*(message["role"] for message in conversation.messages), *conversation.variables)
        if shape not in self.examples and len(self.examples) < MAX_EXAMPLES:
            self.examples[shape] = (place, encoded)
        return conversation

    def _columns_of_rewards(self) -> tuple[list[str], list[str]]:
        """Lists the columns that rewards take, and those that hold an answer or route a row."""
        taken = [
            name for needs in self._needs for name in (*needs.in_every_row, *needs.in_some_row)
        ]
        answers = [getattr(reward, "answer_column", None) for reward in self._job.rewards]
        return taken, [*filter(None, answers), *self._when_values]

    def _rewards_for(self, place: str, row: Row) -> list[int]:
        """Returns the indices of the rewards whose `when` fits a row. There must be one."""
        for column, seen in self._when_values.items():
            if len(seen) < MAX_EXAMPLES:
                seen.add(text_of(value_or_none(row, column))[:100])
        rewards = self._job.rewards
        indices = [index for index, reward in enumerate(rewards) if matches(row, reward.when)]
        if rewards and not indices:
            values = {column: value_or_none(row, column) for column in self._when_values}
            raise InputError(
                f"{place}: no reward's `when` fits this row, which has {text_of(values)[:200]}. "
                "Add it to one, or add a reward without `when`."
            )
        return indices

    def _check_reward(self, index: int, place: str, row: Row) -> None:
        self._source_rewards.add(index)
        needs = self._needs[index]
        for name in needs.in_every_row:
            required_value(f"rewards.{index}.template", place, row, name, BRACES_HINT)
        named = getattr(self._job.rewards[index], "answer_column", None)
        if needs.reference_answer == "required" or (needs.reference_answer == "if_any" and named):
            self._check_reference_answer(index, place, row)
        elif needs.reference_answer == "if_any":
            self._look_for_answer(index, place, row)

    def _look_for_answer(self, index: int, place: str, row: Row) -> None:
        """Finds the reference answer's column for a function that may do without one."""
        key = f"rewards.{index}.answer_column"
        if key in self.resolved:
            return
        try:
            self.resolved[key] = find_column(row, self._answer_names(index))
        except Ambiguous as error:
            note = f"{key}: the function gets no reference answer, as {place} {error}"
            self.layout.notes.setdefault(f"no_gold_{index}", note)
        except NoColumn:
            pass

    def _answer_names(self, index: int) -> UsualNames:
        preferred = (*self._needs[index].answer_columns, *REFERENCE_ANSWER.preferred)
        return REFERENCE_ANSWER._replace(preferred=preferred)

    def _check_reference_answer(self, index: int, place: str, row: Row) -> None:
        reward = self._job.rewards[index]
        key = f"rewards.{index}.answer_column"
        named = getattr(reward, "answer_column")  # noqa: B009
        column = self._resolve_column(key, named, self._answer_names(index), place, row)
        answer = required_value(key, place, row, column)
        if reward.type == "python":
            return  # Any value may mean something to it.
        if answer is None:
            self.null_answers[self._job.reward_names[index]] += 1
            return
        if _is_blank(answer):
            problem = "is empty"
        elif isinstance(answer, dict) and reward.type != "judge":
            problem = "holds keys"
        else:
            return
        raise InputError(
            f"{place}: the gold '{column}' {problem}. Fill it in, or set {key} to another "
            "column or a dotted path."
        )

    def _resolve_column(
        self, key: str, named: str | None, usual: UsualNames, place: str, row: Row
    ) -> str:
        """Returns the column for a job's key: the one that it names, or the first row's usual."""
        if key not in self.resolved:
            try:
                self.resolved[key] = named or find_column(row, usual)
            except NoColumn as error:
                raise InputError(f"{key}: {place} {error}{_wrapper_hint(row)}") from None
        return self.resolved[key]


def _wrapper_hint(row: Row) -> str:
    """Returns advice for a row such as {"data": [...]}, which only wraps the real rows."""
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return f" If the rows are those in '{key}', save that array alone."
    return ""


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value == []
