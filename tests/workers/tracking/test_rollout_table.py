"""The table of a step's rollouts has a limit, and says what it leaves out."""

import json

import pyarrow as pa

from rollq.schemas.job_file import load_job
from rollq.workers.store import rollout_file
from rollq.workers.tracking import rollout_table
from rollq.workers.tracking.rollout_table import count_rollouts, read_shown, write_table
from tests.drivers import train
from tests.tiny import write_job


def test_a_large_step_has_its_first_rollouts_in_the_table_and_no_more_are_read(
    tmp_path, model, monkeypatch
):
    monkeypatch.setattr(rollout_file, "PART_TOKENS", 1)  # Each group of 4 is a part of the file.
    job_file = write_job(tmp_path, model, train={"steps": 1})
    finished = train(job_file)
    job = load_job(job_file)
    (record,) = finished.records
    with monkeypatch.context() as patch:
        patch.setattr(rollout_table, "MAX_TABLE_BYTES", 1)
        first = read_shown(finished.job_store, record, job)
    assert (len(first), count_rollouts(finished.job_store, record)) == (4, 16)

    # JSON has six bytes for each of these characters, so a row has 0.6 MB and eight rows fit.
    shown = read_shown(finished.job_store, record, job)
    responses = pa.array(["é" * 150_000] * 16)
    shown = shown.set_column(shown.schema.get_field_index("response"), "response", responses)
    file = tmp_path / "table.json"
    write_table(shown, job, file, total=8192)
    table = json.loads(file.read_text())
    *rows, last = (dict(zip(table["columns"], row, strict=True)) for row in table["data"])
    assert file.stat().st_size <= 5_000_000
    assert [row["reward"] for row in rows] == [row["reward"] for row in finished.rollouts()[:8]]
    assert "[50,000 characters are left out here." in rows[0]["response"]
    assert last["prompt"].startswith("[8,184 more rollouts are left out here.")
