"""A unit that heeds no signal, as inside a C call, in a process of its own."""

import subprocess
import sys

import pytest

PROGRAM = """
import signal, sys, time
from rollq.workers.daemon import watchdog
from rollq.workers.execution.claims import Claim
from rollq.workers.execution.runner import Runner
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.plan.leases import Lease
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit, UnitState

job_state, how = sys.argv[1:]
unit = Unit("generate", 1)
state = JobState(id="j", name="j", steps=1, batches_per_step=1, staleness=0, state=job_state)
if state.is_active:
    state.units[unit] = UnitState(ready_at=0, lease=Lease(worker="w", fence="t", expires=0))
ledger = MemoryLedger()
ledger.create(state)

claim = Claim("j", unit, "t", timeout_seconds=0.1, is_computing=how == "running")
runner = Runner(ledger, None, "w")
if claim.is_computing:
    runner.claims = [claim]
else:
    runner.publishing = claim

watchdog.UNSTICK_SECONDS = 0.1
looking = watchdog.Watchdog(ledger, runner)
signal.signal(signal.SIGALRM, signal.SIG_IGN)
for _ in range(100):
    looking.look()
    time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("state", "how"), [("running", "running"), ("cancelled", "running"), ("running", "publishing")]
)
def test_a_worker_that_cannot_stop_a_hung_unit_exits(state, how):
    command = [sys.executable, "-c", PROGRAM, state, how]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "cannot be stopped" in result.stderr) == (1, True), result.stderr
