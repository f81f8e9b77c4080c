"""The names of the ledger's keys in Redis. docs/architecture.md says what each holds."""

from typing import NamedTuple

from rollq.schemas.job import STAGES, Stage
from rollq.workers.plan.units import Unit

# Sorted sets of job ids: all, those that wait, and those that need workers to look at them.
ALL = "rollq:jobs"
QUEUED = "rollq:queued"
OPEN = "rollq:open"
LISTINGS = "rollq:listings"
TURNS = "rollq:turns"

ADVERTS = "rollq:workers"
MEMBERS = "rollq:members"
MEMBER_LEASES = "rollq:members:leases"
MEMBERS_VERSION = "rollq:members:version"


def notices_of(worker: str) -> str:
    return f"rollq:notices:{worker}"


def claim_name(unit: Unit, fence: str) -> str:
    """Names a unit's lease. With the fence in it, a claim that was replaced cannot be renewed."""
    return f"{unit.key} {fence}"


def role_name(role: str, worker: str) -> str:
    """Names a worker's lease on a job's optimiser or outbox."""
    return f"{role} {worker}"


class JobKeys(NamedTuple):
    """The keys of one job."""

    job_id: str

    @property
    def document(self) -> str:
        return f"rollq:job:{self.job_id}"

    @property
    def roles(self) -> str:
        return f"{self.document}:roles"

    @property
    def units(self) -> str:
        return f"{self.document}:units"

    @property
    def claims(self) -> str:
        return f"{self.document}:claims"

    @property
    def picked(self) -> str:
        return f"{self.document}:picked"

    @property
    def spans(self) -> str:
        return f"{self.document}:spans"

    def waiting(self, stage: Stage) -> str:
        return f"{self.document}:waiting:{stage}"

    def unfinished(self, stage: Stage) -> str:
        return f"{self.document}:unfinished:{stage}"

    def batch(self, fence: str) -> str:
        return f"{self.document}:batch:{fence}"

    def of_units(self) -> list[str]:
        """Returns the table of units and its indexes."""
        by_stage = [key for s in STAGES for key in (self.waiting(s), self.unfinished(s))]
        return [self.units, self.claims, self.picked, *by_stage]
