"""Tries each reward on made-up responses, and on the user's own."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollq.pipeline.data.columns import (
    REFERENCE_ANSWER,
    NoColumn,
    Row,
    find_column,
    matches,
    text_of,
    value_at,
)
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.dry_run.prompts import even_subset
from rollq.pipeline.preflight.dry_run.trial_calls import score_responses
from rollq.pipeline.rewards.code.layouts import reference_solution
from rollq.pipeline.rewards.interface import Outcome
from rollq.pipeline.rewards.prompt_texts import PromptTexts
from rollq.pipeline.rewards.reasoning import OPENING
from rollq.pipeline.rewards.rules import response_in_format
from rollq.pipeline.system.sandbox.availability import bubblewrap_problem, bubblewrap_stages
from rollq.schemas.errors import InputError

ANSWERS_TO_PARSE = 200
NO_ANSWER = "I do not know."
BOXED = "The answer is \\boxed{{{}}}."
# The forms in which a rule or a function may want the answer.
ANSWER_FORMS = ("{}", BOXED, "#### {}", "Answer: {}", "<think>So.</think><answer>{}</answer>")


@dataclass(frozen=True)
class Trial:
    """A response, and what a reward made of it."""

    response: str
    score: float | None
    error: str | None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class RewardTrials:
    """What `rollq check` shows of one reward. The fields are keys of its JSON output."""

    name: str
    type: str
    # The place of the first row that it scores.
    place: str
    answer_column: str | None = None
    # That row's reference answer, as it is written and as the `math` reward reads it.
    gold: str | None = None
    parsed_gold: str | None = None
    # The first trial is of a response that should score well, if one is known.
    trials: list[Trial] = field(default_factory=list)
    # The places of those among ANSWERS_TO_PARSE rows whose reference answer it cannot read.
    unreadable: list[str] = field(default_factory=list)
    # The trials of the responses that the user gave.
    responses: list[Trial] = field(default_factory=list)


def try_reward(
    inputs: Inputs,
    index: int,
    tokenizer: Tokenizer,
    *,
    call: bool,
    responses: Sequence[str] = (),
    patience: float | None = None,
) -> RewardTrials:
    """Tries a reward on the first row that it scores: on `responses`, and with `call` on others.

    A reward that takes longer than `patience` seconds has no trials.
    """
    reward = inputs.job.rewards[index]
    dataset, row_index, row = _first_row_for(inputs, index)
    answer_column = getattr(reward, "answer_column", None)
    result = RewardTrials(
        name=inputs.job.reward_names[index],
        type=reward.type,
        place=dataset.place(row_index),
        answer_column=answer_column,
    )
    reference_answer = _reference_answer_of(row, answer_column)
    if reference_answer is not None and answer_column:
        result.gold = text_of(reference_answer)
    if reward.type == "math":
        rows = {row_index: row} | even_subset(dataset, ANSWERS_TO_PARSE)
        parsed = _parse_reference_answers(rows, reward.when, answer_column)
        result.parsed_gold = parsed.get(row_index)
        result.unreadable = [dataset.place(at) for at, text in parsed.items() if text is None]

    if reward.type == "code" and bubblewrap_stages(inputs.job) and bubblewrap_problem():
        call = False  # The workers may have a sandbox, though this machine has none.
    made_up = [*_good_responses(inputs, index, row, reference_answer), NO_ANSWER] if call else []
    texts = [*responses, *made_up]
    outcomes = score_responses(inputs, index, row, texts, tokenizer, patience) if texts else []
    trials = list(map(_trial, texts, outcomes))
    result.responses = trials[: len(responses)]
    if call and trials:
        *of_good, of_no_answer = trials[len(responses) :]
        best = sorted(of_good, key=lambda trial: (trial.score is None, -(trial.score or 0)))
        result.trials = [*best[:1], of_no_answer]
        if reward.type == "code" and best:
            result.trials[0] = _with_error_unless_passed(best[0], result.place)
    return result


def _with_error_unless_passed(trial: Trial, place: str) -> Trial:
    """Marks the trial of a reference solution as failed, unless it passed all of its tests."""
    if trial.error or trial.score == 1:
        return trial
    error = (
        f"the reference solution of {place} does not pass its tests: "
        f"{trial.details['tests'][:200]}. Correct the row, or raise the sandbox's limits."
    )
    return replace(trial, error=error)


def _trial(response: str, outcome: Outcome) -> Trial:
    return Trial(response, outcome.score, outcome.error, outcome.details or {})


def _first_row_for(inputs: Inputs, index: int) -> tuple[Dataset, int, Row]:
    """Finds the first row that a reward scores, with its data set and its index there."""
    when = inputs.job.rewards[index].when
    files = [inputs.train_file]
    if inputs.job.eval:
        files.append(inputs.eval_file)
    for dataset in map(Dataset, files):
        for row_index, row in enumerate(dataset):
            if matches(row, when):
                return dataset, row_index, row
    raise InputError(f"rewards.{index}.when: every row that fits it was dropped. Remove it.")


def _reference_answer_of(row: Row, column: str | None) -> object:
    """Returns a row's reference answer, or None.

    It looks for one even if the reward names no column, as that is the best response to try.
    """
    with contextlib.suppress(NoColumn):
        return value_at(row, column or find_column(row, REFERENCE_ANSWER))
    return None


def _parse_reference_answers(
    rows: dict[int, Row], when: Row, column: str | None
) -> dict[int, str | None]:
    """Returns how the `math` reward reads each row's reference answer, or None where it cannot."""
    from rollq.pipeline.rewards.math_answer import show_reference_answer

    parsed: dict[int, str | None] = {}
    for row_index, row in rows.items():
        if not matches(row, when):
            continue
        reference_answer = _reference_answer_of(row, column)
        if reference_answer is not None:
            parsed[row_index] = show_reference_answer(reference_answer)
    return parsed


def _good_responses(inputs: Inputs, index: int, row: Row, reference_answer: object) -> list[str]:
    """Makes up responses of which at least one should score well. There may be none."""
    reward = inputs.job.rewards[index]
    open_tag = PromptTexts(inputs).open_tag(row)
    if reward.type == "format":
        return [response_in_format(reward.tags, open_tag)]
    end_of_reasoning = "</think>" if OPENING.match(open_tag) else ""
    if reward.type == "code":
        solution = reference_solution(row)
        return [end_of_reasoning + solution] if solution else []
    if reference_answer is None:
        return []
    if isinstance(reference_answer, list) and reference_answer:
        reference_answer = reference_answer[0]
    text = text_of(reference_answer)
    is_worked_solution = "####" in text or "\\boxed" in text
    if reward.type == "math":
        return [end_of_reasoning + (text if is_worked_solution else BOXED.format(text))]
    reads_answer = reward.type in ("python", "exact") and getattr(reward, "answer_column", None)
    return [form.format(text) for form in ANSWER_FORMS] if reads_answer else [text]
