"""The transitions of a job that starts from another job's model, and of that other job."""

from typing import NamedTuple

from rollq.schemas.sections.model import WantedStep
from rollq.workers.plan.control import end, note
from rollq.workers.plan.state import JobState


class Outlook(NamedTuple):
    """How a job stands with the version that it starts from. Exactly one field is set."""

    step: int | None = None
    waiting: str | None = None
    # Why there will never be that version.
    problem: str | None = None


def outlook_for(source: JobState, wanted: WantedStep) -> Outlook:
    """Tells whether a job has the wanted version, is on its way there, or will never have it."""
    if not source.steps:
        return Outlook(problem=f"{source.id} only evaluates. Name the model that it evaluated.")
    if wanted == "best" and not source.eval_every:
        fix = f"Write job:{source.id} for its last step, or give it data.eval."
        return Outlook(problem=f"{source.id} has no evaluation, and so no best step. {fix}")
    if isinstance(wanted, int):
        if wanted in source.kept_steps:
            return Outlook(step=wanted)
        if not source.published_step < wanted <= source.last_step:
            ends = f"ends at step {source.last_step}"
            cause = ends if wanted > source.last_step else f"has not kept step {wanted}"
            return Outlook(problem=f"{source.id} {cause}.{_on_kept_steps(source)}")
    if source.state == "succeeded":
        step = source.best_step if wanted == "best" else source.published_step
        if step is None:
            cause = f"no evaluation of {source.id} has a value of {source.ranking_metric}"
            return Outlook(problem=f"{cause}.{_on_kept_steps(source)}")
        return Outlook(step=step)
    if source.has_ended:
        ending = "failed" if source.state == "failed" else "was cancelled"
        reason = f": {source.error.rstrip('.')}" if source.error else ""
        fix = f"`rollq resume {source.id}` goes on with it.{_on_kept_steps(source)}"
        return Outlook(problem=f"{source.id} {ending}{reason}. {fix}")
    goal = f"reach step {wanted}" if isinstance(wanted, int) else "finish"
    paused = ". It is paused" if source.state == "paused" else ""
    return Outlook(waiting=f"for {source.id}, whose model it starts from, to {goal}{paused}")


def follow(state: JobState, now: float, outlook: Outlook) -> None:
    """Lets a job that waits for another start, go on waiting or fail."""
    origin = state.origin
    if origin is None or not (state.is_active and state.awaits_source):
        return
    origin.waiting = outlook.waiting
    if outlook.problem:
        end(state, now, "failed", f"The model that it starts from is not there: {outlook.problem}")
    elif outlook.step is not None:
        origin.step = outlook.step
        state.parent = f"{origin.job_id}@{outlook.step}"
        state.changes += 1
        note(state, now, f"Starts from {state.parent}.")


def pin(state: JobState, now: float, step: int) -> Outlook:
    """Has a job keep a step's version for another, if it has that or may yet get there."""
    outlook = outlook_for(state, step)
    if not outlook.problem and step not in state.pinned:
        state.pinned.append(step)
    return outlook


def _on_kept_steps(source: JobState) -> str:
    kept = ", ".join(map(str, source.kept_steps))
    return f" job:{source.id}@STEP can start from step {kept}." if kept else ""
