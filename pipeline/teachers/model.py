"""A teacher whose weights are in the process of the logprob stage."""

from collections.abc import Sequence

import torch

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.finite import check_some_are_finite
from rollq.pipeline.models.devices import DTYPES, find_device, gpu_bytes
from rollq.pipeline.models.footprint.sizes import teacher_bytes
from rollq.pipeline.models.per_token import per_token
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.models.weights.loading import load_policy
from rollq.pipeline.system.cgroups import host_memory
from rollq.pipeline.system.memory import Budget, DoesNotFit, refusing_if_out_of_memory
from rollq.pipeline.teachers.teacher import Logprobs, Teacher
from rollq.schemas.sections.algorithms.teacher import TeacherModel


class ModelTeacher(Teacher):
    """A model that is loaded here, and runs in micro-batches within the stage's budget."""

    def __init__(self, inputs: Inputs, config: TeacherModel, budget: Budget) -> None:
        _check_that_it_fits(teacher_bytes(inputs))
        dtype = DTYPES[inputs.job.model.dtype_of_other(config.dtype)]
        revision = None if config.store_weights else config.revision
        source = config.path if revision else str(inputs.teacher_folder)
        with refusing_if_out_of_memory("the teacher's weights"):
            self._policy = load_policy(source, dtype, revision)
        self._budget = budget
        self.known_ids = self._policy.config.vocab_size
        self.context = getattr(self._policy.config, "max_position_embeddings", None)

    def move_to(self, device: torch.device, *, non_blocking: bool = False) -> None:
        torch.nn.Module.to(self._policy.model, device, non_blocking=non_blocking)

    def _score(self, rollouts: Sequence[Tokens], temperature: float) -> list[Logprobs]:
        policy = self._policy
        scores = per_token(
            lambda some: policy.score(some, temperature).logprobs, rollouts, policy, self._budget
        )
        rows = [row.numpy() for row in scores]
        check_some_are_finite(rows)
        return rows


def _check_that_it_fits(weight_bytes: int) -> None:
    """Leaves the batch to a larger worker, without being killed for memory first."""
    device_bytes = gpu_bytes(find_device()) or host_memory().total
    if weight_bytes > device_bytes:
        raise DoesNotFit(
            f"the teacher's weights take {weight_bytes / 1e9:.1f} GB, and this worker has "
            f"{device_bytes / 1e9:.1f} GB. Serve logprob on a larger one, or serve the teacher "
            "with vLLM and name its base_url."
        )
