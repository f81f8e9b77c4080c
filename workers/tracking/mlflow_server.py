"""The main program of the local MLflow UI. Its one argument is the port."""

import os
import sys
from pathlib import Path

from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import (
    create_local_database,
    local_database,
    local_folder,
    set_environment,
)


def main() -> None:
    """Replaces this process with an MLflow server on the database in ROLLQ_HOME."""
    settings = Settings.from_environment()
    set_environment()
    create_local_database(settings)
    # MLflow's job runner would be a dozen more processes.
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    # With `docker` on PATH, the server would call it.
    os.environ["PATH"] = str(Path(sys.executable).parent)
    options = {
        "--backend-store-uri": local_database(settings),
        "--artifacts-destination": str(local_folder(settings) / "artifacts"),
        "--host": "127.0.0.1",
        "--port": sys.argv[1],
        "--workers": "1",
    }
    arguments = [part for option in options.items() for part in option]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "mlflow", "server", *arguments])


if __name__ == "__main__":
    main()
