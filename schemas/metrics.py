"""The catalogue of everything that is logged. A step is refused unless it logs exactly this.

In a metric's name, NAME stands for a reward, SOURCE for a source of data, STAGE for a stage, DETAIL
for a key that a reward gives beside its score, TOOL for a tool, and K for a number. A standard
deviation of n values divides by n - 1. A response's tokens are those that the policy wrote. Each
algorithm's own metrics are beside its settings.
"""

import re
from collections.abc import Mapping, Sequence

from rollq.schemas import episodes
from rollq.schemas.errors import InputError, RollqError, suggest
from rollq.schemas.job import STAGES, Job, Stage
from rollq.schemas.sections.algorithms.own import OwnConfig
from rollq.schemas.sections.rewards import as_metric_name

# Values by metric name. None where a step does not define one, such as the mean of no scores.
Metrics = dict[str, float | None]

LENGTH_PERCENTILES = (5, 50, 95)


def _percentiles_of(part: str) -> dict[str, str]:
    return {
        f"generate/{part}_len_p{percent}": f"The {percent}th percentile of the {part} length in "
        "tokens, over the step's rollouts. Between two lengths it is interpolated linearly."
        for percent in LENGTH_PERCENTILES
    }


# Logged at every step of every job.
ALWAYS = {
    "generate/prompt_len_mean": "Mean prompt length in tokens, over the step's rollouts.",
    "generate/prompt_len_std": "Standard deviation of the prompt length in tokens, over the "
    "step's rollouts.",
    "generate/prompt_len_min": "Minimum prompt length in tokens, over the step's rollouts.",
    "generate/prompt_len_max": "Maximum prompt length in tokens, over the step's rollouts.",
    **_percentiles_of("prompt"),
    "generate/response_len_mean": "Mean response length in tokens, over the step's rollouts.",
    "generate/response_len_std": "Standard deviation of the response length in tokens, over the "
    "step's rollouts.",
    "generate/response_len_min": "Minimum response length in tokens, over the step's rollouts.",
    "generate/response_len_max": "Maximum response length in tokens, over the step's rollouts.",
    **_percentiles_of("response"),
    "generate/truncated_fraction": "Share of the step's responses that were cut off unfinished at "
    "`generate.max_new_tokens`.",
    "generate/empty_fraction": "Share of the step's responses that have no text, or only white "
    "space.",
    "generate/prompt_truncated_fraction": "Share of the step's rollouts whose prompt was cut to "
    "`data.max_prompt_tokens`.",
    "logprob/entropy": "Entropy of the policy in nats, at the sampling temperature: the mean over "
    "all of the step's response tokens.",
    "update/loss": "The training loss, averaged over the step's optimiser updates.",
    "update/grad_norm": "The norm of the policy's gradient before clipping, averaged over the "
    "step's optimiser updates.",
    "update/learning_rate": "The policy's learning rate in this step.",
    "update/clip_ratio": "The clip fraction: the share of the tokens in the loss that lost their "
    "gradient because their probability ratio was clipped.",
    "update/clip_ratio_low": "Share of the tokens in the loss that were clipped for a probability "
    "ratio below 1 - `epsilon_low` and a negative advantage.",
    "update/clip_ratio_high": "Share of the tokens in the loss that were clipped for a "
    "probability ratio above 1 + `epsilon_high` and a positive advantage.",
    "update/first_ratio_gap": "Largest abs(ratio - 1) in the step's first optimiser update, where "
    "the ratio is of a token's probability to that in `logprobs`. At `train.staleness` 0 it is "
    "rounding error, and under the fused plan 0.",
    "update/skipped": "Share of the step's optimiser updates that were not made, because no token "
    "was left in the loss, or a log-prob, the loss or the gradient was not finite.",
}

# Logged if the job has rewards.
WITH_REWARDS = {
    "reward/mean": "Mean total reward (the weighted sum of the scores), over the step's scored "
    "rollouts.",
    "reward/std": "Standard deviation (with n - 1) of the total reward, over the step's scored "
    "rollouts.",
    "reward/group_std": "Standard deviation (with n - 1) of the total reward within a prompt's "
    "group, averaged over the groups with at least two scored rollouts.",
    "reward/zero_std_fraction": "Share of the step's groups in which no two rewards differ.",
    "reward/length_correlation": "Correlation, from -1 to 1, of a response's total reward with "
    "its length, each taken relative to its group's mean. Above 0, longer responses are favoured.",
    "reward/unscored_fraction": "Share of the step's rollouts that have no total reward, because "
    "a reward failed or none gave a score.",
}

