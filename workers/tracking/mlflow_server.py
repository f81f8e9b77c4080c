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
    settings = Settings.from_environment()
    set_environment()
    create_local_database(settings)
    # The job runner would be a dozen more processes, and with `docker` on PATH the server calls it.
    os.environ.update(
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", PATH=str(Path(sys.executable).parent)
    )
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
