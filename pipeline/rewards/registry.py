"""Loads the reward that a job names."""

from typing import assert_never

from rollq.pipeline.data.columns import value_at
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards import rules
from rollq.pipeline.rewards.interface import LoadedReward, Outcome, Rollout, one_by_one
from rollq.pipeline.rewards.prompt_texts import PromptTexts


def load_reward(inputs: Inputs, index: int) -> LoadedReward:
    """Loads one of a job's rewards.

    It imports only what that type needs: math-verify and torch each take seconds.
    """
    job = inputs.job
    reward = job.rewards[index]
    prompts = PromptTexts(inputs)

    def reference_answer(rollout: Rollout) -> object:
        return value_at(rollout["data"], getattr(reward, "answer_column"))  # noqa: B009

    match reward.type:
        case "math":
            from rollq.pipeline.rewards.math_answer import grade

            def score(rollout: Rollout) -> Outcome:
                # The prompt may have begun the reasoning.
                response = prompts.open_tag(rollout["data"]) + rollout["response"]
                return grade(response, reference_answer(rollout))

            return one_by_one(score)
        case "exact":
            return one_by_one(
                lambda rollout: rules.exact(reward, rollout["response"], reference_answer(rollout))
            )
        case "regex":
            return one_by_one(lambda rollout: rules.regex(reward, rollout["response"]))
        case "format":
            return one_by_one(
                lambda rollout: rules.has_format(
                    reward.tags, prompts.open_tag(rollout["data"]), rollout["response"]
                )
            )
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
            from rollq.pipeline.rewards.conventions.loading import load_python_reward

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
        case "code":
            from rollq.pipeline.rewards.code.reward import load_code_reward

            return load_code_reward(inputs, index)
        case "environment":
            raise AssertionError("its scores come with the episodes")
        case _:
            assert_never(reward)
