"""A data row is stored once, and rollouts refer to it. Readers fetch only what they ask for."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollq.cli.rollouts import read_groups
from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.system.child import Child
from rollq.pipeline.system.messages import pack
from rollq.schemas.errors import RollqError
from rollq.schemas.rollouts import exported_schema, from_ipc, to_ipc
from rollq.workers.faults import Corrupt, Outage
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.export import export_job
from rollq.workers.store import rollout_file
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.rollout_table import read_shown, write_table
from tests.drivers import drive, submit_inline
from tests.tiny import python_reward, write_job

STORED = Path(__file__).parents[1] / "stored"
WIDTH = 200_000
# Every third prompt is too long, and is dropped.
ROWS = [
    {"prompt": "bcd"[n % 3] * (9 if n % 3 == 0 else 1 + n // 3), "n": n, "wide": ["é" * WIDTH]}
    for n in range(12)
]
# It empties its row, which no other rollout may notice.
REWARD = """
def row_number(n, wide, completion_ids, **unused):
    assert all(type(token) is int for ids in completion_ids for token in ids)
    return [number + len(texts.pop()) / 1e6 for number, texts in zip(n, wide)]
"""


class Wide:
    """A finished job on wide rows, with all that went through its ledger and its reward's pipe."""

    def __init__(self, folder, model):
        data = {"eval_split": 2, "max_prompt_tokens": 6, "overlong_prompts": "drop"}
        rewards = [python_reward("row_number")]
        job = write_job(folder, model, ROWS, REWARD, data=data, rewards=rewards, train={"steps": 1})
        self.batches = []
        self.sent_bytes = 0
        write_batch = MemoryLedger.write_batch
        call = Child.call

        def keep_batch(ledger, job_id, fence, payload):
            self.batches.append(payload)
            write_batch(ledger, job_id, fence, payload)

        def count_call(child, method, *timeout, **arguments):
            self.sent_bytes += len(pack(arguments))
            return call(child, method, *timeout, **arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MemoryLedger, "write_batch", keep_batch)
            patch.setattr(Child, "call", count_call)
            patch.setattr(rollout_file, "PART_TOKENS", 1)
            self.finished = drive(*submit_inline(job))
        self.store = folder / "store"
        self.state = self.finished.state
        self.job = self.finished.job_store.read_job(self.state)
        (self.record,) = self.finished.records


_WIDE = []


@pytest.fixture
def wide(tmp_path_factory, model):
    """It is made within a test, whose children are forked, and then shared."""
    if not _WIDE:
        _WIDE.append(Wide(tmp_path_factory.mktemp("wide"), model))
    return _WIDE[0]


@pytest.fixture
def remote(wide, tmp_path):
    """A copy of that job behind a URL, and a list of the bytes that have been fetched from it."""
    store = Store(f"memory://{tmp_path}")
    store.upload(wide.store / "jobs", "jobs")
    fetched = []
    read = store.read
    store.read = lambda *place: fetched.append(read(*place)) or fetched[-1]
    store.download = None
    yield JobStore(store, wide.state.id), fetched
    store.delete("jobs")


def test_no_row_travels_through_the_ledger_the_rewards_pipe_or_the_stored_rollouts(wide):
    assert len(wide.batches) >= 3
    for payload in wide.batches:
        assert not {"data", "prompt"} & set(pa.ipc.open_stream(payload).schema.names)
    assert sum(map(len, wide.batches)) + wide.sent_bytes < WIDTH
    (file,) = wide.store.glob(f"jobs/*/{wide.record.rollouts.folder}/*")
    assert pq.read_table(file).nbytes < WIDTH


def test_each_rollout_gets_its_own_row_though_some_are_held_out_or_dropped(wide, tmp_path):
    job_store = wide.finished.job_store
    export_job(job_store, wide.state, tmp_path)
    trained = pq.read_table(tmp_path / "rollouts")
    held_out = pq.read_table(tmp_path / "eval/step-000001.parquet")
    assert trained.schema.equals(exported_schema(wide.job))
    assert trained.equals(job_store.read_rollouts(wide.record))
    assert (len(trained), len(held_out) > 0) == (16, True)
    assert not set(trained["row"].to_pylist()) & set(held_out["row"].to_pylist())
    for rollout in trained.to_pylist() + held_out.to_pylist():
        row = ROWS[rollout["row"]]
        assert rollout["data"] == json.dumps(row, ensure_ascii=False)
        assert (rollout["prompt"], rollout["reward"]) == (row["prompt"], row["n"] + WIDTH / 1e6)


