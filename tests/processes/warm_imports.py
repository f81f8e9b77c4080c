"""Imports what a worker or a command would, in the server that `forking` forks from."""

import importlib

from rollq.pipeline.system.allocators import imports_are_done, tune_allocators

MODULES = (
    "celery.apps.worker",
    "mlflow.store.tracking.sqlalchemy_store",
    "peft",
    "rollq.api.client",
    "rollq.cli",
    "rollq.local.one_job",
    "rollq.pipeline.models.loading",
    "rollq.pipeline.preflight.prompt_check",
    "rollq.pipeline.rewards.registry",
    "rollq.pipeline.stages.update",
    "rollq.pipeline.training.ranks.rank",
    "rollq.workers.daemon.worker",
    "rollq.workers.tracking.mlflow_run",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)

tune_allocators()
for module in MODULES:
    importlib.import_module(module)
imports_are_done()
