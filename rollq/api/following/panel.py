"""Shows a job's progress in a notebook, as one output that is kept current."""

import base64
import time
from typing import TYPE_CHECKING, Any, Self

from rollq.api.following.notebook import status_html
from rollq.workers.lifecycle.report.curves import charts
from rollq.workers.lifecycle.report.history import History
from rollq.workers.lifecycle.report.page import render_chart
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore

if TYPE_CHECKING:
    from rollq.api.status import JobStatus

CHARTS_SHOWN = 2
# A kernel that sends too much in a short time is cut off by its server.
REDRAW_SECONDS = 1.0


class NotebookPanel:
    """The display of a job's progress in a notebook: its state, its link and its first curves."""

    def __init__(self) -> None:
        self._history = History()
        self._link: str | None = None
        self._notes: list[str] = []
        self._status: JobStatus | None = None
        self._handle: Any = None
        self._shown = ""
        self._drawn_at = -REDRAW_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._draw()

    def show_link(self, link: str | None) -> None:
        self._link = link

    def show_steps(self, job_store: JobStore, state: JobState) -> None:
        """Adds the steps and the evaluations that are new in this state to the curves."""
        self._history.catch_up(job_store, state, state.step)

    def show(self, status: "JobStatus") -> None:
        self._status = status
        if time.monotonic() - self._drawn_at >= REDRAW_SECONDS:
            self._draw()

    def say_once(self, text: str, style: str = "") -> None:
        if text not in self._notes:
            self._notes.append(text)
            self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        if self._status is None:
            return
        self._drawn_at = time.monotonic()
        shown = charts(self._history, has_several_rewards=False)[:CHARTS_SHOWN]
        # As pictures of their own, whose styles cannot reach the rest of the notebook.
        pictures = [(chart, base64.b64encode(render_chart(chart).encode())) for chart in shown]
        status = self._status
        html = status_html(status, link=self._link, notes=self._notes, pictures=pictures)
        if html == self._shown:
            return
        self._shown = html
        text = f"{status.id} is {status.state}, at step {status.step} of {status.steps}."
        output = {"text/html": html, "text/plain": text}
        if self._handle is None:
            self._handle = display(output, raw=True, display_id=True)
        else:
            self._handle.update(output, raw=True)
