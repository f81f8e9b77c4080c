"""One look at a job in Redis, and the write that follows if nothing has changed since."""

from collections.abc import Sequence
from typing import Any

from rollq.workers.ledger.ledger import parse_state
from rollq.workers.ledger.redis_keys import LISTINGS, OPEN, QUEUED, JobKeys, role_name
from rollq.workers.ledger.redis_scripts import Command, Moment, Scripts, digest_of, pairs_of
from rollq.workers.ledger.redis_units import RedisUnits
from rollq.workers.plan.leases import WITHOUT_EXPIRY, Lease
from rollq.workers.plan.listings import listing_of
from rollq.workers.plan.state import JobState

# More than any time of submission, so that one number orders by priority and then by age.
PRIORITY_WEIGHT = 1e10
OPTIMISER = "optimiser"


class Overtaken(Exception):
    """Another change to the job has got in, so this one must start over."""


class RedisJob:
    """A job as it was at one moment. `known` is a document that need not be fetched again."""

    def __init__(self, scripts: Scripts, job_id: str, known: bytes, *, for_change: bool) -> None:
        self._scripts = scripts
        self._keys = JobKeys(job_id)
        self._for_change = for_change
        time, clock, document, roles = scripts.run(
            "read_job",
            document=self._keys.document,
            roles=self._keys.roles,
            digest=digest_of(known),
            for_change=for_change,
        )
        self.now = Moment(float(time), float(clock))
        # Empty if there is no such job.
        self.document: bytes = known if document is None else document
        self._digest = digest_of(self.document)
        self._role_ends = {
            name: self.now.to_time(float(end)) for name, end in pairs_of(roles).items()
        }
        self._units = RedisUnits(self._keys, self.now, self._query)

    def state(self) -> JobState:
        """Returns the job's state, or raises UnknownJob."""
        return self.adopt(parse_state(self._keys.job_id, self.document))

    def adopt(self, state: JobState) -> JobState:
        """Gives a state this job's leases and units. Units that it brings along are entered.

        That is how a document of format 1 migrates.
        """
        self._units.update(state.units)
        for span in state.spans:
            self._units.add_span(state.step + 1, span)
        state.units = self._units
        for name, lease in _roles(state).items():
            lease.expires = self._role_ends.get(name, lease.expires)
        return state

    def write(self, state: JobState) -> None:
        """Writes what has changed in the state, or raises Overtaken."""
        keys = self._keys
        entries, commands = self._units.changes()
        commands += self._role_commands(state)
        document = state.model_dump_json(context=WITHOUT_EXPIRY)
        if document.encode() != self.document:
            JobState.model_validate_json(document)
            commands += [("SET", keys.document, document), *_index_commands(state)]
        if not commands:
            return
        is_written = self._scripts.run(
            "write_job",
            document=keys.document,
            digest=self._digest,
            units=keys.units,
            entries=entries,
            drops_batches=self._units.is_cleared,
            batch_prefix=keys.batch(""),
            commands=commands,
        )
        if not is_written:
            raise Overtaken
        self.document = document.encode()

    def _query(self, commands: Sequence[Command]) -> list[Any]:
        """Reads about the job's units. A transition must see those that go with its document."""
        if not self._for_change:
            return self._scripts.query(commands)
        replies = self._scripts.run(
            "query", document=self._keys.document, digest=self._digest, commands=commands
        )
        if replies is None:
            raise Overtaken
        return list(replies)

    def _role_commands(self, state: JobState) -> list[Command]:
        roles = _roles(state)
        key = self._keys.roles
        commands: list[Command] = [("ZREM", key, n) for n in self._role_ends if n not in roles]
        for name, lease in roles.items():
            if lease.expires != self._role_ends.get(name):
                commands.append(("ZADD", key, f"{self.now.to_clock(lease.expires):.6f}", name))
        return commands


def _roles(state: JobState) -> dict[str, Lease]:
    """Returns the leases in a job's document, by the names under which their ends are kept."""
    leases = [(OPTIMISER, state.holder), *state.tracking.leases.items()]
    return {role_name(role, lease.worker): lease for role, lease in leases if lease}


def _index_commands(state: JobState) -> list[Command]:
    """Returns the commands that keep a job in or out of each index, and its listing current."""
    score = repr(state.submitted_at - state.priority * PRIORITY_WEIGHT)
    memberships = {QUEUED: state.state == "queued", OPEN: not state.is_at_rest}
    commands: list[Command] = [
        ("ZADD", index, score, state.id) if is_member else ("ZREM", index, state.id)
        for index, is_member in memberships.items()
    ]
    if any(memberships.values()):
        return [*commands, ("HSET", LISTINGS, state.id, listing_of(state).model_dump_json())]
    return [*commands, ("HDEL", LISTINGS, state.id)]
