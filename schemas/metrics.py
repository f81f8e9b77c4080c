"""The catalogue of everything that is logged. A step is refused unless it logs exactly this."""

import re
from collections.abc import Mapping, Sequence

from rollq.schemas.errors import InputError, RollqError, suggest
from rollq.schemas.job import STAGES, Job, Stage
from rollq.schemas.sections.algorithms import OwnConfig

# None where a step does not define a value, such as the mean of no scores.
Metrics = dict[str, float | None]

_SUMMARIES = {"mean": "Mean", "std": "Sample std", "min": "Minimum", "max": "Maximum"}

ALWAYS = {
    **{
        f"generate/{part}_len_{summary}": f"{word} of the {part}'s length in tokens, over rollouts."
        for part in ("prompt", "response")
        for summary, word in _SUMMARIES.items()
    },
    "generate/truncated_fraction": "Share of responses that reached `max_new_tokens` unfinished.",
    "generate/prompt_truncated_fraction": "Share of rollouts whose prompt was cut.",
    "reward/mean": "Mean of the weighted sum, over scored rollouts.",
    "reward/std": "Sample std of the same.",
    "reward/group_std": "Mean over groups of the sample std of their rewards.",
    "reward/zero_std_fraction": "Share of groups without two different rewards.",
    "reward/unscored_fraction": "Share of rollouts without a reward.",
    "logprob/entropy": "Entropy of the tempered policy in nats: token mean over all rollouts.",
    "logprob/sampler_gap_mean": "Token mean of abs(`logprobs` - `sampler_logprobs`).",
    "logprob/sampler_gap_max": "Maximum of the same.",
    "update/loss": "The loss: mean over the step's optimiser updates.",
    "update/grad_norm": "The gradient's norm before clipping: mean over the same.",
    "update/learning_rate": "The learning rate of this step.",
    "update/clip_ratio": "Share of the tokens in the loss mask whose gradient clipping removed.",
    "update/clip_ratio_low": "Those with a ratio below 1 - `epsilon_low` and a negative advantage.",
    "update/clip_ratio_high": "Those with a ratio above 1 + `epsilon_high` and a positive one.",
    "update/first_ratio_gap": "Largest abs(ratio - 1) against `logprobs`, in the step's "
    "first optimiser update. At staleness 0 it is rounding error.",
    "update/skipped": "Share of the step's optimiser updates that were not made, because the "
    "loss mask was empty or the loss or gradient was not finite.",
}

PER_REWARD = {
    "reward/NAME/mean": "Mean of one reward's scores, before its weight.",
    "reward/NAME/std": "Sample std of the same.",
    "reward/NAME/failed_fraction": "Share of the rollouts that it was given on which it raised, "
    "crashed, timed out or gave no finite number.",
}

PER_DETAIL = {
    "reward/NAME/DETAIL_mean": "Mean of a number that a reward gave beside its scores.",
}

PER_REWARD_MODEL = {
    "reward/NAME/truncated_fraction": "Share of rollouts that were too long for it to read whole.",
}

WITH_REFERENCE = {
    "logprob/response_kl": "Mean over responses of the sum of `logprobs` - `ref_logprobs`.",
    "logprob/kl": "Token mean of exp(d) - d - 1, where d = `ref_logprobs` - `logprobs`.",
}

WITH_IMPORTANCE_WEIGHTS = {
    "update/importance_weight": "Token mean of the importance weights, after the cap.",
    "update/importance_capped_fraction": "Share of the tokens whose weight was capped.",
}

WITH_WEIGHT_CLIPPING = {
    "update/weight_clip_ratio": "Share of the tokens whose gradient got a clipped ratio as weight.",
}

WITH_LENGTH_PENALTY = {"update/length_penalty": "Mean of what a rollout's reward lost to it."}

WITH_DYNAMIC_SAMPLING = {
    "generate/rounds": "Rounds of prompts that the step sampled.",
    "update/groups": "Groups that were trained on: `prompts_per_step` unless the rounds ran out.",
}

PPO = {
    "update/policy_loss": "Token mean of the policy's part of the loss.",
    "update/value_loss": "Token mean of the value loss, before `value_weight`.",
    "update/value_clip_ratio": "Share of the tokens whose value lost its gradient to clipping.",
    "update/explained_variance": "1 - Var(return - value) / Var(return), before any update.",
    "update/approx_kl": "Token mean of r - 1 - log r, where r is the ratio.",
    "update/beta": "The KL weight of this step.",
}

ONLINE_DPO = {
    "logprob/chosen_entropy": "Token mean of the entropy over the chosen responses.",
    "logprob/rejected_entropy": "The same over the rejected ones.",
    "update/pairs": "Pairs that were trained on.",
    "update/tie_fraction": "Share of groups dropped, for want of two different rewards.",
    "update/margin": "Mean over pairs of `beta` * h, with h as in the loss.",
    "update/accuracy": "Share of pairs with a positive margin.",
}

