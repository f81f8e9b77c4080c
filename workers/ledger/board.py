"""Where workers look for work: the jobs' listings, and the units that wait in their lanes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rollq.schemas.errors import RollqError
from rollq.schemas.job import STAGES, Stage
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_keys import LISTINGS, OPEN, QUEUED, TURNS, JobKeys
from rollq.workers.ledger.redis_scripts import Scripts
from rollq.workers.plan.listings import Listing
from rollq.workers.plan.scheduling import Choice
from rollq.workers.plan.units import Lane, Unit, UnitState

logger = logging.getLogger(__name__)

# How many listings are fetched at first. Each further fetch is twice as long.
FIRST_PAGE = {OPEN: 64, QUEUED: 4}
# How long a picked unit is hidden from other workers, unless it is claimed before.
PICKED_SECONDS = 1.0


class Backlog(NamedTuple):
    """The units of one stage that wait for a worker, and for how long the first in line has."""

    units: int
    oldest_seconds: float


class Board:
    """The jobs and units of a pool, as far as a worker needs them to choose its work."""

    def __init__(self, scripts: Scripts, migrate: Callable[[str], None]) -> None:
        self._scripts = scripts
        self._migrate = migrate
        self._unreadable: set[str] = set()

    def listings(self, index: str) -> Iterator[Listing]:
        """Yields the jobs of OPEN or QUEUED, best first, and fetches only as many as are taken."""
        first = 0
        page = FIRST_PAGE[index]
        while True:
            last = first + page - 1
            job_ids, texts = self._scripts.run(
                "read_listings", index=index, listings=LISTINGS, first=first, last=last
            )
            for job_id, text in zip(job_ids, texts, strict=True):
                listing = Listing.model_validate_json(text) if text else self._list(job_id.decode())
                if listing:
                    yield listing
            if len(job_ids) < page:
                return
            first += page
            page *= 2

    def has_jobs(self, index: str) -> bool:
        (count,) = self._scripts.query([("ZCARD", index)])
        return bool(count)

    def listing(self, job_id: str) -> Listing | None:
        """Returns a job's listing, or None if it is neither open nor queued."""
        (text,) = self._scripts.query([("HGET", LISTINGS, job_id)])
        return Listing.model_validate_json(text) if text else None

    def pick(self, choices: Sequence[Choice]) -> tuple[str, Unit] | None:
        """Returns the first waiting unit of the first choice that has one, with its job's id.

        Workers that ask at the same time get different units. The caller has yet to claim it.
        """
        if not choices:
            return None
        described = []
        for job_id, lanes in choices:
            keys = JobKeys(job_id)
            ranges = [(keys.waiting(stage), str(first), str(last)) for stage, first, last in lanes]
            described.append({"picked": keys.picked, "lanes": ranges})
        reply = self._scripts.run("pick", choices=described, seconds=PICKED_SECONDS)
        if reply is None:
            return None
        position, key = reply
        return choices[position].job_id, Unit.from_key(key.decode())

    def count_waiting(self, job_id: str, lanes: Sequence[Lane]) -> list[int]:
        """Counts the units that wait in each of a job's lanes."""
        keys = JobKeys(job_id)
        return self._scripts.query(
            [("ZCOUNT", keys.waiting(s), low, high) for s, low, high in lanes]
        )

    def count_messages(self, queues: Sequence[str]) -> list[int]:
        """Counts the messages that wait in each of these Celery queues."""
        return self._scripts.query([("LLEN", queue) for queue in queues])

    def take_turn(self, name: str, seconds: float) -> bool:
        """Returns True to one caller in that time, so that more workers make a chore no dearer."""
        return bool(self._scripts.run("take_turn", turns=TURNS, name=name, seconds=seconds))

    def backlog(self) -> dict[Stage, Backlog]:
        """Returns, for each stage, the units of all jobs that wait for a worker that serves it."""
        now = self._scripts.now().time
        backlog = dict.fromkeys(STAGES, Backlog(0, 0.0))
        for job in self.listings(OPEN):
            lanes = [opening.lane for opening in job.openings]
            for lane, count in zip(lanes, self.count_waiting(job.id, lanes), strict=True):
                first = self._first_waiting(job.id, lane) if count else None
                waited = now - max(first.ready_at, job.running_since) if first else 0.0
                stage = job.served_as(lane.stage)
                units, oldest = backlog[stage]
                backlog[stage] = Backlog(units + count, max(oldest, waited))
        return backlog

    def _first_waiting(self, job_id: str, lane: Lane) -> UnitState | None:
        keys = JobKeys(job_id)
        query = self._scripts.query
        waiting = keys.waiting(lane.stage)
        (found,) = query([("ZRANGEBYSCORE", waiting, lane.first, lane.last, "LIMIT", 0, 1)])
        if not found:
            return None
        (text,) = query([("HGET", keys.units, found[0].decode())])
        return UnitState.model_validate_json(text) if text else None

    def _list(self, job_id: str) -> Listing | None:
        """Gives a listing to a job that an earlier release left without one."""
        try:
            self._migrate(job_id)
        except UnknownJob:
            return None
        except RollqError as error:
            if job_id not in self._unreadable:
                logger.warning("%s", error)
            self._unreadable.add(job_id)
        return self.listing(job_id)
