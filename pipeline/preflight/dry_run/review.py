"""Gives a job that is being submitted the warnings that `rollq check` would give it."""

import functools

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.engines.choice import possible_engine
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.check_model import Review
from rollq.pipeline.preflight.dry_run import advice
from rollq.pipeline.preflight.dry_run.episodes import EpisodeTrial, try_episode
from rollq.pipeline.preflight.dry_run.memory import find_machine, longest_prompt
from rollq.pipeline.preflight.dry_run.prompts import Prompts, survey_prompts
from rollq.pipeline.preflight.dry_run.trials import RewardTrials, try_reward
from rollq.pipeline.preflight.fit.fitting import Fitting, describe_shortfall
from rollq.pipeline.preflight.sharing import Checks
from rollq.pipeline.preflight.tuning import untuned
from rollq.pipeline.rewards.process import missing_key
from rollq.schemas.sections.rewards import Reward, is_scored_in_episode

# A slower reward does not hold a submit up. The job's first step says how it does.
TRIAL_SECONDS = 10
# The tuning keys that a user's code can tell on a trial.
SHOWN_TO_FUNCTIONS = ("generate.rollouts_per_prompt", "train.steps")
SHOWN_TO_ENVIRONMENTS = ("seed",)


def review_job(inputs: Inputs, review: Review, checks: Checks) -> None:
    """Adds the warnings to the job's findings."""
    job = inputs.job
    # Not loaded for a job all of whose checks are shared.
    tokenizer = functools.cache(lambda: Tokenizer(untuned(job), inputs.model_folder))

    def measure_prompts(shown: Inputs) -> Prompts:
        return survey_prompts(shown.train_file, shown.job, tokenizer())

    def try_rewards(shown: Inputs) -> list[RewardTrials]:
        return [
            try_reward(
                shown,
                index,
                tokenizer(),
                call=review.tries_rewards and _can_be_tried_here(reward),
                patience=TRIAL_SECONDS,
            )
            for index, reward in enumerate(shown.job.rewards)
            if not is_scored_in_episode(reward)
        ]

    def try_environment(shown: Inputs) -> EpisodeTrial | None:
        return try_episode(shown, tokenizer(), start=review.tries_rewards, patience=TRIAL_SECONDS)

    prompts = checks.run("prompts", measure_prompts, inputs)
    calls_functions = review.tries_rewards and any(each.type == "python" for each in job.rewards)
    shown_to_rewards = SHOWN_TO_FUNCTIONS if calls_functions else ()
    rewards = checks.run("rewards", try_rewards, inputs, shown_to_rewards)
    warnings = advice.on_job(inputs, prompts, rewards)
    episode = None
    if job.episodes:
        episode = checks.run("episode", try_environment, inputs, SHOWN_TO_ENVIRONMENTS)
    warnings += episode.warnings if episode else []
    if review.runs_on_this_cpu and not job.only_evaluates:
        resolved = Inputs(job.replace(generate={"engine": possible_engine(inputs)}), inputs.folder)
        fit = Fitting(resolved, find_machine(gpus=0), longest_prompt(prompts)).fit()
        warnings += [] if fit.fits else [describe_shortfall(fit)]
    findings = inputs.read_findings()
    findings.advice = warnings
    inputs.write_findings(findings)


def _can_be_tried_here(reward: Reward) -> bool:
    """Tells whether a reward needs nothing that only a worker may have: a GPU, or an API key."""
    return reward.type != "model" and not missing_key(reward)
