"""What each stage of a step cost, merged over its units."""

from rollq.schemas.job import STAGES
from rollq.schemas.metrics import Metrics
from rollq.workers.planner import units_of
from rollq.workers.state import JobState


def cost_metrics(state: JobState, step: int, tokens: int, now: float) -> Metrics:
    metrics: Metrics = {"step/seconds": now - state.progressed_at}
    for stage in STAGES:
        entries = [state.units[unit.key] for unit in units_of(state, step) if unit.stage == stage]
        reports = [entry.report for entry in entries if entry.report]
        seconds = sum(report.seconds for report in reports)
        metrics |= {
            f"{stage}/seconds": seconds,
            f"{stage}/wait_seconds": max(entry.wait_seconds for entry in entries),
            f"{stage}/tokens_per_second": tokens / seconds if seconds else None,
            f"{stage}/peak_memory_mb": max(report.peak_memory_mb for report in reports),
            f"{stage}/retries": sum(entry.retries for entry in entries),
            f"{stage}/oom_splits": sum(report.oom_splits for report in reports),
        }
    return metrics


def evaluation_costs(state: JobState, step: int) -> Metrics:
    reports = [state.units[unit.key].report for unit in units_of(state, step, "eval")]
    return {"eval/seconds": sum(report.seconds for report in reports if report)}