# Logged unless the responses come from the data.
WITH_SAMPLER = {
    "logprob/sampler_gap_mean": "Mean gap in nats between the trainer's and the sampler's "
    "log-prob of a response token: abs(`logprobs` - `sampler_logprobs`).",
    "logprob/sampler_gap_max": "Largest gap in nats between the trainer's and the sampler's "
    "log-prob of a response token: abs(`logprobs` - `sampler_logprobs`).",
}

# Logged for each reward.
PER_REWARD = {
    "reward/NAME/mean": "Mean score from the reward NAME, before its weight.",
    "reward/NAME/std": "Standard deviation (with n - 1) of the scores from the reward NAME, "
    "before its weight.",
    "reward/NAME/failed_fraction": "Share of the rollouts given to the reward NAME on which it "
    "raised, crashed, timed out or gave no finite number.",
}

# Logged for each number that a reward gives beside its score.
PER_DETAIL = {
    "reward/NAME/DETAIL_mean": "Mean of the number that the reward NAME gave beside its scores, "
    "under the key DETAIL.",
}

# Logged for each reward model.
PER_REWARD_MODEL = {
    "reward/NAME/truncated_fraction": "Share of the step's rollouts that were too long for the "
    "reward model NAME, and lost their start.",
}

# Logged if the job has a reference model.
WITH_REFERENCE = {
    "logprob/response_kl": "KL from the reference model in nats per response: the sum of "
    "`logprobs` - `ref_logprobs` over a response, averaged over the step's responses.",
    "logprob/kl": "KL from the reference model in nats per token, by the k3 estimator: the mean "
    "over response tokens of exp(d) - d - 1, where d = `ref_logprobs` - `logprobs`.",
}

# Logged if the job has an importance cap.
WITH_IMPORTANCE_WEIGHTS = {
    "update/importance_weight": "Mean importance weight (the trainer's probability over the "
    "sampler's) of the tokens in the loss, after `algorithm.importance_cap`.",
    "update/importance_capped_fraction": "Share of the tokens in the loss whose importance weight "
    "was cut to `algorithm.importance_cap`.",
}

# Logged for each source of a mix.
PER_SOURCE = {
    "source_SOURCE/prompts": "How many of the step's prompts are from the source SOURCE.",
    "source_SOURCE/response_len_mean": "Mean response length in tokens, over the step's rollouts "
    "from the source SOURCE.",
}

# Logged for each source of a mix, if the job has rewards.
PER_SOURCE_WITH_REWARDS = {
    "source_SOURCE/reward_mean": "Mean total reward, over the step's scored rollouts from the "
    "source SOURCE.",
    "source_SOURCE/pass_rate": "Share of the step's scored rollouts from the source SOURCE that "
    "pass, by `eval.pass_reward` and `eval.pass_threshold`.",
}

# Logged if the job's rollouts are episodes.
WITH_EPISODES = {
    "episode/turns_mean": "Mean number of the policy's turns in an episode.",
    "episode/turns_max": "The most turns of the policy in one of the step's episodes.",
    "episode/segments_mean": "Mean number of segments in an episode. Above 1, the chat template "
    "or the agent rewrites history, and training runs the rewritten part again.",
    "episode/environment_seconds": "Mean seconds that an episode spent in its tools, environment "
    "or agent, and not waiting for the policy.",
    "episode/tool_calls": "Mean number of tool calls in an episode.",
    **{
        f"episode/ended_{ending}_fraction": f"Share of the step's episodes that ended {how}."
        for ending, how in episodes.HOW_IT_ENDED.items()
    },
}

# Logged if the job runs tools itself, and no agent does.
WITH_TOOLS = {
    "episode/tool_error_fraction": "Share of the step's tool calls that raised, timed out or "
    "named no tool.",
}

# Logged for each of those tools.
PER_TOOL = {
    "episode/tool_TOOL/calls": "Mean number of calls of the tool TOOL in an episode.",
    "episode/tool_TOOL/error_fraction": "Share of the step's calls of the tool TOOL that raised "
    "or timed out.",
    "episode/tool_TOOL/seconds": "Mean seconds that a call of the tool TOOL took.",
}

# Logged with `data.skip_solved`.
WITH_RESTING = {
    "generate/rested_fraction": "Share of the training prompts that `data.skip_solved` rests "
    "after this step.",
}

