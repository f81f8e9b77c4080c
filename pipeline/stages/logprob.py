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
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.versions import START, Version
from rollq.schemas.report import Report
from rollq.schemas.rollouts import with_columns
from rollq.schemas.token_columns import arrays_of

# The columns of what `LogprobStage._score` returns.
LOGPROB = 0
ENTROPY = 1


class LogprobStage:
    """The stage that adds log-probs and entropy, and the reference's log-probs if needed."""

    def __init__(self, inputs: Inputs, models: Models) -> None:
        self._job = inputs.job
        self._models = models
        self._budget = Budget(resolve_micro_batch_tokens(inputs.job.train.micro_batch_tokens))

    def __call__(self, batch: pa.Table, version: Version, report: Report) -> pa.Table:
        prompts = arrays_of(batch["prompt_ids"])
        responses = arrays_of(batch["response_ids"])
        rollouts = list(map(Tokens, prompts, responses))
        with loading(report):
            policy = self._models.policy(version)
        if policy.notice:
            report.warnings["plain_path"] = policy.notice
        rows = self._score(policy, rollouts, with_entropy=True)
        columns = {
            "logprobs": [row[:, LOGPROB].numpy() for row in rows],
            "entropy": [row[:, ENTROPY].numpy() for row in rows],
        }
        if self._job.needs_reference:
            # Version 0 is the reference, so its rows serve for both.
            if version.key != START.key:
                with loading(report):
                    reference = self._models.reference()
                rows = self._score(reference, rollouts)
            columns["ref_logprobs"] = [row[:, LOGPROB].numpy() for row in rows]
        report.oom_splits = self._budget.take_splits()
        return with_columns(batch, "logprob", self._job, columns)

    def _score(
        self, policy: Policy, rollouts: Sequence[Tokens], with_entropy: bool = False
    ) -> list[Tensor]:
        """Returns [response tokens, columns] for each rollout. ENTROPY is only there if asked."""

        def compute(some: Sequence[Tokens]) -> Tensor:
            scores = policy.score(some, self._job.generate.temperature, entropy=with_entropy)
            return torch.stack([column for column in scores if column is not None], dim=1)

        rows = per_token(compute, rollouts, policy, self._budget)
        check_some_are_finite(row[:, LOGPROB].numpy() for row in rows)
        return rows
