import os
import signal

import pytest
import torch
from hypothesis import settings

from rollq.pipeline.system.allocators import imports_are_done, tune_allocators
from rollq.workers.tracking.mlflow_setup import set_environment
from tests.services import redis_server
from tests.tiny import REWARDS, make_model, python_reward, write_job

GATE = """
import pathlib, time
def gate(completions, trainer_state):
    while trainer_state.global_step == 2 and pathlib.Path("{}").exists():
        time.sleep(0.05)
    return [0] * len(completions)
"""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Tiny models gain nothing from more, and results are only bit-identical at equal thread counts.
torch.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# Else each of the many child processes would compile rollq again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
set_environment()
tune_allocators()
# A shell's background job ignores Ctrl-C, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    imports_are_done()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """One for all tests, as creating MLflow's database takes seconds."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, home):
    """No test sees the user's settings, and only a marked one sees a GPU."""
    monkeypatch.setenv("ROLLQ_HOME", str(home))
    for name in ("ROLLQ_STORE", "ROLLQ_REDIS_URL", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    if not any(map(request.node.get_closest_marker, ("gpu", "vllm"))):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def gated_job(tmp_path, model):
    """A job that waits in the reward stage of step 3 for as long as the file `gate` exists."""
    rewards = [python_reward("share_of_a"), python_reward("gate")]
    code = REWARDS + GATE.format(tmp_path / "gate")
    return write_job(tmp_path, model, code=code, rewards=rewards, train={"steps": 4})


@pytest.fixture
def redis_url():
    with redis_server() as url:
        yield url
