"""Where a worker's ranks are, and the keys through which its nodes talk."""

from dataclasses import dataclass

from pydantic import BaseModel

from rollq.schemas.errors import InputError
from rollq.schemas.job import Job

# Keys of the rendezvous.
CURRENT_GROUP = "group"
HEARTBEAT = "heartbeat/{node}"
# Keys under the id of a group.
COMMAND = "command/{call}"
RESULT = "result/{call}"
ERROR = "error"
IDLE_SECONDS = "idle"


@dataclass(frozen=True)
class Nodes:
    """The machines of one worker: `count` nodes, with `ranks` ranks on each.

    This one is node `index`, and node 0 listens at `leader`.
    """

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
        if self.count > 1 and not (host and _is_port(port)):
            raise InputError(
                "--leader: give every node the same HOST:PORT, at which node 0 is to listen."
            )
        if self.count == 1 and self.leader:
            raise InputError("--leader: it is for ranks on several nodes. Set --nodes too.")

    @property
    def size(self) -> int:
        """The number of ranks on all nodes together."""
        return self.ranks * self.count

    @property
    def address(self) -> tuple[str, int]:
        """The host and port of the rendezvous. Without a leader, any free port on loopback."""
        host, _, port = (self.leader or "127.0.0.1:0").rpartition(":")
        return host.strip("[]"), int(port)


class Assignment(BaseModel):
    """What every node needs to start its ranks of one group."""

    id: str
    job_id: str
    job: Job
    ranks: int
    nodes: int


def _is_port(text: str) -> bool:
    return text.isdecimal() and 0 < int(text) < 2**16
