"""Measures a job's prompts as the model will see them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.demonstration import prompt_of
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.schemas.job import Job

MAX_MEASURED_ROWS = 5000
# Fewer rows are measured if they are large, as every submit does this.
MAX_MEASURED_BYTES = 2**23
MIN_MEASURED_ROWS = 20
PROMPTS_PER_CALL = 128
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Prompts:
    """What `rollq check` shows of one file's prompts. The fields are keys of its JSON output."""

    rows: int
    # The text of the first prompt's ids, which is what the model reads.
    first: str
    # The number of rows, evenly spread, from which the fields below are taken.
    measured: int
    # The prompts' lengths, by the names in PERCENTILES.
    tokens: dict[str, int]
    limit: int | None
    overlong_fraction: float
    # Whether most prompts have special tokens already, around which the chat template puts more.
    templated_twice: bool


def even_subset(dataset: Dataset, count: int) -> dict[int, Row]:
    """Returns up to `count` rows by their index, evenly spread from the first to the last."""
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), count)).round().astype(int)
    return dataset.rows_at(indices.tolist())


def survey_prompts(file: Path, job: Job, tokenizer: Tokenizer) -> Prompts:
    """Renders and tokenises a subset of a stored file's prompts."""
    dataset = Dataset(file)
    affordable = MAX_MEASURED_BYTES * len(dataset) // file.stat().st_size
    rows = even_subset(dataset, max(MIN_MEASURED_ROWS, min(MAX_MEASURED_ROWS, affordable)))
    prompts = [prompt_of(job, row) for row in rows.values()]
    rendered = [tokenizer.render(prompt) for prompt in prompts]
    # In parts, as a tokenizer keeps much more than the ids of each call.
    parts = [
        rendered[at : at + PROMPTS_PER_CALL] for at in range(0, len(rendered), PROMPTS_PER_CALL)
    ]
    lengths = np.array([len(ids) for part in parts for ids in tokenizer.uncut_ids(part)])
    is_overlong = lengths > (tokenizer.limit or np.inf)
    first_ids, _ = tokenizer.encode(prompts[0])
    special_tokens = tokenizer.special_tokens if tokenizer.is_chat else []
    with_special_tokens = [
        prompt for prompt in prompts if any(token in prompt.text for token in special_tokens)
    ]
    return Prompts(
        rows=len(dataset),
        first=tokenizer.text_of(first_ids),
        measured=len(prompts),
        tokens={
            name: round(np.percentile(lengths, percent)) for name, percent in PERCENTILES.items()
        },
        limit=tokenizer.limit,
        overlong_fraction=float(is_overlong.mean()),
        templated_twice=len(with_special_tokens) > len(prompts) / 2,
    )
