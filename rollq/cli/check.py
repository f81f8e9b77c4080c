"""Prints what `rollq check` finds out about a job, with no Redis or policy weights."""

import textwrap
from typing import TYPE_CHECKING

from rollq.local.console import results, say

if TYPE_CHECKING:
    from rollq.pipeline.preflight.dry_run.episodes import EpisodeTrial
    from rollq.pipeline.preflight.dry_run.prompts import Prompts
    from rollq.pipeline.preflight.dry_run.survey import Survey
    from rollq.pipeline.preflight.dry_run.trials import RewardTrials, Trial
    from rollq.pipeline.preflight.fit.plan import Fit

# Longer texts are shown without their middle.
MAX_PROMPT_CHARACTERS = 4000
MAX_ANSWER_CHARACTERS = 60
MAX_DETAIL_CHARACTERS = 400


def show_survey(survey: "Survey") -> None:
    """Prints a job's first prompt, data, trial scores, plan, memory estimate and warnings."""
    column = f", from the column '{survey.prompt_column}'" if survey.prompt_column else ""
    if survey.episode:
        _show_episode(survey.episode, column)
    else:
        _heading(f"The first prompt{column}")
        _quote(survey.train.first, "| ")
    if survey.first_response:
        _heading("What follows it. The lines with a + are trained on")
    for piece in survey.first_response:
        _quote(piece.text, "+ " if piece.is_trained else "| ")
    _heading("Data")
    for name, prompts in (("train", survey.train), ("eval", survey.eval)):
        if prompts:
            _lines(f"{name:<9}{_describe(prompts)}")
        for source in survey.sources if name == "train" else []:
            _lines(
                f"{'':<9}{source.name}: {source.rows:,} rows, {source.share:.1%} of the prompts, "
                f"{source.epochs:.3g} epochs in {survey.steps:,} steps"
            )
    for reward in survey.rewards:
        _show_reward(reward)
    _heading(f"Plan: {survey.plan}")
    _lines(survey.plan_reason)
    _heading(f"Estimated memory, for {survey.weights / 1e6:,.0f} M weights in {survey.dtype}")
    for stage, size in survey.memory_bytes.items():
        _lines(f"{stage:<9}{size / 1e9:6.1f} GB")
    _show_fit(survey.fit, samples=not survey.first_response)
    for warning in survey.warnings:
        say(f"warning: {warning}", "yellow", results)


def _show_episode(episode: "EpisodeTrial", column: str) -> None:
    _heading(f"A made-up episode on the first prompt{column}. The lines with a + are trained on")
    for number, pieces in enumerate(episode.segments):
        if number:
            _lines("Here the history is rewritten, and a new segment starts:")
        for piece in pieces:
            _quote(piece.text, "+ " if piece.is_trained else "| ")
    parser = (
        "the response template" if episode.parser == "response_template" else "the common formats"
    )
    tools = f"The tools are {', '.join(episode.tools)}. " if episode.tools else ""
    _lines(f"{tools}Turns are read by {parser}.")


def _show_fit(fit: "Fit", *, samples: bool) -> None:
    size = f"{fit.device_bytes / 1e9:.0f} GB"
    gpus = "1 GPU" if fit.gpus == 1 else f"{fit.gpus} GPUs"
    machine = f"{gpus} of {size}" if fit.gpus else f"this machine's CPU and {size}"
    engine = f", sampling with {fit.engine}" if samples else ""
    _heading(f"Placement on {machine}{engine}")
    for worker in fit.workers:
        where = f" on GPU {','.join(map(str, worker.gpus))}" if worker.gpus else ""
        turns = ", in turns with vLLM" if worker.takes_turns else ""
        verdict = "" if worker.fits else ", which does not fit"
        peak = f"{worker.peak_bytes / 1e9:.1f} GB"
        _lines(f"{','.join(worker.stages)}{where}: {peak}{turns}{verdict}")
    checkpointing = "with" if fit.activation_checkpointing else "without"
    _lines(
        f"The update runs up to {fit.micro_batch_tokens:,} tokens at once, {checkpointing} "
        "activation checkpointing."
    )


def _show_reward(reward: "RewardTrials") -> None:
    _heading(f"Reward '{reward.name}', on {reward.place}")
    if reward.gold is not None:
        parsed = f", read as {reward.parsed_gold}" if reward.parsed_gold else ""
        reference_answer = _shortened(reward.gold, MAX_ANSWER_CHARACTERS)
        _lines(f"gold     {reference_answer!r} from '{reward.answer_column}'{parsed}")
    for trial in reward.trials:
        response = _shortened(trial.response, MAX_ANSWER_CHARACTERS)
        _lines(f"{_outcome(trial):<9}for {response!r}")
    for trial in reward.responses:
        response = _shortened(trial.response, MAX_ANSWER_CHARACTERS)
        _lines(f"{_outcome(trial):<9}for your response {response!r}")
        details = {"error": trial.error} if trial.error else trial.details
        for name, value in details.items():
            _lines(f"{'':<9}{name}: {_shortened(repr(value), MAX_DETAIL_CHARACTERS)}")


def _outcome(trial: "Trial") -> str:
    if trial.error:
        return "failed"
    if trial.score is None:
        return "none"
    return f"{trial.score:.3g}"


def _describe(prompts: "Prompts") -> str:
    """Returns a line with the number of rows and the lengths of their prompts."""
    lengths = ", ".join(f"{name} {count}" for name, count in prompts.tokens.items())
    subset = f" (of {prompts.measured:,} rows)" if prompts.measured < prompts.rows else ""
    limit = f"; the limit is {prompts.limit}" if prompts.limit else ""
    return f"{prompts.rows:,} rows. Prompt tokens{subset}: {lengths}{limit}"


def _shortened(text: str, length: int) -> str:
    """Returns a text, or if it is longer than `length` only its start and its end."""
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]} … {text[-half:]}"


def _quote(text: str, margin: str) -> None:
    shortened = _shortened(text, MAX_PROMPT_CHARACTERS)
    _lines(textwrap.indent(shortened, margin, predicate=lambda line: True))


def _heading(text: str) -> None:
    say(text, "bold", results)


def _lines(text: str) -> None:
    say(textwrap.indent(text, "  "), console=results)
