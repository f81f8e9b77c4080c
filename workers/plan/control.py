"""The transitions of a job as a whole: who holds it, and whether it runs.

Like those of its units, each edits the state in place, with no I/O, and is safe to repeat.
"""

from rollq.workers.plan.leases import LEASE_SECONDS, is_free
from rollq.workers.plan.planner import awaits_checkpoint, awaits_evaluation, ready_units
from rollq.workers.plan.silence import allow_for_silence, mark_seen
from rollq.workers.plan.state import Ending, Event, JobState, Lease, Runtime, State, Unit, UnitState

MAX_EVENTS, MAX_EVENT_LENGTH = 50, 3000


def note(state: JobState, now: float, text: str) -> None:
    state.events = [*state.events[1 - MAX_EVENTS :], Event(time=now, text=text[:MAX_EVENT_LENGTH])]


def note_outage(state: JobState, now: float, worker: str, cause: str) -> None:
    if not state.outage:
        state.outage = f"{worker}: {cause}"
        note(state, now, state.outage)


def holds_optimiser(state: JobState, worker: str) -> bool:
    return state.holder is not None and state.holder.worker == worker


def take_optimiser(
    state: JobState, now: float, worker: str, runtime: Runtime, lease_seconds: float = LEASE_SECONDS
) -> bool:
    """The first worker to take it starts the job."""
    allow_for_silence(state, now)
    if holds_optimiser(state, worker):
        return True
    if not state.is_active or not is_free(state.holder, now):
        return False
    if state.runtime is None:
        state.runtime, state.checkpointed_at = runtime, now
        if runtime.engine == "vllm" and "generate" not in state.vllm_stages:
            state.vllm_stages = [*state.vllm_stages, "generate"]
    if state.holder:
        note(state, now, f"{state.holder.worker} stopped answering.")
    if state.state == "queued":
        _become(state, "running")
        state.progressed_at = now
        for entry in state.units.values():
            entry.ready_at, entry.dispatched_at = now, None
    note(state, now, f"{worker} holds the optimiser, from step {state.step + 1}.")
    state.holder = Lease(worker=worker, expires=now + lease_seconds, seconds=lease_seconds)
    mark_seen(state, now)
    state.yielding = False
    state.unshared = []
    move_on(state, now)
    return True


def keep_optimiser(state: JobState, now: float, worker: str) -> bool:
    allow_for_silence(state, now)
    if state.holder and holds_optimiser(state, worker):
        state.holder.expires = now + state.holder.seconds
    return holds_optimiser(state, worker)


def yield_optimiser(state: JobState, now: float, worker: str, cause: str) -> None:
    """Has the holder finish its update and write a checkpoint. The job then queues again."""
    if holds_optimiser(state, worker) and not state.yielding:
        note(state, now, f"{worker} is handing the job back: {cause}.")
        state.yielding = True
        move_on(state, now)


def release_optimiser(state: JobState, now: float, worker: str) -> None:
    """At once, with no checkpoint."""
    if holds_optimiser(state, worker):
        state.holder, state.yielding = None, False
        for key, entry in state.units.items():
            if key.endswith(".update"):
                entry.lease = entry.dispatched_at = None
        # A change even if it stays paused, so that the store hears of its checkpoint.
        _become(state, "queued" if state.state == "running" else state.state, state.error)


def pause(state: JobState, now: float, fault: str | None = None) -> None:
    """Committed batches stay. After a fault there may be no room for a checkpoint."""
    if state.is_active or (fault and state.yielding):
        note(state, now, f"Paused: {fault}" if fault else "Paused.")
        _become(state, "paused", fault)
        state.yielding = state.holder is not None
        if fault and state.holder:
            release_optimiser(state, now, state.holder.worker)
        move_on(state, now)


def pause_for(state: JobState, now: float, cause: str) -> None:
    """With a checkpoint. Unfinished steps start afresh, as their scores may be the trouble."""
    if state.is_active or state.yielding:
        note(state, now, f"Paused: {cause}")
        _become(state, "paused", cause)
        state.yielding, state.units = state.holder is not None, {}
        move_on(state, now)


def resume(state: JobState, now: float, steps: int) -> None:
    """`steps` must be at least the job's present length."""
    if steps > state.steps:
        note(state, now, f"Extended from {state.steps} to {steps} steps.")
        state.steps = steps
        state.changes += 1
    if not state.is_active and (state.state != "succeeded" or state.step < steps):
        note(state, now, "Resumed.")
        _become(state, "running" if state.holder else "queued")
        state.yielding, state.stopped = False, None
    move_on(state, now)


def end(state: JobState, now: float, ending: Ending, error: str | None = None) -> None:
    if not state.has_ended:
        note(state, now, f"{ending.capitalize()}. {error or ''}".strip())
        _become(state, ending, error)
        state.holder, state.yielding, state.units = None, False, {}


def move_on(state: JobState, now: float) -> None:
    """Draws the consequences of any change."""
    remaining = state.published_step < state.last_step
    remaining = remaining or awaits_evaluation(state) or awaits_checkpoint(state)
    if state.holder and not remaining:
        end(state, now, "succeeded")
    if state.holder and state.yielding:
        update = state.units.get(Unit("update", state.step + 1).key)
        is_busy = awaits_checkpoint(state) or (update and not is_free(update.lease, now))
        if not is_busy or is_free(state.holder, now):
            release_optimiser(state, now, state.holder.worker)
    for unit in ready_units(state):
        state.units.setdefault(unit.key, UnitState(ready_at=now))


def _become(state: JobState, new: State, error: str | None = None) -> None:
    state.state, state.error = new, error
    state.changes += 1
