"""Tells from a job's metrics that it is going wrong, and what usually helps."""

import itertools
import math
import re
from collections.abc import Iterator
from statistics import fmean, stdev

from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.watching import Symptom

# By metric, its first values and then its latest WINDOW + LOOK_BACK.
History = dict[str, list[float]]
Found = Iterator[tuple[Symptom, str]]

# A metric is judged by its mean over this many steps.
WINDOW = 3
# A rise is measured against this many steps ago.
LOOK_BACK = 10
# The mean reward is judged after this many steps, or at the end of a job of at least LOOK_BACK.
STEPS_TO_RISE = 50

REWARD = "reward/mean"
EQUAL = "reward/zero_std_fraction"
SPREAD = "reward/std"
LENGTH = "generate/response_len_mean"
LENGTH_PAYS = "reward/length_correlation"
TRUNCATED = "generate/truncated_fraction"
EMPTY = "generate/empty_fraction"
ENTROPY = "logprob/entropy"
KL = "logprob/kl"
GAP = "logprob/sampler_gap_mean"
WATCHED = (REWARD, EQUAL, SPREAD, LENGTH, LENGTH_PAYS, TRUNCATED, EMPTY, ENTROPY, KL, GAP)
# Of these the history keeps only the largest value.
SPREAD_OF_ONE_REWARD = re.compile(r"reward/(?P<name>[^/]+)/std")
# The history's own entry, with the number of steps that it has seen.
STEPS_SEEN = "steps"
# The kind of a warning about pass@k, which is withdrawn once a rollout passes.
NEVER_PASSED = "pass_threshold"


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
    found = [
        *_of_rewards(history, now, steps, in_groups),
        *_of_responses(history, first, now),
        *_of_the_policy(history, first, now, metrics),
    ]
    return {kind: f"By step {step}, {text}" for kind, text in found}


def has_passes(evaluation: Metrics) -> bool:
    """Tells whether any rollout of an evaluation passed."""
    names = [name for name in evaluation if re.fullmatch(r"eval/pass_at_\d+", name)]
    return any(evaluation[name] for name in names)


def _of_rewards(history: History, now: dict[str, float], steps: int, in_groups: bool) -> Found:
    rewards_are_equal = now.get(EQUAL) == 1 if in_groups else now.get(SPREAD) == 0
    if rewards_are_equal:
        scope = " of each group" if in_groups else ""
        text = (
            f"all rewards{scope} were equal, which teaches nothing. The "
            "task may be too hard or too easy: read the samples, try the rewards with "
            "`rollq check`, or raise generate.rollouts_per_prompt or generate.temperature."
        )
        yield "equal_rewards", text
        return
    (steps_seen,) = history[STEPS_SEEN]
    spreads = filter(None, map(SPREAD_OF_ONE_REWARD.fullmatch, history))
    constant = [f"'{spread['name']}'" for spread in spreads if not any(history[spread[0]])]
    if constant and steps_seen == max(WINDOW, min(LOOK_BACK, steps)):
        text = (
            f"reward {' and '.join(constant)} had been flat: it gave all rollouts of each step the "
            "same score, which teaches nothing. Try it with `rollq check JOB --response TEXT`."
        )
        yield "constant_reward", text
    if steps_seen == max(LOOK_BACK, min(STEPS_TO_RISE, steps)):
        yield from _unless_risen(history.get(REWARD, []))


