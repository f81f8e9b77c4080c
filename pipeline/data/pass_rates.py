"""How often each training prompt has been solved of late, for `data.skip_solved`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

FILE = "pass_rates.parquet"
# A prompt's earlier rollouts count for what its latest leave of this many.
RECENT_ROLLOUTS = 16
# With fewer, a pass may be luck.
FEWEST_ROLLOUTS = 4

COLUMNS = np.dtype([("row", "i8"), ("step", "i8"), ("passed", "f8"), ("scored", "f8")])


@dataclass(frozen=True, eq=False)
class PassRates:
    """For each row that has been scored, in order: its latest step, and its recent counts."""

    table: NDArray[np.void] = field(default_factory=lambda: np.empty(0, COLUMNS))

    @classmethod
    def read(cls, folder: Path) -> "PassRates":
        stored = pq.read_table(folder / FILE)
        table = np.empty(len(stored), COLUMNS)
        for name in stored.column_names:
            table[name] = stored[name].to_numpy()
        return cls(table)

    def write(self, folder: Path) -> None:
        columns = {name: self.table[name] for name in COLUMNS.names or ()}
        pq.write_table(pa.table(columns), folder / FILE, compression="zstd")

    def after(self, step: int, rows: Sequence[int], passes: Sequence[bool | None]) -> "PassRates":
        """Returns the rates after a step, given each of its rollouts' row and whether it passed."""
        is_scored = np.array([passed is not None for passed in passes])
        has_passed = np.array([bool(passed) for passed in passes])
        seen, members, scored = np.unique(
            np.asarray(rows)[is_scored], return_inverse=True, return_counts=True
        )
        known = np.union1d(self.table["row"], seen)
        table = np.zeros(len(known), COLUMNS)
        table[np.searchsorted(known, self.table["row"])] = self.table
        table["row"] = known

        places = np.searchsorted(known, seen)
        earlier = table[places]
        room = np.maximum(0, RECENT_ROLLOUTS - scored)
        kept = np.minimum(1, room / np.maximum(1, earlier["scored"]))
        passed = np.bincount(members, has_passed[is_scored], minlength=len(seen))
        table["passed"][places] = kept * earlier["passed"] + passed
        table["scored"][places] = kept * earlier["scored"] + scored
        table["step"][places] = step
        return PassRates(table)

    def solved_since(self, step: float, threshold: float) -> NDArray[np.int64]:
        """Returns the rows that were scored in or after a step, with a rate above the threshold."""
        table = self.table
        is_known = (table["scored"] >= FEWEST_ROLLOUTS) & (table["step"] >= step)
        is_solved = table["passed"] > threshold * table["scored"]
        return np.asarray(table["row"][is_known & is_solved])


NO_RATES = PassRates()
