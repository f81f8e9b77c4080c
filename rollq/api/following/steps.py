"""Gives a job's metrics as a row for each step: all at once, or each as it becomes complete."""

import inspect
from collections.abc import Callable

from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import InputError
from rollq.schemas.metrics import Metrics
from rollq.workers.plan.planner import awaits_evaluation
from rollq.workers.plan.records import rows_by_step
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore

# Is called with a step's row: `step`, its metrics, and those of its evaluation.
OnStep = Callable[[Metrics], object]


def last_complete_step(state: JobState) -> int:
    """Returns the last step that is not about to get more metrics. Before any, that is -1."""
    is_open = state.is_active and (awaits_evaluation(state) or state.published_step < state.step)
    return state.step - 1 if is_open else state.step


def step_rows(job_store: JobStore, state: JobState, after: int = -1) -> list[Metrics]:
    """Returns a row for each complete step after that one."""
    last = last_complete_step(state)
    if last <= after:
        return []
    steps = range(max(after, state.first_step) + 1, last + 1)
    records = in_parallel(lambda step: job_store.read_record(state, step), steps)
    evaluations = job_store.read_evaluations(state, after, up_to=last)
    return rows_by_step([*records, *evaluations])


class StepFeed:
    """Calls a function once with each step's row, in order."""

    def __init__(self, on_step: OnStep | None, after: int = -1) -> None:
        self._on_step = on_step
        self._after = after
        # Whether the function itself has raised an error.
        self.has_raised = False

    def advance(self, job_store: JobStore, state: JobState) -> None:
        """Passes on the rows that are new in this state."""
        if self._on_step is None:
            return
        for row in step_rows(job_store, state, self._after):
            self._after = int(row["step"] or 0)
            try:
                self._on_step(row)
            except Exception:
                self.has_raised = True
                raise


def check_on_step(on_step: OnStep | None) -> None:
    """Refuses a function that would only fail once the first step is done."""
    if on_step is None:
        return
    if inspect.iscoroutinefunction(on_step):
        raise InputError("on_step: nothing would await it. Give a function that is not async.")
    try:
        inspect.signature(on_step).bind({})
    except TypeError:
        raise InputError(
            "on_step: give a function of one argument, a dict with `step` and its metrics."
        ) from None
    except ValueError:
        pass  # Some of Python's own have no signature.