# Logged at each evaluation of a job with rewards.
EVALUATION_WITH_REWARDS = {
    "eval/reward_mean": "Mean total reward (the weighted sum of the scores), over the "
    "evaluation's scored rollouts.",
    "eval/pass_at_K": "pass@K: the chance that at least one of K responses to a held-out prompt "
    "passes. It is the unbiased estimate, averaged over the prompts that have K scored responses.",
    "eval/NAME/mean": "Mean score from the reward NAME in the evaluation, before its weight.",
    "eval/unscored_fraction": "Share of the evaluation's rollouts that have no total reward.",
}

# Logged at each evaluation of a job whose rollouts are episodes.
EVALUATION_OF_EPISODES = {
    "eval/turns_mean": "Mean number of the policy's turns in the evaluation's episodes.",
}

# Logged at each evaluation of the algorithm that names it as its `held_out_metric`.
EVALUATION_OF_LOGPROBS = {
    "eval/loss": "The held-out loss of `sft` in nats: the mean negative log-prob of the "
    "assistant's tokens.",
    "eval/teacher_kl": "The held-out reverse KL of `distill` from its teacher in nats per token: "
    "the mean over the evaluation's response tokens of `logprobs` - `teacher_logprobs`.",
}

# Logged at each evaluation.
EVALUATION = {
    "eval/response_len_mean": "Mean response length in tokens, over the evaluation's rollouts.",
    "eval/truncated_fraction": "Share of the evaluation's responses that were cut off unfinished "
    "at `max_new_tokens`.",
    "eval/seconds": "Seconds worked on the evaluation, summed over its units.",
}

# For the metric that ranks a job's steps, and in a job that only evaluates for every mean.
PER_INTERVAL = {
    "eval/MEAN_low": "The lower end of the 95% confidence interval of `eval/MEAN`, such as "
    "`eval/reward_mean_low`. It has no value with fewer than two prompts.",
    "eval/MEAN_high": "The upper end of the 95% confidence interval of `eval/MEAN`.",
}

# The cost of each step as a whole.
PER_STEP = {
    "step/seconds": "Wall time of the step in seconds: since the previous step ended, or since "
    "the job started.",
}

# The costs of each stage of a step.
PER_STAGE = {
    "STAGE/seconds": "Seconds worked on the stage, summed over its units in this step, with any "
    "loading of the model. Under the fused plan the backward pass is part of logprob.",
    "STAGE/workers": "The number of workers that ran the stage's units since the previous step "
    "ended.",
    "STAGE/wait_seconds": "The most seconds that one of the stage's units was ready before a "
    "worker took it.",
    "STAGE/tokens_per_second": "The stage's throughput: the step's response tokens divided by "
    "`STAGE/seconds`.",
    "STAGE/peak_memory_mb": "The most memory in MiB that one worker used for the stage: allocated "
    "GPU memory on a GPU, else resident memory. The child processes of vLLM and rewards are not "
    "counted.",
    "STAGE/retries": "Attempts at the stage's units in this step that raised or lost their worker.",
    "STAGE/oom_splits": "How often the stage ran out of memory (OOM) in this step, and halved its "
    "micro-batch.",
}

# The stages that load a version of the weights from the store.
LOADING_STAGES: tuple[Stage, ...] = ("generate", "logprob")

# The further costs of each of `LOADING_STAGES`.
PER_LOADING_STAGE = {
    "STAGE/load_seconds": "The part of `STAGE/seconds` that was spent on fetching and loading the "
    "model's weights.",
    "STAGE/load_bytes": "Bytes of weights that the stage's workers read from the store, "
    "prefetching included.",
}

# The costs of writing a step's weights.
PER_VERSION = {
    "update/publish_seconds": "Seconds taken to write the step's version of the weights to the "
    "store.",
    "update/publish_bytes": "Bytes that the step's version of the weights added to the store, as "
    "a full snapshot or as a delta.",
}

# The histograms in a job's report. Each counts the column of that name in the stored rollouts.
HISTOGRAMS = ("prompt_length", "response_length", "reward")

# The first columns of MLflow's table of rollouts, of which a laptop shows three without scrolling.
# Each reward's score follows them.
ROLLOUT_TABLE_COLUMNS = (
    "last_user_turn",
    "response",
    "reference_answer",
    "reward",
    "finish_reason",
    "step",
    "group",
    "prompt",
)


def catalogue(job: Job) -> dict[str, str]:
    """Returns the metrics that a job logs at every step, with their meanings."""
    return {
        **_results(job),
        **_for_each(PER_STAGE, "STAGE", STAGES),
        **PER_VERSION,
        **PER_STEP,
        **_for_each(PER_LOADING_STAGE, "STAGE", LOADING_STAGES),
    }


