"""Where a worker's ranks are."""

from dataclasses import dataclass

from pydantic import BaseModel

from rollq.schemas.errors import InputError
from rollq.schemas.job import Job

# Keys of the rendezvous. The last two are under the id of a group.
CURRENT_GROUP, HEARTBEAT = "group", "heartbeat/{node}"
ERROR, IDLE_SECONDS = "error", "idle"


@dataclass(frozen=True)
class Nodes:
    """`ranks` on each of `count` nodes. This is node `index`, and node 0 listens at `leader`."""

    ranks: int = 1
    count: int = 1
    index: int = 0
    leader: str | None = None

    def __post_init__(self) -> None:
        if self.index >= self.count:
            raise InputError(
                f"--node: with --nodes {self.count}, count from 0 to {self.count - 1}."
            )
        host, _, port = (self.leader or "").rpartition(":")
        if self.count > 1 and not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(
                "--leader: give every node the same HOST:PORT, at which node 0 is to listen."
            )
        if self.count == 1 and self.leader:
            raise InputError("--leader: it is for ranks on several nodes. Set --nodes too.")

    @property
    def size(self) -> int:
        return self.ranks * self.count

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = (self.leader or "127.0.0.1:0").rpartition(":")
        return host.strip("[]"), int(port)


class Assignment(BaseModel):
    """What every node needs to start its ranks of one group."""

    id: str
    job_id: str
    job: Job
    ranks: int
    nodes: int
