"""Applies a job's stop rules, as a part of the commit of a step, a version or an evaluation."""

from rollq.schemas.metrics import Metrics
from rollq.workers.plan.control import note, pause_for
from rollq.workers.plan.state import JobState


def apply_stop_rules(state: JobState, now: float, metrics: Metrics) -> None:
    """Counts these metrics toward each rule, and stops or pauses the job if a rule fires."""
    for index, streak in list(state.streaks.items()):
        rule = state.stop[index]
        if rule.metric not in metrics or state.step >= state.last_step:
            continue
        value = metrics[rule.metric]
        is_met = value is not None and rule.is_met_by(value)
        state.streaks[index] = streak + 1 if is_met else 0
        if state.streaks[index] < rule.in_a_row:
            continue
        # It fires once, so that the job can be resumed.
        del state.streaks[index]
        cause = f"At step {state.step}, {rule}."
        if rule.action == "pause":
            pause_for(state, now, f"{cause} To go on without this rule: rollq resume {state.id}")
        else:
            note(state, now, f"Stopping: {cause}")
            state.stopped = cause
            state.checkpoint_due = True
