"""Names a job's MLflow run so that the runs of a sweep can be told apart in a narrow column."""

from collections import Counter
from pathlib import PurePath

from rollq.schemas.job import Job
from rollq.workers.plan.state import JobState

MAX_VALUE_LENGTH, MAX_LENGTH = 40, 250
# Last parts of keys that mean little by themselves.
VAGUE = {"type", "path", "train", "eval", "every", "rank", "weight", "function", "model"}


def run_name(job: Job, state: JobState) -> str:
    settings = dict(override.partition("=")[::2] for override in state.overrides)
    settings = {k: v for k, v in settings.items() if k.partition(".")[0] not in ("name", "mlflow")}
    endings = Counter(key.rpartition(".")[2] for key in settings)
    parts = [job.mlflow.run_name] if job.mlflow.run_name else []
    for key, value in settings.items():
        ending = key.rpartition(".")[2]
        is_clear = endings[ending] == 1 and ending not in VAGUE and not ending.isdecimal()
        shown = PurePath(value).name if value.startswith(("/", "./", "../", "~")) else value
        parts.append(f"{ending if is_clear else key}={shown[:MAX_VALUE_LENGTH]}")
    return " ".join(" ".join(parts).split())[:MAX_LENGTH] or state.id
