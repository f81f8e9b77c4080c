"""Shows a job's status in a Jupyter notebook."""

import functools
import sys
from typing import TYPE_CHECKING, Any

from rollq.api.following.evaluations import evaluation_table
from rollq.api.summaries import summarise, summarise_evaluation
from rollq.schemas.errors import printable
from rollq.schemas.redaction import redact

if TYPE_CHECKING:
    import jinja2

    from rollq.api.status import JobStatus


def in_notebook() -> bool:
    """Tells whether this process is the kernel of a notebook, which can show HTML."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def status_html(status: "JobStatus", **panel: Any) -> str:
    """Returns a job's status as HTML, with what only a panel has: its link, notes and pictures."""
    evaluation = status.evaluation
    is_evaluation = status.steps == 0
    lines = {
        "latest": summarise(status.metrics) if status.metrics else None,
        "eval": summarise_evaluation(evaluation) if evaluation and not is_evaluation else None,
        "best step": status.best_step,
        "waiting": status.waiting,
        "stopped": status.stopped,
    }
    table = evaluation_table(evaluation) if is_evaluation else []
    return _template().render(status=status, lines=lines, table=table, **panel)


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    environment.filters["text"] = lambda value: printable(redact(str(value)))
    return environment.get_template("status.html.jinja")
