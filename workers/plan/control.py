"""The transitions of a job as a whole: who holds its optimiser, and whether it runs."""

from rollq.workers.plan.entering import enter_ready_units
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS, Lease, is_free
from rollq.workers.plan.planner import awaits_checkpoint, awaits_evaluation
from rollq.workers.plan.state import Ending, Event, JobState, Runtime, State
from rollq.workers.plan.units import Unit

MAX_EVENTS = 50
MAX_EVENT_LENGTH = 3000


def note(state: JobState, now: float, text: str) -> None:
    """Adds an event to the job's history, which keeps only the latest ones."""
    event = Event(time=now, text=text[:MAX_EVENT_LENGTH])
    state.events = [*state.events, event][-MAX_EVENTS:]


def note_outage(state: JobState, now: float, worker: str, cause: str) -> None:
    """Records why a worker cannot get on with the job, unless an outage is already known."""
    if not state.outage:
        state.outage = f"{worker}: {cause}"
        note(state, now, state.outage)


def holds_optimiser(state: JobState, worker: str) -> bool:
    """Returns whether the worker is the job's holder, as it is until another replaces it."""
    return state.holder is not None and state.holder.worker == worker


def take_optimiser(
    state: JobState,
    now: float,
    worker: str,
    runtime: Runtime,
    lease_seconds: float = DEFAULT_LEASE_SECONDS,
) -> bool:
    """Makes the worker the job's holder if the job wants one, and returns whether it is.

    The first worker to take the optimiser starts the job, and its `runtime` is kept for good.
    """
    if holds_optimiser(state, worker):
        return True
    if not state.is_active or state.awaits_source or not is_free(state.holder, now):
        return False
    if state.runtime is None:
        state.runtime = runtime
        state.checkpointed_at = now
        if runtime.engine == "vllm":
            state.requires["generate"] = sorted({*state.requires.get("generate", []), "vllm"})
    if state.holder:
        note(state, now, f"{state.holder.worker} stopped answering.")
    if state.state == "queued":
        _start_running(state, now)
    note(state, now, f"{worker} holds the optimiser, from step {state.step + 1}.")
    state.holder = Lease(worker=worker, expires=now + lease_seconds, seconds=lease_seconds)
    state.yielding = False
    state.unshared = []
    move_on(state, now)
    return True


def keep_optimiser(state: JobState, now: float, worker: str) -> bool:
    """Renews the worker's lease on the optimiser, and returns whether it still holds it."""
    if state.holder is None or state.holder.worker != worker:
        return False
    state.holder.expires = now + state.holder.seconds
    return True


def yield_optimiser(state: JobState, now: float, worker: str, cause: str) -> None:
    """Has the holder finish its update and write a checkpoint. The job then queues again."""
    if holds_optimiser(state, worker) and not state.yielding:
        note(state, now, f"{worker} is handing the job back: {cause}.")
        state.yielding = True
        move_on(state, now)


def release_optimiser(state: JobState, now: float, worker: str) -> None:
    """Takes the optimiser from the worker at once, with no checkpoint."""
    if not holds_optimiser(state, worker):
        return
    state.holder = None
    state.yielding = False
    for unit, entry in state.units.items():
        if state.served_as(unit.stage) == "update":
            entry.lease = None
    # It counts as a change even if the job stays paused, so that the store hears of its checkpoint.
    new_state = "queued" if state.state == "running" else state.state
    _become(state, new_state, state.error)


def pause(state: JobState, now: float, fault: str | None = None) -> None:
    """Pauses the job and keeps its committed batches.

    The holder writes a checkpoint first, except after a fault, when there may be no room for one.
    """
    if not (state.is_active or (fault and state.yielding)):
        return
    note(state, now, f"Paused: {fault}" if fault else "Paused.")
    _become(state, "paused", fault)
    state.yielding = state.holder is not None
    if fault and state.holder:
        release_optimiser(state, now, state.holder.worker)
    move_on(state, now)


def pause_for(state: JobState, now: float, cause: str) -> None:
    """Pauses the job with a checkpoint, for a cause that the user must see to.

    Unfinished steps start afresh, as their scores may be the trouble.
    """
    if not (state.is_active or state.yielding):
        return
    note(state, now, f"Paused: {cause}")
    _become(state, "paused", cause)
    state.yielding = state.holder is not None
    drop_all_units(state)
    move_on(state, now)


def resume(state: JobState, now: float, steps: int) -> None:
    """Lets a job go on, up to `steps` in all, which must be at least its present length."""
    if steps > state.steps:
        note(state, now, f"Extended from {state.steps} to {steps} steps.")
        state.steps = steps
        state.changes += 1
    has_work_left = state.state != "succeeded" or state.step < steps
    if not state.is_active and has_work_left:
        note(state, now, "Resumed.")
        _become(state, "running" if state.holder else "queued")
        state.yielding = False
        state.stopped = None
        if state.origin and state.lacks_model and not state.holder:
            state.origin.step = None  # The other job may have gone on since.
    move_on(state, now)


def set_priority(state: JobState, now: float, priority: int) -> None:
    """Gives the job another priority, which counts for its next unit and its place in the queue."""
    if priority != state.priority:
        note(state, now, f"Priority changed from {state.priority} to {priority}.")
        state.priority = priority
        state.changes += 1


def end(state: JobState, now: float, ending: Ending, error: str | None = None) -> None:
    """Ends the job and drops its holder and its units, unless it has ended already."""
    if state.has_ended:
        return
    note(state, now, f"{ending.capitalize()}. {error or ''}".strip())
    _become(state, ending, error)
    state.holder = None
    state.yielding = False
    drop_all_units(state)


def move_on(state: JobState, now: float) -> None:
    """Draws the consequences of a change to the job.

    It ends a job that is done, lets a yielding holder go, and enters the units that are ready.
    """
    if state.holder and _is_done(state):
        end(state, now, "succeeded")
    if state.holder and state.yielding:
        is_holder_gone = is_free(state.holder, now)
        if is_holder_gone or not _has_work_to_save(state, now):
            release_optimiser(state, now, state.holder.worker)
    enter_ready_units(state, now)


def drop_all_units(state: JobState) -> None:
    """Forgets every unfinished step's units, batches and failures."""
    state.units.clear()
    state.samplings = []
    state.votes = []


def _is_done(state: JobState) -> bool:
    if state.published_step < state.last_step:
        return False
    return not awaits_evaluation(state) and not awaits_checkpoint(state)


def _has_work_to_save(state: JobState, now: float) -> bool:
    """Returns whether the holder has a checkpoint to write, or is in the middle of an update."""
    update = state.units.get(Unit("update", state.step + 1))
    is_updating = update is not None and not is_free(update.lease, now)
    return awaits_checkpoint(state) or is_updating


def _start_running(state: JobState, now: float) -> None:
    """Takes the job out of the queue. Its time there counts for no step and no unit."""
    _become(state, "running")
    state.running_since = now
    state.progressed_at = now


def _become(state: JobState, new_state: State, error: str | None = None) -> None:
    state.state = new_state
    state.error = error
    state.changes += 1


def warn(state: JobState, now: float, kind: str, text: str) -> None:
    """Adds a warning to a job, unless it has one of that kind."""
    if kind not in state.warnings:
        note(state, now, f"Warning: {text}")
        state.warnings[kind] = text