def test_one_group_is_read_from_a_remote_store_without_the_others(wide, remote):
    job_store, fetched = remote
    rollouts = wide.finished.rollouts()
    best = max(rollouts, key=lambda rollout: rollout["reward"])["group"]
    with job_store.open_rollouts(wide.record, in_part=True) as file:
        row_groups = []
        read = file._row_group
        file._row_group = lambda index, names: (
            row_groups.append((index, names)) or read(index, names)
        )
        (shown,), total = read_groups(file, "best", 1, every_column=False)
        assert max(map(len, fetched)) < WIDTH
        (whole,), _ = read_groups(file, "best", 1, every_column=True)
    assert whole == [rollout for rollout in rollouts if rollout["group"] == best]
    assert [row["response_length"] for row in shown] == [len(r["response_ids"]) for r in whole]
    assert total == 4
    assert [index for index, names in row_groups if "response" in names] == [best, best]
    assert [index for index, names in row_groups if "logprobs" in names] == [best]
    assert sum(len(part) > WIDTH for part in fetched) == 1


def test_mlflows_table_reads_no_row_and_no_token_and_says_where_it_cuts(wide, remote, tmp_path):
    job_store, fetched = remote
    shown = read_shown(job_store, wide.record, wide.job)
    assert max(map(len, fetched)) < WIDTH
    assert not any(pa.types.is_list(field.type) for field in shown.schema)
    prompts = pa.array(["c" * 100_000] + ["b" * 100_007] * 15)
    shown = shown.set_column(shown.schema.get_field_index("prompt"), "prompt", prompts)
    write_table(shown, wide.job, tmp_path / "table.json")
    table = json.loads((tmp_path / "table.json").read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["response"] for row in rows] == [r["response"] for r in wide.finished.rollouts()]
    assert rows[0]["prompt"] == "c" * 100_000
    assert "[7 characters are left out here." in rows[1]["prompt"]


def test_a_store_that_goes_away_in_a_partial_read_is_an_outage(wide, remote, monkeypatch):
    job_store, _ = remote

    def refuse(*unused, **also_unused):
        raise ConnectionError

    with job_store.open_rollouts(wide.record, in_part=True) as file:
        monkeypatch.setattr(job_store._store._fs, "cat_file", refuse)
        with pytest.raises(Outage, match="the store cannot be used"):
            file.read()


@pytest.mark.parametrize("damage", ["page", "footer", "row", "no rollouts", "no rows"])
def test_a_partial_read_names_the_file_that_is_damaged(wide, tmp_path, damage):
    shutil.copytree(wide.store, tmp_path / "store")
    root = tmp_path / "store/jobs" / wide.state.id
    in_rows = damage in ("row", "no rows")
    rollouts = root / wide.record.rollouts.folder / "rollouts.parquet"
    file = root / "inputs/data/train.arrow" if in_rows else rollouts
    content = bytearray(file.read_bytes())
    if damage == "page":
        last = pq.read_metadata(file).row_group(0).column(0)
        content[last.data_page_offset + last.total_compressed_size - 1] ^= 1
    elif damage == "footer":
        del content[-1]
    else:
        content = content.replace("éé".encode(), "èé".encode())
    file.write_bytes(content)
    if damage.startswith("no "):
        file.unlink()
    job_store = JobStore(Store(str(tmp_path / "store")), wide.state.id)
    with (
        pytest.raises(Corrupt, match=f"{file.name} in the store is (corrupt|missing)"),
        job_store.open_rollouts(wide.record, in_part=True) as opened,
    ):
        opened.read()


def test_a_row_that_the_job_lacks_is_refused(wide):
    job_store = wide.finished.job_store
    batch = job_store.read_batch(wide.record)
    dropped = batch.set_column(batch.schema.get_field_index("row"), "row", pa.array([3] * 16))
    with job_store.inputs(wide.state) as inputs, pytest.raises(RollqError, match="to row 3"):
        next(JobRows(inputs).by_group(dropped))


@pytest.mark.parametrize("fixture", ["format-1", "deltas-1", "rollouts-2"])
def test_rollouts_of_every_stored_format_are_read_whole_and_in_part(fixture):
    (root,) = (STORED / fixture / "jobs").iterdir()
    job_store = JobStore(Store(str(STORED / fixture)), root.name)
    record = job_store.read_archived(1)
    stored = root / record.rollouts.folder / "rollouts.parquet"
    expected = pq.read_table(next((STORED / fixture).glob("expected.parquet"), stored))
    assert job_store.read_rollouts(record).equals(expected)
    with job_store.open_rollouts(record, in_part=True) as file:
        second = [row for row in expected.to_pylist() if row["group"] == 1]
        assert file.read(groups=[1]).to_pylist() == second
        lengths = file.read(["response_length"], [1])["response_length"].to_pylist()
    assert lengths == [len(row["response_ids"]) for row in second]
    # The first release's batches had the columns of its files.
    assert from_ipc(to_ipc(expected)).equals(job_store.read_batch(record), check_metadata=True)
