"""Tries each reward on made-up responses."""

import contextlib
from dataclasses import dataclass, field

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
from rollq.pipeline.rewards.interface import Rollout
from rollq.pipeline.rewards.process import LoadInterrupted
from rollq.pipeline.rewards.rules import response_in_format
from rollq.pipeline.rewards.scorer import Scorer
from rollq.schemas.errors import InputError, RollqError, ServiceAway

ANSWERS_TO_PARSE = 200
NO_ANSWER = "I do not know."


@dataclass(frozen=True)
class Trial:
    """A made-up response, and what a reward made of it."""

    response: str
    score: float | None
    error: str | None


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


def try_reward(inputs: Inputs, index: int, tokenizer: Tokenizer, *, call: bool) -> RewardTrials:
    """Tries a reward on the first row that it scores. Without `call`, it only reads the row."""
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
    if call:
        responses = _make_up_responses(inputs, index, reference_answer)
        result.trials = _score(inputs, index, row, responses, tokenizer)
    return result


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
    from math_verify.errors import TimeoutException

    from rollq.pipeline.rewards.math_answer import show_reference_answer

    parsed: dict[int, str | None] = {}
    for row_index, row in rows.items():
        if not matches(row, when):
            continue
        reference_answer = _reference_answer_of(row, column)
        if reference_answer is None:
            continue
        try:
            parsed[row_index] = show_reference_answer(reference_answer)
        except (Exception, TimeoutException):
            parsed[row_index] = None
    return parsed


def _make_up_responses(inputs: Inputs, index: int, reference_answer: object) -> list[str]:
    """Returns a response that should score well, if one is known, and then one that should not."""
    reward = inputs.job.rewards[index]
    if reward.type == "format":
        prompt_ending = inputs.read_findings().template_ending or ""
        return [response_in_format(reward.tags, prompt_ending), NO_ANSWER]
    if reference_answer is None:
        return [NO_ANSWER]
    if isinstance(reference_answer, list) and reference_answer:
        reference_answer = reference_answer[0]
    text = text_of(reference_answer)
    is_worked_solution = "####" in text or "\\boxed" in text
    if reward.type == "math" and not is_worked_solution:
        text = f"The answer is \\boxed{{{text}}}."
    return [text, NO_ANSWER]


def _score(
    inputs: Inputs, index: int, row: Row, responses: list[str], tokenizer: Tokenizer
) -> list[Trial]:
    rollouts = [
        Rollout(finished_steps=0, data=row, response=response, response_ids=ids)
        for response, ids in zip(responses, tokenizer.uncut_ids(responses), strict=True)
    ]
    with contextlib.closing(Scorer(inputs, index)) as scorer:
        try:
            outcomes, _ = scorer.score(rollouts)
        except ServiceAway as error:
            # The workers may reach what this machine cannot.
            return [Trial(response, None, str(error)) for response in responses]
        except (RollqError, LoadInterrupted) as error:
            raise InputError(f"rewards.{index}: {error}") from None
    return [
        Trial(response, outcome.score, outcome.error)
        for response, outcome in zip(responses, outcomes, strict=True)
    ]
