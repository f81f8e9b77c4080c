"""Works out which units of a job can run. These are pure functions of its state."""

from rollq.schemas.job import Stage
from rollq.schemas.metrics import LOADING_STAGES
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Kind, Unit

# The stages that each batch goes through, in order, before the update unit of its kind.
BATCH_STAGES: dict[Kind, tuple[Stage, ...]] = {
    "train": ("generate", "reward", "logprob"),
    "eval": ("generate", "reward"),
    "version": (),
    "checkpoint": (),
}

# What the units of one batch have in common: their kind, step and batch number.
BatchId = tuple[Kind, int, int]


def sampling_version(state: JobState, step: int) -> int:
    """Returns the version that samples the rollouts of this step."""
    return max(0, step - 1 - state.staleness)


def version_of(state: JobState, unit: Unit) -> int:
    """Returns the version whose rollouts or weights the unit works on."""
    return sampling_version(state, unit.step) if unit.kind == "train" else unit.step


def awaits_evaluation(state: JobState) -> bool:
    """Returns whether the last finished step is due an evaluation that it has not had."""
    if not state.eval_every or state.step <= state.evaluated_step:
        return False
    return state.step % state.eval_every == 0 or state.step in (state.first_step, state.last_step)


def awaits_version(state: JobState) -> bool:
    """Returns whether the version of the last finished step has yet to be published."""
    return state.published_step < state.step


def awaits_checkpoint(state: JobState) -> bool:
    """Returns whether the last finished step is due a checkpoint that it does not have."""
    is_wanted = state.checkpoint_due or state.yielding
    return is_wanted and state.step > max(state.checkpoints, default=0)


def needs_unpublished(state: JobState, unit: Unit) -> bool:
    """Returns whether the unit runs a version that is not in the store yet."""
    return unit.stage in LOADING_STAGES and version_of(state, unit) > state.published_step


def inputs_of(state: JobState, unit: Unit) -> list[Unit]:
    """Returns the units whose batches this one reads."""
    stages = BATCH_STAGES[unit.kind]
    if unit.stage == "update":
        batches = range(_batch_count(state, unit.step, unit.kind))
        return [unit._replace(stage=stages[-1], batch=batch) for batch in batches]
    position = stages.index(unit.stage)
    if position == 0:
        return []
    return [unit._replace(stage=stages[position - 1])]


def units_of(state: JobState, step: int, kind: Kind = "train") -> list[Unit]:
    """Returns a step's units of one kind, batch by batch, and then its update.

    Dynamic sampling may add more batches later.
    """
    batches = range(_batch_count(state, step, kind))
    units = [Unit(stage, step, batch, kind) for batch in batches for stage in BATCH_STAGES[kind]]
    return [*units, Unit("update", step, 0, kind)]


def ready_units(state: JobState) -> list[Unit]:
    """Returns the uncommitted units whose inputs exist, claimed or not, oldest step first."""
    if state.yielding:
        return _saving_units(state)
    if state.state != "running":
        return []
    # These are of the latest version, so they delay the next update but not its sampling.
    before_update = _saving_units(state) + _evaluation_units(state)
    units = before_update + _training_units(state, may_update=not before_update)
    return [
        unit
        for unit in _with_their_inputs(state, units)
        if unit.stage in state.unshared or not needs_unpublished(state, unit)
    ]


def live_batches(state: JobState) -> set[str]:
    """Returns the fences of the committed batches that some unit has yet to read."""
    latest: dict[BatchId, str] = {}
    for unit, entry in state.units.items():
        if entry.output:
            # Units enter the state in stage order, so a later stage replaces an earlier one.
            latest[unit.kind, unit.step, unit.batch] = entry.output
    return set(latest.values())


def _saving_units(state: JobState) -> list[Unit]:
    """Returns the unit, if one is due, that writes the latest version or else its checkpoint."""
    if awaits_version(state):
        return units_of(state, state.step, "version")
    if awaits_checkpoint(state):
        return units_of(state, state.step, "checkpoint")
    return []


def _evaluation_units(state: JobState) -> list[Unit]:
    """Returns the units of the latest version's evaluation, if one is due."""
    if not awaits_evaluation(state):
        return []
    units = units_of(state, state.step, "eval")
    if awaits_version(state):
        # Its result may make this version the best, which must then be in the store.
        return [unit for unit in units if unit.stage != "update"]
    return units


def _training_units(state: JobState, *, may_update: bool) -> list[Unit]:
    """Returns the units of the steps that can be sampled, with no update but the next."""
    next_step = state.step + 1
    # Later steps are sampled by versions that do not exist yet.
    last_step = min(state.last_step, next_step + state.staleness)
    return [
        unit
        for step in range(next_step, last_step + 1)
        for unit in units_of(state, step)
        if unit.stage != "update" or (may_update and step == next_step)
    ]


def _with_their_inputs(state: JobState, units: list[Unit]) -> list[Unit]:
    """Returns those of the units that are uncommitted, and whose inputs are all committed."""
    committed = {unit for unit, entry in state.units.items() if entry.output}
    ready = []
    batches_seen: set[BatchId] = set()
    for unit in units:
        if unit.stage == "update":
            if committed.issuperset(inputs_of(state, unit)):
                ready.append(unit)
        elif unit not in committed:
            # A batch's units are listed in their order, so only the first one left is ready.
            batch_id = unit.kind, unit.step, unit.batch
            if batch_id not in batches_seen:
                batches_seen.add(batch_id)
                ready.append(unit)
    return ready


def _batch_count(state: JobState, step: int, kind: Kind) -> int:
    """Returns how many batches of this kind the step is known to have.

    Dynamic sampling adds a round only once all earlier ones are scored, so timing has no say.
    """
    if kind != "train":
        return state.eval_batches if kind == "eval" else 0
    for rounds in range(1, state.sampling_rounds):
        batches = rounds * state.batches_per_step
        entries = [state.units.get(Unit("reward", step, batch)) for batch in range(batches)]
        reports = [entry.report for entry in entries if entry and entry.report]
        is_all_scored = len(reports) == batches
        informative_groups = sum(report.informative_groups for report in reports)
        if not is_all_scored or informative_groups >= state.prompts_per_step:
            return batches
    return state.sampling_rounds * state.batches_per_step
