"""Imports what a worker or a command would, in the server that `forking` forks from."""

import importlib
import os

from rollq.pipeline.system.allocators import imports_are_done, tune_allocators
from rollq.pipeline.system.vllm_setup import CPU_ENVIRONMENT, ENVIRONMENT, has_vllm

MODULES = (
    "celery.apps.worker",
    "mlflow.store.tracking.sqlalchemy_store",
    "peft",
    "rollq.api.client",
    "rollq.cli",
    "rollq.local.one_job",
    "rollq.pipeline.models.weights.loading",
    "rollq.pipeline.preflight.prompt_check",
    "rollq.pipeline.rewards.registry",
    "rollq.pipeline.stages.update",
    "rollq.pipeline.training.ranks.rank",
    "rollq.workers.daemon.worker",
    "rollq.workers.tracking.mlflow_run",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
VLLM_MODULES = (
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.llama",
    "vllm.v1.worker.cpu_worker",
)

tune_allocators()
modules = MODULES
if has_vllm() and not importlib.import_module("torch").backends.cuda.is_built():
    os.environ.update(ENVIRONMENT | CPU_ENVIRONMENT)
    modules += VLLM_MODULES
for module in modules:
    importlib.import_module(module)
imports_are_done()