def check_metrics(metrics: Metrics, job: Job) -> None:
    """Checks a step's metrics against the catalogue, before the ledger adds its costs to them."""
    expected = set(_results(job))
    missing = {name for name in expected - set(metrics) if not _is_a_detail(name, job)}
    unknown = {name for name in set(metrics) - expected if not _is_a_detail(name, job)}
    if isinstance(job.algorithm, OwnConfig):
        # A user's algorithm logs what it likes, but one name that MLflow refuses would block all.
        for name in unknown:
            if not re.fullmatch(r"update/[\w-]{1,100}", name):
                raise RollqError(
                    f"algorithm: '{name}' is no metric name. Write update/ and then letters, "
                    "digits, _ or -."
                )
    elif missing or unknown:
        names = sorted(missing | unknown)
        raise ValueError(f"these metrics are missing, or not in the catalogue: {names}")


def check_stop_rules(job: Job, *, is_environment_known: bool = False) -> None:
    """Refuses a stop rule whose metric the job does not log.

    Which tools and reward an environment has is only known once its code has been loaded.
    """
    if job.episodes and not is_environment_known:
        return
    known = set(catalogue(job)) | _evaluation_names(job)
    has_own_algorithm = isinstance(job.algorithm, OwnConfig)
    for index, rule in enumerate(job.stop):
        if rule.metric in known or _is_a_detail(rule.metric, job):
            continue
        if has_own_algorithm and rule.metric.startswith("update/"):
            continue
        fix = suggest(rule.metric, known)
        raise InputError(f"stop.{index}.metric: this job logs no '{rule.metric}'. {fix}")


def _evaluation_names(job: Job) -> set[str]:
    """Returns the names of the metrics that a job logs at every evaluation."""
    if job.eval is None:
        return set()
    templates = [*EVALUATION, *_for_each(EVALUATION_WITH_REWARDS, "NAME", job.reward_names)]
    templates += EVALUATION_OF_EPISODES if job.episodes else []
    templates += filter(None, [job.algorithm.held_out_metric])
    names = {name for name in templates if "_at_K" not in name}
    names |= {name.replace("_at_K", f"_at_{k}") for name in templates for k in job.eval.ks}
    means = names - {"eval/seconds"}
    for mean in filter(job.has_interval, means):
        names.update(_for_each(PER_INTERVAL, "MEAN", [mean.removeprefix("eval/")]))
    of_each_set = names - {"eval/seconds"}
    return names | {for_set(name, one) for name in of_each_set for one in job.data.eval_names}


def for_set(metric: str, name: str) -> str:
    """Returns what a metric of the whole evaluation is called for one named set."""
    return f"eval_{name}/{metric.removeprefix('eval/')}"


def _is_a_detail(metric: str, job: Job) -> bool:
    """Returns whether a name has the form `reward/NAME/DETAIL_mean`, for a reward of the job."""
    found = re.fullmatch(r"reward/(?P<reward>[^/]+)/[\w-]+_mean", metric)
    return found is not None and found["reward"] in job.reward_names


def _results(job: Job) -> dict[str, str]:
    """Returns the metrics of a job's steps that are not costs, with their meanings."""
    algorithm = job.algorithm
    named_rewards = zip(job.reward_names, job.rewards, strict=True)
    reward_models = [name for name, reward in named_rewards if reward.type == "model"]
    results = {
        **ALWAYS,
        **_for_each(PER_REWARD, "NAME", job.reward_names),
        **_for_each(PER_REWARD_MODEL, "NAME", reward_models),
        **_for_each(PER_SOURCE, "SOURCE", job.data.train_names),
        **algorithm.metrics,
    }
    if job.rewards:
        results.update(WITH_REWARDS)
        results.update(_for_each(PER_SOURCE_WITH_REWARDS, "SOURCE", job.data.train_names))
    if algorithm.samples_responses:
        results.update(WITH_SAMPLER)
    if job.episodes:
        tools = list(map(as_metric_name, job.episodes.tool_names))
        results.update(WITH_EPISODES | (WITH_TOOLS if tools else {}))
        results.update(_for_each(PER_TOOL, "TOOL", tools))
    if job.data.skip_solved is not None:
        results.update(WITH_RESTING)
    if job.needs_reference:
        results.update(WITH_REFERENCE)
    if job.importance_cap:
        results.update(WITH_IMPORTANCE_WEIGHTS)
    return results


def _for_each(templates: Mapping[str, str], slot: str, values: Sequence[str]) -> dict[str, str]:
    """Returns the metrics once for each value, with the value in place of `slot` in the name."""
    return {
        template.replace(slot, value): meaning
        for value in values
        for template, meaning in templates.items()
    }
