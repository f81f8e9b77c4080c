"""Fits a job to a machine, and if it does not fit tries other settings until it does."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rollq.pipeline.engines.choice import why_not_vllm
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.footprint.needs import Needs
from rollq.pipeline.models.footprint.sizes import ModelSizes, measure_job
from rollq.pipeline.preflight.fit.plan import Fit, plan
from rollq.schemas.errors import RollqError
from rollq.schemas.job_file import with_overrides
from rollq.schemas.sections.lora import DEFAULT_RANK
from rollq.schemas.sections.section import Dtype, EngineName

LORA = f"lora.rank={DEFAULT_RANK}"
NF4 = "model.quantize=nf4"
TRANSFORMERS = "generate.engine=transformers"
MOST_GPUS = 64
TENSOR_PARALLEL_SIZES = (2, 4, 8)
# No advice cuts a length to less than this.
FEWEST_TOKENS = 128


class Machine(NamedTuple):
    """Some GPUs of one size, or none, and what `auto` means on them."""

    gpus: int
    gpu_bytes: int | None
    dtype: Dtype
    engine: EngineName


class Fitting:
    """One job on one machine, whose longest prompt has `prompt_tokens`."""

    def __init__(self, inputs: Inputs, machine: Machine, prompt_tokens: int) -> None:
        job = inputs.job
        if job.model.dtype == "auto":
            job = job.replace(model={"dtype": machine.dtype})
        if job.generate.engine == "auto":
            job = job.replace(generate={"engine": machine.engine})
        self._inputs = Inputs(job, inputs.folder)
        self._machine = machine
        self._prompt_tokens = prompt_tokens
        # By whether the policy has an adapter.
        self._sizes: dict[bool, ModelSizes] = {}
        self.needs = self._needs_of(self._inputs)

    def fit(self) -> Fit:
        fit = plan(self.needs, self._machine.gpus)
        return fit if fit.fits else dataclasses.replace(fit, changes=self._changes())

    def _changes(self) -> list[str]:
        """Lists the least change of each kind with which the job fits."""
        found = [self._first_that_fits(kind) for kind in self._kinds_of_change()]
        if not any(found):
            found = [self._first_that_fits(self._combinations())]
        changes = [" ".join(overrides) for overrides in found if overrides]
        if self._machine.gpus:
            counts = range(self._machine.gpus + 1, MOST_GPUS + 1)
            enough = next((count for count in counts if plan(self.needs, count).fits), None)
            if enough:
                changes.append(f"{enough} GPUs")
        return changes

    def _kinds_of_change(self) -> Iterator[list[list[str]]]:
        """Yields each kind of change as some lists of overrides, the mildest first."""
        job = self._inputs.job
        if job.train.activation_checkpointing is False:
            yield [["train.activation_checkpointing=auto"]]
        if job.generate.gpu_memory_utilization != "auto":
            yield [["generate.gpu_memory_utilization=auto"]]
        if job.model.dtype == "float32" and self._machine.dtype == "bfloat16":
            yield [["model.dtype=bfloat16"]]
        yield self._smaller_models()
        yield self._shorter("generate.max_new_tokens", job.generate.max_new_tokens)
        yield self._shorter("data.max_prompt_tokens", self._prompt_tokens)
        if job.generate.engine == "vllm":
            yield self._tensor_parallel()
            yield [[TRANSFORMERS]]
        if job.needs_reference:
            yield [["algorithm.beta=0"]]

    def _combinations(self) -> Iterator[list[str]]:
        new_tokens = self._inputs.job.generate.max_new_tokens
        for length in [[], *self._shorter("generate.max_new_tokens", new_tokens)]:
            for engine in [[], *self._tensor_parallel(), [TRANSFORMERS]]:
                for model in [[], *self._smaller_models()]:
                    yield [*model, *engine, *length]

    def _smaller_models(self) -> list[list[str]]:
        job = self._inputs.job
        if job.lora is None:
            return [[LORA], [LORA, NF4]]
        return [] if job.model.quantize else [[NF4]]

    def _tensor_parallel(self) -> list[list[str]]:
        generate = self._inputs.job.generate
        return [
            ["generate.engine=vllm", f"generate.tensor_parallel_size={size}"]
            for size in TENSOR_PARALLEL_SIZES
            if generate.engine == "vllm" and generate.tensor_parallel_size < size
        ]

    def _shorter(self, key: str, tokens: int) -> list[list[str]]:
        """Lists the powers of two below a length, from the largest."""
        lengths = [2**power for power in reversed(range((tokens - 1).bit_length()))]
        return [[f"{key}={length}"] for length in lengths if length >= FEWEST_TOKENS]

    def _first_that_fits(self, candidates: Iterable[Sequence[str]]) -> Sequence[str] | None:
        return next(filter(self._fits_with, candidates), None)

    def _fits_with(self, overrides: Sequence[str]) -> bool:
        """Says whether the job fits with these overrides, and is not refused for them."""
        try:
            job = with_overrides(self._inputs.job.model_dump(), overrides)
            inputs = Inputs(job, self._inputs.folder)
            if job.generate.engine == "vllm" and why_not_vllm(inputs):
                return False
            needs = self._needs_of(inputs)
        except (RollqError, ValueError):  # peft has no default layers for some architectures.
            return False
        return plan(needs, self._machine.gpus).fits

    def _needs_of(self, inputs: Inputs) -> Needs:
        job = inputs.job
        has_adapter = job.lora is not None
        if has_adapter not in self._sizes:
            self._sizes[has_adapter] = measure_job(inputs)
        sizes = self._sizes[has_adapter]
        if job.model.quantize and not sizes.four_bit_weights:
            # It was submitted without, so no layers have been picked.
            linear_weights = sum(layer.linear_weights for layer in sizes.layers)
            sizes = dataclasses.replace(sizes, four_bit_weights=linear_weights)
        prompt_tokens = min(self._prompt_tokens, job.data.max_prompt_tokens or self._prompt_tokens)
        return Needs(inputs, sizes, self._machine.gpu_bytes, prompt_tokens)


def describe_shortfall(fit: Fit) -> str:
    """Says which workers of a placement do not fit, and what would."""
    device = "a GPU" if fit.gpus else "this machine"
    shortfalls = {
        f"{','.join(worker.stages)} needs about {worker.peak_bytes / 1e9:.0f} GB"
        + (f" on each of {len(worker.gpus)} GPUs" if len(worker.gpus) > 1 else "")
        + (", more than vLLM is given" if worker.peak_bytes <= fit.usable_bytes else ""): None
        for worker in fit.workers
        if not worker.fits
    }
    cause = "; ".join(shortfalls) or "generate.tensor_parallel_size is more than there are GPUs"
    remedy = "No setting that was tried fits either, so use a smaller model or larger devices."
    if fit.changes:
        remedy = f"It would fit with {', or with '.join(fit.changes)}."
    return (
        f"the job is estimated not to fit: {cause}, and {device} has room for "
        f"{fit.usable_bytes / 1e9:.0f} of its {fit.device_bytes / 1e9:.0f} GB. {remedy}"
    )