EVALUATION = {
    "eval/reward_mean": "Mean reward, over scored rollouts.",
    "eval/pass_at_K": "The chance that one of K responses passes: the unbiased estimate, averaged "
    "over the prompts that have K scored ones.",
    "eval/NAME/mean": "Mean of one reward's scores.",
    "eval/unscored_fraction": "Share of rollouts without a reward.",
    "eval/response_len_mean": "Mean length of a response in tokens.",
    "eval/truncated_fraction": "Share of responses that reached `max_new_tokens` unfinished.",
    "eval/seconds": "Time worked, summed over the evaluation's units.",
}

PER_STEP = {"step/seconds": "Wall time since the previous step ended, or since the job started."}

PER_STAGE = {
    "STAGE/seconds": "Time worked, summed over the step's units, with any loading.",
    "STAGE/workers": "The workers that were on its units since the previous step ended.",
    "STAGE/wait_seconds": "The longest that one of its units was ready before a worker took it.",
    "STAGE/tokens_per_second": "The step's response tokens divided by `seconds`.",
    "STAGE/peak_memory_mb": "The most that one of its workers held, in MiB: allocated GPU memory "
    "on a GPU, else resident memory. Not counted: the child processes of vLLM and rewards.",
    "STAGE/retries": "Attempts that raised or lost their worker.",
    "STAGE/oom_splits": "How often a micro-batch was halved for lack of memory.",
}

LOADING_STAGES: tuple[Stage, ...] = ("generate", "logprob")

PER_LOADING_STAGE = {
    "STAGE/load_seconds": "Of `seconds`, those spent on fetching and loading the model.",
    "STAGE/load_bytes": "What its workers read from the store for versions, prefetching included.",
}

PER_VERSION = {
    "update/publish_seconds": "Time taken to write the step's version to the store.",
    "update/publish_bytes": "What that added to the store: a snapshot or a delta.",
}

# The name in MLflow, and the column that it pictures. Of a list, its length is pictured.
HISTOGRAMS = {
    "prompt_length": "prompt_ids",
    "response_length": "response_ids",
    "reward": "reward",
}

# Followed by each reward's score.
ROLLOUT_TABLE_COLUMNS = ("step", "group", "prompt", "response", "reward", "finish_reason")


def catalogue(job: Job) -> dict[str, str]:
    """The metrics that this job logs at every step, with their meanings."""
    costs = _for_each(PER_STAGE, "STAGE", STAGES) | PER_VERSION | PER_STEP
    return _results(job) | costs | _for_each(PER_LOADING_STAGE, "STAGE", LOADING_STAGES)


def check_metrics(metrics: Metrics, job: Job) -> None:
    """Checks a step's metrics before the ledger adds its costs to them."""
    odd = {name for name in set(metrics) ^ set(_results(job)) if not _is_a_detail(name, job)}
    if isinstance(job.algorithm, OwnConfig):
        # It logs what it likes, but one name that MLflow refuses would hold back all the others.
        for name in odd & set(metrics):
            if not re.fullmatch(r"update/[\w-]{1,100}", name):
                raise RollqError(
                    f"algorithm: '{name}' is no metric name. Write update/ and then letters, "
                    "digits, _ or -."
                )
    elif odd:
        raise ValueError(f"these metrics are missing, or not in the catalogue: {sorted(odd)}")


def check_stop_rules(job: Job) -> None:
    known = set(catalogue(job))
    if job.eval:
        by_reward = _for_each(EVALUATION, "NAME", job.reward_names)
        known |= {name.replace("_at_K", f"_at_{k}") for name in by_reward for k in job.eval.ks}
    for index, rule in enumerate(job.stop):
        own = isinstance(job.algorithm, OwnConfig) and rule.metric.startswith("update/")
        if not (own or rule.metric in known or _is_a_detail(rule.metric, job)):
            raise InputError(
                f"stop.{index}.metric: this job logs no '{rule.metric}'. "
                + suggest(rule.metric, known)
            )


def _is_a_detail(metric: str, job: Job) -> bool:
    found = re.fullmatch(r"reward/([^/]+)/[\w-]+_mean", metric)
    return bool(found and found[1] in job.reward_names)


def _results(job: Job) -> dict[str, str]:
    algorithm, rewards = job.algorithm, zip(job.reward_names, job.rewards, strict=True)
    models = [name for name, reward in rewards if reward.type == "model"]
    return {
        **ALWAYS,
        **_for_each(PER_REWARD, "NAME", job.reward_names),
        **_for_each(PER_REWARD_MODEL, "NAME", models),
        **(WITH_REFERENCE if job.needs_reference else {}),
        **(WITH_IMPORTANCE_WEIGHTS if job.importance_cap else {}),
        **(WITH_WEIGHT_CLIPPING if getattr(algorithm, "clipping", None) == "weight" else {}),
        **(WITH_LENGTH_PENALTY if algorithm.overlong_buffer else {}),
        **(WITH_DYNAMIC_SAMPLING if algorithm.sampling_rounds > 1 else {}),
        **{"ppo": PPO, "online_dpo": ONLINE_DPO}.get(algorithm.type, {}),
    }


def _for_each(entries: Mapping[str, str], slot: str, values: Sequence[str]) -> dict[str, str]:
    return {key.replace(slot, value): text for value in values for key, text in entries.items()}
