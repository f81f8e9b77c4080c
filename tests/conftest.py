"""Sets up the process that runs tests. Its fixtures are in `tests.fixtures`."""

import gc
import os
import signal

import pytest
from hypothesis import settings

from ops.gpu_check.contracts import has_contracts
from rollq.pipeline.system.allocators import imports_are_done, tune_allocators
from rollq.workers.tracking.mlflow_setup import set_environment

pytest_plugins = ["pytester", "tests.processes.failure_logs"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Tiny models gain nothing from more, and results are only bit-identical at equal thread counts.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# A test that asks for more threads shares the cores, so those that wait must not spin.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Else each of the many child processes would compile rollq again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
set_environment()
tune_allocators()
# A shell's background job ignores Ctrl-C, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    # The process that only hands tests to others is spared the fixtures' ten seconds of imports.
    plugins = session.config.pluginmanager
    if not plugins.has_plugin("dsession"):
        plugins.import_plugin("tests.fixtures")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Fails a contract that `make gpu-check` would overlook, as then CI would never run it."""
    marked = {item.path for item in items if item.get_closest_marker("contract")}
    for file in marked:
        if not has_contracts(file):
            raise pytest.UsageError(f"{file} has contracts, but no SIGNS_OF_A_CONTRACT. Add one.")


def pytest_collection_finish():
    imports_are_done()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    # Each job's end collects garbage, and would else go through all that earlier tests imported.
    gc.collect()
    imports_are_done()
