"""The `episode/` statistics of a step or an evaluation."""

from collections.abc import Sequence
from statistics import fmean

import pyarrow as pa

from rollq.schemas.episodes import ENDINGS, EpisodeRecord
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.rewards import as_metric_name
from rollq.schemas.token_columns import lengths_of


def records_of(rollouts: pa.Table) -> list[EpisodeRecord]:
    return [EpisodeRecord.model_validate_json(text) for text in rollouts["episode"].to_pylist()]


def episode_metrics(rollouts: pa.Table, job: Job) -> Metrics:
    """Computes the `episode/` metrics, of which a job without episodes has none."""
    if not job.episodes:
        return {}
    records = records_of(rollouts)
    turns = [len(record.turns) for record in records]
    endings = [record.ending for record in records]
    calls = [call for record in records for call in record.calls]
    metrics: Metrics = {
        "turns_mean": fmean(turns),
        "turns_max": max(turns),
        "segments_mean": 1 + fmean(lengths_of(rollouts["later_segments"])),
        "environment_seconds": fmean(map(_environment_seconds, records)),
        "tool_calls": len(calls) / len(records),
    }
    for ending in ENDINGS:
        metrics[f"ended_{ending}_fraction"] = endings.count(ending) / len(records)
    if job.episodes.tool_names:
        metrics["tool_error_fraction"] = _mean([call.failed for call in calls])
    for name in job.episodes.tool_names:
        own = [call for call in calls if call.name == name]
        prefix = f"tool_{as_metric_name(name)}"
        metrics[f"{prefix}/calls"] = len(own) / len(records)
        metrics[f"{prefix}/error_fraction"] = _mean([call.failed for call in own])
        metrics[f"{prefix}/seconds"] = _mean([call.seconds for call in own])
    return {f"episode/{name}": value for name, value in metrics.items()}


def _environment_seconds(record: EpisodeRecord) -> float:
    return record.seconds - sum(turn.seconds for turn in record.turns)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
