"""Turns the update's activation checkpointing on, when the job asks for it or memory does."""

from rollq.pipeline.models.devices import gpu_bytes
from rollq.pipeline.models.footprint.passes import Footprint, usable_bytes
from rollq.pipeline.models.footprint.sizes import measure
from rollq.pipeline.models.layers import checkpoint_activations
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.system.cgroups import host_memory
from rollq.pipeline.system.memory import CHECKPOINTING_AFTER_FAILURE
from rollq.schemas.job import Job

BY_ESTIMATE = (
    "Activation checkpointing was turned on, as the update's activations are estimated not to fit "
    "in memory. That takes a third more arithmetic, with the same result. To do without it, set "
    "train.activation_checkpointing=false and lower train.micro_batch_tokens."
)


class Checkpointing:
    """The activation checkpointing of one policy in training. Once it is on, it stays on."""

    def __init__(self, job: Job, policy: Policy) -> None:
        self._setting = job.train.activation_checkpointing
        self._policy = policy
        self._gpu_bytes = gpu_bytes(policy.device)
        self._footprint = Footprint(job, measure(policy.model), self._gpu_bytes)
        self.is_on = False
        # The warning that says why it is on, if the job did not ask for it.
        self.notice: str | None = None
        if self._setting is True:
            self._turn_on(notice=None)

    @property
    def can_turn_on(self) -> bool:
        return self._setting == "auto" and not self.is_on and self._footprint.sizes.can_checkpoint

    def is_needed(self, tokens: int, bytes_beside: float) -> bool:
        """Estimates whether a micro-batch of so many tokens is too large to run without it."""
        needed = self._footprint.update_bytes(tokens, self._ranks(), checkpointing=False)
        device_bytes = self._gpu_bytes or host_memory().total
        return needed + bytes_beside > usable_bytes(device_bytes)

    def turn_on_by_estimate(self) -> None:
        self._turn_on(BY_ESTIMATE)

    def turn_on_after_failure(self) -> bool:
        """Turns it on if that is left to do, and returns whether it was."""
        if not self.can_turn_on:
            return False
        self._turn_on(CHECKPOINTING_AFTER_FAILURE)
        return True

    def _turn_on(self, notice: str | None) -> None:
        checkpoint_activations(self._policy.model)
        self.is_on = True
        self.notice = notice

    def _ranks(self) -> int:
        """Counts the ranks that the policy's weights are sharded over."""
        meshes = [
            getattr(weight, "device_mesh", None) for weight in self._policy.model.parameters()
        ]
        return max((int(mesh.size()) for mesh in meshes if mesh is not None), default=1)
