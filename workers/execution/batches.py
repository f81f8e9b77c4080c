"""Passes batches between units through the ledger. Each stage writes only its own columns."""

import pyarrow as pa

from rollq.schemas.job import Job
from rollq.schemas.rollouts import check_batch, from_ipc, to_ipc
from rollq.workers.ledger.ledger import Ledger
from rollq.workers.plan.planner import inputs_of
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit


class BatchesLost(Exception):
    """The ledger no longer has some of the batches that a unit reads."""

    def __init__(self, batches: list[int]) -> None:
        super().__init__(f"the ledger has lost the batches {batches}")
        self.batches = batches


def read_inputs(ledger: Ledger, state: JobState, unit: Unit, job: Job) -> list[pa.Table]:
    """Returns the batches that a unit reads, each with the columns of all earlier stages."""
    inputs = inputs_of(state, unit)
    # An update reads so many that one fetch of the whole table is quicker.
    entries = dict(state.units) if len(inputs) > 1 else state.units
    batches = []
    lost = []
    for writers in inputs:
        # After a migration, several stages share one output.
        fences = dict.fromkeys(str(entries[writer].output) for writer in writers)
        payloads = [ledger.read_batch(state.id, fence) for fence in fences]
        parts = [from_ipc(payload) for payload in payloads if payload is not None]
        if len(parts) < len(payloads):
            lost.append(writers[0].batch)
            continue
        batch = _joined(parts)
        check_batch(batch, writers[-1].stage, job)
        batches.append(batch)
    if lost:
        raise BatchesLost(lost)
    return batches


def write_output(
    ledger: Ledger, job_id: str, fence: str, batch: pa.Table, given: pa.Table | None
) -> None:
    """Writes those columns of a unit's batch that are not as in the batch that it was `given`."""
    if given is not None:
        unchanged = [name for name in given.column_names if batch[name].equals(given[name])]
        batch = batch.drop_columns(unchanged)
    ledger.write_batch(job_id, fence, to_ipc(batch))


def _joined(parts: list[pa.Table]) -> pa.Table:
    """Puts the stages' columns side by side. A later stage's replaces an earlier one's."""
    fields = {field.name: field for part in parts for field in part.schema}
    columns = {name: part[name] for part in parts for name in part.column_names}
    schema = pa.schema(fields.values(), metadata=parts[-1].schema.metadata)
    return pa.table(list(columns.values()), schema=schema)
