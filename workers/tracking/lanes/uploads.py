"""Uploads the artifacts that a job's MLflow run is owed."""

import contextlib
from collections.abc import Iterator

from rollq.schemas.errors import RollqError
from rollq.workers.faults import Outage
from rollq.workers.plan.outbox import uploads
from rollq.workers.tracking.mlflow_errors import in_own_words, is_refusal
from rollq.workers.tracking.mlflow_run import MlflowRun
from rollq.workers.tracking.turn import Turn

# After this many artifacts of one job, the other jobs get their turn.
UPLOADS_A_TURN = 50


def upload_artifacts(turn: Turn) -> None:
    """Uploads what is due. An artifact that fails is tried again later, or is left out."""
    # Drawing takes seconds and memory to import, which only the worker that logs should pay.
    from rollq.workers.tracking.mlflow_artifacts import upload_artifact

    with _asking_for_check_on_error(turn):
        run = _the_run(turn)
    for _ in range(UPLOADS_A_TURN):
        upload = turn.ledger.change(turn.job_id, uploads.next_upload)
        if upload is None or turn.closing.is_set():
            return
        state = turn.read()
        try:
            upload_artifact(run, turn.job_store, state, upload)
        except Outage:
            raise
        except Exception as error:
            # It is the artifact's fault only if MLflow still answers, and has the run.
            with _asking_for_check_on_error(turn):
                _the_run(turn)
            if is_refusal(error):
                turn.mark(uploads.mark_refused, upload, in_own_words(error))
            else:
                turn.mark(uploads.mark_failed, upload, in_own_words(error), turn.patience)
        else:
            turn.mark(uploads.mark_uploaded, upload)


def _the_run(turn: Turn) -> MlflowRun:
    run = MlflowRun.find(turn.settings, turn.read())
    if run is None:
        raise RollqError("Its run was deleted.")
    return run


@contextlib.contextmanager
def _asking_for_check_on_error(turn: Turn) -> Iterator[None]:
    """Leaves an error to the lane of the points, which shows it or replaces the run."""
    try:
        yield
    except Exception:
        turn.mark(uploads.ask_for_check)
        raise
