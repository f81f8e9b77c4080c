"""Names a job's MLflow run so that the runs of a sweep can be told apart in a narrow column."""

from collections import Counter
from collections.abc import Collection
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
VAGUE_ENDINGS |= {"checksum"}
# For the long keys that are often swept.
BRIEF_LABELS = {
    "algorithm.type": "algo",
    "entropy_bonus": "entropy",
    "learning_rate": "lr",
    "lora.rank": "rank",
    "max_new_tokens": "tokens",
    "prompts_per_step": "prompts",
    "rollouts_per_prompt": "rollouts",
    "temperature": "temp",
    "warmup_steps": "warmup",
    "weight_decay": "decay",
}


def run_name(job: Job, state: JobState) -> str:
    """Names a run by `mlflow.run_name` and the job's overrides, or else by the job's id."""
    own_name = job.mlflow.run_name or ""
    if state.sweep:
        # Beside a sweep's charts MLflow shows some 20 characters, and the swept values come last.
        pairs = reversed(_labelled(state.overrides))
        parts = [*(f"{BRIEF_LABELS.get(label, label)}={value}" for label, value in pairs), own_name]
    else:
        parts = [own_name, short_overrides(state.overrides)]
    one_line = " ".join(" ".join(parts).split())
    return one_line[:MAX_NAME_LENGTH] or state.id


def short_overrides(overrides: list[str]) -> str:
    """Writes the overrides that say how a job trains, as briefly as keeps them clear."""
    return " ".join(f"{label}={value}" for label, value in _labelled(overrides))


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """Gives each dotted key a label: its last part, unless that is vague or another key's too."""
    ending_counts = Counter(map(_ending, keys))
    labels = {}
    for key in keys:
        ending = _ending(key)
        is_vague = ending in VAGUE_ENDINGS or ending.isdecimal()
        labels[key] = key if is_vague or ending_counts[ending] > 1 else ending
    return labels


def _labelled(overrides: list[str]) -> list[tuple[str, str]]:
    """Returns the short key and the short value of each override that is shown."""
    shown = _shown_overrides(overrides)
    labels = short_keys(shown)
    return [(labels[key], _shortened(value)) for key, value in shown.items()]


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
