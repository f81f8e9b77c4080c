"""Imports what a worker or a command would, in the server that `forking` forks from."""

import importlib.util
import operator
import os

from rollq.pipeline.system.allocators import imports_are_done, tune_allocators
from rollq.pipeline.system.vllm_setup import CPU_ENVIRONMENT, ENVIRONMENT, has_vllm

MODULES = (
    "peft",
    "rollq.pipeline.episodes.playing.turn_loop",
    "rollq.pipeline.models.weights.loading",
    "rollq.pipeline.models.weights.lora",
    "rollq.pipeline.preflight.prompt_check",
    "rollq.pipeline.rewards.registry",
    "rollq.pipeline.stages.update",
    "rollq.pipeline.training.ranks.rank",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
QUEUE_MODULES = (
    "celery.apps.worker",
    "mlflow.store.tracking.sqlalchemy_store",
    "rollq.api.client",
    "rollq.cli",
    "rollq.local.one_job",
    "rollq.workers.daemon.worker",
    "rollq.workers.tracking.mlflow_artifacts",
)
VLLM_MODULES = (
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.llama",
    "vllm.v1.worker.cpu_worker",
)

tune_allocators()
modules = MODULES
# The contracts run without these.
if all(map(importlib.util.find_spec, ("celery", "mlflow", "redis"))):
    modules += QUEUE_MODULES
if importlib.util.find_spec("bitsandbytes"):
    modules += ("peft.tuners.lora.bnb",)
if has_vllm() and not importlib.import_module("torch").backends.cuda.is_built():
    os.environ.update(ENVIRONMENT | CPU_ENVIRONMENT)
    modules += VLLM_MODULES
    # vLLM starts an interpreter to look at each new architecture, only so as not to start CUDA.
    registry = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = operator.call
for module in modules:
    importlib.import_module(module)
imports_are_done()
