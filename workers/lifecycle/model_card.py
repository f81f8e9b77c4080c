"""Says in Markdown what a version is, and how it was trained."""

import json
import re
from collections.abc import Callable
from pathlib import PurePath

from rollq.schemas.errors import printable
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.algorithms.teacher import Teacher, TeacherServer
from rollq.schemas.sections.sources import FileSource, HubData
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore

SHOWN_METRICS = re.compile(
    r"reward/mean|generate/response_len_mean|logprob/(response|teacher)_kl"
    r"|eval(_[\w-]+)?/(reward_mean|pass_at_\d+|loss|teacher_kl)"
)


def model_card(job_store: JobStore, state: JobState, step: int) -> str:
    """Returns the card of a step's version: facts about its job, and a table of metrics."""
    job = job_store.read_job(state)
    facts = [f"- {label}: {text}" for label, text in facts_of(job, state, _code).items()]
    table = _table(_first_and_last_metrics(job_store, state, step))
    paragraphs = [
        _hub_header(job),
        f"# {_code(job.name)}",
        f"Step {step} of the rollq job {_code(state.id)}.",
        "\n".join(facts),
        "\n".join(table),
        "Metrics are on the job's own prompts. The export's `job.yaml` has every setting.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _hub_header(job: Job) -> str:
    """Makes the block of YAML that the hub reads at the top of a card."""
    method = "reinforcement-learning" if job.algorithm.needs_rewards else job.algorithm.type
    header = {"library_name": "transformers", "tags": ["rollq", method]}
    if job.model.revision:  # Only a model from the hub has one.
        header["base_model"] = job.model.path
    # JSON is YAML, and needs no care with quotes.
    lines = [f"{key}: {json.dumps(value)}" for key, value in header.items()]
    return "\n".join(["---", *lines, "---"])


def facts_of(job: Job, state: JobState, quote: Callable[[str], str]) -> dict[str, str]:
    """Describes the job, by label, with `quote` around each text that is the user's.

    A file goes by its name alone, as a card or a report gets shared.
    """
    model = job.model
    start = f"{model.path}@{model.revision}" if model.revision else PurePath(model.path).name
    if state.steps:
        facts = {"Starting model": quote(start), **_of_training(job, state, quote)}
    else:
        rewards = ", ".join(map(quote, job.reward_names))
        facts = {"Model": quote(state.parent or start), "Rewards": rewards}
    return {label: text for label, text in facts.items() if text}


def _of_training(job: Job, state: JobState, quote: Callable[[str], str]) -> dict[str, str]:
    model = job.model
    sources = job.data.train if isinstance(job.data.train, list) else [job.data.train]
    data = [_name_of(source) for source in sources]
    teacher = job.algorithm.taught_by
    weights = "a LoRA adapter" if job.lora else "all weights"
    if model.quantize:
        weights += " over 4-bit weights"
    return {
        "Starts from" if state.origin else "Branch of": quote(state.parent) if state.parent else "",
        "Algorithm": f"{quote(PurePath(job.algorithm.type).name)} on {weights}, in {model.dtype}",
        "Teacher": quote(_name_of(teacher)) if teacher else "",
        "Data": ", ".join(map(quote, data)),
        "Rewards": ", ".join(map(quote, job.reward_names)),
        "A step": f"{job.train.prompts_per_step} prompts with {job.generate.rollouts_per_prompt} "
        f"responses of up to {job.generate.max_new_tokens} tokens",
        "Learning rate": f"{job.train.learning_rate:g}, {job.train.schedule}",
    }


def _name_of(source: str | HubData | FileSource | Teacher) -> str:
    """Names data or a teacher: by its id on the hub or a server, or else by its path's end."""
    if isinstance(source, HubData):
        return source.dataset
    if isinstance(source, TeacherServer):
        return source.model
    path = PurePath(source if isinstance(source, str) else source.path)
    return path.name if path.is_absolute() else str(path)


def _first_and_last_metrics(job_store: JobStore, state: JobState, last: int) -> dict[int, Metrics]:
    """Reads the metrics of the first and the last step, and of the first and last evaluation."""
    steps = sorted({state.first_step + 1, last})
    by_step = {step: dict(job_store.read_record(state, step).metrics) for step in steps}
    evaluations = job_store.read_evaluations(state, up_to=last)
    if evaluations:
        for evaluation in (evaluations[0], evaluations[-1]):
            by_step.setdefault(evaluation.step, {}).update(evaluation.metrics)
    return by_step


def _table(by_step: dict[int, Metrics]) -> list[str]:
    """Makes the lines of a table with a row for each metric shown and a column for each step."""
    steps = sorted(by_step)
    names = {name for metrics in by_step.values() for name in metrics}
    heading = ["metric", *(f"step {step}" for step in steps)]
    rows = [heading, ["---"] * len(heading)]
    for name in sorted(filter(SHOWN_METRICS.fullmatch, names)):
        values = [by_step[step].get(name) for step in steps]
        cells = ["" if value is None else f"{value:.4g}" for value in values]
        rows.append([f"`{name}`", *cells])
    return [f"| {' | '.join(row)} |" for row in rows]


def _code(text: str) -> str:
    """Puts a user's text on one line between backticks, inside which nothing is markup."""
    words = printable(text).replace("`", " ").split()
    return f"`{' '.join(words)}`"
