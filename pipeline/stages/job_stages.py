"""One job's stages in one process, with what they share: models, engine, rewards, optimiser."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.stages.reward import RewardStage
from rollq.pipeline.stages.turns import Side, Turns
from rollq.pipeline.system.memory import Budget, DoesNotFit, release_memory
from rollq.pipeline.versions import Version
from rollq.schemas.report import Report

# The model stages are imported when first used, so that a reward worker never loads torch.
if TYPE_CHECKING:
    import torch

    from rollq.pipeline.engines.interface import Engine
    from rollq.pipeline.models.cache import Models
    from rollq.pipeline.stages.demonstrations import DemonstrationStage
    from rollq.pipeline.stages.generate import GenerateStage
    from rollq.pipeline.stages.logprob import LogprobStage
    from rollq.pipeline.stages.update import UpdateStage

Result = TypeVar("Result")


class JobStages(contextlib.ExitStack):
    """The stages of one job, each made when it is first used. Closing it stops their children."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.inputs = inputs
        self.rows = JobRows(inputs)
        self._update: UpdateStage | None = None
        self._turns = Turns(inputs, lambda: self.engine.sleep(), self._move_models)

    def sampling(self) -> "GenerateStage[Any, Any]":
        """Returns the generate stage, whose engine then has the device."""
        self._take_turn("vllm" if self.inputs.job.generate.engine == "vllm" else "models")
        return self._generate

    @functools.cached_property
    def demonstrations(self) -> "DemonstrationStage":
        from rollq.pipeline.stages.demonstrations import DemonstrationStage

        return DemonstrationStage(self.inputs)

    @functools.cached_property
    def reward(self) -> RewardStage:
        return self.enter_context(contextlib.closing(RewardStage(self.inputs)))

    def logprob(self, batch: pa.Table, version: Version, report: Report) -> pa.Table:
        self._take_turn("models")
        return self._making_room(lambda: self._logprob(batch, version, report))

    def training(self) -> "UpdateStage":
        """Returns the update stage, with its model on the device. A new one starts at version 0."""
        from rollq.pipeline.algorithms.registry import load_algorithm
        from rollq.pipeline.stages.update import UpdateStage

        self._turns.take("models", trains=True)
        if self._update is None:
            self._update = self._making_room(
                lambda: UpdateStage(
                    load_algorithm(self.inputs), self.models.start_training(), rows=self.rows
                )
            )
            self._update.passes.make_room = self._turns.make_room
        needs = self._turns.needs
        if needs and vars(self).keys() & {"_generate", "_logprob"}:
            self._update.passes.bytes_beside = needs.scoring_bytes(trains=True)
        self.models.resume_training()
        return self._update

    def stop_training(self) -> None:
        """Frees the optimiser and the trained weights."""
        if self._update:
            # An adapter's weights stay loaded, and would keep theirs for the next optimiser.
            self._update.optimiser.drop_gradients()
            self._update = None
            self.models.stop_training()
            release_memory()

    @functools.cached_property
    def models(self) -> "Models":
        from rollq.pipeline.models.cache import models_for

        return models_for(self.inputs)

    @functools.cached_property
    def engine(self) -> "Engine":
        from rollq.pipeline.data.tokenizer import Tokenizer
        from rollq.pipeline.engines.transformers_engine import Arrivals, TransformersEngine
        from rollq.pipeline.engines.vllm_engine import VllmEngine

        job = self.inputs.job
        if job.generate.engine == "vllm":
            return self.enter_context(contextlib.closing(VllmEngine(self.inputs)))
        to_text = Tokenizer(job, self.inputs.model_folder).decode
        budget = Budget(job.generate.micro_batch_size)
        arrivals = None
        if job.episodes:
            rollouts = job.prompts_per_batch * job.generate.rollouts_per_prompt
            arrivals = Arrivals(
                min(rollouts, job.episodes.concurrency), job.generate.max_new_tokens
            )
        return TransformersEngine(self.models.policy, to_text, budget, arrivals)

    @functools.cached_property
    def _generate(self) -> "GenerateStage[Any, Any]":
        from rollq.pipeline.episodes.player import Player
        from rollq.pipeline.stages.episode_prompting import EpisodePrompting
        from rollq.pipeline.stages.generate import GenerateStage
        from rollq.pipeline.stages.prompting import ResponsePrompting

        if not self.inputs.job.episodes:
            return GenerateStage(self.engine, functools.partial(ResponsePrompting, self.inputs))
        player = self.enter_context(contextlib.closing(Player(self.inputs, self.engine)))
        return GenerateStage(player, functools.partial(EpisodePrompting, self.inputs))

    @functools.cached_property
    def _logprob(self) -> "LogprobStage":
        from rollq.pipeline.stages.logprob import LogprobStage

        return LogprobStage(self.inputs, self.models)

    def leave_device(self) -> None:
        """Frees the device for another job's turn."""
        self._turns.leave()

    def _take_turn(self, side: Side) -> None:
        self._turns.take(side, trains=self._update is not None)

    def _making_room(self, work: Callable[[], Result]) -> Result:
        """Runs `work`. If it does not fit beside vLLM, sends vLLM away and runs it again."""
        try:
            return work()
        except DoesNotFit:
            if not self._turns.make_room():
                raise
        release_memory()
        return work()

    def _move_models(self, device: "torch.device") -> None:
        """Moves what this process has loaded to the host, or back to the device."""
        # Reading the cached property would load them.
        if "models" not in vars(self):
            return
        import torch

        from rollq.pipeline.models.host_memory import may_pin

        # A copy to the host that does not block goes into pinned memory, which is much faster.
        non_blocking = device.type == "cuda" or may_pin()
        self.models.move_to(device, non_blocking=non_blocking)
        if "_logprob" in vars(self) and self._logprob.teacher:
            self._logprob.teacher.move_to(device, non_blocking=non_blocking)
        if self._update:
            self._update.optimiser.move_to(device, non_blocking=non_blocking)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
