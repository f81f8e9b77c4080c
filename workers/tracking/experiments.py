"""Finds or creates an MLflow experiment by its name."""

import itertools

from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import connect, local_folder

# Where Databricks says who is logged in.
CURRENT_USER = "/api/2.0/preview/scim/v2/Me"


def find_or_create_experiment(settings: Settings, name: str) -> str:
    """Returns the id of the active experiment of that name."""
    client = connect(settings)
    wanted = _full_name(settings, name)
    # The name of a deleted experiment cannot be used again, so the next one gets a number.
    numbered = (f"{wanted} {number}" for number in itertools.count(2))
    for candidate in itertools.chain([wanted], numbered):
        experiment = client.get_experiment_by_name(candidate)
        if experiment is None:
            break
        if experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
    local_artifacts = local_folder(settings) / "artifacts"
    location = None if settings.tracking_uri else local_artifacts.as_uri()
    return client.create_experiment(candidate, location)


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
