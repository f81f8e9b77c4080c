"""`rollq ui`: prints the link to a job's charts, and serves them if they are on this machine."""

import contextlib
import time

from rollq.api.client import Client
from rollq.api.status import JobStatus
from rollq.local.console import results, say
from rollq.local.stack import Stack
from rollq.schemas.errors import InputError
from rollq.workers.settings import Settings
from rollq.workers.tracking.links import experiments_link, run_link


def serve_ui(job_id: str | None, port: int | None) -> None:
    """Links to the user's own MLflow server, or else runs the local one until Ctrl-C."""
    settings = Settings.from_environment()
    status = Client().status(job_id) if job_id else None
    if settings.tracking_page:
        _show_link(settings.tracking_page.rstrip("/"), status)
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
        _show_link(base_url, status)
        while True:
            time.sleep(1)
            stack.ui_is_up()  # Raises if the server has stopped.


def _show_link(base_url: str, status: JobStatus | None) -> None:
    """Prints the link to the job's run, or to all experiments if there is no run."""
    if status and status.mlflow_experiment_id and status.mlflow_run_id:
        link = run_link(base_url, status.mlflow_experiment_id, status.mlflow_run_id)
    else:
        link = experiments_link(base_url)
    say(link, console=results)
