"""What a job's webhook is told."""

import logging
import socket

import pytest

import rollq
from rollq.schemas.errors import InputError
from rollq.schemas.job_file import load_job
from rollq.workers.plan import claiming, control
from rollq.workers.plan.listings import listing_of
from rollq.workers.plan.outbox import notices
from rollq.workers.plan.units import Unit
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.tracking.outbox import Outbox
from tests.drivers import submit_inline
from tests.processes.ports import free_port
from tests.processes.scripted_server import scripted_server
from tests.processes.services import wait_until
from tests.tiny import write_job
from tests.workers.plan.states import commit, run_up_to, started

SECRET = "Xq7secretPath"


@pytest.fixture
def hook(monkeypatch, isolated):
    """A webhook that gives the `replies` first, and then takes everything."""
    replies = []
    with scripted_server(lambda body: replies.pop(0) if replies else b"ok") as server:
        monkeypatch.setenv("TEAM_CHAT", f"{server.url}/services/{SECRET}")
        monkeypatch.setenv("ROLLQ_LEASE_SECONDS", "1")
        server.replies = replies
        server.told = lambda field: [request.body[field] for request in server.requests]
        yield server


@pytest.fixture
def job_file(tmp_path, model):
    return write_job(
        tmp_path, model, notify={"url_env": "TEAM_CHAT"}, mute=["truncated", "length_hack"]
    )


class Queued:
    """A job that never starts."""

    def __init__(self, job_file):
        self.ledger, self.store, self.id = submit_inline(job_file)

    def change(self, transition, *arguments):
        """Changes the job, and returns its state once its outbox is empty."""
        self.ledger.change(self.id, transition, *arguments)
        Outbox(self.ledger, self.store, Settings.from_environment(), "w").finish(self.id)
        state = JobStore(self.store, self.id).read_state()
        assert state.is_at_rest
        return state


def test_each_pause_warning_and_ending_is_told_once(hook, job_file):
    job = Queued(job_file)
    job.change(lambda state, now: state.warnings.update(odd="Rewards look odd."))
    for _ in range(2):
        job.change(control.pause)
        job.change(control.set_priority, len(hook.requests))
        job.change(control.resume, 3)
    job.change(control.end, "cancelled")
    assert hook.told("event") == ["warning", "paused", "paused", "cancelled"]
    assert hook.told("message") == ["Rewards look odd.", None, None, None]
    assert len(set(hook.told("id"))) == 4
    assert hook.told("text")[-1] == f"rollq: {job.id} was cancelled, at step 0 of 3."


def test_a_pause_is_told_once_its_holder_has_saved_its_work():
    state = started(tracking={"webhook": {"url_env": "TEAM_CHAT"}})
    update = Unit("update", 1)
    run_up_to(state, update)
    claiming.claim(state, 0, update, "w", "u")
    control.pause(state, 0)
    notices.collect(state, 0)
    assert commit(state, 0, update, "u")
    control.release_optimiser(state, 0, "w")
    notices.collect(state, 0)
    assert [(n.event, n.step) for n in state.tracking.webhook.unsent] == [("paused", 1)]


def test_a_webhook_that_is_away_lets_no_idle_worker_leave_before_mlflow_has_the_job():
    state = started(tracking={"webhook": {"url_env": "TEAM_CHAT", "retries": {"error": "away"}}})
    control.end(state, 0, "cancelled")
    assert not listing_of(state).is_logging_held_up
    state.tracking.changes = state.changes
    assert listing_of(state).is_logging_held_up


def test_an_errors_text_stays_text_in_a_chat(hook, job_file):
    Queued(job_file).change(control.end, "failed", "``` <!channel> & \x1b[2J")
    (text,) = hook.told("text")
    assert text.endswith("\n```\n''' &lt;!channel&gt; &amp; \\x1b[2J\n```")


def test_a_notice_is_sent_again_after_a_503(hook, job_file):
    hook.replies += [(503, b"busy", {}), (429, b"slow down", {})]
    state = Queued(job_file).change(control.end, "cancelled")
    assert hook.told("id") == [f"{state.id}/cancelled/1"] * 3
    assert state.warnings == {}


@pytest.mark.parametrize(
    ("trouble", "requests", "words"),
    [
        (404, 1, "answered 404 (Cannot POST /***/***)"),
        (500, 3, "answered 500"),
        ("no server", 0, "does not answer (ConnectError"),
        ("no URL", 0, "TEAM_CHAT is no http or https URL"),
    ],
)
def test_a_webhook_that_keeps_failing_is_given_up_and_its_url_is_never_shown(
    hook, job_file, monkeypatch, caplog, trouble, requests, words
):
    caplog.set_level(logging.INFO)
    hook.replies += [(trouble, f"Cannot POST /services/{SECRET}".encode(), {})] * 10
    urls = {"no server": f"http://127.0.0.1:{free_port()}/{SECRET}", "no URL": SECRET}
    if trouble in urls:
        monkeypatch.setenv("TEAM_CHAT", urls[trouble])
    state = Queued(job_file).change(control.end, "cancelled")
    assert len(hook.requests) == requests
    assert words in state.warnings["webhook_failed"]
    assert SECRET not in state.model_dump_json() + caplog.text


def test_a_url_in_place_of_its_variable_is_refused_and_not_repeated(job_file):
    with pytest.raises(InputError, match="not the URL itself") as error:
        load_job(job_file, [f"notify.url_env=https://chat.example.com/{SECRET}"])
    assert SECRET not in str(error.value)


def test_run_refuses_a_job_whose_variable_is_not_set(job_file):
    with pytest.raises(InputError, match=r"notify\.url_env: TEAM_CHAT is not set"):
        rollq.run(job_file, inline=True, ui=False)


def test_an_inline_run_is_told_of_while_mlflow_is_away(hook, job_file, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    status = rollq.run(job_file, ["train.steps=1"], inline=True, ui=False)
    assert hook.told("text") == [f"rollq: {status.id} succeeded, at step 1 of 1."]


def test_a_pool_tells_of_a_job_that_cannot_start_and_of_the_next_while_mlflow_hangs(
    hook, job_file, empty_pool, tmp_path
):
    pool = empty_pool
    broken = pool.client.submit(job_file)
    (tmp_path / "store/jobs" / broken / "job.json").write_text("{")
    sound = pool.client.submit(job_file, ["train.steps=1"])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        pool.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        pool.environment["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "1000"
        pool.start()
        wait_until(lambda: len(hook.requests) == 2)
    # Each job's notices are sent by a thread of its own, so either may come first.
    told = {request.body["job"]: request.body for request in hook.requests}
    assert (told[broken]["event"], told[sound]["event"]) == ("failed", "succeeded")
    assert "corrupt" in told[broken]["message"]
    wait_until(lambda: pool.ledger.read(broken).is_at_rest)
