"""Tells from a job's metrics that it is going wrong, and what usually helps."""

from statistics import fmean

from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.watching import Symptom

# By metric, its first WINDOW values and then its latest WINDOW + LOOK_BACK.
History = dict[str, list[float]]

# A metric is judged by its mean over this many steps.
WINDOW = 3
# A rise is measured against this many steps ago.
LOOK_BACK = 10

EQUAL = "reward/zero_std_fraction"
SPREAD = "reward/std"
TRUNCATED = "generate/truncated_fraction"
ENTROPY = "logprob/entropy"
KL = "logprob/kl"
GAP = "logprob/sampler_gap_mean"
WATCHED = (EQUAL, SPREAD, TRUNCATED, ENTROPY, KL, GAP)


def watch(
    history: History, step: int, metrics: Metrics, steps: int, in_groups: bool = True
) -> dict[Symptom, str]:
    """Adds a step's metrics to the history, and returns a warning for each symptom that shows.

    `steps` is the length of the job, and `in_groups` says whether it compares a group's rollouts.
    """
    _add_to_history(history, metrics)
    window = min(WINDOW, steps)
    now = {name: fmean(row[-window:]) for name, row in history.items() if len(row) >= window}
    first = {name: fmean(row[:WINDOW]) for name, row in history.items()}
    found: dict[Symptom, str] = {}
    rewards_are_equal = now.get(EQUAL) == 1 if in_groups else now.get(SPREAD) == 0
    if rewards_are_equal:
        scope = " of each group" if in_groups else ""
        found["equal_rewards"] = (
            f"all rewards{scope} were equal, which teaches nothing. The "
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
    if now.get(KL, 0) > _kl_limit(history.get(KL, [])):
        found["kl_growth"] = (
            f"the KL from the reference had grown to {now[KL]:.2f} a token. Raise algorithm.beta "
            "or lower train.learning_rate, and read the samples for a reward that is being gamed."
        )
    gap = metrics.get(GAP) or 0.0
    gap_has_grown = now.get(GAP, 0) > max(0.02, 3 * first.get(GAP, 0))
    if gap > 0.2 or gap_has_grown:
        found["sampler_gap"] = (
            f"sampler and trainer differed by {gap:.2f} nats a token, which is more than rounding. "
            "Set algorithm.importance_cap, or try model.dtype=float32 or "
            "generate.engine=transformers."
        )
    return {kind: f"By step {step}, {text}" for kind, text in found.items()}


def _add_to_history(history: History, metrics: Metrics) -> None:
    for name, value in metrics.items():
        if value is not None and name in WATCHED:
            values = [*history.get(name, []), value]
            first, later = values[:WINDOW], values[WINDOW:]
            history[name] = first + later[-(WINDOW + LOOK_BACK) :]


def _kl_limit(kls: list[float]) -> float:
    """Returns the KL that is too much: five times that of LOOK_BACK steps ago, within 0.1 to 1.

    Until the history is full, the limit is 1.
    """
    if len(kls) != 2 * WINDOW + LOOK_BACK:
        return 1.0
    earlier = fmean(kls[-(WINDOW + LOOK_BACK) : -LOOK_BACK])
    return min(1.0, max(0.1, 5 * earlier))
