"""The fixtures that all tests have.

Contracts run where there is no Redis, Celery or MLflow, so only a fixture may import those.
"""

import functools
import shutil
import sys

import pytest
import torch

from rollq.pipeline.preflight import check_model
from rollq.pipeline.system import child
from rollq.pipeline.training.ranks import launch
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import create_local_database
from tests.devices import DEVICES
from tests.gate import write_gated_job
from tests.processes.forking import call_in_fork, fork_child, fork_rank
from tests.tiny import make_model

# Asked before any test hides the GPU: CUDA reads CUDA_VISIBLE_DEVICES once in a process's life.
HAS_GPU = torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """The ROLLQ_HOME of the tests that start no queue."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, home):
    """No test sees the user's settings, and only a marked one sees a GPU or has vLLM on it."""
    torch.set_num_threads(1)  # A job that ran in this process may have changed it.
    monkeypatch.setenv("ROLLQ_HOME", str(home))
    for name in ("ROLLQ_STORE", "ROLLQ_REDIS_URL", "ROLLQ_LEASE_SECONDS", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    marks = {mark.name for mark in request.node.iter_markers()}
    if not marks & {"gpu", "vllm"}:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        # The variable is for children. This process may have started CUDA in an earlier test.
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    elif "vllm" not in marks:
        # Else `generate.engine: auto` would mean vLLM wherever that is installed.
        monkeypatch.setitem(sys.modules, "vllm", None)


@pytest.fixture(autouse=True)
def forked_children(request, monkeypatch):
    """Has this process's rewards, engines, ranks and checks forked, unless the test is marked.

    They are forked from a server that sees no GPU, and never from this process. So a child that
    may need CUDA starts afresh.
    """
    marks = {mark.name for mark in request.node.iter_markers()}
    may_use_cuda = marks & {"gpu", "vllm"} and torch.backends.cuda.is_built()
    if not (may_use_cuda or "fresh_children" in marks):
        monkeypatch.setattr(child, "spawn", fork_child)
        monkeypatch.setattr(launch, "spawn", fork_rank)
        check_in_fork = functools.partial(call_in_fork, check_model._find_problem)
        monkeypatch.setattr(check_model, "_find_problem_in_child", check_in_fork)


@pytest.fixture(params=DEVICES, ids=str)
def device(request):
    """Runs a test on each device and in each precision. Only the CUDA ones see a GPU."""
    return request.param


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def gated_job(tmp_path, model):
    return write_gated_job(tmp_path, model, train={"steps": 4})


@pytest.fixture
def redis_url():
    from tests.processes.services import redis_server

    with redis_server() as url:
        yield url


@pytest.fixture(scope="session")
def empty_mlflow_database(tmp_path_factory):
    """A database to copy, as creating one takes seconds."""
    folder = tmp_path_factory.mktemp("empty")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLQ_HOME", str(folder))
        create_local_database(Settings.from_environment())
    return folder / "mlflow/mlflow.db"


@pytest.fixture
def own_home(tmp_path, monkeypatch, isolated, empty_mlflow_database):
    """A ROLLQ_HOME for this test alone, with MLflow's database in it."""
    folder = tmp_path / "home"
    (folder / "mlflow").mkdir(parents=True)
    shutil.copy(empty_mlflow_database, folder / "mlflow")
    monkeypatch.setenv("ROLLQ_HOME", str(folder))
    return folder


@pytest.fixture
def empty_pool(tmp_path, own_home):
    """A pool for this test alone, with no worker yet. It logs to the database in `own_home`."""
    from tests.processes.pool import QuickPool

    with QuickPool(tmp_path, with_mlflow_server=False) as pool:
        yield pool


@pytest.fixture
def pool_with_mlflow_server(tmp_path, empty_mlflow_database):
    """A pool for this test alone, which logs to a server. The test starts that and the workers."""
    from tests.processes.pool import QuickPool

    shutil.copy(empty_mlflow_database, tmp_path)
    with QuickPool(tmp_path) as pool:
        yield pool
