"""The logprob stage of the separate plan: recomputes log-probs with the version that sampled."""

from collections.abc import Sequence

import pyarrow as pa
import torch
from torch import Tensor

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.finite import check_some_are_finite
from rollq.pipeline.metrics.measuring import loading
from rollq.pipeline.models.cache import Models
from rollq.pipeline.models.devices import resolve_micro_batch_tokens
from rollq.pipeline.models.per_token import per_token
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.tokens import Tokens, tokens_of
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.teachers.model import ModelTeacher
from rollq.pipeline.teachers.teacher import Teacher
from rollq.pipeline.versions import START, Version
from rollq.schemas.report import Report
from rollq.schemas.rollouts import is_held_out, with_columns
from rollq.schemas.sections.algorithms.teacher import TeacherModel

# The columns of what `LogprobStage._score` returns.
LOGPROB = 0
ENTROPY = 1


class LogprobStage:
    """The stage that adds log-probs and entropy, and any reference's and teacher's log-probs."""

    def __init__(self, inputs: Inputs, models: Models) -> None:
        self._inputs = inputs
        self._job = inputs.job
        self._models = models
        self._budget = Budget(resolve_micro_batch_tokens(inputs.job.train.micro_batch_tokens))
        # None until a batch needs it.
        self.teacher: Teacher | None = None

    def __call__(self, batch: pa.Table, version: Version, report: Report) -> pa.Table:
        rollouts = tokens_of(batch)
        job = self._job.for_evaluation() if is_held_out(batch) else self._job
        temperature = job.generate.temperature
        with loading(report):
            policy = self._models.policy(version)
        if policy.notice:
            report.warnings["plain_path"] = policy.notice
        rows = self._score(policy, rollouts, temperature, with_entropy=True)
        columns = {
            "logprobs": [row[:, LOGPROB].numpy() for row in rows],
            "entropy": [row[:, ENTROPY].numpy() for row in rows],
        }
        if self._job.needs_reference:
            # Version 0 is the reference, so its rows serve for both.
            if version.key != START.key:
                with loading(report):
                    reference = self._models.reference()
                rows = self._score(reference, rollouts, temperature)
            columns["ref_logprobs"] = [row[:, LOGPROB].numpy() for row in rows]
        if job.algorithm.taught_by:
            with loading(report):
                self.teacher = self.teacher or self._load_teacher()
            columns["teacher_logprobs"] = self.teacher.logprobs(rollouts, temperature)
        report.oom_splits = self._budget.take_splits()
        return with_columns(batch, "logprob", self._job, columns)

    def _load_teacher(self) -> Teacher:
        config = self._job.algorithm.taught_by
        if isinstance(config, TeacherModel):
            return ModelTeacher(self._inputs, config, self._budget)
        # Here, as the bare machine of a GPU check has no HTTP client.
        from rollq.pipeline.teachers.server import ServerTeacher

        assert config
        return ServerTeacher(self._inputs, config)

    def _score(
        self,
        policy: Policy,
        rollouts: Sequence[Tokens],
        temperature: float,
        with_entropy: bool = False,
    ) -> list[Tensor]:
        """Returns [response tokens, columns] for each rollout. ENTROPY is only there if asked."""

        def compute(some: Sequence[Tokens]) -> Tensor:
            scores = policy.score(some, temperature, entropy=with_entropy)
            return torch.stack([column for column in scores if column is not None], dim=1)

        rows = per_token(compute, rollouts, policy, self._budget)
        check_some_are_finite(row[:, LOGPROB].numpy() for row in rows)
        return rows
