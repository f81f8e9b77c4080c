"""Finds the data row that a rollout refers to. A batch has only its number."""

import functools
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.demonstration import prompt_of
from rollq.pipeline.data.row_texts import texts_of
from rollq.pipeline.inputs import Inputs
from rollq.schemas.rollouts import is_held_out


class StoredRow(NamedTuple):
    """A row of the data, and where its JSON lies among the job's inputs."""

    # Relative to the folder of the inputs.
    file: str
    start: int
    encoded: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.encoded)

    def parse(self) -> Row:
        row: Row = json.loads(self.encoded)
        return row


class JobRows:
    """The training and the held-out rows of one job."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._dataset = functools.cache(Dataset)

    def by_group(self, rollouts: pa.Table) -> Iterator[tuple[pa.Table, StoredRow]]:
        """Yields each group of rollouts that are in order, with its row."""
        references = rollouts.select(["group", "row"]).to_pylist()
        start = 0
        for reference, members in itertools.groupby(references):
            count = len(list(members))
            group = rollouts.slice(start, count)
            yield group, self._find(reference["row"], is_held_out(group))
            start += count

    def training_row(self, number: int) -> Row:
        return self._find(number, held_out=False).parse()

    def texts(self, row: StoredRow) -> dict[str, str]:
        """Returns a row's prompt, last user turn and reference answer as text, by their columns."""
        job = self._inputs.job
        parsed = row.parse()
        return {"prompt": prompt_of(job, parsed).text, **texts_of(job, parsed)}

    def _find(self, number: int, held_out: bool) -> StoredRow:
        inputs = self._inputs
        file = inputs.eval_file if held_out else inputs.train_file
        dataset = self._dataset(file)
        start, encoded = dataset.locate(dataset.index_of(number))
        return StoredRow(file.relative_to(inputs.folder).as_posix(), start, encoded)
