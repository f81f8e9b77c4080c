"""`rollq ui`: prints the link to a job's charts, and serves them if they are on this machine."""

import contextlib
import time

from rollq.api.lookup import Lookup
from rollq.api.results.linking import link_to
from rollq.api.results.listing import latest_jobs, named_jobs
from rollq.local.console import results, say
from rollq.local.stack import Stack
from rollq.schemas.errors import InputError
from rollq.workers.faults import Outage
from rollq.workers.settings import Settings


def serve_ui(job_id: str | None, port: int | None) -> None:
    """Links to the user's own MLflow server, or else runs the local one until Ctrl-C.

    The link is to a job or a sweep, and by default to the jobs that `rollq compare` shows.
    """
    settings = Settings.from_environment()
    lookup = Lookup(settings)
    job_ids = named_jobs(lookup, [job_id]) if job_id else _latest_if_known(lookup)
    if settings.tracking_page:
        _show_link(lookup, job_ids, settings.tracking_page.rstrip("/"))
        return
    if settings.tracking_uri:
        raise InputError(
            "MLFLOW_TRACKING_URI names a store that is not rollq's own. Serve it with "
            "`mlflow server --backend-store-uri`, or unset the variable."
        )
    with Stack(settings) as stack, contextlib.suppress(KeyboardInterrupt):
        base_url = stack.start_ui(port)
        say("Starting MLflow. Ctrl-C stops it.")
        while not stack.ui_is_up():
            time.sleep(0.2)
        _show_link(lookup, job_ids, base_url)
        while True:
            time.sleep(1)
            stack.ui_is_up()  # Raises if the server has stopped.


def _latest_if_known(lookup: Lookup) -> list[str]:
    """Returns the ids of the latest jobs, or none if Redis or the store is away."""
    try:
        return latest_jobs(lookup)
    except Outage:
        return []


def _show_link(lookup: Lookup, job_ids: list[str], base_url: str) -> None:
    say(link_to(lookup, job_ids, base_url) or base_url, console=results)
