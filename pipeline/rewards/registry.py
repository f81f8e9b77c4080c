"""Loads the reward that a job names."""

from typing import assert_never

from rollq.pipeline.data.columns import value_at
from rollq.pipeline.data.conversation import as_text, prompt_of
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards import rules
from rollq.pipeline.rewards.interface import LoadedReward, Rollout, one_by_one


def load_reward(inputs: Inputs, index: int) -> LoadedReward:
    """Loads one of a job's rewards.

    It imports only what that type needs: math-verify and torch each take seconds.
    """
    job = inputs.job
    reward = job.rewards[index]

    def reference_answer(rollout: Rollout) -> object:
        return value_at(rollout["data"], getattr(reward, "answer_column"))  # noqa: B009

    match reward.type:
        case "math":
            from rollq.pipeline.rewards.math_answer import score_answer

            return one_by_one(
                lambda rollout: score_answer(rollout["response"], reference_answer(rollout))
            )
        case "exact":
            return one_by_one(
                lambda rollout: rules.exact(reward, rollout["response"], reference_answer(rollout))
            )
        case "regex":
            return one_by_one(lambda rollout: rules.regex(reward, rollout["response"]))
        case "format":
            return _load_format_reward(inputs, reward.tags)
        case "length":
            longest = job.generate.max_new_tokens
            return one_by_one(
                lambda rollout: rules.length_penalty(reward, longest, len(rollout["response_ids"]))
            )
        case "repetition":
            return one_by_one(
                lambda rollout: rules.repetition_penalty(reward.ngram, rollout["response_ids"])
            )
        case "python":
            from rollq.pipeline.rewards.functions import load_python_reward

            return load_python_reward(inputs, index)
        case "model":
            from rollq.pipeline.rewards.model import load_model_reward

            return load_model_reward(inputs, index)
        case "http":
            from rollq.pipeline.rewards.remote import load_http_reward

            return load_http_reward(reward, job.data)
        case "judge":
            from rollq.pipeline.rewards.remote import load_judge

            return load_judge(reward, job.data)
        case _:
            assert_never(reward)


def _load_format_reward(inputs: Inputs, tags: list[str]) -> LoadedReward:
    template_ending = inputs.read_findings().template_ending

    def score(rollout: Rollout) -> float:
        prompt_ending = template_ending or as_text(prompt_of(inputs.job.data, rollout["data"]))
        return rules.has_format(tags, prompt_ending, rollout["response"])

    return one_by_one(score)
