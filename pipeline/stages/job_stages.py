"""One job's stages in one process, with what they share: models, engine, rewards, optimiser."""

import contextlib
import functools
from typing import TYPE_CHECKING

import pyarrow as pa

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.stages.reward import RewardStage
from rollq.pipeline.system.memory import Budget, release_memory
from rollq.pipeline.versions import Version
from rollq.schemas.report import Report
from rollq.schemas.sections.section import EngineName

# The model stages are imported when first used, so that a reward worker never loads torch.
if TYPE_CHECKING:
    from rollq.pipeline.engines.interface import Engine
    from rollq.pipeline.models.cache import Models
    from rollq.pipeline.stages.generate import GenerateStage, Later
    from rollq.pipeline.stages.logprob import LogprobStage
    from rollq.pipeline.stages.update import UpdateStage

# Who has the device: vLLM, the models of this process ("transformers"), or neither.
Turn = EngineName | None


class JobStages(contextlib.ExitStack):
    """The stages of one job, each made when it is first used. Closing it stops their children."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.inputs = inputs
        # By whether it is the one for evaluations.
        self._generate: dict[bool, GenerateStage] = {}
        self._update: UpdateStage | None = None
        self._turn: Turn = None

    def generate(
        self,
        step: int,
        batch: int,
        version: Version,
        report: Report,
        evaluation: bool = False,
        later: "Later" = lambda: None,
    ) -> pa.Table:
        from rollq.pipeline.stages.generate import GenerateStage

        self._take_turn("vllm" if self.inputs.job.generate.engine == "vllm" else "transformers")
        if evaluation not in self._generate:
            self._generate[evaluation] = GenerateStage(self.inputs, self.engine, evaluation)
        return self._generate[evaluation](step, batch, version, report, later)

    @functools.cached_property
    def reward(self) -> RewardStage:
        return self.enter_context(contextlib.closing(RewardStage(self.inputs)))

    def logprob(self, batch: pa.Table, version: Version, report: Report) -> pa.Table:
        self._take_turn("transformers")
        return self._logprob(batch, version, report)

    def training(self) -> "UpdateStage":
        """Returns the update stage, ready to change the weights. A new one starts at version 0."""
        from rollq.pipeline.algorithms.registry import load_algorithm
        from rollq.pipeline.stages.update import UpdateStage

        self._take_turn("transformers")
        if self._update is None:
            self._update = UpdateStage(load_algorithm(self.inputs), self.models.start_training())
        self.models.resume_training()
        return self._update

    def stop_training(self) -> None:
        """Frees the optimiser and the trained weights."""
        if self._update:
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
        from rollq.pipeline.engines.transformers_engine import TransformersEngine
        from rollq.pipeline.engines.vllm_engine import VllmEngine

        job = self.inputs.job
        if job.generate.engine == "vllm":
            return self.enter_context(contextlib.closing(VllmEngine(self.inputs)))
        to_text = Tokenizer(job, self.inputs.model_folder).decode
        budget = Budget(job.generate.micro_batch_size)
        return TransformersEngine(self.models.policy, to_text, budget)

    @functools.cached_property
    def _logprob(self) -> "LogprobStage":
        from rollq.pipeline.stages.logprob import LogprobStage

        return LogprobStage(self.inputs, self.models)

    def leave_device(self) -> None:
        """Frees the device for another job's turn."""
        self._take_turn(None)

    def _take_turn(self, turn: Turn) -> None:
        """Gives the device to vLLM, to the models of this process, or to neither.

        Each of the two wants the whole GPU, so the other waits in host memory.
        """
        if turn == self._turn:
            return
        import torch

        from rollq.pipeline.models.devices import find_device

        if self._turn == "vllm":
            self.engine.sleep()
        # Reading the cached property would load them.
        has_models = "models" in vars(self)
        if has_models and "transformers" in (turn, self._turn):
            device = find_device() if turn == "transformers" else torch.device("cpu")
            self.models.move_to(device)
            if self._update:
                self._update.optimiser.move_to(device)
            if torch.cuda.is_initialized():
                release_memory()
        self._turn = turn
