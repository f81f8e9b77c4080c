"""A unit that heeds no signal, as inside a C call, in a process of its own."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, time
from types import SimpleNamespace
from rollq.workers.daemon import watchdog
from rollq.workers.ledger.ledger import MemoryLedger
from rollq.workers.execution.claims import Claim
from rollq.workers.plan.state import JobState, Lease, Unit, UnitState

unit, ledger = Unit("generate", 1), MemoryLedger()
state = JobState(id="j", name="j", steps=1, batches_per_step=1, staleness=0, state=sys.argv[1])
if state.is_active:
    state.units[unit.key] = UnitState(ready_at=0, lease=Lease(worker="w", fence="t", expires=0))
ledger.create(state)
watchdog.UNSTICK_SECONDS = 0.1
claim = Claim("j", unit, "t", 0.1, is_computing=sys.argv[2] == "running")
claims = {"claims": [claim], "publishing": None}
runner = SimpleNamespace(
    held_job=None,
    lease_seconds=10,
    **(claims if claim.is_computing else {"claims": [], "publishing": claim})
)
looking = watchdog.Watchdog(ledger, runner)
watchdog.signal.signal(watchdog.signal.SIGALRM, watchdog.signal.SIG_IGN)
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
