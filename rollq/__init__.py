"""A job queue for online RL training of language models. Only these names are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollq.api.client import Client
    from rollq.api.status import JobStatus, LogLine, WorkerStatus
    from rollq.local.evaluation import evaluate
    from rollq.local.one_job import resume, run
    from rollq.pipeline.algorithms.algorithm import Algorithm
    from rollq.pipeline.algorithms.grpo import Grpo
    from rollq.pipeline.algorithms.micro_batch import MicroBatch
    from rollq.pipeline.algorithms.samples import Sample
    from rollq.schemas.errors import InputError, RollqError

    __version__: str

__all__ = [
    "Algorithm",
    "Client",
    "Grpo",
    "InputError",
    "JobStatus",
    "LogLine",
    "MicroBatch",
    "RollqError",
    "Sample",
    "WorkerStatus",
    "evaluate",
    "resume",
    "run",
]

# The module of each public name. It is imported on first use, so that `rollq --help` and every
# child process start quickly.
_MODULES = {
    "Algorithm": "pipeline.algorithms.algorithm",
    "Client": "api.client",
    "Grpo": "pipeline.algorithms.grpo",
    "InputError": "schemas.errors",
    "JobStatus": "api.status",
    "LogLine": "api.status",
    "MicroBatch": "pipeline.algorithms.micro_batch",
    "RollqError": "schemas.errors",
    "Sample": "pipeline.algorithms.samples",
    "WorkerStatus": "api.status",
    "evaluate": "local.evaluation",
    "resume": "local.one_job",
    "run": "local.one_job",
}


def __getattr__(name: str) -> Any:
    """Imports a public name, or reads the installed version, when it is asked for."""
    if name == "__version__":
        from importlib.metadata import version

        return version("rollq")
    if name not in _MODULES:
        raise AttributeError(f"module 'rollq' has no attribute '{name}'")
    module = importlib.import_module(f"rollq.{_MODULES[name]}")
    return getattr(module, name)
