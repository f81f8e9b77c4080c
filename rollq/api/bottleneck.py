"""Names the stage that limits a job, with what would help."""

from rollq.schemas.job import STAGES, Stage
from rollq.schemas.metrics import Metrics
from rollq.workers.plan.state import JobState


def limiting_stage(metrics: Metrics) -> Stage | None:
    """The one that kept each of its workers busy for longest in that step."""
    return max(STAGES, key=lambda stage: _seconds_each(metrics, stage)) if metrics else None


def advice(state: JobState, metrics: Metrics) -> str | None:
    if (stage := limiting_stage(metrics)) is None:
        return None
    seconds, step = _seconds_each(metrics, stage), metrics["step/seconds"] or 0.0
    workers = int(metrics.get(f"{stage}/workers") or 1)
    if stage == "update":
        fixes = ["give its worker more --ranks"]
    elif workers < state.batches_per_step * (state.staleness + 1):
        fixes = [f"add a worker that serves {stage}"]
    else:
        fixes = [f"lower generate.prompts_per_batch and add a worker that serves {stage}"]
    if state.staleness == 0 and seconds < 0.75 * step:
        fixes.append("let separate workers overlap with train.staleness=1")
    each = f"each of {workers} workers" if workers > 1 else "one worker"
    fix = ", or ".join(fixes)
    return f"{stage}: {seconds:.1f} s on {each}, in a step of {step:.1f} s. To go faster, {fix}."


def _seconds_each(metrics: Metrics, stage: Stage) -> float:
    return (metrics[f"{stage}/seconds"] or 0.0) / (metrics.get(f"{stage}/workers") or 1)
