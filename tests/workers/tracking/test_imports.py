"""Only `connect` begins MLflow's import, and it sets rollq's defaults first.

Two threads that begin it from different modules leave it broken for the life of the process.
"""

import os
import subprocess
import sys

IMPORT_WHAT_THE_LANES_DO = """
import sys
import rollq.workers.tracking.outbox, rollq.workers.tracking.mlflow_artifacts
assert "mlflow" not in sys.modules
"""
WARM_UP = """
import os, sys
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.settings import Settings
from rollq.workers.store.store import Store
from rollq.workers.tracking.outbox import Outbox

def watch(event, arguments):
    if event == "import" and arguments[0] == "mlflow":
        print(os.environ.get("MLFLOW_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(watch)
settings = Settings.from_environment()
Outbox(MemoryLedger(), Store(settings.store_url), settings, "worker").warm_up()
"""


def run_python(program, home):
    environment = {name: value for name, value in os.environ.items() if "MLFLOW" not in name}
    environment["ROLLQ_HOME"] = str(home)
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_lane_that_has_not_connected_has_not_imported_mlflow(tmp_path):
    done = run_python(IMPORT_WHAT_THE_LANES_DO, tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_worker_turns_telemetry_off_before_it_imports_mlflow(tmp_path):
    done = run_python(WARM_UP, tmp_path)
    assert done.stdout == "true\n", done.stderr
