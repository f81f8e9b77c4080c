"""`rollq ui`: the way to a job's charts."""

import contextlib
import time

from rollq.api.client import Client
from rollq.local.console import results, say
from rollq.local.stack import Stack
from rollq.schemas.errors import InputError
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import run_link


def serve_ui(job_id: str | None, port: int | None) -> None:
    settings = Settings.from_environment()
    status = Client().status(job_id) if job_id else None

    def show_link(base_url: str) -> None:
        if status and status.mlflow_experiment_id and status.mlflow_run_id:
            say(
                run_link(base_url, status.mlflow_experiment_id, status.mlflow_run_id),
                console=results,
            )
        else:
            say(f"{base_url}/#/experiments?workflowType=machine_learning", console=results)

    if settings.tracking_page:
        show_link(settings.tracking_page.rstrip("/"))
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
        show_link(base_url)
        while True:
            time.sleep(1)
            stack.ui_is_up()
