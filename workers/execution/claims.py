"""A worker's own record of a unit that it has claimed, and what it does when the unit fails."""

import logging
import secrets
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

from rollq.pipeline.system.memory import is_out_of_memory
from rollq.pipeline.training.trainer import NodeAway
from rollq.schemas.errors import RewardFailing, RollqError, ServiceAway, describe, printable
from rollq.schemas.redaction import redact
from rollq.workers.faults import NoRoom, is_disk_full
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.plan import claiming, control
from rollq.workers.plan.units import Unit

logger = logging.getLogger(__name__)

MEMORY_ADVICE = " Smaller micro-batches did not help: use a smaller model or a larger device."
# How many characters from the end of a traceback go into the job's events.
TRACE_LENGTH = 1500


class Interrupted(BaseException):
    """The exception by which a signal handler stops a unit. No `except Exception` may catch it."""


def new_fence() -> str:
    return secrets.token_hex(8)


@dataclass
class Claim:
    """One attempt at a unit, as the threads of its worker see it."""

    job_id: str
    unit: Unit
    fence: str = field(default_factory=new_fence)
    timeout_seconds: float = float("inf")
    # Only while this is set may the unit be interrupted: never during its commit.
    is_computing: bool = False
    renewed_at: float = field(default_factory=time.monotonic)


def record_failure(
    ledger: Ledger,
    claim: Claim,
    error: Exception,
    worker: str,
    is_worker_broken: Callable[[], bool] = lambda: False,
) -> None:
    """Ends the attempt that raised this error, in the way that its cause calls for.

    It must be called while the error is being handled, as it reads the traceback.
    """
    if isinstance(error, UnknownJob):
        raise error
    job_id = claim.job_id
    unit = claim.unit
    cause = describe(error)
    if is_out_of_memory(error):
        cause += MEMORY_ADVICE
    # An error of ours explains itself. Others need their trace.
    is_ours = isinstance(error, RollqError)
    trace = "" if is_ours else redact(traceback.format_exc())
    if isinstance(error, NoRoom):
        _pause_for_room(ledger, claim, cause)
    elif is_disk_full(error):
        cause = f"The disk is full, in the store or on {worker}: {cause}. Free some."
        trace = ""
        _pause_for_room(ledger, claim, cause)
    elif isinstance(error, RewardFailing) and not is_worker_broken():
        fix = (
            f"Remove the cause, and `rollq resume {job_id}` scores the step again. A changed "
            "reward needs a new job, which `rollq submit JOB --from` can start from here."
        )
        cause = f"In step {unit.step}, {cause} {fix}"
        ledger.change(job_id, claiming.pause_at, unit, claim.fence, cause)
    elif isinstance(error, ServiceAway | NodeAway):
        ledger.change(job_id, claiming.hand_back, unit, claim.fence, outage=cause)
    else:
        # Any other error of ours would only recur, unless the fault is this worker's.
        retry = not is_ours or is_worker_broken()
        tail = trace[-TRACE_LENGTH:]
        ledger.change(job_id, claiming.give_up, unit, claim.fence, cause, retry=retry, trace=tail)
    level = logging.WARNING if trace else logging.INFO
    logger.log(level, "%s %s failed: %s", job_id, unit.key, printable(trace or cause))


def _pause_for_room(ledger: Ledger, claim: Claim, cause: str) -> None:
    job_id = claim.job_id
    ledger.drop_batch(job_id, claim.fence)
    ledger.change(job_id, claiming.hand_back, claim.unit, claim.fence)
    ledger.change(job_id, control.pause, f"{cause} Then run `rollq resume {job_id}`.")
