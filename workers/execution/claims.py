"""A worker's hold on a unit, and how one that failed is given up."""

import logging
import secrets
import time
import traceback
from dataclasses import dataclass, field

from rollq.pipeline.system.memory import is_out_of_memory
from rollq.pipeline.training.trainer import NodeAway
from rollq.schemas.errors import RewardFailing, RollqError, describe, printable
from rollq.schemas.redaction import redact
from rollq.workers.faults import NoRoom, Outage, is_disk_full
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.plan import control, transitions
from rollq.workers.plan.state import Unit

logger = logging.getLogger(__name__)

MEMORY_ADVICE = " Smaller micro-batches did not help: use a smaller model or a larger device."
TRACE_LENGTH = 1500


class Interrupted(BaseException):
    """Raised into a unit from a signal handler. No `except Exception` on the way may catch it."""


def new_fence() -> str:
    return secrets.token_hex(8)


@dataclass
class Claim:
    job_id: str
    unit: Unit
    fence: str = field(default_factory=new_fence)
    timeout_seconds: float = float("inf")
    # Only while this is set may the unit be interrupted: never during its commit.
    is_computing: bool = False
    renewed_at: float = field(default_factory=time.monotonic)


def record_failure(ledger: Ledger, claim: Claim, error: Exception, worker: str) -> None:
    job_id, unit, fence = claim.job_id, claim.unit, claim.fence
    if isinstance(error, UnknownJob):
        raise error
    cause = describe(error) + (MEMORY_ADVICE if is_out_of_memory(error) else "")
    # An error of ours explains itself. Others need their trace.
    trace = "" if isinstance(error, RollqError) else redact(traceback.format_exc())
    if isinstance(error, NoRoom) or is_disk_full(error):
        if not isinstance(error, NoRoom):
            cause = f"The disk is full, in the store or on {worker}: {cause}. Free some."
        ledger.drop_batch(job_id, fence)
        ledger.change(job_id, transitions.hand_back, unit, fence)
        ledger.change(job_id, control.pause, f"{cause} Then run `rollq resume {job_id}`.")
        trace = ""
    elif isinstance(error, RewardFailing):
        fix = (
            f"Remove the cause, and `rollq resume {job_id}` scores the step again. A changed "
            "reward needs a new job, which `rollq submit JOB --from` can start from here."
        )
        cause = f"In step {unit.step}, {cause} {fix}"
        ledger.change(job_id, transitions.pause_at, unit, fence, cause)
    elif isinstance(error, Outage | NodeAway):
        ledger.change(job_id, transitions.hand_back, unit, fence, cause)
    else:
        retry = bool(trace)
        ledger.change(job_id, transitions.give_up, unit, fence, cause, retry, trace[-TRACE_LENGTH:])
    level = logging.WARNING if trace else logging.INFO
    logger.log(level, "%s %s failed: %s", job_id, unit.key, printable(trace or cause))
