"""A real MLflow server that starts quickly."""

import contextlib
import os

from rollq.pipeline.system.processes import kill_tree
from tests.processes.forking import Forked
from tests.processes.ports import free_port
from tests.processes.services import fetch, wait_until


@contextlib.contextmanager
def forked_mlflow(folder):
    """Yields the port of MLflow's own web app, which starts much sooner than `mlflow server`."""
    port = free_port()
    environment = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder / "artifacts"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": str(folder),
    }
    process = Forked(os.environ | environment, _serve, port, folder / "mlflow.log")
    try:
        wait_until(lambda: process.poll() is not None or fetch(f"http://127.0.0.1:{port}/health"))
        assert process.poll() is None, (folder / "mlflow.log").read_text()
        yield port
    finally:
        kill_tree(process)


def _serve(port, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    from mlflow.server import app
    from werkzeug.serving import run_simple

    run_simple("127.0.0.1", port, app, threaded=True)
