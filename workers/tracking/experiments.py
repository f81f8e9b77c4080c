"""Finds or creates an MLflow experiment by its name."""

import itertools
from collections.abc import Iterator

from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import connect, local_folder

# Where Databricks says who is logged in.
CURRENT_USER = "/api/2.0/preview/scim/v2/Me"


def find_or_create_experiment(settings: Settings, name: str) -> str:
    """Returns the id of the active experiment of that name."""
    client = connect(settings)
    for candidate in candidate_names(_full_name(settings, name)):
        experiment = client.get_experiment_by_name(candidate)
        if experiment is None:
            break
        if experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
    try:
        return client.create_experiment(candidate, artifact_location(settings))
    except Exception:
        # Another worker, or a submit that prints a link, may have created it meanwhile.
        experiment = client.get_experiment_by_name(candidate)
        if experiment is None:
            raise
        return str(experiment.experiment_id)


def candidate_names(name: str) -> Iterator[str]:
    """Yields the name and then the same with numbers, as a deleted experiment keeps its name."""
    yield name
    for number in itertools.count(2):
        yield f"{name} {number}"


def artifact_location(settings: Settings) -> str | None:
    """Returns where a new experiment keeps artifacts, or None if the user's MLflow decides."""
    return None if settings.tracking_uri else (local_folder(settings) / "artifacts").as_uri()


def _full_name(settings: Settings, name: str) -> str:
    """Puts a plain name into the user's own folder on Databricks, which takes only paths."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe
    from mlflow.utils.uri import is_databricks_uri

    uri = settings.tracking_uri
    if not (uri and is_databricks_uri(uri)) or name.startswith("/"):
        return name
    user = http_request_safe(get_databricks_host_creds(uri), CURRENT_USER, "GET").json()
    return f"/Users/{user['userName']}/{name.replace('/', '-')}"
