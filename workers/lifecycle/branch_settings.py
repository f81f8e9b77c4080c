"""Which settings a branch takes from its parent, and which it may not change."""

from collections import defaultdict

from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.sections.algorithms.own import OwnConfig
from rollq.schemas.sections.algorithms.teacher import TeacherModel
from rollq.schemas.sections.sources import named_sources
from rollq.schemas.template import fields_of

# The keys of a reward or algorithm that decide what is copied for it, or checked against the data.
SOURCE_KEYS = {
    "type",
    "function",
    "include",
    "model",
    "revision",
    "store_weights",
    "answer_column",
    "when",
    "template",
    "convention",
    "response_column",
    "in_episode",
}
# The keys of `environment` that decide which code is copied, and what tools it has.
ENVIRONMENT_KEYS = {"tools", "class_name", "agent", "include", "kwargs", "tool_schemas"}
# The keys of `data` that decide which rows are copied.
DATA_KEYS = {
    "train",
    "eval",
    "eval_split",
    "format",
    "encoding",
    "prompt_column",
    "prompt_parts",
    "ignore_columns",
}
# The settings that a branch's own job file need not repeat.
INHERITED_KEYS = (
    ("model", "quantize"),
    ("model", "head_dtype"),
    ("train", "rounding"),
    ("train", "recompute"),
)


def with_settings_of(parent: Job, job: Job) -> Job:
    """Gives a job the parent's value of each inherited setting that its file leaves out."""
    inherited: dict[str, dict[str, object]] = defaultdict(dict)
    for section, key in INHERITED_KEYS:
        # Without an adapter, 4 bits would be no valid job. Such a branch is refused later.
        can_inherit = key != "quantize" or job.lora is not None
        if can_inherit and key not in getattr(job, section).model_fields_set:
            inherited[section][key] = getattr(getattr(parent, section), key)
    if job.model.start_file and parent.model.source_job:
        inherited["model"]["path"] = parent.model.path
    return job.replace(**inherited)


def check_same_model(parent: Job, parent_id: str, job: Job) -> None:
    """Refuses a job that cannot load its parent's checkpoint."""
    has_same_model = (
        job.model.path == parent.model.path
        and job.model.revision in (None, parent.model.revision)
        and job.model.dtype in ("auto", parent.model.dtype)
        and job.model.quantize == parent.model.quantize
        and job.lora == parent.lora
    )
    if not has_same_model:
        raise InputError(
            f"model, lora: a branch goes on training the model of {parent_id}, which "
            f"is {parent.model.path}. Leave both as they are in that job."
        )
    if job.model.store_weights and parent.model.revision and not parent.model.store_weights:
        raise InputError(
            f"model.store_weights: a branch copies the model's files from {parent_id}, "
            "which has no weights among them. Leave it out, and fill each worker's HF_HOME."
        )
    if job.train.rounding != parent.train.rounding:
        raise InputError(
            "train.rounding: it decides where the master weights start, and a branch goes on "
            f"from those of {parent_id}. Leave it at {parent.train.rounding}."
        )


def check_same_files(parent: Job, job: Job) -> None:
    """Refuses a job that needs other files than those that were copied for its parent."""
    has_its_algorithm = _algorithm_sources(job) in (None, _algorithm_sources(parent))
    if not (has_its_algorithm and _sources(job) == _sources(parent)):
        raise InputError(
            "--from: these overrides name other data, code or rewards. Give a job file too."
        )


def _sources(job: Job) -> list[object]:
    """Lists the settings that decide which data and rewards are copied for a job."""
    data = job.data.model_dump(include=DATA_KEYS)
    if job.data.train_names:
        data["train"] = [
            one.model_dump(exclude={"weight"}) for one in named_sources(job.data.train)
        ]
    return [
        data,
        fields_of(job.data.prompt_template),
        job.environment and job.environment.model_dump(include=ENVIRONMENT_KEYS),
        *(reward.model_dump(include=SOURCE_KEYS) for reward in job.rewards),
    ]


def _algorithm_sources(job: Job) -> object:
    """Returns what decides the code, model or column that a job's algorithm reads, if any."""
    algorithm = job.algorithm
    if isinstance(algorithm.taught_by, TeacherModel):
        return algorithm.taught_by.model_dump(exclude={"dtype"})
    reads_inputs = isinstance(algorithm, OwnConfig) or not algorithm.samples_responses
    return algorithm.model_dump(include=SOURCE_KEYS) if reads_inputs else None
