"""Rollouts in the form that an algorithm takes them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.models.tokens import Tokens, tokens_of
from rollq.schemas.rollouts import SCORE_PREFIX
from rollq.schemas.token_columns import arrays_of

PerToken = NDArray[np.float64]

# The fields of a `Sample` that may be set to float32, as a batch has them, but are read as float64.
WIDENED = frozenset(
    {"logprobs", "sampler_logprobs", "ref_logprobs", "teacher_logprobs"}
    | {"entropy", "values", "returns"}
)


class _Moved(NamedTuple):
    """The reference's log-probs after a rebase, as the float32 arrays that they follow from."""

    reference: PerToken
    old: PerToken
    new: PerToken

    def compute(self) -> PerToken:
        moved: PerToken = np.subtract(self.new, self.old, dtype=np.float64)
        return self.reference + moved


@dataclass
class Sample:
    """One rollout, as an algorithm takes it. The arrays have a value for each response token."""

    group: int
    tokens: Tokens
    # The reward less any length penalty. None if the rollout is unscored.
    reward: float | None
    truncated: bool
    loss_mask: NDArray[np.bool_]
    # From a forward pass of the version that sampled.
    logprobs: PerToken
    # As the engine gave them while it sampled. Equal to `logprobs` if none did.
    sampler_logprobs: PerToken
    # From the reference model. Equal to `logprobs` if the job has none.
    ref_logprobs: PerToken
    entropy: PerToken
    advantage: float | PerToken = 0.0
    # The critic's estimates and their targets, if the algorithm has a critic.
    values: float | PerToken = 0.0
    returns: float | PerToken = 0.0
    # From the teacher, if the algorithm has one.
    teacher_logprobs: float | PerToken = 0.0
    # Each reward's score by its name, before its weight. None where it gave none.
    scores: dict[str, float | None] = field(default_factory=dict)
    # What `algorithm.overlong_buffer` has taken from the reward.
    length_penalty: float = 0.0
    # The name of the source that its prompt is from, if the job's data is a mix.
    source: str | None = None
    read_row: Callable[[], Row] = field(default=dict, repr=False, compare=False)
    # For each token whether the policy wrote it, or one value for all.
    actions: bool | NDArray[np.bool_] = True

    def __getattribute__(self, name: str) -> Any:
        """Widens a field when it is first read, so that one that is never read takes no memory.

        The copy is kept, as an algorithm may change it in place.
        """
        if name in WIDENED:
            setattr(self, name, widened(self, name))
        return super().__getattribute__(name)

    @property
    def row(self) -> Row:
        """The prompt's row of the data. It is read at each use, as a row may be large."""
        return self.read_row()

    @property
    def action_mask(self) -> NDArray[np.bool_]:
        """Whether the policy wrote each token, and not its environment. No filter changes it."""
        return np.broadcast_to(self.actions, self.loss_mask.shape)

    @property
    def in_loss(self) -> bool:
        """Whether any of the rollout's tokens is in the loss."""
        return bool(self.loss_mask.any())

    @property
    def log_ratios(self) -> PerToken:
        """The log-ratios of the version that sampled to the reference, 0 outside the loss mask."""
        log_ratios = widened(self, "logprobs") - widened(self, "ref_logprobs")
        return np.where(self.loss_mask, log_ratios, 0.0)

    def rebase(self, logprobs: PerToken) -> None:
        """Replaces `logprobs` with the same version's log-probs as another model rounds them.

        The reference's move by as much, so that the log-ratios stay.
        """
        fields = vars(self)
        moved = _Moved(fields["ref_logprobs"], fields["logprobs"], logprobs)
        if all(map(_is_narrow, moved)):
            fields["ref_logprobs"] = moved
        else:
            self.ref_logprobs = _Moved(self.ref_logprobs, self.logprobs, logprobs).compute()
        self.logprobs = logprobs

    def leave_out(self) -> None:
        """Takes all of the rollout's tokens out of the loss."""
        self.loss_mask[:] = False


