"""A lease gives a worker the sole right to something for a time, which it renews while it lives.

The worker that takes a lease says how long it is, and the lease remembers that. So workers need
not agree on the length.
"""

from pydantic import BaseModel, ConfigDict, Field, SerializationInfo, field_serializer

# The length of a lease, unless its worker's settings say otherwise.
DEFAULT_LEASE_SECONDS = 10.0
TICKS_PER_LEASE = 10
LONGEST_TICK_SECONDS = 1.0
# The context in which a ledger serialises leases whose ends it keeps apart, where they are renewed.
WITHOUT_EXPIRY = "without expiry"


class Fenced(BaseModel):
    """A model with a `fence`, which is stored under the name `token`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class Lease(Fenced):
    """A worker's right to run a unit, to hold a job's optimiser, or to log a job to MLflow."""

    worker: str
    expires: float
    # The random id of a unit's claim. Other leases have none.
    fence: str = Field("", alias="token")
    # How long it lasts after each renewal.
    seconds: float = DEFAULT_LEASE_SECONDS
    # Set once it has been seen to run out, so that other workers come to take it.
    has_lapsed: bool = False

    @field_serializer("expires")
    def _store_expiry(self, expires: float, info: SerializationInfo) -> float:
        return 0.0 if info.context == WITHOUT_EXPIRY else expires


def is_free(lease: Lease | None, now: float) -> bool:
    """Returns whether there is no lease, or one that has run out."""
    return lease is None or lease.expires <= now


def tick_seconds(lease_seconds: float) -> float:
    """Returns the time between a worker's rounds of chores, given the length of its leases.

    Whatever must keep pace with leases is counted in these ticks. So a shorter lease makes all of
    it quicker, and a longer one changes only how long a silent worker is waited for.
    """
    return min(lease_seconds / TICKS_PER_LEASE, LONGEST_TICK_SECONDS)
