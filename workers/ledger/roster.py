"""The workers of a pool, and the notices that are left for them."""

import functools
import secrets

from pydantic import TypeAdapter

from rollq.workers.ledger.redis_keys import (
    ADVERTS,
    MEMBER_LEASES,
    MEMBERS,
    MEMBERS_VERSION,
    notices_of,
)
from rollq.workers.ledger.redis_scripts import Scripts
from rollq.workers.plan.adverts import Advert, Member, Notice

NOTICE_SECONDS = 3600

_NOTICE: TypeAdapter[Notice] = TypeAdapter(Notice)
# When one worker comes or goes, the others are not parsed again.
_parse_member = functools.lru_cache(maxsize=4096)(Member.model_validate_json)


class Roster:
    """The list of a pool's workers, on which each stays for a lease after its last advert."""

    def __init__(self, scripts: Scripts, lease_seconds: float) -> None:
        self._scripts = scripts
        self._lease_seconds = lease_seconds
        # The members as they were last fetched, and the random version that they had then.
        self._known: tuple[bytes | None, list[Member]] = (None, [])

    def advertise(self, advert: Advert) -> list[Notice]:
        """Lists a worker as live, and returns the notices that have come for it."""
        notices = self._scripts.run(
            "advertise",
            worker=advert.worker,
            seconds=self._lease_seconds,
            adverts=ADVERTS,
            advert=advert.model_dump_json(),
            members=MEMBERS,
            member=advert.model_dump_json(include=set(Member.model_fields)),
            leases=MEMBER_LEASES,
            version=MEMBERS_VERSION,
            new_version=secrets.token_hex(8),
            notices=notices_of(advert.worker),
        )
        return [_NOTICE.validate_json(notice) for notice in notices]

    def withdraw(self, worker: str) -> None:
        """Removes a worker, with its notices and its private queue."""
        queue = f"rollq.update.{worker}"
        bindings = [f"_kombu.{kind}.{queue}" for kind in ("binding", "binding_permanent")]
        self._scripts.write(
            [
                ("HDEL", ADVERTS, worker),
                ("HDEL", MEMBERS, worker),
                ("ZREM", MEMBER_LEASES, worker),
                ("SET", MEMBERS_VERSION, secrets.token_hex(8)),
                ("DEL", notices_of(worker), queue, *bindings),
            ]
        )

    def withdraw_lapsed(self) -> None:
        """Removes the workers that have stopped advertising."""
        clock = self._scripts.now().clock
        (lapsed,) = self._scripts.query([("ZRANGEBYSCORE", MEMBER_LEASES, "-inf", clock)])
        for worker in lapsed:
            self.withdraw(worker.decode())

    def tell(self, worker: str, notice: Notice) -> None:
        """Leaves a notice, which the worker gets with its next advert."""
        key = notices_of(worker)
        self._scripts.write(
            [("RPUSH", key, notice.model_dump_json()), ("EXPIRE", key, NOTICE_SECONDS)]
        )

    def members(self) -> list[Member]:
        """Returns the workers in order of name. They are fetched only if one has changed.

        A worker that has died stays until another withdraws it.
        """
        (version,) = self._scripts.query([("GET", MEMBERS_VERSION)])
        known_version, members = self._known
        if version != known_version:
            version, texts = self._scripts.query([("GET", MEMBERS_VERSION), ("HVALS", MEMBERS)])
            members = sorted(map(_parse_member, texts), key=lambda one: one.worker)
            self._known = version, members
        return members

    def adverts(self) -> list[Advert]:
        """Returns the adverts that are less than a lease old, in order of name."""
        (texts,) = self._scripts.query([("HVALS", ADVERTS)])
        now = self._scripts.now().time
        live = []
        for text in texts:
            if text.startswith(b"{"):
                continue  # A worker of format 1 wrote it, and can run no job of this ledger.
            sent_at, lease_seconds, document = text.split(b" ", 2)
            # Redis's clock may have been set back since.
            if abs(now - float(sent_at)) < float(lease_seconds):
                live.append(Advert.model_validate_json(document))
        return sorted(live, key=lambda advert: advert.worker)
