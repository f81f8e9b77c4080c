"""The job's prompts as the model will see them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.conversation import as_text, prompt_of
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.schemas.sections.data import DataConfig

SAMPLED_ROWS = 5000
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Prompts:
    rows: int
    # Rendered, and cut if it is too long.
    first: str
    # The rest is of so many rows, evenly spread.
    measured: int
    tokens: dict[str, int]
    limit: int | None
    overlong_fraction: float
    # Whether a prompt has special tokens of its own, around which the chat template puts more.
    templated_twice: bool


def sample_of(dataset: Dataset, count: int = SAMPLED_ROWS) -> dict[int, Row]:
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), count)).round().astype(int)
    return {index: dataset[index] for index in indices.tolist()}


def survey_prompts(file: Path, data: DataConfig, tokenizer: Tokenizer) -> Prompts:
    dataset = Dataset(file)
    prompts = [prompt_of(data, row) for row in sample_of(dataset).values()]
    lengths = np.array(list(map(len, tokenizer.whole_ids(list(map(tokenizer.render, prompts))))))
    ids, is_cut = tokenizer.encode(prompts[0])
    special = tokenizer.special_tokens if tokenizer.is_chat else []
    marked = [p for p in prompts if any(token in as_text(p) for token in special)]
    return Prompts(
        rows=len(dataset),
        first=tokenizer.decode(ids) if is_cut else tokenizer.render(prompts[0]),
        measured=len(prompts),
        tokens={name: round(np.percentile(lengths, q)) for name, q in PERCENTILES.items()},
        limit=tokenizer.limit,
        overlong_fraction=float((lengths > (tokenizer.limit or np.inf)).mean()),
        templated_twice=len(marked) > len(prompts) / 2,
    )
