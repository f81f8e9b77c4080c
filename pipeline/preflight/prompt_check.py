"""Tries the job's prompts on its tokenizer, and drops or refuses those that are too long."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rollq.pipeline.data.conversation import Conversation
from rollq.pipeline.data.dataset import Dataset, copy_rows
from rollq.pipeline.data.demonstration import prompt_of
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight import template_check
from rollq.pipeline.preflight.tokenizer_check import check_tokenizer
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job

PROMPTS_PER_CALL = 512
# What a tokenizer may add to a text: a BOS, an EOS, a first space.
ADDED_TOKENS = 3
# The characters to keep of the chat template's end, where it may open a tag for the response.
ENDING_LENGTH = 100


def check_prompts(inputs: Inputs) -> None:
    """Checks the stored prompts, and adds what it learns to the job's findings."""
    job = inputs.job
    findings = inputs.read_findings()
    tokenizer = Tokenizer(job, inputs.model_folder)
    dataset = Dataset(inputs.train_file)
    rows = {dataset.place(0): dataset[0]}
    rows |= {place: json.loads(row) for place, row in findings.example_rows.items()}
    examples = {place: prompt_of(job, row, response=-1) for place, row in rows.items()}
    for place, conversation in examples.items():
        try:
            tokenizer.encode(conversation)
        except InputError as error:
            raise InputError(f"{error} The prompt is that of {place}.") from None
    findings.template_ending = _template_ending(tokenizer, examples[dataset.place(0)])
    # A branch may have another template than the job whose findings it has.
    findings.notes = {
        kind: note
        for kind, note in findings.notes.items()
        if not kind.startswith(template_check.KIND)
    }
    findings.notes |= template_check.check_template(job.data, tokenizer, examples)
    findings.notes |= check_tokenizer(inputs, tokenizer)

    splits = [] if job.only_evaluates else [("train", inputs.train_file, tokenizer)]
    if job.eval:
        eval_tokenizer = Tokenizer(job.for_evaluation(), inputs.model_folder, section="eval")
        splits.append(("eval", inputs.eval_file, eval_tokenizer))
    if job.data.overlong_prompts in ("drop", "refuse"):
        for key, file, its_tokenizer in splits:
            note = _remove_overlong(file, job, its_tokenizer)
            if note:
                findings.notes[f"dropped_{key}"] = f"data.{key}: {note}"
    inputs.write_findings(findings)


def _template_ending(tokenizer: Tokenizer, example: Conversation) -> str | None:
    """Returns how the chat template ends a prompt whose row has no say in that."""
    if not tokenizer.is_chat:
        return None
    messages = example.messages
    while messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    try:
        return tokenizer.render(Conversation(messages))[-ENDING_LENGTH:]
    except InputError:
        return tokenizer.render(example)[-ENDING_LENGTH:]  # It needs the row's variables.


def _remove_overlong(file: Path, job: Job, tokenizer: Tokenizer) -> str | None:
    """Drops or refuses a file's overlong prompts, and returns a note if it dropped any."""
    dataset = Dataset(file)
    limit = tokenizer.limit
    if not limit:
        return None
    fitting = np.ones(len(dataset), dtype=bool)
    fix = "Raise data.max_prompt_tokens, or change data.overlong_prompts."
    for index in _overlong_indices(dataset, job, tokenizer, limit):
        if job.data.overlong_prompts == "refuse":
            raise InputError(f"{dataset.place(index)}: the prompt is over {limit} tokens. {fix}")
        fitting[index] = False
    if fitting.all():
        return None
    if not fitting.any():
        raise InputError(
            f"{dataset.place(0)}: this and every other prompt is over {limit} tokens. {fix}"
        )
    dropped = np.flatnonzero(~fitting)
    note = (
        f"{len(dropped):,} of {len(dataset):,} prompts are over {limit} tokens and were "
        f"dropped, the first at {dataset.place(int(dropped[0]))}."
    )
    copy_rows(file, fitting, file)
    return note


def _overlong_indices(
    dataset: Dataset, job: Job, tokenizer: Tokenizer, limit: int
) -> Iterator[int]:
    """Yields the index of each row whose prompt has more than `limit` tokens."""
    texts = enumerate(tokenizer.render(prompt_of(job, row)) for row in dataset)
    # A token has at least a byte, so most prompts need not be tokenised.
    doubtful = ((index, text) for index, text in texts if len(text.encode()) + ADDED_TOKENS > limit)
    while chunk := dict(itertools.islice(doubtful, PROMPTS_PER_CALL)):
        chunk_ids = tokenizer.uncut_ids(list(chunk.values()))
        for index, ids in zip(chunk, chunk_ids, strict=True):
            if len(ids) > limit:
                yield index
