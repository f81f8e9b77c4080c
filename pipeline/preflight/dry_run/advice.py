"""Warns of settings with which a job runs but cannot learn."""

from collections.abc import Iterator, Sequence

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.dry_run.prompts import Prompts
from rollq.pipeline.preflight.dry_run.rows import SourceRows, survey_sources
from rollq.pipeline.preflight.dry_run.trials import ANSWERS_TO_PARSE, RewardTrials
from rollq.schemas.job import Job

MAX_EPOCHS = 20
# The lowest and highest learning rates that get no warning.
LEARNING_RATES = (1e-8, 1e-4)
LORA_LEARNING_RATES = (2e-6, 3e-3)
PENALTIES = ("length", "repetition")
HIGHEST_SCORES = {
    **dict.fromkeys(PENALTIES, 0),
    **dict.fromkeys(("math", "exact", "regex", "format", "code"), 1),
}
MIN_TOKENS_FOR_TAGS = 32


def on_job(inputs: Inputs, prompts: Prompts, rewards: Sequence[RewardTrials]) -> list[str]:
    """Lists all warnings, in the order in which every command shows them."""
    job = inputs.job
    on_data = on_prompts(job, prompts, survey_sources(inputs))
    on_job_file = _on_pass_threshold(job) if job.only_evaluates else on_settings(job)
    return [*on_job_file, *on_data, *on_rewards(rewards)]


def on_settings(job: Job) -> Iterator[str]:
    """Yields the warnings that follow from the job file alone."""
    yield from _on_training(job)
    yield from _on_sampling(job)
    yield from _on_reward_settings(job)
    yield from _on_pass_threshold(job)
    if getattr(job.algorithm, "beta", 0) >= 1:
        yield "algorithm.beta: it holds the policy at the reference. Set it well below 1."


def _on_training(job: Job) -> Iterator[str]:
    train = job.train
    low, high = LORA_LEARNING_RATES if job.lora else LEARNING_RATES
    if not low <= train.learning_rate <= high:
        effect = "moves almost nothing" if train.learning_rate < low else "usually ruins a model"
        usual = "LoRA takes about 1e-5 to 1e-4" if job.lora else "1e-6 is usual"
        yield f"train.learning_rate: {train.learning_rate:g} {effect}. {usual}."
    if train.warmup_steps > train.steps:
        yield "train.warmup_steps: the job ends before its warm-up does. Lower it."


def _on_sampling(job: Job) -> Iterator[str]:
    is_nearly_greedy = {
        "top_k": job.generate.top_k == 1,
        "top_p": job.generate.top_p <= 0.1,
        "temperature": job.generate.temperature < 0.2,
    }
    for key, applies in is_nearly_greedy.items():
        if applies and job.rewards:
            yield (
                f"generate.{key}: the rollouts of a prompt will be nearly all the same, and so "
                "will their rewards. Remove it, or raise it."
            )


def _on_reward_settings(job: Job) -> Iterator[str]:
    if not job.rewards:
        return
    if not job.algorithm.samples_responses:
        yield (
            f"rewards: {job.algorithm.type} learns nothing from them, and they only score the "
            "responses in the data. Remove them."
        )
    elif not any(reward.weight for reward in job.rewards):
        yield "rewards: every weight is 0, so every reward is. Give one a weight."
    elif job.algorithm.needs_rewards and all(reward.type in PENALTIES for reward in job.rewards):
        yield "rewards: there are only penalties, which an empty response escapes. Add a reward."
    for index, reward in enumerate(job.rewards):
        if reward.type in PENALTIES and reward.weight < 0:
            yield f"rewards.{index}.weight: its scores are negative already. Make it positive."
        if reward.type == "format" and job.generate.max_new_tokens < MIN_TOKENS_FOR_TAGS:
            yield "generate.max_new_tokens: few responses will get to close their tags. Raise it."
        column = getattr(reward, "answer_column", None)
        if column and column == job.data.prompt_column:
            yield f"rewards.{index}.answer_column: it is the prompt's column. Name the gold's."


def _on_pass_threshold(job: Job) -> Iterator[str]:
    if job.eval is None or not job.eval.ks or not job.rewards:
        return
    name = job.pass_rewards[0]
    highest = HIGHEST_SCORES.get(job.rewards[job.reward_names.index(name)].type)
    if highest is not None and highest < job.eval.pass_threshold:
        yield (
            f"eval.pass_threshold: reward '{name}' scores at most {highest}, so pass@k will always "
            "be 0. Lower the threshold, or name another reward in eval.pass_reward."
        )


def on_prompts(job: Job, prompts: Prompts, sources: Sequence[SourceRows] = ()) -> Iterator[str]:
    """Yields the warnings that follow from the training prompts."""
    if prompts.overlong_fraction:
        yield (
            f"data: {prompts.overlong_fraction:.1%} of the prompts will be cut to {prompts.limit} "
            "tokens. Raise data.max_prompt_tokens, or set data.overlong_prompts=drop."
        )
    if prompts.templated_twice:
        yield (
            "data.prompt_format: the prompts have special tokens already, and get the chat "
            "template a second time. Set it to plain."
        )
    for source in sources:
        if source.epochs > MAX_EPOCHS:
            yield (
                f"data.train: each row of '{source.name}' is used {source.epochs:.0f} times, and "
                "may be memorised. Add rows, or lower its weight."
            )
    epochs = job.train.steps * job.train.prompts_per_step / prompts.rows
    if epochs > MAX_EPOCHS and not sources:
        yield f"data.train: each row is used {epochs:.0f} times, and may be memorised. Add rows."


def on_rewards(rewards: Sequence[RewardTrials]) -> Iterator[str]:
    """Yields the warnings that follow from trying the rewards."""
    for reward in rewards:
        if reward.unreadable:
            yield (
                f"reward '{reward.name}' cannot read {len(reward.unreadable)} of up to "
                f"{ANSWERS_TO_PARSE} golds, the first at {reward.unreadable[0]}. "
                "Check answer_column."
            )
        errors = [trial.error for trial in reward.trials if trial.error]
        if errors:
            yield f"reward '{reward.name}' failed on a trial: {errors[0]}"
        if _prefers_no_answer(reward):
            yield (
                f"reward '{reward.name}' scores the gold no higher than no answer. If it wants "
                "the answer in some form, ask for that in the prompt; else check answer_column."
            )


def _prefers_no_answer(reward: RewardTrials) -> bool:
    """Tells whether "I do not know" scored at least as high as the reference answer."""
    scores = [trial.score for trial in reward.trials if trial.score is not None]
    if reward.gold is None or len(scores) != 2:
        return False
    for_reference_answer, for_no_answer = scores
    return for_reference_answer <= for_no_answer
