"""Takes a step's or a batch's rollouts from the worker to its ranks, and what they add back.

Both go through Arrow files in a folder on the worker's node, whose ranks share one mapped copy.
"""

from pathlib import Path

import pyarrow as pa
import torch.distributed as dist

from rollq.pipeline.training.ranks.collectives import from_rank, ranks_where
from rollq.schemas.job import Job, Stage
from rollq.schemas.rollouts import added_by, with_columns

STEP_FILE = "step.arrow"
OUTCOME_FILE = "outcome.arrow"


def write_step(rollouts: pa.Table, folder: Path) -> None:
    _write(rollouts, folder / STEP_FILE)


def read_step(folder: Path) -> pa.Table:
    """Returns the step on every rank. The first sends it to those on nodes without the file."""
    file = folder / STEP_FILE
    has_file = dist.get_rank() == 0 or file.exists()
    content = pa.memory_map(str(file)).read_buffer() if has_file else b""
    if ranks_where(not has_file):
        sent = from_rank(0, content)
        content = content if has_file else pa.py_buffer(sent)
    return pa.ipc.open_stream(content).read_all()


def write_outcome(rollouts: pa.Table, stage: Stage, job: Job, folder: Path) -> None:
    """Writes the columns that a stage has added or changed."""
    added = [field.name for field in added_by(stage, job)]
    _write(rollouts.select(["loss_mask", *added]), folder / OUTCOME_FILE)


def with_outcome(rollouts: pa.Table, stage: Stage, job: Job, folder: Path) -> pa.Table:
    """Returns the rollouts as they leave a stage."""
    with pa.OSFile(str(folder / OUTCOME_FILE)) as file:
        outcome = pa.ipc.open_stream(file).read_all()
    columns = {name: outcome[name] for name in outcome.column_names}
    return with_columns(rollouts, stage, job, columns)


def _write(table: pa.Table, file: Path) -> None:
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
