"""Online DPO: prefers the best response of each group to its worst."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from rollq.pipeline.algorithms.algorithm import Algorithm, in_loss_mask
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import Sample, by_group, widened
from rollq.pipeline.metrics.statistics import rewards_differ
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.algorithms.online_dpo import OnlineDpoConfig

# Equal log-probs differ by this much rounding, which must not count as a preference.
MARGIN_TOLERANCE = 1e-4


class OnlineDpo(Algorithm):
    """DPO on one pair from each group: its best response is chosen, and its worst rejected."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.algorithm, OnlineDpoConfig)
        self.config = job.algorithm
        self.logged += ["margin", "accuracy"]

    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        """Gives each chosen response the advantage 1 and each rejected one -1. Others are out."""
        groups = by_group(samples)
        chosen = []
        rejected = []
        for group in groups:
            usable = [sample for sample in group if sample.reward is not None and sample.in_loss]
            rewards = [sample.reward or 0.0 for sample in usable]
            if rewards_differ(rewards):
                best = usable[rewards.index(max(rewards))]
                worst = usable[rewards.index(min(rewards))]
                best.advantage = 1.0
                worst.advantage = -1.0
                chosen.append(best)
                rejected.append(worst)
        for sample in samples:
            if not sample.advantage:
                sample.leave_out()
        untied = sum(rewards_differ(sample.reward for sample in group) for group in groups)
        return {
            "update/pairs": len(chosen),
            "update/tie_fraction": 1 - untied / len(groups),
            "logprob/chosen_entropy": _mean_entropy(chosen),
            "logprob/rejected_entropy": _mean_entropy(rejected),
        }

    def examples(self, minibatch: Sequence[Sample]) -> list[list[Sample]]:
        """Returns the pairs, each with its chosen response first."""
        pairs = by_group(sample for sample in minibatch if sample.in_loss)
        return [pair if pair[0].advantage == 1 else pair[::-1] for pair in pairs]

    def denominator(self, minibatch: Sequence[Sample]) -> float:
        """Counts the pairs."""
        return sum(sample.in_loss for sample in minibatch) / 2

    def loss(self, batch: MicroBatch) -> Tensor:
        config = self.config
        by_rollout = batch.means if config.length_normalise else batch.sums
        log_ratios = by_rollout(batch.logprobs - batch.ref_logprobs)
        # Rollouts alternate between chosen and rejected, so each of these is [pairs].
        chosen, rejected = log_ratios.view(-1, 2).T
        preference = chosen - rejected
        if config.loss == "ipo":
            losses = (preference - 1 / (2 * config.beta)).square()
        else:
            losses = -logsigmoid(config.beta * preference)
        batch.tallies["margin"] = config.beta * preference.sum().item()
        batch.tallies["accuracy"] = (preference > MARGIN_TOLERANCE).sum().item()
        chosen_mean_logprobs = batch.means(batch.logprobs)[::2]
        total: Tensor = (losses - config.nll_weight * chosen_mean_logprobs).sum()
        return total

    def means(self, tallies: Mapping[str, float], trained: Sequence[Sample]) -> dict[str, float]:
        pairs = max(1, self.denominator(trained))
        return {name: total / pairs for name, total in tallies.items()}


def _mean_entropy(samples: Sequence[Sample]) -> float | None:
    entropies = in_loss_mask(samples, lambda sample: widened(sample, "entropy"))
    return float(entropies.mean()) if samples else None
