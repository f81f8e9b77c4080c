"""Tries a job's demonstrations on its tokenizer, and measures how long their responses get."""

import json
from collections.abc import Iterator

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.segments import segments_of
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.dry_run.prompts import even_subset
from rollq.pipeline.stages.demonstrations import warnings_on

# So many of each file's largest rows are measured, and as many again that are evenly spread.
MEASURED_ROWS = 100
# Room for a response that is longer than any that was measured.
MARGIN = 1.25


def check_demonstrations(inputs: Inputs) -> None:
    """Adds to the findings the limit that responses need, and notes on what rows would lose."""
    job = inputs.job
    tokenizer = Tokenizer(job, inputs.model_folder)
    has_limit = "max_new_tokens" in job.generate.model_fields_set
    longest = 0
    notes: dict[str, str] = {}
    for place, row in _rows_to_measure(inputs):
        for segment in segments_of(job, row, place, tokenizer):
            limit = job.generate.max_new_tokens if has_limit else len(segment.response_ids)
            segment.cut_to_fit(limit, tokenizer)
            longest = max(longest, len(segment.response_ids))
            notes = warnings_on(segment, place) | notes
    findings = inputs.read_findings()
    findings.response_tokens = round(MARGIN * longest)
    # A branch may have another limit or template than the job whose findings it has.
    for kind in ("prompt_truncated", "response_truncated", "reasoning_lost"):
        findings.notes.pop(kind, None)
    findings.notes |= notes
    inputs.write_findings(findings)


def _rows_to_measure(inputs: Inputs) -> Iterator[tuple[str, Row]]:
    for place, encoded in inputs.read_findings().example_rows.items():
        yield place, json.loads(encoded)
    files = [inputs.train_file, inputs.eval_file] if inputs.job.eval else [inputs.train_file]
    for dataset in map(Dataset, files):
        rows = even_subset(dataset, MEASURED_ROWS) | dataset.rows_at(dataset.largest(MEASURED_ROWS))
        for index, row in sorted(rows.items()):
            yield dataset.place(index), row
