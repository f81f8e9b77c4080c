"""Waits for a job to stop, and meanwhile passes its steps on and shows it in any notebook."""

import time
from collections.abc import Iterator

from rollq.api.following.notebook import in_notebook
from rollq.api.following.steps import OnStep, StepFeed
from rollq.api.lookup import Found, Lookup
from rollq.api.results.linking import link_to
from rollq.api.status import JobStatus

POLL_SECONDS = 0.25


def wait_for(
    lookup: Lookup, job_id: str, timeout: float | None, on_step: OnStep | None
) -> JobStatus:
    """Returns a job's status once it has stopped and freed its worker, or raises TimeoutError."""
    readings = _readings(lookup, job_id, timeout)
    if in_notebook():
        readings = _shown_in_a_panel(lookup, readings)
    feed = StepFeed(on_step)
    for found, status in readings:  # noqa: B007
        feed.advance(found.job_store, found.state)
    return status


def _readings(
    lookup: Lookup, job_id: str, timeout: float | None
) -> Iterator[tuple[Found, JobStatus]]:
    started = time.monotonic()
    while True:
        found = lookup.find(job_id)
        status = found.status()
        yield found, status
        if not status.is_active and not status.worker:
            return
        if timeout is not None and time.monotonic() - started > timeout:
            raise TimeoutError(f"{job_id} is at step {status.step} of {status.steps}.")
        time.sleep(POLL_SECONDS)


def _shown_in_a_panel(
    lookup: Lookup, readings: Iterator[tuple[Found, JobStatus]]
) -> Iterator[tuple[Found, JobStatus]]:
    from rollq.api.following.panel import NotebookPanel

    linked_runs = set()
    with NotebookPanel() as panel:
        for found, status in readings:
            if status.mlflow_run_id not in linked_runs:
                linked_runs.add(status.mlflow_run_id)
                panel.show_link(link_to(lookup, [status.id]))
            panel.show_steps(found.job_store, found.state)
            panel.show(status)
            yield found, status
