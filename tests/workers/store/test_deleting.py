"""Deleting from the store, and the folders in which large files are staged."""

import errno
import fcntl
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import Client
from rollq.cli.doctor.store import try_store
from rollq.workers.faults import Outage
from rollq.workers.store.node_cache import NodeCache
from rollq.workers.store.scratch import scratch_folder
from rollq.workers.store.store import CannotDelete, Store
from tests.drivers import train, undisturbed
from tests.processes.forking import Forked, forked_rollq
from tests.tiny import write_job
from tests.workers.store import buckets
from tests.workers.store.killed import die_while_staging


@pytest.mark.parametrize(
    ("bucket", "cause"), [(buckets.Silent, "keeps the files"), (buckets.Refusing, "Access Denied")]
)
def test_a_store_that_cannot_delete_trains_on_and_doctor_and_rm_say_so(
    tmp_path, model, caplog, bucket, cause
):
    url = f"{bucket.protocol}://{tmp_path}"
    job = write_job(tmp_path, model)
    finished = train(job, store_url=url)
    assert finished.checksum == undisturbed(job).checksum
    assert caplog.text.count("cannot delete, so the old versions") == 1

    finding = try_store(Store(url))
    assert finding.level == "problem"
    assert cause in finding.text

    client = Client(store=url)
    with pytest.raises(CannotDelete, match=f"was not removed.*{cause}"):
        client.remove(finished.state.id)
    assert [job.state for job in client.jobs()] == ["succeeded"]


def test_a_store_that_is_away_is_not_said_to_refuse():
    with pytest.raises(Outage, match="no route"):
        Store(f"{buckets.Away.protocol}://store").delete("jobs")


def test_several_may_delete_one_folder_at_once(tmp_path):
    for number in range(500):
        (tmp_path / f"job/{number}").mkdir(parents=True)
        (tmp_path / f"job/{number}/file").touch()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Store(str(tmp_path)).delete, ["job"] * 4))
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_a_size_is_that_of_a_file_or_of_all_below_a_folder(tmp_path, scheme):
    store = Store(f"{scheme}://{tmp_path}")
    for path, size in {"a/b/c": 3, "a/d": 40, "ab/e": 500}.items():
        store.write(path, bytes(size))
    assert [store.size(path) for path in ("a", "a/d", "none")] == [43, 40, 0]
    store.delete("a")
    assert (store.size("a"), store.size("ab")) == (0, 500)


def test_a_remote_store_stages_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "there-is-none"))
    store = Store(f"memory://{tmp_path}")
    with store.writing("folder") as written:
        (written / "weights").write_text("1 2 3")
    with store.reading("folder", ["weights"]) as read:
        assert (read / "weights").read_text() == "1 2 3"
    assert tmp_path / "cache" in set(written.parents) & set(read.parents)
    assert not list((tmp_path / "cache").glob("*/*"))


def test_check_stages_in_the_cache_and_names_one_that_cannot_be_used(tmp_path, model, monkeypatch):
    monkeypatch.setenv("ROLLQ_CACHE", str(tmp_path / "cache"))
    code = "def share_of_a(**unused): raise ValueError('cache/rollq-' in __file__)"
    job = write_job(tmp_path, model, code=code)
    assert "ValueError: True" in forked_rollq("check", job).stdout
    monkeypatch.setenv("ROLLQ_CACHE", str(job))
    assert "Not a directory, in ROLLQ_CACHE" in forked_rollq("check", job).stderr


@pytest.mark.parametrize("next_use", [lambda _: scratch_folder(), lambda at: NodeCache(at, "job")])
def test_what_a_killed_process_staged_goes_at_the_next_use_of_the_cache(
    tmp_path, monkeypatch, next_use
):
    monkeypatch.setenv("ROLLQ_CACHE", str(tmp_path))
    with scratch_folder() as live:
        (live / "mine").touch()
        Forked({"ROLLQ_CACHE": str(tmp_path)}, die_while_staging).wait()
        assert list(tmp_path.rglob("weights"))
        with next_use(tmp_path):
            assert not list(tmp_path.rglob("weights"))
        assert (live / "mine").exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_stages_and_loses_no_folder_in_use(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with scratch_folder(tmp_path) as first:
        (first / "mine").touch()
        with scratch_folder(tmp_path):
            assert (first / "mine").exists()
    assert not list(tmp_path.iterdir())


def test_an_export_clears_up_after_a_killed_one(tmp_path, model):
    finished = train(write_job(tmp_path, model), "train.steps=1")
    out = tmp_path / "out"
    Forked({}, die_while_staging, out / ".rollq-export").wait()
    assert list(out.rglob("weights"))
    Client(store=str(tmp_path / "store")).export(finished.state.id, out)
    assert {part.name for part in out.iterdir()} == {
        "model",
        "rollouts",
        "metrics.jsonl",
        "job.yaml",
        "report.html",
    }
