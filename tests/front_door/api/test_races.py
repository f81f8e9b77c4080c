"""Commands that run at the same time on one job, or that are killed."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import Client, InputError, RollqError
from rollq.api import client as client_module
from rollq.api.lookup import Lookup
from rollq.api.resuming import requeue
from rollq.local import one_job
from rollq.workers.plan import control
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from tests.processes.forking import Forked
from tests.workers.store.killed import submit_until_copied


def test_of_two_resumes_on_one_machine_the_second_is_told_who_has_the_job(queue, monkeypatch):
    monkeypatch.delenv("ROLLQ_REDIS_URL")
    take_overs = []

    def train(lookup, take_over, options):
        take_overs.append(take_over)
        return queue.client.status(queue.id)

    monkeypatch.setattr(one_job, "_train", train)
    for _ in range(2):
        one_job.resume(queue.id, 4)  # Both have found the job stopped.
    with ThreadPoolExecutor(2) as threads:
        errors = [future.exception() for future in list(map(threads.submit, take_overs))]
    (error,) = filter(None, errors)
    assert f"belongs to process {os.getpid()}" in str(error)


def test_a_late_resume_from_another_machine_does_not_undo_the_first(queue):
    queue.ledger.delete(queue.id)
    seen_by_both = Lookup(Settings.from_environment()).find(queue.id)
    queue.client.resume(queue.id, 4)
    queue.ledger.change(queue.id, control.take_optimiser, "w", seen_by_both.state.runtime)
    requeue(seen_by_both, queue.ledger, 5)
    status = queue.client.status(queue.id)
    assert (status.state, status.worker, status.steps) == ("running", "w", 5)


COMMANDS = {
    "resume": lambda client, job_id, out: client.resume(job_id, 4),
    "cancel": lambda client, job_id, out: client.cancel(job_id),
    "pause": lambda client, job_id, out: client.pause(job_id),
    "priority": lambda client, job_id, out: client.set_priority(job_id, 1),
    "logs": lambda client, job_id, out: client.logs(job_id),
    "rollouts": lambda client, job_id, out: client.rollouts(job_id),
    "export": lambda client, job_id, out: client.export(job_id, out),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_whose_job_is_removed_under_it_says_so(queue, tmp_path, monkeypatch, command):
    job_id = queue.add_copy("doomed", state="paused")
    client = Client()
    # The rm is another machine's.
    monkeypatch.setattr(client_module, "one_at_a_time", contextlib.nullcontext)

    def find_and_lose(job_id, **options):
        monkeypatch.delattr(client._lookup, "find")
        found = client._lookup.find(job_id, **options)
        queue.client.remove(job_id)
        return found

    client._lookup.find = find_and_lose
    with pytest.raises(InputError, match=r"doomed was removed|no job 'doomed'"):
        COMMANDS[command](client, job_id, tmp_path / "out")
    assert [job.id for job in queue.client.jobs()] == [queue.id]
    assert queue.stored_ids() == {queue.id}


def test_a_resume_in_the_middle_of_an_rm_leaves_no_job_without_files(queue):
    queue.ledger.delete(queue.id)
    found = Lookup(Settings.from_environment()).find(queue.id)
    queue.job_store.delete("job.json")
    with pytest.raises(InputError, match="was removed"):
        requeue(found, queue.ledger, 4)
    assert Lookup(Settings.from_environment()).state_in_ledger(queue.id) is None


def test_rm_deletes_nothing_while_redis_is_away(queue, tmp_path):
    with pytest.raises(InputError, match="Redis"):
        Client(f"unix://{tmp_path}/none.sock").remove(queue.id)
    assert "job.json" in queue.job_store.names()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_submit_that_is_told_to_stop_leaves_nothing(queue, number):
    assert Forked(dict(os.environ), submit_until_copied, number, queue.job_file).wait() == 130
    assert (queue.stored_ids(), queue.store.names_in("submitting")) == ({queue.id}, [])


def test_a_killed_submit_is_named_and_the_next_submit_clears_it_up(queue, caplog):
    Forked(dict(os.environ), submit_until_copied, signal.SIGKILL, queue.job_file).wait()
    (killed,) = queue.stored_ids() - {queue.id}
    assert [job.id for job in queue.client.jobs()] == [queue.id]
    assert f"The submit of {killed} was killed" in caplog.text
    with pytest.raises(InputError, match="is being submitted or removed, or the command"):
        queue.client.status(killed)
    job_id = queue.client.submit(queue.job_file)
    assert (queue.stored_ids(), queue.store.names_in("submitting")) == ({queue.id, job_id}, [])


def test_a_submit_that_is_removed_under_way_gives_up(queue, monkeypatch):
    write_job = JobStore.write_job

    def write_and_lose(self, gather):
        job = write_job(self, gather)
        queue.client.remove(self.job_id)
        return job

    monkeypatch.setattr(JobStore, "write_job", write_and_lose)
    with pytest.raises(RollqError, match="was removed while it was submitted"):
        queue.client.submit(queue.job_file)
    assert [job.id for job in queue.client.jobs()] == list(queue.stored_ids()) == [queue.id]
