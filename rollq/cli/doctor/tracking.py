"""Tests MLflow."""

from http import HTTPStatus

from rollq.schemas.errors import describe
from rollq.schemas.findings import Finding
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import connect, local_folder

NOT_LET_IN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def try_mlflow(settings: Settings) -> Finding:
    try:
        connect(settings).search_experiments(max_results=1)
    except Exception as error:
        return Finding("problem", "mlflow", f"{describe(error)[:200]} {_fix_for_mlflow(error)}")
    where = settings.tracking_page if settings.tracking_uri else local_folder(settings)
    return Finding("ok", "mlflow", f"It answers, at {where}." if where else "It answers.")


def _fix_for_mlflow(error: Exception) -> str:
    from mlflow.exceptions import MlflowException

    if "Invalid Host header" in str(error):
        return "Add this host name, as NAME:*, to the server's --allowed-hosts."
    if isinstance(error, MlflowException) and error.get_http_status_code() in NOT_LET_IN:
        return (
            "Correct MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, "
            "or MLFLOW_TRACKING_TOKEN."
        )
    return "Start it, or correct MLFLOW_TRACKING_URI."
