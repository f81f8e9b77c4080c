"""Checks a job as submitting it would, and then looks closer."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.dry_run import advice
from rollq.pipeline.preflight.dry_run.episodes import EpisodeTrial, try_episode
from rollq.pipeline.preflight.dry_run.memory import bytes_by_stage, find_machine, longest_prompt
from rollq.pipeline.preflight.dry_run.prompts import Prompts, survey_prompts
from rollq.pipeline.preflight.dry_run.rows import Piece, SourceRows, first_response, survey_sources
from rollq.pipeline.preflight.dry_run.trials import RewardTrials, try_reward
from rollq.pipeline.preflight.fit.fitting import Fitting, Machine, describe_shortfall
from rollq.pipeline.preflight.fit.plan import Fit
from rollq.pipeline.preflight.gather import gather_inputs
from rollq.pipeline.rewards.process import check_keys
from rollq.pipeline.system.sandbox.availability import check_sandbox
from rollq.schemas.job import Job, Stage
from rollq.schemas.plans import Plan, describe_plan, plan_of, why_separate
from rollq.schemas.sections.rewards import is_scored_in_episode


@dataclass(frozen=True)
class Survey:
    """All that `rollq check` shows of a job. The fields are keys of its JSON output."""

    prompt_column: str | None
    train: Prompts
    eval: Prompts | None
    rewards: list[RewardTrials]
    # The number of the policy's weights.
    weights: int
    dtype: str
    memory_bytes: dict[Stage, int]
    warnings: list[str]
    fit: Fit
    # Its plan of stages, and a sentence on what that does and why the job has it.
    plan: Plan
    plan_reason: str
    # The job's length, with any `train.epochs` worked out.
    steps: int
    sources: list[SourceRows]
    # For `sft`, the first row from its prompt on, cut into what is trained on and what is not.
    first_response: list[Piece]
    # For a job with an environment.
    episode: EpisodeTrial | None


def survey(
    job: Job,
    *,
    call_rewards: bool = True,
    responses: Sequence[str] = (),
    machine: Machine | None = None,
    scratch: Path | None = None,
    copy_source_files: Callable[[Path], None] | None = None,
) -> Survey:
    """Gathers a job's inputs within `scratch`, and examines them for a machine or this one."""
    if call_rewards or responses:
        check_keys(job)
        check_sandbox(job)
    with tempfile.TemporaryDirectory(prefix="rollq-", dir=scratch) as name:
        folder = Path(name)
        resolved = gather_inputs(job, folder, link_models=True, copy_source_files=copy_source_files)
        return _examine(
            Inputs(resolved, folder),
            machine or find_machine(),
            responses,
            call_rewards=call_rewards,
        )


def _examine(
    inputs: Inputs, machine: Machine, responses: Sequence[str], *, call_rewards: bool
) -> Survey:
    job = inputs.job
    tokenizer = Tokenizer(job, inputs.model_folder)
    train = survey_prompts(inputs.train_file, job, tokenizer)
    held_out = None
    if job.eval:
        eval_tokenizer = Tokenizer(job.for_evaluation(), inputs.model_folder)
        held_out = survey_prompts(inputs.eval_file, job, eval_tokenizer)
    rewards = [
        try_reward(inputs, index, tokenizer, call=call_rewards, responses=responses)
        for index, reward in enumerate(job.rewards)
        if not is_scored_in_episode(reward)
    ]
    episode = try_episode(inputs, tokenizer, start=call_rewards)

    fitting = Fitting(inputs, machine, longest_prompt(train))
    fit = fitting.fit()
    needs = fitting.needs

    warnings = [*inputs.read_findings().notes.values(), *advice.on_job(inputs, train, rewards)]
    warnings += episode.warnings if episode else []
    if not fit.fits:
        warnings.append(describe_shortfall(fit))
    return Survey(
        prompt_column=job.data.prompt_column,
        train=train,
        eval=held_out,
        rewards=rewards,
        weights=needs.footprint.sizes.weights,
        dtype=needs.job.model.dtype,
        memory_bytes=bytes_by_stage(needs, fit),
        warnings=warnings,
        fit=fit,
        plan=plan_of(job),
        plan_reason=describe_plan(plan_of(job), why_separate(job), job.algorithm.samples_responses),
        steps=job.train.steps,
        sources=survey_sources(inputs),
        first_response=[] if job.algorithm.samples_responses else first_response(inputs, tokenizer),
        episode=episode,
    )
