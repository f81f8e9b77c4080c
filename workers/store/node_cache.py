"""A cache of folders that the processes of one machine share."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from rollq.workers.store.scratch import delete_unused, own_part, using


class NodeCache(contextlib.ExitStack):
    """One job's part of the machine's cache.

    The last process to close it deletes it. If that process died, any job's cache does so later.
    """

    def __init__(self, root: Path, job_id: str) -> None:
        super().__init__()
        all_jobs = own_part(root)
        all_jobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = all_jobs / job_id
        self.callback(delete_unused, all_jobs)
        self.enter_context(using(self._folder))
        delete_unused(all_jobs)

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def has_at_or_after(self, name: str) -> bool:
        """Says whether the name of any entry sorts at or after this one."""
        return any(entry.name >= name for entry in self._folder.iterdir())

    @contextlib.contextmanager
    def entry(
        self, name: str, is_whole: Callable[[Path], bool], fill: Callable[[Path], None]
    ) -> Iterator[Path]:
        """Yields an entry's folder, after filling it unless it is whole.

        Of several processes that ask at once, one fills it and the others wait.
        """
        entry = self._folder / name
        content = entry / "files"
        with using(entry):
            if not is_whole(content):
                with FileLock(entry / "fill.lock"):
                    if not is_whole(content):
                        shutil.rmtree(content, ignore_errors=True)
                        content.mkdir()
                        fill(content)
            yield content

    def evict(self, should_go: Callable[[str], bool]) -> None:
        """Deletes the entries whose name `should_go` accepts, unless a process uses them."""
        delete_unused(self._folder, should_go)
