"""The transitions by which workers take turns at a job's outbox."""

import json

import pytest

from rollq.workers.plan.outbox import points, turns, uploads
from rollq.workers.plan.outbox.delays import delays
from rollq.workers.plan.outbox.tracking import Tracking
from rollq.workers.plan.outbox.uploads import Upload
from rollq.workers.plan.state import JobState, Runtime
from rollq.workers.tracking.mlflow_errors import in_own_words

LEASE_SECONDS = 20
PATIENCE = turns.Patience(tries=3, first_wait_seconds=10)


@pytest.fixture
def state():
    """A running job of which MLflow has nothing yet."""
    return JobState(
        id="j",
        name="j",
        steps=9,
        batches_per_step=1,
        staleness=0,
        state="running",
        runtime=Runtime(dtype="float32", engine="transformers"),
        step=5,
        changes=1,
    )


def take(state, now, worker, lane="points"):
    return turns.take_lease(state, now, lane, worker, LEASE_SECONDS)


def mark_step_2(state, now):
    points.mark_step(state, now, 2)


def test_one_worker_has_a_lane_until_its_lease_runs_out_and_another_may_have_the_next(state):
    mark_step_2(state, 0)
    assert take(state, 0, "a")
    assert take(state, 1, "a")
    assert not take(state, LEASE_SECONDS, "b")
    assert take(state, LEASE_SECONDS, "b", "uploads")
    assert take(state, LEASE_SECONDS + 1, "b")


@pytest.mark.parametrize("lane", ["points", "uploads", "notices"])
def test_a_job_that_an_earlier_release_logged_has_nothing_left(state, lane):
    state.tracking = Tracking.model_validate({"step": 5, "changes": 1, "lease": None})
    assert state.is_logged
    assert not take(state, 0, "a", lane)


def test_progress_is_recorded_renews_even_a_lapsed_lease_and_is_safe_to_repeat(state):
    def mark(state, now):
        points.mark_run(state, now, "there", "7", "abc")
        points.mark_step(state, now, 2)
        points.mark_evaluation(state, now, 0)
        points.mark_state(state, now, 1, 0, model=False)

    take(state, 0, "a")
    assert turns.with_lease(state, 100, "points", "a", mark)
    once = state.tracking.model_copy(deep=True)
    assert turns.with_lease(state, 100, "points", "a", mark)
    assert state.tracking == once
    assert (once.run_id, once.step, once.evaluated_step, once.changes) == ("abc", 2, 0, 1)
    assert once.leases["points"].expires == 100 + LEASE_SECONDS


def test_a_worker_that_lost_the_lease_changes_nothing(state):
    take(state, 0, "a")
    take(state, LEASE_SECONDS, "b")
    before = state.tracking.model_copy(deep=True)
    assert not turns.with_lease(state, LEASE_SECONDS + 1, "points", "a", mark_step_2)
    turns.release_lease(state, LEASE_SECONDS + 1, "points", "a")
    assert state.tracking == before


def test_an_upload_to_a_run_that_was_replaced_does_not_count(state):
    points.mark_run(state, 0, "there", "7", "old")
    mark_step_2(state, 0)
    assert take(state, 0, "a", "uploads")
    points.mark_run(state, 1, "there", "7", "new")
    assert not turns.renew_lease(state, 2, "uploads", "a")
    assert (state.tracking.step, state.tracking.backlogs) == (0, {})


@pytest.mark.parametrize("kind", ["evaluation", "report"])
def test_a_file_that_changes_during_its_upload_is_uploaded_again(state, kind):
    points.mark_evaluation(state, 0, 0)
    state.tracking.backlogs = {kind: state.tracking.backlogs[kind]}
    under_way = uploads.next_upload(state, 0)
    points.mark_evaluation(state, 0, 5)
    uploads.mark_uploaded(state, 0, under_way)
    assert kind in upload_all_due(state, 100)


def upload_all_due(state, now):
    kinds = []
    while upload := uploads.next_upload(state, now):
        uploads.mark_uploaded(state, now, upload)
        kinds.append(upload.kind)
    return kinds


def test_a_running_jobs_report_takes_turns_with_its_tables_and_a_stopped_ones_does_not_wait(state):
    uploaded = {}
    for now in range(1, 14):
        points.mark_step(state, now, now)
        uploaded[now] = upload_all_due(state, now)
    assert [now for now, kinds in uploaded.items() if "report" in kinds] == [1, 11]
    assert all("tables" in kinds for kinds in uploaded.values())
    assert not take(state, 14, "a", "uploads")
    state.state = "paused"
    assert take(state, 14, "a", "uploads")
    assert upload_all_due(state, 14) == ["report"]


def test_a_job_that_owes_an_earlier_releases_histograms_gets_a_report_in_their_place(state):
    document = json.loads(state.model_dump_json())
    owed = {"first": 4, "last": 5}
    document["tracking"] = {"step": 5, "changes": 1, "skipped": {"histograms": 2}}
    document["tracking"]["backlogs"] = {"histograms": owed, "tables": owed}
    document["warnings"] = {"histograms_not_logged": "It was too large."}
    state = JobState.parse(json.dumps(document), "a test")
    assert take(state, 0, "a", "points")
    points.mark_state(state, 0, 1, state.tracking.checks_asked, model=False)
    assert upload_all_due(state, 0) == ["report", "card", "tables", "tables"]
    points.mark_state(state, 0, 1, state.tracking.checks_asked, model=False)
    assert (state.is_logged, state.warnings) == (True, {})


def test_failing_uploads_wait_ever_longer_hold_up_no_other_kind_and_are_left_out_in_the_end(state):
    uploads.ask_for_steps(state, "tables", 1, 1000)
    tried = []
    for now in range(100):
        upload = uploads.next_upload(state, now)
        if upload:
            tried.append((now, upload.number))
            uploads.mark_failed(state, now, upload, "Timed out.", PATIENCE)
        if now == 5:
            assert "tried again: Timed out." in delays(state)[0]
            uploads.ask_for(state, "card")
            assert uploads.next_upload(state, now) == Upload("card", 1)
            uploads.mark_uploaded(state, now, Upload("card", 1))
    assert tried == [(0, 1), (10, 1), (30, 1), (31, 2)]
    assert "Timed out." in state.warnings["tables_not_logged"]
    uploads.ask_again(state, 100)
    assert uploads.next_upload(state, 100) == Upload("tables", 1)


def test_no_artifact_is_tried_while_mlflow_is_away(state):
    mark_step_2(state, 0)
    points.mark_error(state, 0, "there", "Connection refused.")
    assert not take(state, 0, "a", "uploads")
    points.mark_error(state, 0, "there", None)
    assert take(state, 0, "a", "uploads")


def test_an_error_keeps_its_words_but_not_the_signature_of_a_url():
    error = OSError("403 for https://s3/a?X-Amz-Signature=abc123&x=1 <Connection at 0x7f3a>\x1b")
    expected = "OSError: 403 for https://s3/a?X-Amz-Signature=***&x=1 <Connection>\\x1b."
    assert in_own_words(error) == expected


def test_the_system_metrics_are_logged_once_an_interval_even_by_a_worker_that_is_early(state):
    taken = [turns.take_usage_turn(state, now, 10) for now in (100, 100, 108, 109.5, 110)]
    assert taken == [100, None, None, 109.5, None]
