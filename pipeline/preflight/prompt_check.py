"""Tries the job's prompts on its tokenizer, and drops or refuses those that are too long."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rollq.pipeline.data.conversation import prompt_of
from rollq.pipeline.data.dataset import Dataset, copy_rows
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.schemas.errors import InputError
from rollq.schemas.sections.data import DataConfig

PROMPTS_PER_CALL = 512
# What a tokenizer may add to a text: a BOS, an EOS, a first space.
ADDED_TOKENS = 3
ENDING_LENGTH = 100


def check_prompts(inputs: Inputs) -> None:
    job, findings = inputs.job, inputs.read_findings()
    tokenizer, dataset = Tokenizer(job, inputs.model_folder), Dataset(inputs.train_file)
    first = prompt_of(job.data, dataset[0])
    for place, prompt in {**findings.examples, dataset.place(0): first}.items():
        try:
            tokenizer.encode(prompt)
        except InputError as error:
            raise InputError(f"{error} The prompt is that of {place}.") from None
    ending = tokenizer.render(first)[-ENDING_LENGTH:]
    findings.template_ending = ending if tokenizer.is_chat else None
    files = {"train": (inputs.train_file, tokenizer)}
    if job.eval:
        files["eval"] = (
            inputs.eval_file,
            Tokenizer(job.for_evaluation(), inputs.model_folder, "eval"),
        )
    if job.data.overlong_prompts in ("drop", "refuse"):
        for key, (file, its_tokenizer) in files.items():
            if note := _remove_overlong(file, job.data, its_tokenizer):
                findings.notes[f"dropped_{key}"] = f"data.{key}: {note}"
    inputs.write_findings(findings)


def _remove_overlong(file: Path, data: DataConfig, tokenizer: Tokenizer) -> str | None:
    dataset, limit = Dataset(file), tokenizer.limit
    fitting = np.ones(len(dataset), dtype=bool)
    fix = "Raise data.max_prompt_tokens, or change data.overlong_prompts."
    for index in _overlong(dataset, data, tokenizer, limit) if limit else ():
        if data.overlong_prompts == "refuse":
            raise InputError(f"{dataset.place(index)}: the prompt is over {limit} tokens. {fix}")
        fitting[index] = False
    if fitting.all():
        return None
    if not fitting.any():
        raise InputError(
            f"{dataset.place(0)}: this and every other prompt is over {limit} tokens. {fix}"
        )
    note = (
        f"{(~fitting).sum():,} of {len(dataset):,} prompts are over {limit} tokens and were "
        f"dropped, the first at {dataset.place(int(fitting.argmin()))}."
    )
    copy_rows(file, fitting, file)
    return note


def _overlong(
    dataset: Dataset, data: DataConfig, tokenizer: Tokenizer, limit: int
) -> Iterator[int]:
    texts = enumerate(tokenizer.render(prompt_of(data, row)) for row in dataset)
    # A token has at least a byte, so most prompts need not be tokenised.
    doubtful = ((index, text) for index, text in texts if len(text.encode()) + ADDED_TOKENS > limit)
    while some := dict(itertools.islice(doubtful, PROMPTS_PER_CALL)):
        ids = tokenizer.whole_ids(list(some.values()))
        yield from (index for index, row in zip(some, ids, strict=True) if len(row) > limit)
