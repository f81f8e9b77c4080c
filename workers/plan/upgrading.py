"""Turns a job's state of format 1, which had its units and spans in it, into one of format 2."""

from typing import Any

from pydantic import TypeAdapter

from rollq.workers.plan.units import BATCH_STAGES, Kind, Span, Unit, Units, UnitState

_ENTRIES = TypeAdapter(dict[str, UnitState])
_SPANS = TypeAdapter(list[Span])


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of today's state, given those of format 1."""
    units = Units()
    for key, entry in _ENTRIES.validate_python(document.get("units", {})).items():
        entry.strikes = entry.retries
        units[Unit.from_key(key)] = entry
    for unit in list(units):
        _carry_batch_over(units, unit)
    for span in _SPANS.validate_python(document.get("spans", [])):
        units.add_span(document.get("step", 0) + 1, span)
    return document | {
        "format": 2,
        "units": units,
        "samplings": _samplings(units),
        "requires": {stage: ["vllm"] for stage in document.get("vllm_stages", [])},
    }


def _carry_batch_over(units: Units, unit: Unit) -> None:
    """Has the stages before a committed unit share its output, and enters the stage after it.

    In format 1 each output had the columns of the earlier stages too, and theirs were deleted. The
    units are listed in the order of their stages, so the latest output is the one that stays.
    """
    entry = units[unit]
    if not entry.output:
        return
    stages = BATCH_STAGES[unit.kind]
    for stage in stages[: stages.index(unit.stage)]:
        units[unit._replace(stage=stage)].output = entry.output
    following = unit.following(stages)
    if following:
        units.setdefault(following, UnitState(ready_at=entry.ready_at))


def _samplings(units: Units) -> list[dict[str, Any]]:
    """Counts the batches that each step and evaluation has begun."""
    counts: dict[tuple[Kind, int], int] = {}
    for unit in units:
        if unit.stage == "generate":
            counts[unit.kind, unit.step] = counts.get((unit.kind, unit.step), 0) + 1
    return [
        {"kind": kind, "step": step, "batches": batches} for (kind, step), batches in counts.items()
    ]
