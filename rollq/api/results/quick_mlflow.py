"""Asks an MLflow server for the little that a link needs, without holding up a command.

MLflow's own client takes seconds to import, and waits long for a server that is away.
"""

import contextlib
import logging
import os
import threading
import time
from typing import Any
from urllib.parse import unquote, urlsplit

from rollq.workers.settings import Settings
from rollq.workers.tracking.experiments import candidate_names

# For all calls together.
PATIENCE_SECONDS = 3.0


class QuickMlflow:
    """An MLflow server, whose calls give up soon and never raise."""

    def __init__(self, settings: Settings, base_url: str) -> None:
        self._settings = settings
        self._base_url = base_url
        self._deadline = time.monotonic() + PATIENCE_SECONDS

    def find_or_create_experiment(self, name: str, artifact_location: str | None) -> str | None:
        """Returns the id of the experiment that a worker will find by that name."""
        for candidate in candidate_names(name):
            answer = self._call("GET", "get-by-name", params={"experiment_name": candidate})
            if answer.get("error_code") == "RESOURCE_DOES_NOT_EXIST":
                fields = {"name": candidate, "artifact_location": artifact_location}
                self._call("POST", "create", json=fields)  # A worker may have been quicker.
                answer = self._call("GET", "get-by-name", params={"experiment_name": candidate})
            experiment = answer.get("experiment", {})
            if experiment.get("lifecycle_stage") != "deleted":
                break
        return str(experiment["experiment_id"]) if "experiment_id" in experiment else None

    def set_experiment_tag(self, experiment_id: str, key: str, value: str) -> bool:
        """Sets a tag of an experiment, and returns whether that worked."""
        fields = {"experiment_id": experiment_id, "key": key, "value": value}
        return "error_code" not in self._call("POST", "set-experiment-tag", json=fields)

    def _call(self, method: str, action: str, **request: Any) -> dict[str, Any]:
        """Returns the server's answer, which has an `error_code` if the call failed in any way."""
        import httpx

        logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs every URL at INFO.
        url = f"{self._base_url}/api/2.0/mlflow/experiments/{action}"
        seconds = self._deadline - time.monotonic()
        # A proxy could not reach this machine's own server.
        request["trust_env"] = urlsplit(url).hostname != "127.0.0.1"
        answers = [{"error_code": "NO_ANSWER"}]

        def ask() -> None:
            with contextlib.suppress(Exception):
                response = httpx.request(method, url, timeout=seconds, **self._login(), **request)
                answer = dict(response.json())
                answers.append(answer if response.is_success else answers[0] | answer)

        if seconds > 0:
            # A time-out alone covers neither the look-up of a name nor an answer that trickles.
            thread = threading.Thread(target=ask, daemon=True)
            thread.start()
            thread.join(seconds)
        return answers[-1]

    def _login(self) -> dict[str, Any]:
        """Returns the credentials that MLflow's client would send, as arguments for httpx."""
        if not self._settings.tracking_page:
            return {}
        in_url = urlsplit(self._settings.tracking_uri or "")
        user = os.environ.get("MLFLOW_TRACKING_USERNAME") or unquote(in_url.username or "")
        password = os.environ.get("MLFLOW_TRACKING_PASSWORD") or unquote(in_url.password or "")
        if user and password:
            return {"auth": (user, password)}
        token = os.environ.get("MLFLOW_TRACKING_TOKEN")
        return {"headers": {"Authorization": f"Bearer {token}"}} if token else {}
