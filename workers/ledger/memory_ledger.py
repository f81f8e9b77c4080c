"""The ledger of an inline run."""

import threading
import time
from collections.abc import Callable

from rollq.workers.ledger.ledger import Arguments, Payload, Result, Transition, parse_state
from rollq.workers.plan import claiming, control
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit, Units, UnitState


class _PrivateUnits(Units):
    """A copy of a table of units, which copies each entry only when that is first asked for."""

    def __init__(self, original: Units) -> None:
        self._entries = dict(original._entries)
        self._spans = dict(original._spans)
        self._own: set[Unit] = set()

    def __getitem__(self, unit: Unit) -> UnitState:
        if unit not in self._own:
            self[unit] = _through_json(self._entries[unit])
        return self._entries[unit]

    def __setitem__(self, unit: Unit, entry: UnitState) -> None:
        self._entries[unit] = entry
        self._own.add(unit)

    def seal(self) -> None:
        """Detaches the entries from whoever edited them. Raises if one cannot be read back."""
        for unit in self._own & self._entries.keys():
            self._entries[unit] = _through_json(self._entries[unit])


class MemoryLedger:
    """The ledger of an inline run.

    It passes each state through JSON, so that what would not survive Redis does not survive here.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._documents: dict[str, str] = {}
        self._units: dict[str, Units] = {}
        self._batches: dict[str, Payload] = {}

    def create(self, state: JobState) -> None:
        units = Units()
        units.update({unit: _through_json(entry) for unit, entry in state.units.items()})
        for step in range(state.archived_step + 1, state.step + 2):
            for span in state.units.spans_of(step):
                units.add_span(step, span)
        with self._lock:
            self._documents[state.id] = state.model_dump_json()
            self._units[state.id] = units

    def delete(self, job_id: str) -> None:
        with self._lock:
            del self._documents[job_id]
            for fence in self._units.pop(job_id).outputs():
                self.drop_batch(job_id, fence)

    def read(self, job_id: str) -> JobState:
        with self._lock:
            state = parse_state(job_id, self._documents.get(job_id))
            state.units = _PrivateUnits(self._units[job_id])
        return state

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        with self._lock:
            state = parse_state(job_id, self._documents.get(job_id))
            units_before = self._units[job_id]
            units = state.units = _PrivateUnits(units_before)
            result = transition(state, self._clock(), *args, **kwargs)
            document = state.model_dump_json()
            JobState.model_validate_json(document)
            units.seal()
            self._documents[job_id] = document
            self._units[job_id] = units
            for fence in units_before.outputs() - units.outputs():
                self.drop_batch(job_id, fence)
            return result

    def renew_claim(self, job_id: str, unit: Unit, fence: str, seconds: float) -> bool:
        return self.change(job_id, claiming.renew, unit, fence)

    def renew_optimiser(self, job_id: str, worker: str, seconds: float) -> bool:
        return self.change(job_id, control.keep_optimiser, worker)

    def write_batch(self, job_id: str, fence: str, payload: Payload) -> None:
        self._batches[fence] = payload

    def read_batch(self, job_id: str, fence: str) -> Payload | None:
        return self._batches.get(fence)

    def drop_batch(self, job_id: str, fence: str) -> None:
        self._batches.pop(fence, None)


def _through_json(entry: UnitState) -> UnitState:
    return UnitState.model_validate_json(entry.model_dump_json())
