import os
import shutil
import signal

import psutil
import pytest

from rollq.api.lookup import Lookup
from rollq.api.pruning import find_waste
from rollq.workers.plan import control
from rollq.workers.plan.state import Event, Owner, Tracking
from rollq.workers.settings import Settings
from rollq.workers.store.scratch import scratch_folder
from rollq.workers.store.submissions import Submission, Submissions
from tests.front_door.queues import files_in, make_older
from tests.processes.forking import Forked, forked_rollq
from tests.processes.services import wait_until
from tests.workers.store.killed import die_while_staging, submit_until_copied

DEAD_CLAIMS = (
    "checkpoints/000003-dead",
    "rollouts/000000-dead",
    "rollouts/000001-dead",
    "rollouts/000002-dead",
    "rollouts/000004-dead",
    "versions/000004-dead",
)


def wasted(ended_days=None):
    return [waste.place for waste in find_waste(Lookup(Settings.from_environment()), ended_days)]


def write_file(folder):
    folder.mkdir(parents=True)
    (folder / "file").write_bytes(bytes(1000))


def old_job(queue, job_id, **fields):
    """Adds a job to which nothing has happened since 1970, and which MLflow has all of."""
    state = queue.job_store.read_state()
    logged = Tracking(step=state.step, evaluated_step=state.evaluated_step, changes=state.changes)
    old = {"events": [Event(time=1, text="Succeeded.")], "tracking": logged}
    return queue.add_copy(job_id, **old | fields)


def test_prune_shows_what_it_would_free_and_then_frees_only_that(queue):
    write_file(queue.home / "logs/up")
    write_file(queue.home / "logs" / queue.id)
    with scratch_folder() as in_use:
        write_file(in_use / "mine")
        make_older(queue.home, days=400)
        write_file(queue.home / "logs/of-another-store-0123abcd")
        needed = files_in(queue.home)
        for folder in DEAD_CLAIMS:
            write_file(queue.folder / folder)
        write_file(queue.home / "logs/gone-0123abcd")
        make_older(queue.home / "logs/gone-0123abcd", days=2)
        Forked(dict(os.environ), die_while_staging).wait()
        everything = files_in(queue.home)

        shown = forked_rollq("prune")
        assert "With --yes, this frees 8.0 kB." in shown.stderr
        assert files_in(queue.home) == everything
        pruned = forked_rollq("prune", "--yes")
        assert (pruned.returncode, pruned.stdout) == (0, shown.stdout)
        assert files_in(queue.home) == needed
    assert "nothing to prune" in forked_rollq("prune").stderr


def test_the_folders_of_a_job_that_may_be_running_are_left_alone(queue, monkeypatch):
    write_file(queue.folder / "versions/000004-maybe")
    assert wasted() == [f"jobs/{queue.id}/versions/000004-maybe"]
    queue.ledger.change(queue.id, control.resume, 4)  # The store has not heard of it.
    assert wasted() == []
    monkeypatch.delenv("ROLLQ_REDIS_URL")
    assert wasted() == []


def test_a_submit_is_a_leftover_only_once_its_process_is_dead(queue):
    submit = Forked(dict(os.environ), submit_until_copied, signal.SIGSTOP, queue.job_file)
    try:
        wait_until(lambda: psutil.Process(submit.pid).status() == psutil.STATUS_STOPPED)
        make_older(queue.home, days=400)
        assert wasted() == []
    finally:
        submit.kill()
        submit.wait()
    (killed,) = queue.stored_ids() - {queue.id}
    assert wasted() == [f"jobs/{killed}"]
    forked_rollq("prune", "--yes")
    assert (queue.stored_ids(), queue.store.names_in("submitting")) == ({queue.id}, [])


def test_a_submit_of_another_machine_keeps_its_files_and_its_parent_for_a_day(queue):
    parent = old_job(queue, "parent")
    far_away = Owner(host="another-machine", pid=1, created=0)
    with Submissions(queue.store).noting("new", Submission(process=far_away, parent_id=parent)):
        shutil.copytree(queue.folder / "inputs", queue.folder.with_name("new") / "inputs")
        make_older(queue.folder.with_name("new"), days=400)  # As a file that was linked may be.
        assert wasted(ended_days=1) == []
        make_older(queue.home, days=2)
        assert wasted() == ["jobs/new"]


def test_files_that_rollq_did_not_write_are_no_waste(queue):
    write_file(queue.folder.with_name("notes"))
    write_file(queue.home / "logs/notes")
    queue.folder.with_name("train.yaml").write_text("mine")
    make_older(queue.home, days=400)
    assert wasted() == []


@pytest.mark.parametrize("damage", [os.remove, lambda file: file.write_text("{")])
def test_a_job_whose_state_is_damaged_is_no_leftover(queue, damage):
    queue.ledger.delete(queue.id)
    damage(queue.folder / "state.json")
    make_older(queue.home, days=400)
    assert wasted(ended_days=0) == []


def test_old_jobs_go_on_request_if_they_have_ended_and_are_logged(queue):
    old_job(queue, "old")
    kept = {
        queue.id,
        old_job(queue, "paused", state="paused"),
        old_job(queue, "queued", state="queued"),
        old_job(queue, "unlogged", tracking=Tracking()),
        old_job(queue, "recent", events=queue.job_store.read_state().events),
    }
    assert wasted() == []
    assert forked_rollq("prune", "--ended-days-ago", "nan", "--yes").returncode == 2
    pruned = forked_rollq("prune", "--ended-days-ago", "30", "--yes")
    assert "old job" in pruned.stdout
    assert "unlogged is kept, as MLflow" in pruned.stderr
    assert {job.id for job in queue.client.jobs()} == queue.stored_ids() == kept
