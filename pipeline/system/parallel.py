"""Works on several files at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollq.pipeline.system.progress import note_progress

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = 8


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Calls `work` on each item in a pool of threads, and returns the results in order."""

    def work_and_note(item: Item) -> Result:
        result = work(item)
        note_progress()
        return result

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(work_and_note, items))
