"""Connects to MLflow: the user's, or else a SQLite database in ROLLQ_HOME."""

import functools
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from rollq.schemas.redaction import redact
from rollq.workers.settings import Settings
from rollq.workers.tracking.local_database import prepare_database

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE = "mlflow.db"

# Defaults: a variable that the user has set stays as it is.
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The outbox does the retrying. MLflow's own blocks for minutes, and its async mode drops data.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


def local_folder(settings: Settings) -> Path:
    return settings.home / "mlflow"


def local_database(settings: Settings) -> str:
    """Returns the URI of the SQLite database in ROLLQ_HOME."""
    return f"sqlite:///{local_folder(settings) / DATABASE}"


@functools.cache
def connect(settings: Settings) -> "MlflowClient":
    """Returns the process's one client of the MLflow that the settings name."""
    if not settings.tracking_uri:
        create_local_database(settings)
    return _client(settings.tracking_uri or local_database(settings))


def server_name(settings: Settings) -> str:
    """Names the MLflow of these settings, without any password."""
    if not settings.tracking_uri:
        return str(local_folder(settings))
    return (settings.tracking_page or redact(settings.tracking_uri)).rstrip("/")


def create_local_database(settings: Settings) -> None:
    """Creates the SQLite database, or migrates one that another version of MLflow wrote."""
    set_environment()
    prepare_database(local_folder(settings) / DATABASE)


def set_environment() -> None:
    """Gives MLflow's environment variables rollq's defaults."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def _client(uri: str) -> "MlflowClient":
    set_environment()
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    return MlflowClient(uri)
