"""A worker's own record of a unit that it has claimed."""

import secrets
import time
from dataclasses import dataclass, field

from rollq.pipeline.system.progress import Progress
from rollq.workers.plan.units import Unit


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
    # Whether it is an update unit, or a logprob unit of the fused plan.
    is_served_as_update: bool = False
    # Only while this is set may the unit be interrupted: never during its commit.
    is_computing: bool = False
    renewed_at: float = field(default_factory=time.monotonic)
    progress: Progress = field(default_factory=Progress)
