"""Says in Markdown what a version is, and how it was trained."""

import json
import re
from pathlib import PurePath

from rollq.schemas.errors import printable
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore

SHOWN = re.compile(
    r"reward/mean|generate/response_len_mean|logprob/response_kl|eval/(reward_mean|pass_at_\d+)"
)


def model_card(job_store: JobStore, state: JobState, step: int) -> str:
    job = job_store.read_job(state)
    steps = sorted({state.first_step + 1, step})
    columns = {number: dict(job_store.read_record(state, number).metrics) for number in steps}
    evaluations = [entry for entry in job_store.read_evaluations(state) if entry.step <= step]
    for evaluation in evaluations[:1] + evaluations[-1:]:
        columns.setdefault(evaluation.step, {}).update(evaluation.metrics)
    # The hub reads this block. JSON is YAML, and needs no care with quotes.
    header = {"library_name": "transformers", "tags": ["rollq", "reinforcement-learning"]}
    header |= {"base_model": job.model.path} if job.model.revision else {}
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---", ""]
    lines += [f"# {_code(job.name)}", "", f"Step {step} of the rollq job {_code(state.id)}.", ""]
    lines += [f"- {label}: {text}" for label, text in _facts(job, state).items() if text]
    lines += ["", *_table(dict(sorted(columns.items()))), ""]
    lines += ["Rewards are on the job's own prompts. `job.yaml` has every setting.", ""]
    return "\n".join(lines)


def _facts(job: Job, state: JobState) -> dict[str, str | None]:
    """Files by their names alone, as a card gets shared."""
    model, sources = job.model, job.data.train
    start = f"{model.path}@{model.revision}" if model.revision else PurePath(model.path).name
    data = [
        PurePath(source).name if isinstance(source, str) else source.dataset
        for source in (sources if isinstance(sources, list) else [sources])
    ]
    weights = "a LoRA adapter" if job.lora else "all weights"
    return {
        "Starting model": _code(start),
        "Branch of": state.parent and _code(state.parent),
        "Algorithm": f"{_code(PurePath(job.algorithm.type).name)} on {weights}, in {model.dtype}",
        "Data": ", ".join(map(_code, data)),
        "Rewards": ", ".join(map(_code, job.reward_names)),
        "A step": f"{job.train.prompts_per_step} prompts with {job.generate.rollouts_per_prompt} "
        f"responses of up to {job.generate.max_new_tokens} tokens",
        "Learning rate": f"{job.train.learning_rate:g}, {job.train.schedule}",
    }


def _table(columns: dict[int, Metrics]) -> list[str]:
    names = sorted(
        {name for metrics in columns.values() for name in filter(SHOWN.fullmatch, metrics)}
    )
    rows = [["metric", *(f"step {step}" for step in columns)], ["---"] * (len(columns) + 1)]
    for name in names:
        values = [metrics.get(name) for metrics in columns.values()]
        rows.append([f"`{name}`", *("" if value is None else f"{value:.4g}" for value in values)])
    return [f"| {' | '.join(row)} |" for row in rows]


def _code(text: str) -> str:
    """Inside backticks nothing is markup."""
    return f"`{' '.join(printable(text).replace('`', ' ').split())}`"
