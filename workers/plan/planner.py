"""Which units of a job can run. Pure functions of its state."""

from rollq.schemas.job import Stage
from rollq.schemas.metrics import LOADING_STAGES
from rollq.workers.plan.state import JobState, Kind, Unit

BATCH_STAGES: dict[Kind, tuple[Stage, ...]] = {
    "train": ("generate", "reward", "logprob"),
    "eval": ("generate", "reward"),
    "version": (),
    "checkpoint": (),
}


def sampling_version(state: JobState, step: int) -> int:
    return max(0, step - 1 - state.staleness)


def version_of(state: JobState, unit: Unit) -> int:
    return sampling_version(state, unit.step) if unit.kind == "train" else unit.step


def awaits_evaluation(state: JobState) -> bool:
    if not state.eval_every or state.step <= state.evaluated_step:
        return False
    return state.step % state.eval_every == 0 or state.step in (state.first_step, state.last_step)


def awaits_version(state: JobState) -> bool:
    return state.published_step < state.step


def needs_unpublished(state: JobState, unit: Unit) -> bool:
    return unit.stage in LOADING_STAGES and version_of(state, unit) > state.published_step


def awaits_checkpoint(state: JobState) -> bool:
    wanted = state.checkpoint_due or state.yielding
    return wanted and state.step > max(state.checkpoints, default=0)


def inputs_of(state: JobState, unit: Unit) -> list[Unit]:
    """The units whose batches this one reads."""
    stages = BATCH_STAGES[unit.kind]
    if unit.stage == "update":
        batches = range(_batch_count(state, unit.step, unit.kind))
        return [unit._replace(stage=stages[-1], batch=batch) for batch in batches]
    earlier = stages[: stages.index(unit.stage)]
    return [unit._replace(stage=stage) for stage in earlier[-1:]]


def units_of(state: JobState, step: int, kind: Kind = "train") -> list[Unit]:
    """As far as they are known: dynamic sampling may add more."""
    batches = range(_batch_count(state, step, kind))
    units = [Unit(stage, step, batch, kind) for batch in batches for stage in BATCH_STAGES[kind]]
    return [*units, Unit("update", step, 0, kind)]


def ready_units(state: JobState) -> list[Unit]:
    """The uncommitted units whose inputs exist, claimed or not, oldest step first."""
    if state.state != "running" and not state.yielding:
        return []
    units = []
    if awaits_version(state) or awaits_checkpoint(state):
        units = units_of(state, state.step, "version" if awaits_version(state) else "checkpoint")
    if state.yielding:
        return units
    if awaits_evaluation(state):
        # Its result may make this version the best, which must then be there.
        waits = awaits_version(state)
        units += [
            u for u in units_of(state, state.step, "eval") if not (waits and u.stage == "update")
        ]
    # These are of the latest version, so they hold back the next update but not its sampling.
    updatable = None if units else state.step + 1
    # Later steps are sampled by versions that do not exist yet.
    for step in range(state.step + 1, min(state.last_step, state.step + 1 + state.staleness) + 1):
        units += [u for u in units_of(state, step) if u.stage != "update" or step == updatable]
    done = {key for key, unit in state.units.items() if unit.output}
    # Of each batch, whose units are listed in their order, only the first one left is ready.
    first_left: dict[object, Unit] = {}
    for unit in units:
        if unit.stage == "update":
            if all(source.key in done for source in inputs_of(state, unit)):
                first_left[unit] = unit
        elif unit[1:] not in first_left and unit.key not in done:
            first_left[unit[1:]] = unit
    return [
        unit
        for unit in first_left.values()
        if unit.stage in state.unshared or not needs_unpublished(state, unit)
    ]


def live_batches(state: JobState) -> set[str]:
    """The committed batches that some unit has yet to read."""
    latest: dict[str, str] = {}
    for key, unit in state.units.items():
        if unit.output:
            # Units enter the state in stage order, so a later stage replaces an earlier one.
            latest[key.rpartition(".")[0]] = unit.output
    return set(latest.values())


def _batch_count(state: JobState, step: int, kind: Kind) -> int:
    """Another round follows only once all earlier ones are scored, so timing has no say."""
    if kind != "train":
        return state.eval_batches if kind == "eval" else 0
    for rounds in range(1, state.sampling_rounds):
        batches = rounds * state.batches_per_step
        entries = [state.units.get(Unit("reward", step, batch).key) for batch in range(batches)]
        counts = [entry.report.informative_groups for entry in entries if entry and entry.report]
        if len(counts) < batches or sum(counts) >= state.prompts_per_step:
            return batches
    return state.sampling_rounds * state.batches_per_step
