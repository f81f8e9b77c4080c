"""A job's plan of stages: whether its log-probs come from the pass that is trained on."""

from typing import Literal

from rollq.schemas.job import Job, Stage

# Under `fused` the holder runs the logprob stage, whose forward pass is also the update's.
Plan = Literal["fused", "separate"]

WHY_FUSED = "each step is one on-policy update, whose advantages need only their own group"
WHAT_IT_DOES: dict[Plan, str] = {
    "fused": "The update's worker recomputes log-probs in the pass that it trains on, a batch "
    "at a time",
    "separate": "Log-probs are recomputed in a pass of their own, and the update waits for the "
    "whole step",
}


def plan_of(job: Job) -> Plan:
    return "separate" if why_separate(job) else "fused"


def why_separate(job: Job) -> str | None:
    """Returns why the job's log-probs need a pass of their own, or None if they do not."""
    train = job.train
    if train.recompute == "separate":
        return "train.recompute is separate"
    if train.staleness:
        return "train.staleness has an older version sample each step"
    if train.passes > 1:
        return "train.passes makes several updates a step"
    if train.minibatches > 1:
        return "train.minibatches makes several updates a step"
    return job.algorithm.why_separate


def describe_plan(plan: Plan, reason_for_separate: str | None, samples: bool = True) -> str:
    """Says in a sentence what a plan does, and why the job has it."""
    why_fused = WHY_FUSED if samples else "each step is one update"
    reason = why_fused if plan == "fused" else reason_for_separate
    return f"{WHAT_IT_DOES[plan]}, because {reason}."


def served_as(plan: Plan, stage: Stage) -> Stage:
    """Returns the stage that a worker must serve to run a job's units of this stage."""
    return "update" if (plan, stage) == ("fused", "logprob") else stage
