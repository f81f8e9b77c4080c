"""Reads what MLflow shows of a step's rollouts, and writes them as its table."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rollq.pipeline.data.columns import text_of
from rollq.pipeline.data.row_texts import ROW_TEXTS, last_user_turn, texts_of
from rollq.pipeline.metrics.statistics import details_of
from rollq.schemas.episodes import EpisodeRecord
from rollq.schemas.errors import valid_text
from rollq.schemas.job import Job
from rollq.schemas.metrics import ROLLOUT_TABLE_COLUMNS
from rollq.schemas.rollouts import details_column, score_column
from rollq.workers.plan.records import Record
from rollq.workers.store.groups import shortened
from rollq.workers.store.job_store import JobStore

# A browser loads a table whole, and a step of 8,192 long rollouts has hundreds of megabytes.
MAX_TABLE_BYTES = 5_000_000
# Of that, what is kept free for the last row, which says what is left out.
NOTICE_BYTES = 1000
# One of TEXTS that is longer loses its middle, and so does a reward's detail.
MAX_TEXT_LENGTH = 100_000
MAX_DETAIL_LENGTH = 10_000
ROLLOUTS_AT_ONCE = 8
# The columns whose text may be long.
TEXTS = ("prompt", "response", *ROW_TEXTS)
OF_EPISODES = ["messages", "episode"]


def read_shown(job_store: JobStore, record: Record, job: Job) -> pa.Table:
    """Reads the table's columns, of little more than the first rollouts that it has room for."""
    details = set(map(details_column, job.reward_names))
    wanted = {*_table_columns(job), *details, *(OF_EPISODES if job.episodes else [])}
    parts = []
    size = 0
    with job_store.open_rollouts(record, in_part=True) as file:
        # The earliest files have no details.
        wanted -= details - set(file.columns)
        if not file.has_row_texts:
            wanted = {*wanted, "data"} - set(ROW_TEXTS)
        for stored in file.parts(sorted(wanted)):
            part = stored if file.has_row_texts else _with_row_texts(stored, job)
            part = _with_own_turns(part) if job.episodes else part
            parts.append(part)
            for name in TEXTS:
                lengths = pc.min_element_wise(pc.binary_length(part[name]), MAX_TEXT_LENGTH)
                size += pc.sum(lengths, min_count=0).as_py()
            if size > MAX_TABLE_BYTES:
                break
    return pa.concat_tables(parts)


def count_rollouts(job_store: JobStore, record: Record) -> int:
    with job_store.open_rollouts(record, in_part=True) as file:
        return len(file.read(["group"]))


def write_table(rollouts: pa.Table, job: Job, file: Path, total: int | None = None) -> None:
    """Writes as many rollouts as fit as a table in JSON, with each reward's score and details.

    `total` is the number of rollouts in the step, if these are only its first.
    """
    columns = _table_columns(job)
    details = {
        f"{reward}: {key}": values
        for reward in job.reward_names
        for key, values in details_of(rollouts, reward).items()
    }
    head = f'{{"columns": {json.dumps([*columns, *details])}, "data": [\n'
    room = MAX_TABLE_BYTES - NOTICE_BYTES - len(head)
    batches = rollouts.select(columns).to_batches(ROLLOUTS_AT_ONCE)
    rows = (row for batch in batches for row in batch.to_pylist())
    lines: list[str] = []
    for index, row in enumerate(rows):
        for name in TEXTS:
            row[name] = shortened(row[name], MAX_TEXT_LENGTH)
        texts = _as_texts([values[index] for values in details.values()])
        line = json.dumps([*row.values(), *texts])
        room -= len(line) + len(",\n")
        if room < 0:
            break
        lines.append(line)
    left_out = (total or len(rollouts)) - len(lines)
    if left_out:
        notice = f"[{left_out:,} more rollouts are left out here. `rollq rollouts` shows them.]"
        cells = {"last_user_turn": notice, "prompt": notice}
        lines.append(json.dumps([cells.get(name, "") for name in [*columns, *details]]))
    file.write_text(head + ",\n".join(lines) + "\n]}\n", encoding="utf-8")


def _with_row_texts(rollouts: pa.Table, job: Job) -> pa.Table:
    """Replaces the rollouts' rows with what a file of an earlier release lacks of them."""
    texts = [texts_of(job, json.loads(row.as_py())) for row in rollouts["data"]]
    for name in ROW_TEXTS:
        rollouts = rollouts.append_column(name, pa.array([one[name] for one in texts], pa.string()))
    return rollouts.drop_columns(["data"])


def _with_own_turns(rollouts: pa.Table) -> pa.Table:
    """Gives each episode its own last user turn in place of its row's, and drops its messages."""
    turns = map(_last_user_turn_of, rollouts.select(OF_EPISODES).to_pylist())
    rest = rollouts.drop_columns([*OF_EPISODES, "last_user_turn"])
    return rest.append_column("last_user_turn", pa.array(map(valid_text, turns), pa.string()))


def _last_user_turn_of(rollout: dict[str, str]) -> str:
    """Returns what the user last said before an episode's last turn, which is its `response`."""
    turns = EpisodeRecord.model_validate_json(rollout["episode"]).turns
    end = turns[-1].message if turns else None
    return last_user_turn(json.loads(rollout["messages"])[:end])


def _table_columns(job: Job) -> list[str]:
    source = ["source"] if job.data.has_names else []
    return [*ROLLOUT_TABLE_COLUMNS, *map(score_column, job.reward_names), *source]


def _as_texts(values: Sequence[object]) -> list[str]:
    """Turns details into text, as MLflow would take an object for a picture to load."""
    return [
        "" if value is None else shortened(text_of(value), MAX_DETAIL_LENGTH) for value in values
    ]
