"""`priority`, `rm`, `jobs` and `logs`."""

import json

import pytest
from typer.testing import CliRunner

from rollq import InputError
from rollq.cli import app, listing, terminal
from rollq.workers.ledger.redis_keys import QUEUED
from rollq.workers.plan import control
from rollq.workers.settings import this_user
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


def test_jobs_are_filtered_alike_in_every_form(queue, monkeypatch):
    monkeypatch.setenv("ROLLQ_USER", "me")
    queue.add_copy("a", submitted_at=1, submitted_by="me", sweep="rates-1", state="failed")
    queue.add_copy("b", submitted_at=2, submitted_by="you", sweep="rates-1", name="b[1]")
    queue.add_copy("c", submitted_at=3, submitted_by="me", sweep="seeds-2", state="paused")
    queue.ledger.delete("a")
    cases = {
        "--mine": ["a", "c"],
        "--mine --last 1": ["c"],
        "--owner you": ["b"],
        "--state failed --state paused": ["a", "c"],
        "--name b[1]": ["b"],
        "--name t* --sweep rat": ["a"],
    }
    for filters, expected in cases.items():
        for form in ([], ["--sizes"]):
            command = ["jobs", *filters.split(), *form]
            lines = CliRunner().invoke(app, command).stdout.splitlines()[1:]
            listed = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
            assert [line.split()[0] for line in lines] == [job["id"] for job in listed] == expected
    mistakes = {
        "Did you mean 'failed'": {"state": "faild"},
        "no sweep 'x'": {"sweep": "x"},
        "Choose one": {"mine": True, "owner": "you"},
        "1 or more": {"last": 0},
    }
    for message, filters in mistakes.items():
        with pytest.raises(InputError, match=message):
            queue.client.jobs(**filters)


def test_jobs_keep_their_first_columns_for_scripts_and_fit_a_terminal(queue, monkeypatch):
    overrides = ["train.learning_rate=1e-5", "data.system_prompt=[red]\x1b[2J", "seed=1"]
    job_id = queue.add_copy("arithmetic-0123abcd", overrides=overrides, error="no room " * 20)
    job = queue.client.status(job_id)
    results = [f"{value:.3f}" for value in (job.metrics["reward/mean"], job.best_value)]
    assert job.best_value == queue.ledger.read(job_id).best[1]
    short = "learning_rate=1e-5 system_prompt=[red]\\x1b[2J seed=1"

    (line,) = (line for line in forked_rollq("jobs").stdout.splitlines() if job_id in line)
    cells = line.split()
    assert cells[:4] + cells[6:9] == [job_id, "succeeded", "3/3", "0", this_user(), *results]
    assert short in line

    for module in (listing, terminal):
        monkeypatch.setattr(module, "terminal_width", lambda: 80)
    shown = CliRunner().invoke(app, ["jobs"]).stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert all(text in shown for text in [*results, f"overrides: {short}"])
    assert shown.count("room") == 20
    queue.add_copy("twin", overrides=[*overrides[:2], "seed=2"], submitted_at=2e9)
    queue.client.remove(queue.id, force=True)
    twins = CliRunner().invoke(app, ["jobs"])
    assert "seed=2" in twins.stdout
    assert "learning_rate" not in twins.stdout
    assert "All have learning_rate=1e-5" in twins.stderr


def test_the_owner_is_the_person_behind_a_shared_account(monkeypatch):
    for name in ("ROLLQ_USER", "JUPYTERHUB_USER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SUDO_USER", "behind-sudo")
    assert this_user() == "behind-sudo"
    monkeypatch.setenv("ROLLQ_USER", " as\nchosen ")
    assert this_user() == "as chosen"


def test_logs_show_a_repeated_traceback_once(queue):
    # So long that each event is cut, at a place that depends on its worker's name.
    long_trace = "Traceback:\n  in the_first\n" + "  in deeper\n" * 500
    for worker, trace in [("a", long_trace), ("bb", "Traceback:\n  in other"), ("ccc", long_trace)]:
        queue.ledger.change(queue.id, control.note, f"4.0.reward failed on {worker}: Oops\n{trace}")
    shown = forked_rollq("logs", queue.id).stdout
    assert (shown.count("in the_first"), shown.count("in other")) == (1, 1)
    assert "failed on ccc: Oops (the same traceback as above)" in shown
