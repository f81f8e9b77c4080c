"""A few awkward rows, and a way to read files as submitting a job reads them."""

import csv
import io
import json

from rollq.pipeline.data.columns import value_at
from rollq.pipeline.data.conversation import conversation_of
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.rows.ingest import ingest
from rollq.pipeline.rewards.interface import Needs
from rollq.schemas.job_file import load_job

PAIRS = [('Café, "crème"; 5 €?', "007"), ("Two\nlines", "1,250"), ("null", "NA")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(pairs=PAIRS, header=("prompt", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *pairs])
    return text.getvalue()


class Read:
    """What submitting makes of a job with these files, of which the first is `data.train`."""

    def __init__(self, folder, files, rewards=({"type": "exact"},), **data):
        for name, content in files.items():
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        fields = {"model": "m", "data": {"train": next(iter(files))} | data, "rewards": rewards}
        (folder / "job.yaml").write_text(json.dumps(fields))
        job = load_job(folder / "job.yaml")
        self.inputs = Inputs(job, folder / "inputs")
        needs = [Needs("required" if reward.type == "exact" else "no") for reward in job.rewards]
        self.job = ingest(self.inputs, needs)
        self.rows = list(Dataset(self.inputs.train_file))
        self.conversations = [conversation_of(self.job.data, row) for row in self.rows]
        self.prompts = [conversation.prompt for conversation in self.conversations]
        self.notes = self.inputs.read_findings().notes

    @property
    def pairs(self):
        answers = [value_at(row, self.job.rewards[0].answer_column) for row in self.rows]
        return list(zip(self.prompts, answers, strict=True))
