"""`rollq sync`: fills a job's MLflow run from the store."""

from rollq.cli.shared import JobId
from rollq.local.console import say
from rollq.schemas.errors import RollqError


def sync(job_id: JobId) -> None:
    """Log what MLflow lacks of a job, from the store. A run that was deleted is filled anew."""
    from rollq.api import syncing
    from rollq.api.lookup import Lookup
    from rollq.workers.plan.outbox.delays import delays
    from rollq.workers.plan.outbox.uploads import refusals
    from rollq.workers.settings import Settings

    lookup = Lookup(Settings.from_environment())
    job_id = lookup.resolve(job_id)
    state = syncing.sync(lookup, job_id)
    if state.is_active or state.holder:
        say(f"{job_id} is {state.state}, and its workers will log what is missing.")
        return
    if refusals(state) or syncing.lacks_in_mlflow(state):
        problems = [*refusals(state), *delays(state)]
        raise RollqError("\n".join([f"MLflow does not have all of {job_id}.", *problems]))
    if state.tracking.run_id:
        say(f"{job_id} is logged, as the run {state.tracking.run_id} in {state.tracking.server}.")
    else:
        say(f"{job_id} never started, so it has no run.")
