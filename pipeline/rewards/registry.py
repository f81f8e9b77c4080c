"""Loads the reward that a job names."""

from typing import assert_never

from rollq.pipeline.data.columns import value_at
from rollq.pipeline.data.conversation import as_text, prompt_of
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards import rules
from rollq.pipeline.rewards.functions import load_python_reward
from rollq.pipeline.rewards.interface import LoadedReward, Rollout, one_by_one


def load_reward(inputs: Inputs, index: int) -> LoadedReward:
    """Imports only what this type needs: math-verify and torch each take seconds."""
    job, reward = inputs.job, inputs.job.rewards[index]

    def gold(rollout: Rollout) -> object:
        return value_at(rollout["data"], getattr(reward, "answer_column"))  # noqa: B009

    match reward.type:
        case "math":
            from rollq.pipeline.rewards.math_answer import score_answer

            return one_by_one(lambda r: score_answer(r["response"], gold(r)))
        case "exact":
            return one_by_one(lambda r: rules.exact(reward, r["response"], gold(r)))
        case "regex":
            return one_by_one(lambda r: rules.regex(reward, r["response"]))
        case "format":
            ending = inputs.read_findings().template_ending
            return one_by_one(
                lambda r: rules.has_format(
                    reward.tags, ending or as_text(prompt_of(job.data, r["data"])), r["response"]
                )
            )
        case "length":
            longest = job.generate.max_new_tokens
            return one_by_one(
                lambda r: rules.length_penalty(reward, longest, len(r["response_ids"]))
            )
        case "repetition":
            return one_by_one(lambda r: rules.repetition_penalty(reward.ngram, r["response_ids"]))
        case "python":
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
