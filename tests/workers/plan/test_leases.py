"""The length of a lease: its setting, and workers that disagree on it."""

import itertools

import pytest

from rollq.schemas.errors import InputError
from rollq.workers.plan import claiming, control
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS, Lease, tick_seconds
from rollq.workers.plan.units import Unit
from rollq.workers.settings import Settings
from tests.workers.plan.states import RUNTIME, started

GENERATE = Unit("generate", 1)
LENGTHS = [1, 3, 10, 60]


@pytest.mark.parametrize(("text", "seconds"), [("", DEFAULT_LEASE_SECONDS), ("1", 1), ("2.5", 2.5)])
def test_the_length_comes_from_the_environment(monkeypatch, text, seconds):
    monkeypatch.setenv("ROLLQ_LEASE_SECONDS", text)
    assert Settings.from_environment().lease_seconds == seconds


@pytest.mark.parametrize("text", ["0.5", "0", "-3", "nan", "inf", "10s"])
def test_a_length_that_cannot_work_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv("ROLLQ_LEASE_SECONDS", text)
    with pytest.raises(InputError, match=f"ROLLQ_LEASE_SECONDS: '{text}' is not .* at least 1"):
        Settings.from_environment()


def test_a_tick_is_a_tenth_of_a_lease_and_at_most_a_second():
    assert [tick_seconds(seconds) for seconds in LENGTHS] == [0.1, 0.3, 1, 1]


def test_a_stored_lease_without_a_length_has_the_default_one():
    lease = Lease.model_validate_json('{"worker": "w", "expires": 5, "token": "a"}')
    assert (lease.fence, lease.seconds) == ("a", 10)


@pytest.mark.parametrize(("own", "other"), list(itertools.product(LENGTHS, repeat=2)))
def test_a_lease_lasts_as_long_as_its_own_worker_said(own, other):
    state = started(lease_seconds=own)
    assert claiming.claim(state, 0, GENERATE, "w", "first", own)
    assert claiming.renew(state, 0.5, GENERATE, "first")
    assert control.keep_optimiser(state, 0.5, "w")
    for now, is_over in [(own + 0.4, False), (own + 0.5, True)]:
        assert claiming.claim(state, now, GENERATE, "v", "second", other) == is_over
        assert control.take_optimiser(state, now, "v", RUNTIME, other) == is_over
