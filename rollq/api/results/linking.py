"""Finds the page of MLflow's UI that shows a job's charts, or those of several jobs together."""

import contextlib
import time
from collections.abc import Sequence

from rollq.api.lookup import Found, Lookup
from rollq.api.results.quick_mlflow import QuickMlflow
from rollq.api.results.served_ui import served_ui
from rollq.pipeline.metrics.symptoms import LENGTH, REWARD
from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import RollqError
from rollq.schemas.job import REWARD_RANKING
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.tracking.experiments import artifact_location
from rollq.workers.tracking.links import View, experiments_link, run_link, runs_link
from rollq.workers.tracking.mlflow_run import BEST_EVALUATION, RECENT_REWARD, sweep_search
from rollq.workers.tracking.mlflow_setup import server_name

# With more, the search would not fit into a saved view.
MAX_LISTED_RUNS = 50


def link_to(lookup: Lookup, job_ids: Sequence[str], base_url: str | None = None) -> str | None:
    """Returns the link to the jobs' charts, or None if no UI is known that has them.

    MLflow is asked only for what the jobs' states do not tell. If it does not answer at once, the
    link is a plainer one.
    """
    jobs = in_parallel(lambda job_id: lookup.find(job_id, needs_redis=False), job_ids)
    states = [found.state for found in jobs]
    base_url = base_url or _address(lookup.settings, states)
    if base_url is None:
        return None
    if not states:
        return experiments_link(base_url)
    tracking = states[0].tracking
    if len(states) == 1 and tracking.experiment_id and tracking.run_id:
        return run_link(base_url, tracking.experiment_id, tracking.run_id)

    mlflow = QuickMlflow(lookup.settings, base_url)
    # The workers' server keeps its artifacts where it will, and never on this machine.
    is_the_workers = base_url in {state.tracking.server for state in states}
    artifacts = None if is_the_workers else artifact_location(lookup.settings)
    experiment_ids = _experiments_of(jobs, mlflow, artifacts)
    if not experiment_ids:
        return experiments_link(base_url)
    view = _view_of(states)
    # Only the page of one experiment has saved views, and one for each job would flood its menu.
    can_save = len(experiment_ids) == 1 and len(states) > 1
    is_saved = can_save and mlflow.set_experiment_tag(experiment_ids[0], *view.as_tag(time.time()))
    return runs_link(base_url, experiment_ids, view, is_saved=is_saved)


def _address(settings: Settings, states: Sequence[JobState]) -> str | None:
    """Returns the address of a UI that has the jobs' runs."""
    # The workers may know the same server by a name that only they can reach.
    if settings.tracking_page:
        return settings.tracking_page.rstrip("/")
    server = next((state.tracking.server for state in states if state.tracking.server), None)
    if server and server.startswith(("http://", "https://")):
        return server
    is_logged_here = not settings.tracking_uri and server in (None, server_name(settings))
    return served_ui(settings) if is_logged_here else None


def _experiments_of(jobs: Sequence[Found], mlflow: QuickMlflow, artifacts: str | None) -> list[str]:
    """Returns the ids of the experiments that have or will have the jobs' runs, as far as known."""
    experiment_ids = {found.state.tracking.experiment_id for found in jobs}
    not_started = [found for found in jobs if not found.state.tracking.experiment_id]
    names = set(in_parallel(_experiment_name, not_started))
    experiment_ids.update(
        mlflow.find_or_create_experiment(name, artifacts) for name in names if name
    )
    return sorted(filter(None, experiment_ids))


def _experiment_name(found: Found) -> str | None:
    with contextlib.suppress(RollqError):  # The status of a damaged job must still show.
        job = found.job_store.read_job(found.state)
        return job.mlflow.experiment or job.name
    return None


def _view_of(states: Sequence[JobState]) -> View:
    """Makes the view of the jobs' runs, with the best first."""
    first = states[0]
    sweep = first.sweep if all(state.sweep == first.sweep for state in states) else None
    are_evaluated = all(state.eval_every or state.best_evaluation for state in states)
    metric = first.ranking_metric if are_evaluated else REWARD
    # MLflow sorts by a metric's latest value, which for these two is what `rollq compare` ranks by.
    of_a_sweep = BEST_EVALUATION if are_evaluated else RECENT_REWARD
    training = REWARD if first.ranking_metric == REWARD_RANKING else "update/loss"
    return View(
        name=sweep or f"{len(states)} jobs",
        search=_search_for(states, sweep),
        order_by=of_a_sweep if all(state.sweep for state in states) else metric,
        lowest_first=metric not in (REWARD_RANKING, REWARD),
        curves=tuple(dict.fromkeys([metric, training, LENGTH])),
    )


def _search_for(states: Sequence[JobState], sweep: str | None) -> str:
    """Writes the narrowest search that finds the jobs' runs, also those that are yet to come."""
    if len(states) == 1:
        return f"tags.`rollq.job_id` = '{states[0].id}'"
    run_ids = [state.tracking.run_id for state in states]
    if all(run_ids) and len(run_ids) <= MAX_LISTED_RUNS:
        listed = ", ".join(f"'{run_id}'" for run_id in sorted(filter(None, run_ids)))
        return f"attributes.run_id IN ({listed})"
    if sweep:
        return sweep_search(sweep)
    # A search has no OR, and a run starts after its job was submitted.
    return f"attributes.start_time >= {int(min(state.submitted_at for state in states) * 1000)}"
