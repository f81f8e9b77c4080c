"""`rollq check`: shows what a job would do, with no Redis and without the policy's weights."""

import textwrap
from typing import TYPE_CHECKING

from rollq.local.console import results, say

if TYPE_CHECKING:
    from rollq.pipeline.preflight.dry_run.prompts import Prompts
    from rollq.pipeline.preflight.dry_run.survey import Survey
    from rollq.pipeline.preflight.dry_run.trials import RewardTrials

MAX_PROMPT_LENGTH = 4000


def show_survey(survey: "Survey") -> None:
    column = f", from the column '{survey.prompt_column}'" if survey.prompt_column else ""
    _heading(f"The first prompt{column}")
    _lines(textwrap.indent(_shortened(survey.train.first, MAX_PROMPT_LENGTH), "| ", lambda _: True))
    _heading("Data")
    for name, prompts in (("train", survey.train), ("eval", survey.eval)):
        if prompts:
            _lines(f"{name:<9}{_describe(prompts)}")
    for reward in survey.rewards:
        _show_reward(reward)
    _heading(f"Estimated memory, for {survey.weights / 1e6:,.0f} M weights in {survey.dtype}")
    for stage, size in survey.memory_bytes.items():
        _lines(f"{stage:<9}{size / 1e9:6.1f} GB")
    for warning in survey.warnings:
        say(f"warning: {warning}", "yellow", results)


def _show_reward(reward: "RewardTrials") -> None:
    _heading(f"Reward '{reward.name}', on {reward.place}")
    if reward.gold is not None:
        parsed = f", read as {reward.parsed_gold}" if reward.parsed_gold else ""
        _lines(f"gold     {_shortened(reward.gold, 60)!r} from '{reward.answer_column}'{parsed}")
    for trial in reward.trials:
        score = "failed" if trial.error else "none" if trial.score is None else f"{trial.score:.3g}"
        _lines(f"{score:<9}for {_shortened(trial.response, 60)!r}")


def _describe(prompts: "Prompts") -> str:
    lengths = ", ".join(f"{name} {count}" for name, count in prompts.tokens.items())
    sampled = f" (of {prompts.measured:,} rows)" if prompts.measured < prompts.rows else ""
    limit = f"; the limit is {prompts.limit}" if prompts.limit else ""
    return f"{prompts.rows:,} rows. Prompt tokens{sampled}: {lengths}{limit}"


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} … {text[-length // 2 :]}"


def _heading(text: str) -> None:
    say(text, "bold", results)


def _lines(text: str) -> None:
    say(textwrap.indent(text, "  "), console=results)
