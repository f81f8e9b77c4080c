"""Names the stage that limits a job, with what would help."""

from rollq.schemas.job import STAGES, Stage
from rollq.schemas.metrics import Metrics
from rollq.workers.plan.state import JobState

# A limiting stage that takes less of the step than this leaves much to gain by overlapping stages.
SHARE_WORTH_OVERLAPPING = 0.75


def limiting_stage(state: JobState, metrics: Metrics) -> Stage | None:
    """Returns the stage that kept each of its workers busy for longest in a step."""
    if not metrics:
        return None
    return max(STAGES, key=lambda stage: _seconds_per_worker(state, metrics, stage))


def advice(state: JobState, metrics: Metrics) -> str | None:
    """Says in words which stage limited a step, and what would make the job faster."""
    stage = limiting_stage(state, metrics)
    if stage is None:
        return None
    seconds = _seconds_per_worker(state, metrics, stage)
    step_seconds = metrics["step/seconds"] or 0.0
    workers = int(metrics.get(f"{stage}/workers") or 1)
    batches_at_once = state.batches_per_step * (state.staleness + 1)
    if stage == "update":
        fixes = ["give its worker more --ranks"]
    elif workers < batches_at_once:
        fixes = [f"add a worker that serves {stage}"]
    else:
        fixes = [f"lower generate.prompts_per_batch and add a worker that serves {stage}"]
    if state.staleness == 0 and seconds < SHARE_WORTH_OVERLAPPING * step_seconds:
        # Staleness would cost a fused job its plan, and more batches overlap it as well.
        setting = "more batches a step" if state.plan == "fused" else "train.staleness=1"
        fixes.append(f"let separate workers overlap with {setting}")
    name = "logprob and update" if state.served_as("logprob") == stage == "update" else stage
    each = f"each of {workers} workers" if workers > 1 else "one worker"
    return (
        f"{name}: {seconds:.1f} s on {each}, in a step of {step_seconds:.1f} s. "
        f"To go faster, {', or '.join(fixes)}."
    )


def _seconds_per_worker(state: JobState, metrics: Metrics, stage: Stage) -> float:
    """Returns for how long each worker that serves a stage worked, on whatever it runs for that."""
    own_stages = [other for other in STAGES if state.served_as(other) == stage]
    seconds = sum(metrics[f"{other}/seconds"] or 0.0 for other in own_stages)
    workers = metrics.get(f"{stage}/workers") or 1
    return seconds / workers