def widened(sample: Sample, name: str) -> Any:
    """Returns a field of a sample as reading it would, but does not keep the float64 copy.

    What reads a field of every sample of a step does so through this.
    """
    value = object.__getattribute__(sample, name)
    if isinstance(value, _Moved):
        return value.compute()
    return value.astype(np.float64) if _is_narrow(value) else value


def set_scores(sample: Sample, logprobs: PerToken, entropy: PerToken) -> None:
    """Gives a sample its log-probs and entropy. If it has no reference's, those are the same."""
    fields = vars(sample)
    if fields["ref_logprobs"] is fields["logprobs"]:
        sample.ref_logprobs = logprobs
    sample.logprobs = logprobs
    sample.entropy = entropy


def _is_narrow(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32


def in_order(rollouts: pa.Table) -> pa.Table:
    """Sorts a step's rollouts by their group, and by their number within it.

    The result is made of slices. A sorted copy would take as much memory again, in one chunk
    whose offsets may overflow.
    """
    keys = [("group", "ascending"), ("rollout", "ascending")]
    order = pc.sort_indices(rollouts, keys).to_numpy().astype(np.int64)
    runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return pa.concat_tables(rollouts.slice(run[0], len(run)) for run in runs)


def samples_of(rollouts: pa.Table, data: JobRows | None = None) -> list[Sample]:
    """Makes a sample of each rollout, with all its actions in the loss. Its arrays are views."""
    names = rollouts.column_names

    def arrays_or(name: str, others: list[Any]) -> list[Any]:
        return arrays_of(rollouts[name]) if name in names else others

    score_columns = [name for name in names if name.startswith(SCORE_PREFIX)]
    plain = [
        name for name in ("group", "row", "source", "reward", "finish_reason") if name in names
    ]
    rows = rollouts.select([*plain, *score_columns]).to_pylist()
    tokens = tokens_of(rollouts)
    logprobs = arrays_of(rollouts["logprobs"])
    sampler_logprobs = arrays_or("sampler_logprobs", logprobs)
    ref_logprobs = arrays_or("ref_logprobs", logprobs)
    teacher_logprobs = arrays_or("teacher_logprobs", [0.0] * len(rows))
    entropies = arrays_of(rollouts["entropy"])
    # Not `loss_mask`: a replayed step comes with the one that its update left.
    actions = arrays_or("action_mask", [True] * len(rows))
    return [
        Sample(
            group=row["group"],
            tokens=tokens[index],
            reward=row["reward"],
            truncated=row["finish_reason"] == "length",
            loss_mask=np.full(len(tokens[index].response_ids), actions[index], dtype=bool),
            logprobs=logprobs[index],
            sampler_logprobs=sampler_logprobs[index],
            ref_logprobs=ref_logprobs[index],
            entropy=entropies[index],
            teacher_logprobs=teacher_logprobs[index],
            scores={name.removeprefix(SCORE_PREFIX): row[name] for name in score_columns},
            source=row.get("source"),
            read_row=functools.partial(data.training_row, row["row"]) if data else dict,
            actions=actions[index],
        )
        for index, row in enumerate(rows)
    ]


def columns_of(samples: Sequence[Sample]) -> dict[str, Iterable[object]]:
    """Returns the columns that the update adds to the samples' rollouts, or replaces in them.

    Those that only some jobs have are generators, and so cost the others nothing.
    """
    return {
        "advantage": list(map(_mean_advantage, samples)),
        # Adding zeros repeats a rollout's one advantage for each of its tokens.
        "token_advantages": (
            sample.advantage + np.zeros(len(sample.loss_mask)) for sample in samples
        ),
        "values": (widened(sample, "values") for sample in samples),
        "loss_mask": [sample.loss_mask for sample in samples],
    }


def _mean_advantage(sample: Sample) -> float:
    advantages = np.asarray(sample.advantage)
    of_actions = advantages[sample.action_mask] if advantages.ndim else advantages
    return float(of_actions.mean()) if of_actions.size else 0.0


def by_group(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Gathers samples into their groups, in the order of the groups' numbers."""
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return [groups[group] for group in sorted(groups)]
