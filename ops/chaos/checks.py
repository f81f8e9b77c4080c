"""What must hold after a chaos run. A check that fails exits with the reason."""

import sys
import time
from pathlib import Path

from rollq.schemas.job import STAGES
from tests.drivers import Finished, train
from tests.processes.ailing import BROKEN_LOSS, nan_logprobs
from tests.processes.pool import Pool
from tests.processes.services import wait_until
from tests.tiny import write_job

# Each step that is a multiple of this has a NaN log-prob, on the workers and inline.
NAN_EVERY = 4


def check_job(pool: Pool, job_id: str, file: Path) -> None:
    """Lets a job finish, and compares it with an inline run and with its MLflow run."""
    disturbed = pool.finish(job_id, seconds=1800)
    state = disturbed.state
    if state.state != "succeeded":
        sys.exit(f"{job_id} {state.state}: {state.error}")
    with nan_logprobs(NAN_EVERY):
        calm = train(file, f"train.steps={state.steps}")
    # As text, in which a NaN equals a NaN.
    if (disturbed.checksum, repr(disturbed.rollouts())) != (calm.checksum, repr(calm.rollouts())):
        sys.exit(f"{job_id} differs from an undisturbed run.")
    skipped = [record.step for record in disturbed.records if record.metrics["update/skipped"]]
    if skipped != list(range(NAN_EVERY, state.steps + 1, NAN_EVERY)):
        sys.exit(f"{job_id} skipped the updates of steps {skipped}, and not those with a NaN.")
    metrics = _check_points(pool, disturbed)
    retries = {stage: int(sum(disturbed.metric(f"{stage}/retries"))) for stage in STAGES}
    print(
        f"{job_id}, with the {state.plan} plan: {state.steps} steps, {len(skipped)} with a NaN, "
        f"are bit-identical to an inline run, and MLflow has {metrics} metrics once a step. Units "
        f"done again: {retries}"
    )


def check_broken_job(pool: Pool, model: Path) -> None:
    """Submits a job whose loss raises, and says how long it takes to fail."""
    file = write_job(pool.folder / "broken", model)
    (file.parent / "broken.py").write_text(BROKEN_LOSS)
    job_id = pool.client.submit(file, ["algorithm=broken.py:Broken"])
    submitted_at = time.monotonic()
    wait_until(lambda: pool.ledger.read(job_id).has_ended, 300)
    seconds = time.monotonic() - submitted_at
    state = pool.ledger.read(job_id)
    if state.state != "failed" or "ValueError: no luck" not in state.error:
        sys.exit(f"The broken job is {state.state}: {state.error}")
    print(f"A broken job failed after {seconds:.0f} s: {state.error}")


def _check_points(pool: Pool, finished: Finished) -> int:
    """Checks that the job's run has each point of the store once, and returns how many metrics."""
    state = finished.state
    mlflow = pool.mlflow
    run = mlflow.get_run(state.tracking.run_id).info
    if (run.lifecycle_stage, run.status) != ("active", "FINISHED"):
        sys.exit(f"The run of {state.id} is {run.lifecycle_stage} and {run.status}.")
    expected: dict[str, list[tuple[int, float]]] = {}
    for record in [*finished.records, *finished.job_store.read_evaluations(state)]:
        for name, value in record.metrics.items():
            expected.setdefault(name, []).extend([] if value is None else [(record.step, value)])
    for name, points in expected.items():
        logged = mlflow.get_metric_history(run.run_id, name)
        if sorted((point.step, point.value) for point in logged) != points:
            sys.exit(f"MLflow does not have {name} of {state.id} exactly once a step.")
    return len(expected)
