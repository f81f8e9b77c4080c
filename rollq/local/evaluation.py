"""`rollq eval`: evaluates a model without training, in the queue or on this machine."""

from pydantic import PositiveInt

from rollq.api.arguments import checked
from rollq.api.client import Client
from rollq.api.evaluating.subject import Evaluation, reading_evaluation
from rollq.api.job_source import JobSource, Overrides
from rollq.api.lookup import Lookup
from rollq.api.status import JobStatus
from rollq.api.submitting import submit_job
from rollq.local.console import say
from rollq.local.one_job import Options, run_here
from rollq.local.progress import how_it_stopped, watch_job
from rollq.pipeline.system.user_code import refuse_while_importing
from rollq.schemas.errors import RollqError
from rollq.schemas.metrics import Metrics
from rollq.workers.settings import Settings


@checked
def evaluate(
    job: JobSource,
    overrides: Overrides = (),
    *,
    inline: bool = False,
    threads: PositiveInt | None = None,
    trials: bool = True,
) -> Metrics:
    """Evaluates a job file or dict, a model, or ID[@STEP], and returns the evaluation's metrics.

    Each mean comes with `_low` and `_high`, the ends of its 95% confidence interval. It runs in
    the queue if there is one, and else or with `inline` on this machine.
    """
    refuse_while_importing("rollq.evaluate")
    lookup = Lookup(Settings.from_environment())
    with reading_evaluation(lookup, job, overrides) as evaluation:
        if evaluation.warning:
            say(f"warning: {evaluation.warning}", "yellow")
        if lookup.settings.redis_url and not inline:
            status = _evaluate_in_queue(lookup, evaluation, trials=trials)
        else:
            options = Options(inline=inline, ui=False, threads=threads, trials=trials)
            status = run_here(lookup, evaluation.job, evaluation.overrides, options)
    if status.state != "succeeded":
        raise RollqError(how_it_stopped(status))
    return {name: value for name, value in status.evaluation.items() if name != "step"}


def _evaluate_in_queue(lookup: Lookup, evaluation: Evaluation, *, trials: bool) -> JobStatus:
    job_id = submit_job(
        lookup,
        lambda _applied_already: evaluation.job,
        evaluation.overrides,
        priority=0,
        branch_from=None,
        trials=trials,
    )
    say(f"job {job_id}", "bold")
    try:
        return watch_job(Client(), job_id)
    except KeyboardInterrupt:
        say(f"It stays in the queue. `rollq status {job_id}` will show its result.")
        raise
