"""Works out what each stage of a step cost, from the reports of its units."""

from rollq.schemas.job import STAGES, Stage
from rollq.schemas.metrics import LOADING_STAGES, Metrics
from rollq.workers.plan.planner import entries_of, reports_of
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Span


def cost_metrics(state: JobState, step: int, tokens: int, now: float) -> Metrics:
    """Returns the time, memory and retries that a step took, by stage."""
    metrics: Metrics = {"step/seconds": now - state.progressed_at}
    of_step = entries_of(state, step)
    spans = state.spans
    for stage in STAGES:
        entries = [entry for unit, entry in of_step.items() if unit.stage == stage]
        reports = [entry.report for entry in entries if entry.report]
        seconds = sum(report.seconds for report in reports)
        metrics |= {
            f"{stage}/workers": _workers_on(state, spans, stage),
            f"{stage}/seconds": seconds,
            f"{stage}/wait_seconds": max(entry.wait_seconds for entry in entries),
            f"{stage}/tokens_per_second": tokens / seconds if seconds else None,
            f"{stage}/peak_memory_mb": max(report.peak_memory_mb for report in reports),
            f"{stage}/retries": sum(entry.retries for entry in entries),
            f"{stage}/oom_splits": sum(report.oom_splits for report in reports),
        }
        if stage in LOADING_STAGES:
            metrics[f"{stage}/load_seconds"] = sum(report.load_seconds for report in reports)
            metrics[f"{stage}/load_bytes"] = sum(report.load_bytes for report in reports)
    return metrics


def evaluation_costs(state: JobState, step: int) -> Metrics:
    """Returns the time that the units of a step's evaluation took in all."""
    return {"eval/seconds": sum(report.seconds for report in reports_of(state, step, "eval"))}


def _workers_on(state: JobState, spans: list[Span], stage: Stage) -> int:
    """Counts the workers that have run the stage since the last step ended, or are running it.

    Any step counts, since with staleness one worker may have this step and another the next.
    """
    if stage == "update":
        return 1
    workers = {span.worker for span in spans if span.unit.stage == stage}
    for unit, entry in state.units.items():
        if unit.stage == stage and entry.lease:
            workers.add(entry.lease.worker)
    return max(1, len(workers))
