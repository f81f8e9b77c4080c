"""The logprob stage: recomputes log-probs and entropy with the version that sampled."""

from collections.abc import Sequence

import pyarrow as pa
import torch
from torch import Tensor

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.measuring import loading
from rollq.pipeline.models.cache import Models
from rollq.pipeline.models.per_token import per_token
from rollq.pipeline.models.policy import Policy, Tokens
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.versions import START, Version
from rollq.schemas.report import Report
from rollq.schemas.rollouts import with_columns


class LogprobStage:
    def __init__(self, inputs: Inputs, models: Models) -> None:
        self._job, self._models = inputs.job, models
        self._budget = Budget(inputs.job.train.micro_batch_tokens)

    def __call__(self, batch: pa.Table, version: Version, report: Report) -> pa.Table:
        rollouts = list(
            map(Tokens, batch["prompt_ids"].to_pylist(), batch["response_ids"].to_pylist())
        )
        with loading(report):
            policy = self._models.policy(version)
        if policy.notice:
            report.warnings["plain_path"] = policy.notice
        rows = self._score(policy, rollouts, with_entropy=True)
        columns = {
            "logprobs": [row[:, 0].tolist() for row in rows],
            "entropy": [row[:, 1].tolist() for row in rows],
        }
        if self._job.needs_reference:
            if version.key != START.key:
                with loading(report):
                    reference = self._models.policy(START)
                rows = self._score(reference, rollouts)
            columns["ref_logprobs"] = [row[:, 0].tolist() for row in rows]
        report.oom_splits = self._budget.take_splits()
        return with_columns(batch, "logprob", self._job, columns)

    def _score(
        self, policy: Policy, rollouts: Sequence[Tokens], with_entropy: bool = False
    ) -> list[Tensor]:
        def compute(some: Sequence[Tokens]) -> Tensor:
            scores = policy.score(some, self._job.generate.temperature, with_entropy)
            return torch.stack([column for column in scores if column is not None], dim=1)

        return per_token(compute, rollouts, policy, self._budget)
