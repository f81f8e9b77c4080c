"""On-policy distillation: a token is as good as the teacher finds it likelier than the policy."""

from collections.abc import Sequence

import numpy as np

from rollq.pipeline.algorithms.grpo import Grpo
from rollq.pipeline.algorithms.samples import Sample, widened
from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.algorithms.distill import DistillConfig


class Distill(Grpo):
    """GRPO's loss, with the teacher's log-prob less the policy's added to each advantage."""

    config: DistillConfig

    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        if self.job.rewards:
            super().prepare(samples)
        for sample in samples:
            log_ratios = widened(sample, "teacher_logprobs") - widened(sample, "logprobs")
            from_teacher = self.config.teacher_weight * log_ratios
            sample.advantage = np.where(sample.loss_mask, sample.advantage + from_teacher, 0.0)
        return {}
