"""Carries the prompts' pass rates from step to step through the store, for `data.skip_solved`.

A step's rates are committed with it, and steer the step that its version samples. So which prompts
rest depends on no worker's memory, and on no timing.
"""

import pyarrow as pa

from rollq.pipeline.data.order import Order
from rollq.pipeline.data.pass_rates import NO_RATES, PassRates
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.sources import passes_of
from rollq.schemas.metrics import Metrics
from rollq.workers.plan.records import Manifest
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore


class Solved:
    """One job's pass rates. A job that rests no prompts has none."""

    def __init__(self, job_store: JobStore, inputs: Inputs) -> None:
        self._job_store = job_store
        self._job = inputs.job
        is_on = inputs.job.data.skip_solved is not None
        self._order = Order(inputs, held_out=False) if is_on else None
        # The rates that were last read or written.
        self._latest: tuple[Manifest | None, PassRates] = None, NO_RATES

    def rates_after(self, state: JobState, step: int) -> PassRates:
        """Returns the rates after a finished step. Those of a branch's parent may be missing."""
        if self._order is None or step == 0:
            return NO_RATES
        manifest = self._job_store.read_record(state, step).pass_rates
        if manifest is None:
            return NO_RATES
        if manifest != self._latest[0]:
            with self._job_store.open(manifest) as folder:
                self._latest = manifest, PassRates.read(folder)
        return self._latest[1]

    def write(
        self, state: JobState, fence: str, rollouts: pa.Table
    ) -> tuple[Manifest | None, Metrics]:
        """Stores the rates after the next step, given its rollouts, and returns their metric."""
        if self._order is None:
            return None, {}
        step = state.step + 1
        passes = passes_of(rollouts, self._job)
        rates = self.rates_after(state, state.step).after(step, rollouts["row"].to_pylist(), passes)
        manifest = self._job_store.write_folder("pass_rates", step, fence, rates.write)
        self._latest = manifest, rates
        resting = self._order.rested_fraction(step + 1 + self._job.train.staleness, rates)
        return manifest, {"generate/rested_fraction": resting}
