"""Warns of settings with which a job runs but cannot learn."""

from collections.abc import Iterator, Sequence

from rollq.pipeline.preflight.dry_run.prompts import Prompts
from rollq.pipeline.preflight.dry_run.trials import PARSED_GOLDS, RewardTrials
from rollq.schemas.job import Job

MAX_EPOCHS = 20


def on_settings(job: Job) -> Iterator[str]:
    train, generate, algorithm = job.train, job.generate, job.algorithm
    low, high = (2e-6, 3e-3) if job.lora else (1e-8, 1e-4)
    if not low <= train.learning_rate <= high:
        effect = "moves almost nothing" if train.learning_rate < low else "usually ruins a model"
        usual = "LoRA takes about 1e-5 to 1e-4" if job.lora else "1e-6 is usual"
        yield f"train.learning_rate: {train.learning_rate:g} {effect}. {usual}."
    if train.warmup_steps > train.steps:
        yield "train.warmup_steps: the job ends before its warm-up does. Lower it."
    narrowing = {
        "top_k": generate.top_k == 1,
        "top_p": generate.top_p <= 0.1,
        "temperature": generate.temperature < 0.2,
    }
    for key in filter(narrowing.__getitem__, narrowing):
        yield (
            f"generate.{key}: the rollouts of a prompt will be nearly all the same, and so will "
            "their rewards. Remove it, or raise it."
        )
    if not any(reward.weight for reward in job.rewards):
        yield "rewards: every weight is 0, so every reward is. Give one a weight."
    elif all(reward.type in ("length", "repetition") for reward in job.rewards):
        yield "rewards: there are only penalties, which an empty response escapes. Add a reward."
    for index, reward in enumerate(job.rewards):
        if reward.type in ("length", "repetition") and reward.weight < 0:
            yield f"rewards.{index}.weight: its scores are negative already. Make it positive."
        if reward.type == "format" and generate.max_new_tokens < 32:
            yield "generate.max_new_tokens: few responses will get to close their tags. Raise it."
        column = getattr(reward, "answer_column", None)
        if column and column == job.data.prompt_column:
            yield f"rewards.{index}.answer_column: it is the prompt's column. Name the gold's."
    if algorithm.beta >= 1:
        yield "algorithm.beta: it holds the policy at the reference. Set it well below 1."


def on_prompts(job: Job, prompts: Prompts) -> Iterator[str]:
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
    if (epochs := job.train.steps * job.train.prompts_per_step / prompts.rows) > MAX_EPOCHS:
        yield f"data.train: each row is used {epochs:.0f} times, and may be memorised. Add rows."


def on_rewards(rewards: Sequence[RewardTrials]) -> Iterator[str]:
    for reward in rewards:
        if reward.unreadable:
            yield (
                f"reward '{reward.name}' cannot read {len(reward.unreadable)} of up to "
                f"{PARSED_GOLDS} golds, the first at {reward.unreadable[0]}. Check answer_column."
            )
        for trial in [trial for trial in reward.trials if trial.error][:1]:
            yield f"reward '{reward.name}' failed on a trial: {trial.error}"
        scores = [trial.score for trial in reward.trials if trial.score is not None]
        if reward.gold is not None and len(scores) == 2 and scores[0] <= scores[1]:
            yield (
                f"reward '{reward.name}' scores the gold no higher than no answer. If it wants "
                "the answer in some form, ask for that in the prompt; else check answer_column."
            )
