"""Logs a job's final model to its MLflow run, and registers it. Safe to repeat."""

from importlib import metadata

import mlflow.transformers
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils.uri import is_databricks_unity_catalog_uri

from rollq.workers.lifecycle.model_folder import write_model
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.scratch import scratch_folder

# The run's tags that say which step's model was logged last, and where.
STEP_TAG = "rollq.model_step"
PATH_TAG = "rollq.model"
REQUIREMENTS = ("torch", "transformers")


def log_model(client: MlflowClient, run_id: str, job_store: JobStore, state: JobState) -> None:
    """Uploads the model of the job's last step, and registers it if the job asks for that."""
    step = str(state.step)
    tags = client.get_run(run_id).data.tags
    if tags.get(STEP_TAG) != step:
        # A job that was extended must not change the model that is already registered.
        path = f"model-{step}" if STEP_TAG in tags else "model"
        _upload(client, run_id, job_store, state, path)
        client.set_tag(run_id, PATH_TAG, f"runs:/{run_id}/{path}")
        client.set_tag(run_id, STEP_TAG, step)
    name = job_store.read_job(state).mlflow.register_as
    if name:
        _register(client, run_id, name, step)


def _upload(
    client: MlflowClient, run_id: str, job_store: JobStore, state: JobState, path: str
) -> None:
    """Writes the model in MLflow's own form, and copies that to `path` in the run's artifacts."""
    with scratch_folder() as scratch:
        write_model(job_store, state, state.step, scratch)
        exported = str(scratch / "model")
        logged = str(scratch / "logged")
        mlflow.transformers.save_model(
            exported,
            logged,
            task="text-generation",
            pip_requirements=[_pinned(name) for name in REQUIREMENTS],
        )
        client.log_artifacts(run_id, logged, path)


def _register(client: MlflowClient, run_id: str, name: str, step: str) -> None:
    """Adds the run's latest model to the registry under that name, unless it is there."""
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    run = client.get_run(run_id)
    path = run.data.tags[PATH_TAG].rpartition("/")[2]
    source = f"{run.info.artifact_uri}/{path}"
    # Unity Catalog searches only by name, and returns no tags.
    versions = client.search_model_versions(f"name = '{name}'")
    if any(version.source == source for version in versions):
        return
    # It also takes no dot in the name of a tag.
    is_unity_catalog = is_databricks_unity_catalog_uri(mlflow.get_registry_uri())
    tag = STEP_TAG.replace(".", "_") if is_unity_catalog else STEP_TAG
    client.create_model_version(name, source, run_id, tags={tag: step})


def _pinned(package: str) -> str:
    """Makes a requirement for the installed version of a package, without a part like `+cpu`."""
    version = metadata.version(package).partition("+")[0]
    return f"{package}=={version}"
