"""Takes workers out of their pool without interrupting their work."""

import time

from rollq.schemas.errors import InputError, suggest
from rollq.workers.ledger.roster import Roster
from rollq.workers.plan.adverts import Drain

POLL_SECONDS = 0.5


def drain_workers(roster: Roster, name: str, *, wait: bool) -> list[str]:
    """Drains the worker of this id, or all on the machine of this name, and returns their ids."""
    adverts = roster.adverts()
    workers = [advert.worker for advert in adverts if name in (advert.worker, advert.host)]
    if not workers:
        names = {known for advert in adverts for known in (advert.worker, advert.host)}
        fix = suggest(name, names) if names else "No worker is alive."
        raise InputError(f"there is no worker or machine '{name}'. {fix}")
    for worker in workers:
        roster.tell(worker, Drain())
    while wait and any(advert.worker in workers for advert in roster.adverts()):
        time.sleep(POLL_SECONDS)
    return workers
