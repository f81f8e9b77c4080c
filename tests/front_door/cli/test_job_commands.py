"""`priority`, `rm`, `jobs --sizes` and `logs`."""

import json

import pytest

from rollq import InputError
from rollq.workers.ledger.redis_keys import QUEUED
from rollq.workers.plan import control
from tests.front_door.queues import files_in
from tests.processes.forking import forked_rollq


def test_a_new_priority_moves_a_job_in_the_queue_and_outlasts_redis(queue):
    first = queue.add_copy("first", state="queued", submitted_at=1)
    second = queue.add_copy("second", state="queued", submitted_at=2)
    assert "with priority -5" in forked_rollq("priority", first, "-5").stderr
    assert [job.id for job in queue.ledger.jobs(QUEUED)] == [second, first]
    with pytest.raises(InputError, match="from -100 to 100"):
        queue.client.set_priority(first, 101)
    queue.ledger.delete(first)
    assert queue.client.status(first).priority == -5
    with pytest.raises(InputError, match="is not in the queue"):
        queue.client.set_priority(first, 1)


def test_rm_removes_every_job_that_it_can_and_names_the_others(queue):
    waiting = queue.add_copy("waiting", state="queued")
    other = queue.add_copy("other")
    result = forked_rollq("rm", queue.id, waiting, "typo", other, other)
    assert result.returncode == 2
    assert result.stderr.count("error: ") == 2
    assert "rollq cancel waiting" in result.stderr
    assert "no job 'typo'" in result.stderr
    assert [job.id for job in queue.client.jobs()] == list(queue.stored_ids()) == [waiting]


def test_a_jobs_size_is_that_of_its_files(queue):
    (listed,) = json.loads(forked_rollq("jobs", "--sizes", "--json").stdout)
    assert (listed["id"], listed["bytes"]) == (queue.id, sum(files_in(queue.folder).values()))
    assert forked_rollq("jobs", "--sizes").stdout.endswith("B\n")


def test_logs_show_a_repeated_traceback_once(queue):
    # So long that each event is cut, at a place that depends on its worker's name.
    long_trace = "Traceback:\n  in the_first\n" + "  in deeper\n" * 500
    for worker, trace in [("a", long_trace), ("bb", "Traceback:\n  in other"), ("ccc", long_trace)]:
        queue.ledger.change(queue.id, control.note, f"4.0.reward failed on {worker}: Oops\n{trace}")
    shown = forked_rollq("logs", queue.id).stdout
    assert (shown.count("in the_first"), shown.count("in other")) == (1, 1)
    assert "failed on ccc: Oops (the same traceback as above)" in shown