def _unless_risen(rewards: list[float]) -> Found:
    """Compares the first steps' mean reward with the latest's, against the noise between steps."""
    count = min(LOOK_BACK, len(rewards) // 2)
    if count < WINDOW:
        return
    first, latest = rewards[:count], rewards[-count:]
    # From the changes between steps, so that a steady rise does not pass for noise.
    pairs = [*itertools.pairwise(first), *itertools.pairwise(latest)]
    standard_error = stdev(after - before for before, after in pairs) / math.sqrt(count)
    if fmean(latest) - fmean(first) <= 2 * standard_error:
        text = (
            f"the mean reward was flat or falling: {fmean(first):.3g} in the first {count} steps, "
            f"and {fmean(latest):.3g} in the latest, which is no rise beyond its noise. Read the "
            "samples, or change train.learning_rate or train.prompts_per_step."
        )
        yield "flat_reward", text


def _of_responses(history: History, first: dict[str, float], now: dict[str, float]) -> Found:
    if now.get(EMPTY, 0) > 0.25:
        text = (
            f"{now[EMPTY]:.0%} of the responses were empty. Check how the prompt ends in "
            "`rollq check`, and that no reward or penalty favours saying nothing."
        )
        yield "empty_responses", text
    truncated = now.get(TRUNCATED, 0)
    rise = {name: now[name] - first[name] if name in now else 0.0 for name in WATCHED}
    grew_longer = rise[LENGTH] > 0.1 * first.get(LENGTH, 0) and rise[TRUNCATED] > 0.2
    # Without the zeros: once all responses are cut off, no step shows any more that length pays.
    correlations = [value for value in history.get(LENGTH_PAYS, []) if value]
    length_pays = fmean(correlations or [0.0])
    rose_with_length = grew_longer and rise[REWARD] > 0 and length_pays >= 0
    if rose_with_length or (length_pays > 0.3 and truncated > 0.5):
        text = (
            f"reward was rising with length, and {truncated:.0%} of the responses were cut off "
            "unfinished. A reward may be paying for length itself, and more tokens would feed "
            "that. Read the samples, then fix the reward or add a `length` penalty."
        )
        yield "length_hack", text
    elif truncated > 0.5:
        text = (
            f"{truncated:.0%} of the responses were cut off unfinished. Check that the model has "
            "a chat template and can stop. If they are on their way to an answer, raise "
            "generate.max_new_tokens."
        )
        yield "truncated", text


def _of_the_policy(
    history: History, first: dict[str, float], now: dict[str, float], metrics: Metrics
) -> Found:
    if ENTROPY in now and now[ENTROPY] < first[ENTROPY] / 5:
        text = (
            f"entropy had fallen from {first[ENTROPY]:.2f} to {now[ENTROPY]:.2f}, so the policy "
            "explores little. Lower train.learning_rate, or raise algorithm.epsilon_high or "
            "algorithm.beta."
        )
        yield "entropy_collapse", text
    if now.get(KL, 0) > _kl_limit(history.get(KL, [])):
        text = (
            f"the KL from the reference had grown to {now[KL]:.2f} a token. Raise algorithm.beta "
            "or lower train.learning_rate, and read the samples for a reward that is being gamed."
        )
        yield "kl_growth", text
    gap = metrics.get(GAP) or 0.0
    gap_has_grown = now.get(GAP, 0) > max(0.02, 3 * first.get(GAP, 0))
    if gap > 0.2 or gap_has_grown:
        text = (
            f"sampler and trainer differed by {gap:.2f} nats a token, which is more than rounding. "
            "Set algorithm.importance_cap, or try model.dtype=float32 or "
            "generate.engine=transformers."
        )
        yield "sampler_gap", text


def _add_to_history(history: History, metrics: Metrics) -> None:
    (steps_seen,) = history.get(STEPS_SEEN, [0.0])
    history[STEPS_SEEN] = [steps_seen + 1]
    for name, value in metrics.items():
        if value is None:
            continue
        if SPREAD_OF_ONE_REWARD.fullmatch(name):
            history[name] = [max([*history.get(name, []), value])]
        elif name in WATCHED:
            values = [*history.get(name, []), value]
            kept_first = LOOK_BACK if name == REWARD else WINDOW
            first, later = values[:kept_first], values[kept_first:]
            history[name] = first + later[-(WINDOW + LOOK_BACK) :]


def _kl_limit(kls: list[float]) -> float:
    """Returns the KL that is too much: five times that of LOOK_BACK steps ago, within 0.1 to 1.

    Until the history is full, the limit is 1.
    """
    if len(kls) != 2 * WINDOW + LOOK_BACK:
        return 1.0
    earlier = fmean(kls[-(WINDOW + LOOK_BACK) : -LOOK_BACK])
    return min(1.0, max(0.1, 5 * earlier))
