"""Puts the parts of a job's report together, and renders them."""

import functools
from typing import NamedTuple

import jinja2
from jinja2.runtime import Context

from rollq.schemas.errors import printable
from rollq.schemas.job import STAGES
from rollq.workers.lifecycle.model_card import facts_of
from rollq.workers.lifecycle.report import plot
from rollq.workers.lifecycle.report.curves import Chart, charts
from rollq.workers.lifecycle.report.distributions import distributions
from rollq.workers.lifecycle.report.examples import examples
from rollq.workers.lifecycle.report.history import History, Series, joined
from rollq.workers.plan.outbox.uploads import refusals
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore

# The latest values of those of these that a job has are shown under its name.
HEADLINES = (
    "reward/mean",
    "eval/reward_mean",
    "eval/loss",
    "logprob/teacher_kl",
    "eval/teacher_kl",
)
# The metrics that are time worked, by what the report calls each.
WORK = {
    **{str(stage): f"{stage}/seconds" for stage in STAGES},
    "writing versions": "update/publish_seconds",
    "evaluation": "eval/seconds",
}


class Work(NamedTuple):
    """The time that one kind of work took in the whole job."""

    name: str
    seconds: float
    share: float


def render_report(
    job_store: JobStore, state: JobState, last: int, history: History | None = None
) -> str:
    """Returns the HTML of a job's report as of a step.

    Given the `history` of an earlier call, it reads only the records that are new since then.
    """
    history = history or History()
    history.catch_up(job_store, state, last)
    job = job_store.read_job(state)
    steps = history.steps
    evaluations = history.evaluations
    records = [record for record in (steps.latest, evaluations.latest) if record]
    latest = {name: value for record in records for name, value in record.metrics.items()}
    totals = _totals(steps) | _totals(evaluations)
    return (
        _templates()
        .get_template("page.html.jinja")
        .render(
            job=job,
            state=state,
            last=last,
            steps=steps,
            evaluations=evaluations,
            facts=facts_of(job, state, quote=str),
            headlines={name: latest[name] for name in HEADLINES if name in latest},
            # What MLflow has refused says nothing about the training.
            warnings=[text for text in state.warnings.values() if text not in refusals(state)],
            distributions=distributions(steps.periods or evaluations.periods),
            charts=charts(history, has_several_rewards=len(job.rewards) > 1),
            work=_work(totals),
            wall_seconds=totals.get("step/seconds"),
            step_groups=examples(job_store, job, steps.latest) if steps.latest else [],
            eval_groups=examples(job_store, job, evaluations.latest) if evaluations.latest else [],
        )
    )


def render_chart(chart: Chart) -> str:
    """Returns one of the report's pictures of curves as an SVG file."""
    return _templates().get_template("chart.svg.jinja").render(chart=chart)


def _totals(series: Series) -> dict[str, float]:
    return joined(series.periods).sums if series.periods else {}


def _work(totals: dict[str, float]) -> list[Work]:
    seconds = {name: totals[metric] for name, metric in WORK.items() if metric in totals}
    whole = sum(seconds.values()) or 1.0
    return [Work(name, own, own / whole) for name, own in seconds.items()]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


@jinja2.pass_context  # Or Jinja would also apply it to the templates' constants.
def _spelled_out(_context: Context, value: object) -> object:
    """Shows control characters, which could hide text or reverse it. Markup is the templates'."""
    return printable(value) if type(value) is str else value


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_spelled_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": plot.number, "duration": _duration}
    environment.globals["frame"] = plot
    return environment
