"""Logs a job's final model to its MLflow run, and registers it. Safe to repeat."""

import tempfile
from importlib import metadata
from pathlib import Path

import mlflow.transformers
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from rollq.workers.lifecycle.model_folder import write_model
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore

STEP_TAG, PATH_TAG = "rollq.model_step", "rollq.model"
REQUIREMENTS = ("torch", "transformers")


def log_model(client: MlflowClient, run_id: str, job_store: JobStore, state: JobState) -> None:
    step, tags = str(state.step), client.get_run(run_id).data.tags
    if tags.get(STEP_TAG) != step:
        # A job that was extended must not change the model that is already registered.
        path = f"model-{step}" if STEP_TAG in tags else "model"
        with tempfile.TemporaryDirectory(prefix="rollq-") as scratch:
            write_model(job_store, state, state.step, Path(scratch))
            mlflow.transformers.save_model(
                str(Path(scratch, "model")),
                str(logged := Path(scratch, "logged")),
                task="text-generation",
                pip_requirements=[_pinned(name) for name in REQUIREMENTS],
            )
            client.log_artifacts(run_id, str(logged), path)
        client.set_tag(run_id, PATH_TAG, f"runs:/{run_id}/{path}")
        client.set_tag(run_id, STEP_TAG, step)
    if name := job_store.read_job(state).mlflow.register_as:
        _register(client, run_id, name, step)


def _register(client: MlflowClient, run_id: str, name: str, step: str) -> None:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    if not any((found.name, found.tags.get(STEP_TAG)) == (name, step) for found in versions):
        run = client.get_run(run_id)
        source = f"{run.info.artifact_uri}/{run.data.tags[PATH_TAG].rpartition('/')[2]}"
        client.create_model_version(name, source, run_id, tags={STEP_TAG: step})


def _pinned(package: str) -> str:
    return f"{package}=={metadata.version(package).partition('+')[0]}"
