"""Estimates a job's memory on a machine. It is also the main program of a child that does so."""

from pathlib import Path
from typing import Any

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.engines.choice import default_engine
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models import devices
from rollq.pipeline.models.footprint.needs import Needs
from rollq.pipeline.preflight.dry_run.prompts import Prompts, survey_prompts
from rollq.pipeline.preflight.fit.fitting import Fitting, Machine, describe_shortfall
from rollq.pipeline.preflight.fit.plan import Fit
from rollq.pipeline.system.child import serve
from rollq.pipeline.system.gpus import visible_gpus
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job, Stage


def find_machine(gpus: int | None = None, gpu_bytes: int | None = None) -> Machine:
    """Describes this machine, or one with so many GPUs or GPUs of that size in place of its own."""
    if gpus == 0:
        return Machine(0, None, "float32", "transformers")
    own_gpus = visible_gpus()
    own_bytes = min((gpu.total_bytes or 0 for gpu in own_gpus), default=0) or _cuda_bytes()
    if gpus is None and gpu_bytes is None:
        count = max(1, len(own_gpus)) if own_bytes else 0
        return Machine(count, own_bytes or None, devices.resolve_dtype("auto"), default_engine())
    if not (gpu_bytes or own_bytes):
        raise InputError(
            "--gpus: this machine has no GPU to take their size from. Add --gpu-memory."
        )
    return Machine(gpus or max(1, len(own_gpus)), gpu_bytes or own_bytes, "bfloat16", "vllm")


def _cuda_bytes() -> int:
    """Asks CUDA for the size of a GPU of which the driver does not say it, such as a MIG slice."""
    return devices.gpu_bytes(devices.find_device()) or 0


def longest_prompt(prompts: Prompts) -> int:
    return min(prompts.tokens["max"], prompts.limit or prompts.tokens["max"])


def bytes_by_stage(needs: Needs, fit: Fit) -> dict[Stage, int]:
    """Returns each stage's peak on one device of a worker that serves only that stage."""
    footprint = needs.footprint
    if fit.engine == "vllm" and fit.gpus:
        generate = max(needs.vllm_share() * needs.device_bytes, needs.least_vllm_bytes())
    else:
        generate = needs.decode_bytes(footprint.model_bytes())
    update = footprint.update_bytes(
        fit.micro_batch_tokens, fit.ranks, checkpointing=fit.activation_checkpointing
    )
    return {
        "generate": round(generate),
        "reward": round(needs.reward_bytes),
        "logprob": round(update if footprint.is_fused else needs.logprob_bytes()),
        "update": round(update),
    }


class Planner:
    """Plans for `rollq run`, in a child, so that its own process need not keep torch."""

    def plan(self, job: dict[str, Any], folder: str, gpus: int) -> tuple[int, str | None]:
        """Returns the ranks for a job on so many GPUs here, and a warning if it does not fit."""
        inputs = Inputs(Job.model_validate(job), Path(folder))
        tokenizer = Tokenizer(inputs.job, inputs.model_folder)
        prompts = survey_prompts(inputs.train_file, inputs.job, tokenizer)
        machine = find_machine()._replace(gpus=gpus)
        fit = Fitting(inputs, machine, longest_prompt(prompts)).fit()
        return fit.ranks, None if fit.fits else describe_shortfall(fit)


if __name__ == "__main__":
    serve(Planner())
