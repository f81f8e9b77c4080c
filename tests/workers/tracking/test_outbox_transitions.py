"""The transitions by which workers take turns at logging a job to MLflow."""

import pytest

from rollq.workers.plan import tracking
from rollq.workers.plan.state import JobState, Runtime, Tracking

DEFAULT_LEASE_SECONDS = 20
# Each transition that needs the lease, with its arguments and what it records.
MARKS = [
    (tracking.mark_run_started, ["7", "abc"], {"experiment_id": "7", "run_id": "abc"}),
    (tracking.mark_step_logged, [2], {"step": 2}),
    (tracking.mark_evaluation_logged, [0], {"evaluated_step": 0}),
    (tracking.mark_state_logged, [1], {"changes": 1}),
    (tracking.renew_lease, [], {}),
]


@pytest.fixture
def state():
    """A running job of which MLflow has nothing yet."""
    return JobState(
        id="j",
        name="j",
        steps=3,
        batches_per_step=1,
        staleness=0,
        state="running",
        runtime=Runtime(dtype="float32", engine="transformers"),
        step=2,
        changes=1,
    )


def take(state, now, worker, **options):
    return tracking.take_lease(state, now, worker, DEFAULT_LEASE_SECONDS, **options)


def test_one_worker_has_the_lease_until_it_runs_out_or_is_taken_by_force(state):
    assert take(state, 0, "a")
    assert take(state, 1, "a")
    assert not take(state, DEFAULT_LEASE_SECONDS, "b")
    assert take(state, DEFAULT_LEASE_SECONDS + 1, "b")
    assert take(state, DEFAULT_LEASE_SECONDS + 2, "c", force=True)
    assert state.tracking.lease.worker == "c"


def test_no_lease_is_given_when_there_is_nothing_to_log(state):
    state.tracking = Tracking(step=2, changes=1)
    assert not take(state, 0, "a", force=True)
    assert state.tracking.lease is None


@pytest.mark.parametrize(("transition", "arguments", "recorded"), MARKS)
def test_progress_is_recorded_renews_even_a_lapsed_lease_and_is_safe_to_repeat(
    state, transition, arguments, recorded
):
    take(state, 0, "a")
    for _ in range(2):
        assert transition(state, 100, "a", *arguments)
        assert state.tracking == Tracking(lease=state.tracking.lease, **recorded)
        assert state.tracking.lease.expires == 100 + DEFAULT_LEASE_SECONDS


@pytest.mark.parametrize(
    ("transition", "arguments"),
    [(transition, arguments) for transition, arguments, _ in MARKS]
    + [(tracking.release_lease, ["OSError"])],
)
def test_a_worker_that_lost_the_lease_changes_nothing(state, transition, arguments):
    take(state, 0, "a")
    take(state, DEFAULT_LEASE_SECONDS, "b")
    before = state.model_copy(deep=True)
    assert not transition(state, DEFAULT_LEASE_SECONDS + 1, "a", *arguments)
    assert state == before


def test_an_error_stays_until_a_later_turn_ends_well(state):
    take(state, 0, "a")
    assert tracking.release_lease(state, 1, "a", "OSError")
    assert not tracking.release_lease(state, 1, "a", None)
    assert take(state, 2, "b")
    assert state.tracking.error == "OSError"
    assert tracking.release_lease(state, 3, "b", None)
    assert state.tracking == Tracking()


def test_a_warning_replaces_the_earlier_one_of_its_kind(state):
    for text in ("first", "second", "second"):
        tracking.warn(state, 0, "model_not_logged", text)
    assert state.warnings == {"model_not_logged": "second"}


def test_the_system_metrics_are_logged_once_an_interval_even_by_a_worker_that_is_early(state):
    turns = [tracking.take_usage_turn(state, now, 10) for now in (100, 100, 108, 109.5, 110)]
    assert turns == [100, None, None, 109.5, None]
