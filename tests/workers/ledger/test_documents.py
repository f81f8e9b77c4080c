"""A job's state on its way through JSON, in both ledgers."""

import itertools
import math
from typing import get_args

import pytest

from rollq.schemas.job import STAGES
from rollq.schemas.report import Report
from rollq.workers.faults import Corrupt
from rollq.workers.ledger.ledger import parse_state
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import claiming, committing
from rollq.workers.plan.planner import claimed, ready_units
from rollq.workers.plan.records import Manifest, StepRecord
from rollq.workers.plan.units import Kind, Unit, UnitState
from tests.workers.plan.states import run_up_to, started

# In the middle of a step and of an evaluation, in the format of release 0.1.0.
MID_STEP = """{
    "format": 1, "id": "j", "name": "j", "steps": 2, "batches_per_step": 1, "staleness": 0,
    "eval_every": 1, "eval_batches": 1, "state": "running",
    "holder": {"worker": "w", "expires": 10.0, "token": ""},
    "units": {
        "eval0.0.generate": {"ready_at": 0.0, "lease": {"worker": "w", "expires": 9, "token": "b"}},
        "1.0.generate": {"ready_at": 0.0, "output": "a", "report": {}},
        "1.0.reward": {"ready_at": 1.0}
    }
}"""


@pytest.fixture(params=["memory", "redis"])
def ledger(request):
    if request.param == "memory":
        return MemoryLedger()
    return RedisLedger(request.getfixturevalue("redis_url"))


def test_every_unit_is_stored_under_its_key_and_comes_back(ledger):
    state = started()
    fields = itertools.product(STAGES, (0, 3, 120), (0, 11), get_args(Kind))
    units = {Unit(*values): UnitState(ready_at=1) for values in fields}
    assert {"3.0.reward", "eval3.0.update", "checkpoint120.11.update"} < {u.key for u in units}
    state.units.clear()
    state.units.update(units)
    ledger.create(state)
    assert dict(ledger.read("j").units) == units


def test_a_document_that_an_earlier_release_left_in_the_middle_of_a_step_goes_on():
    state = parse_state("j", MID_STEP)
    evaluating = Unit("generate", 0, kind="eval")
    assert ready_units(state) == [evaluating, Unit("reward", 1)]
    assert state.units.outputs() == {"a"}
    assert claimed(state, evaluating, "b")


@pytest.mark.parametrize("key", ["1.0", "1.0.bake", "test1.0.reward", "1.0.reward.x"])
def test_a_key_that_names_no_unit_is_corrupt(key):
    with pytest.raises(Corrupt):
        parse_state("j", MID_STEP.replace("1.0.reward", key))


def test_a_document_that_cannot_be_read_is_corrupt():
    with pytest.raises(Corrupt, match="the ledger's entry for j"):
        parse_state("j", MID_STEP.replace("running", "asleep"))


def spoil_the_document(state, now):
    state.state = "asleep"


def spoil_a_unit(state, now):
    state.units[Unit("generate", 1)].ready_at = math.nan


@pytest.mark.parametrize("spoil", [spoil_the_document, spoil_a_unit])
def test_a_ledger_keeps_a_copy_and_never_writes_what_it_could_not_read_back(ledger, spoil):
    state = started()
    ledger.create(state)
    state.step = 1
    with pytest.raises(ValueError, match="validation error"):
        ledger.change("j", spoil)
    state = ledger.read("j")
    assert (state.step, state.state, state.units[Unit("generate", 1)].ready_at) == (0, "running", 0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_metric_that_is_not_finite_leaves_the_job_readable(ledger, value):
    state = started()
    update = Unit("update", 1)
    run_up_to(state, update)
    claiming.claim(state, 0, update, "w", "u")
    ledger.create(state)
    rollouts = Manifest(folder="u", files={})
    record = StepRecord(step=1, fence="u", rollouts=rollouts, metrics={"logprob/kl": value})
    assert ledger.change("j", committing.commit_step, record, Report(), 1)
    state = ledger.read("j")
    assert state.records[1].metrics["logprob/kl"] is None
    assert state.history["logprob/kl"] == pytest.approx([value], nan_ok=True)
