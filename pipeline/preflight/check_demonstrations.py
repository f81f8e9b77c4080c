"""Tries a job's demonstrations on its tokenizer, and measures how long their responses get."""

import json
from collections.abc import Iterator

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.segments import segments_of
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.dry_run.prompts import even_subset
from rollq.pipeline.stages.demonstrations import on_cut_response

# So many of each file's largest rows are measured, and as many again that are evenly spread.
MEASURED_ROWS = 100
# Room for a response that is longer than any that was measured.
MARGIN = 1.25


def check_demonstrations(inputs: Inputs) -> None:
    """Adds to the findings the limit that responses need, and a note if some are over the job's."""
    job = inputs.job
    # With the least room for a response, so that no prompt is cut for a limit that is yet to come.
    tokenizer = Tokenizer(job.replace(generate={"max_new_tokens": 1}), inputs.model_folder)
    longest_prompt = 0
    longest_response, its_place = 0, ""
    for place, row in _rows_to_measure(inputs):
        for segment in segments_of(job, row, place, tokenizer):
            longest_prompt = max(longest_prompt, len(segment.prompt_ids))
            if len(segment.response_ids) > longest_response:
                longest_response, its_place = len(segment.response_ids), place

    limit = round(MARGIN * longest_response)
    context = tokenizer.context
    if context:
        for_prompt = job.data.max_prompt_tokens or longest_prompt
        # If both cannot have their longest, each keeps at least half of the context.
        least = 0 if job.data.max_prompt_tokens else min(longest_response, context // 2)
        limit = min(limit, max(1, least, context - for_prompt))
    findings = inputs.read_findings()
    findings.response_tokens = limit
    if "max_new_tokens" in job.generate.model_fields_set:
        limit = job.generate.max_new_tokens
    findings.notes.pop("response_truncated", None)
    if longest_response > limit:
        findings.notes["response_truncated"] = on_cut_response(its_place, limit)
    inputs.write_findings(findings)


def _rows_to_measure(inputs: Inputs) -> Iterator[tuple[str, Row]]:
    for place, encoded in inputs.read_findings().example_rows.items():
        yield place, json.loads(encoded)
    files = [inputs.train_file, inputs.eval_file] if inputs.job.eval else [inputs.train_file]
    for dataset in map(Dataset, files):
        rows = even_subset(dataset, MEASURED_ROWS) | dataset.rows_at(dataset.largest(MEASURED_ROWS))
        for index, row in sorted(rows.items()):
            yield dataset.place(index), row
