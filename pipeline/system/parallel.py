"""Works on several files at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollq.pipeline.system.progress import counting_for, current_progress

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = 8


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Calls `work` on each item in a pool of threads, and returns the results in order."""
    progress = current_progress()

    def work_and_note(item: Item) -> Result:
        with counting_for(progress):
            result = work(item)
        progress.note()
        return result

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(work_and_note, items))
