"""Tells from a job's metrics that it is going wrong, and what usually helps."""

from statistics import fmean

from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.watching import Symptom

# By metric, its first WINDOW values and its latest ones.
History = dict[str, list[float]]

WINDOW = 3
# A rise is measured against this many steps ago.
LOOK_BACK = 10
EQUAL, SPREAD = "reward/zero_std_fraction", "reward/std"
TRUNCATED = "generate/truncated_fraction"
ENTROPY, KL, GAP = "logprob/entropy", "logprob/kl", "logprob/sampler_gap_mean"


def watch(
    history: History, step: int, metrics: Metrics, steps: int, in_groups: bool = True
) -> dict[Symptom, str]:
    """Adds a step to the history, of a job with so many steps, and returns what it now shows."""
    for name, value in metrics.items():
        if value is not None and name in (EQUAL, SPREAD, TRUNCATED, ENTROPY, KL, GAP):
            values = [*history.get(name, []), value]
            history[name] = values[:WINDOW] + values[WINDOW:][-WINDOW - LOOK_BACK :]
    window = min(WINDOW, steps)
    now = {name: fmean(row[-window:]) for name, row in history.items() if len(row) >= window}
    first = {name: fmean(row[:WINDOW]) for name, row in history.items()}
    earlier = {
        name: fmean(row[-WINDOW - LOOK_BACK : -LOOK_BACK])
        for name, row in history.items()
        if len(row) == 2 * WINDOW + LOOK_BACK
    }
    found: dict[Symptom, str] = {}
    if now.get(EQUAL) == 1 if in_groups else now.get(SPREAD) == 0:
        found["equal_rewards"] = (
            f"all rewards{' of each group' * in_groups} were equal, which teaches nothing. The "
            "task may be too hard or too easy: read the samples, try the rewards with "
            "`rollq check`, or raise generate.rollouts_per_prompt or generate.temperature."
        )
    if now.get(TRUNCATED, 0) > 0.5:
        found["truncated"] = (
            f"{now[TRUNCATED]:.0%} of the responses were cut off unfinished. Raise "
            "generate.max_new_tokens, or check that the model has a chat template and can stop."
        )
    if ENTROPY in now and now[ENTROPY] < first[ENTROPY] / 5:
        found["entropy_collapse"] = (
            f"entropy had fallen from {first[ENTROPY]:.2f} to {now[ENTROPY]:.2f}, so the policy "
            "explores little. Lower train.learning_rate, or raise algorithm.epsilon_high or "
            "algorithm.beta."
        )
    if now.get(KL, 0) > min(1.0, max(0.1, 5 * earlier.get(KL, 1))):
        found["kl_growth"] = (
            f"the KL from the reference had grown to {now[KL]:.2f} a token. Raise algorithm.beta "
            "or lower train.learning_rate, and read the samples for a reward that is being gamed."
        )
    gap = metrics.get(GAP) or 0.0
    if gap > 0.2 or now.get(GAP, 0) > max(0.02, 3 * first.get(GAP, 0)):
        found["sampler_gap"] = (
            f"sampler and trainer differed by {gap:.2f} nats a token, which is more than rounding. "
            "Set algorithm.importance_cap, or try model.dtype=float32 or "
            "generate.engine=transformers."
        )
    return {kind: f"By step {step}, {text}" for kind, text in found.items()}
