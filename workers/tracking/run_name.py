"""Names a job's MLflow run so that the runs of a sweep can be told apart in a narrow column."""

from collections import Counter
from pathlib import PurePath

from rollq.schemas.job import Job
from rollq.schemas.sections.model import JOB_PREFIX
from rollq.workers.plan.state import JobState

MAX_VALUE_LENGTH = 40
MAX_NAME_LENGTH = 250
# The overrides of these sections say nothing about how a job trains.
UNSHOWN_SECTIONS = ("name", "mlflow", "notify")
# Last parts of keys that mean little by themselves.
VAGUE_ENDINGS = {"type", "path", "train", "eval", "every", "rank", "weight", "function", "model"}


def run_name(job: Job, state: JobState) -> str:
    """Names a run by `mlflow.run_name` and the job's overrides, or else by the job's id."""
    overrides = _shown_overrides(state.overrides)
    ending_counts = Counter(_ending(key) for key in overrides)
    parts = [job.mlflow.run_name] if job.mlflow.run_name else []
    for key, value in overrides.items():
        ending = _ending(key)
        is_vague = ending in VAGUE_ENDINGS or ending.isdecimal()
        label = key if is_vague or ending_counts[ending] > 1 else ending
        parts.append(f"{label}={_shortened(value)}")
    one_line = " ".join(" ".join(parts).split())
    return one_line[:MAX_NAME_LENGTH] or state.id


def _shown_overrides(overrides: list[str]) -> dict[str, str]:
    """Returns the last value that each key was given, for the keys that belong in a name."""
    shown = {}
    for override in overrides:
        key, _, value = override.partition("=")
        section = key.partition(".")[0]
        # MLflow shows that as the run's parent, for whom this run would else be taken.
        names_a_job = section == "model" and value.startswith(JOB_PREFIX)
        if section not in UNSHOWN_SECTIONS and not names_a_job:
            shown[key] = value
    return shown


def _ending(key: str) -> str:
    return key.rpartition(".")[2]


def _shortened(value: str) -> str:
    """Cuts a value to its beginning, and a path to its file's name."""
    is_path = value.startswith(("/", "./", "../", "~"))
    shown = PurePath(value).name if is_path else value
    return shown[:MAX_VALUE_LENGTH]
