"""Tests MLflow, by logging to an experiment that is deleted afterwards."""

import contextlib
import secrets
from collections.abc import Iterator
from http import HTTPStatus

from rollq.schemas.errors import RollqError
from rollq.schemas.findings import Finding
from rollq.workers.settings import Settings
from rollq.workers.tracking.experiments import find_or_create_experiment
from rollq.workers.tracking.mlflow_errors import in_own_words
from rollq.workers.tracking.mlflow_setup import connect, server_name
from rollq.workers.tracking.rollout_table import MAX_TABLE_BYTES

NOT_LET_IN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
TRIAL_FILE = "trial.txt"


def try_mlflow(settings: Settings) -> Finding:
    """Logs a metric, a small artifact and a large one, and reports the first that fails."""
    is_let_in = False
    try:
        client = connect(settings)
        client.search_experiments(max_results=1)
        is_let_in = True
        with _trial_run(settings) as run_id:
            client.log_metric(run_id, "trial", 1.0, synchronous=True)
            refusal = _try_artifacts(settings, run_id)
    except RollqError as error:
        return Finding("problem", "mlflow", str(error))
    except Exception as error:
        if is_let_in and _status_of(error) == HTTPStatus.FORBIDDEN:
            fix = "If you may not create experiments, name an existing one in `mlflow.experiment`."
            return Finding("warning", "mlflow", f"{in_own_words(error)} {fix}")
        return Finding("problem", "mlflow", f"{in_own_words(error)} {_fix_for_mlflow(error)}")
    where = server_name(settings)
    return refusal or Finding("ok", "mlflow", f"It takes metrics and artifacts, at {where}.")


@contextlib.contextmanager
def _trial_run(settings: Settings) -> Iterator[str]:
    """Yields the id of a run in a new experiment, whose artifacts go where a job's would."""
    client = connect(settings)
    experiment_id = find_or_create_experiment(settings, f"rollq doctor {secrets.token_hex(4)}")
    try:
        yield client.create_run(experiment_id).info.run_id
    finally:
        with contextlib.suppress(Exception):  # A job never needs the right to delete.
            client.delete_experiment(experiment_id)


def _try_artifacts(settings: Settings, run_id: str) -> Finding | None:
    client = connect(settings)
    try:
        client.log_text(run_id, "trial", TRIAL_FILE)
    except Exception as error:
        fix = (
            "Install that package on every worker."
            if isinstance(error, ModuleNotFoundError)
            else "Check the server's artifact store, and this machine's access to it."
        )
        text = f"It takes metrics, but no artifact: {in_own_words(error)} {fix}"
        return Finding("problem", "mlflow", text)
    try:
        client.log_text(run_id, "x" * MAX_TABLE_BYTES, TRIAL_FILE)
        # A deleted experiment keeps its files until `mlflow gc`.
        client.log_text(run_id, "trial", TRIAL_FILE)
    except Exception as error:
        text = (
            f"It refuses an artifact of {MAX_TABLE_BYTES / 1e6:g} MB, as a table of rollouts may "
            f"be: {in_own_words(error)} Raise the limit of the proxy before it, such as nginx's "
            "client_max_body_size."
        )
        return Finding("warning", "mlflow", text)
    return None


def _status_of(error: Exception) -> int | None:
    from mlflow.exceptions import MlflowException

    return error.get_http_status_code() if isinstance(error, MlflowException) else None


def _fix_for_mlflow(error: Exception) -> str:
    if "Invalid Host header" in str(error):
        return "Add this host name, as NAME:*, to the server's --allowed-hosts."
    if _status_of(error) in NOT_LET_IN:
        return (
            "Correct MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, "
            "or MLFLOW_TRACKING_TOKEN."
        )
    return "Start it, or correct MLFLOW_TRACKING_URI."
