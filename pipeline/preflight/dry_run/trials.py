"""Tries each reward on made-up responses."""

import contextlib
from dataclasses import dataclass, field

from rollq.pipeline.data import columns
from rollq.pipeline.data.columns import NoColumn, Row, matches, text_of, value_at
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.dry_run.prompts import sample_of
from rollq.pipeline.rewards.interface import Rollout
from rollq.pipeline.rewards.rules import in_format
from rollq.pipeline.rewards.scorer import Scorer
from rollq.schemas.errors import InputError, RollqError

PARSED_GOLDS = 200
NO_ANSWER = "I do not know."


@dataclass(frozen=True)
class Trial:
    response: str
    score: float | None
    error: str | None


@dataclass
class RewardTrials:
    name: str
    type: str
    # Of the first row that it scores.
    place: str
    answer_column: str | None = None
    gold: str | None = None
    parsed_gold: str | None = None
    # The first is the gold itself, if the row has one.
    trials: list[Trial] = field(default_factory=list)
    # The places of those among PARSED_GOLDS rows whose gold it cannot read.
    unreadable: list[str] = field(default_factory=list)


def try_reward(inputs: Inputs, index: int, tokenizer: Tokenizer, call: bool) -> RewardTrials:
    reward = inputs.job.rewards[index]
    files = [inputs.train_file, *[inputs.eval_file] * bool(inputs.job.eval)]
    found = (
        (dataset, number, row)
        for dataset in map(Dataset, files)
        for number, row in enumerate(dataset)
        if matches(row, reward.when)
    )
    if (first := next(found, None)) is None:
        raise InputError(f"rewards.{index}.when: every row that fits it was dropped. Remove it.")
    dataset, number, row = first
    result = RewardTrials(inputs.job.reward_names[index], reward.type, dataset.place(number))
    result.answer_column = getattr(reward, "answer_column", None)
    gold = _gold_of(row, result.answer_column)
    if gold is not None and result.answer_column:
        result.gold = text_of(gold)
    if reward.type == "math":
        _parse_golds(result, dataset, {number: row} | sample_of(dataset, PARSED_GOLDS), reward.when)
    responses = [NO_ANSWER]
    if gold is not None:
        text = text_of(gold[0] if isinstance(gold, list) and gold else gold)
        whole = reward.type == "math" and "####" not in text and "\\boxed" not in text
        responses.insert(0, f"The answer is \\boxed{{{text}}}." if whole else text)
    if reward.type == "format":
        responses = [
            in_format(reward.tags, inputs.read_findings().template_ending or ""),
            NO_ANSWER,
        ]
    if call:
        result.trials = _score(inputs, index, row, responses, tokenizer)
    return result


def _gold_of(row: Row, column: str | None) -> object:
    """Also for a reward that names none, as the gold is the best response there is to try."""
    with contextlib.suppress(NoColumn):
        return value_at(row, column or columns.find_column(row, columns.GOLD))
    return None


def _parse_golds(result: RewardTrials, dataset: Dataset, rows: dict[int, Row], when: Row) -> None:
    from math_verify.errors import TimeoutException

    from rollq.pipeline.rewards.math_answer import show_gold

    for position, (number, row) in enumerate(rows.items()):
        if matches(row, when) and (gold := _gold_of(row, result.answer_column)) is not None:
            try:
                parsed = show_gold(gold)
            except (Exception, TimeoutException):
                result.unreadable.append(dataset.place(number))
            else:
                result.parsed_gold = result.parsed_gold if position else parsed


def _score(
    inputs: Inputs, index: int, row: Row, responses: list[str], tokenizer: Tokenizer
) -> list[Trial]:
    rollouts = [
        Rollout(finished_steps=0, data=row, response=response, response_ids=ids)
        for response, ids in zip(responses, tokenizer.whole_ids(responses), strict=True)
    ]
    with contextlib.closing(Scorer(inputs, index)) as scorer:
        try:
            outcomes, _ = scorer.score(rollouts)
        except RollqError as error:
            raise InputError(f"rewards.{index}: {error}") from None
    return [Trial(text, o.score, o.error) for text, o in zip(responses, outcomes, strict=True)]
