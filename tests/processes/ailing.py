"""A pool whose workers a test can make sick, and NaNs that come at the same places in any run."""

import contextlib
import errno
import functools
import math
import os
import time
from unittest import mock

from rollq.schemas.rollouts import with_columns
from rollq.schemas.token_columns import arrays_of
from rollq.workers.execution.held_optimiser import HeldOptimiser
from rollq.workers.execution.loaded_job import LoadedJob
from rollq.workers.execution.runner import Runner
from tests.processes.forking import forked
from tests.processes.pool import QuickPool
from tests.processes.services import worker_arguments

# What a sick worker raises in every unit, by the name of its ailment.
ERRORS = {
    "cuda": RuntimeError("CUDA error: an illegal memory access was encountered"),
    "disk": OSError(errno.EROFS, "Read-only file system"),
    "package": ModuleNotFoundError("No module named 'flash_attn'"),
    "memory": MemoryError("no room for a tensor"),
}
# A worker with this ailment waits in its unit until it gets another or is cured.
STALLING = "stalling"
# An algorithm that fails on every worker.
BROKEN_LOSS = """
import rollq
class Broken(rollq.Grpo):
    def loss(self, batch):
        raise ValueError("no luck")
"""


class AilingPool(QuickPool):
    """A pool in which a worker is sick for as long as a file of its process id names an ailment.

    An ailment strikes in every call of a stage, or with `at_loading` when a job is loaded. Steps
    that are a multiple of `nan_every` get a NaN log-prob.
    """

    def __init__(
        self, folder, with_mlflow_server=False, redis_url=None, at_loading=False, nan_every=None
    ):
        super().__init__(folder, with_mlflow_server, redis_url)
        self._ailments = folder / "ailments"
        self._ailments.mkdir()
        self._prepare = functools.partial(_patch_worker, self._ailments, at_loading, nan_every)

    def afflict(self, process, ailment):
        draft = self._ailments / "draft"
        draft.write_text(ailment)
        draft.replace(self._ailments / str(process.pid))

    def cure(self, process):
        (self._ailments / str(process.pid)).unlink()

    def advert_of(self, process):
        return next((w for w in self.ledger.live_workers() if w.pid == process.pid), None)

    def _worker(self, stages, arguments):
        words = worker_arguments(stages, *arguments)
        return forked(words, self.log.name, self.environment, prepare=self._prepare)


def nan_logprobs(every):
    """Returns a patch by which each step that is a multiple of `every` gets one NaN log-prob."""
    run_stage = Runner._run_stage

    def with_nan(runner, loaded, state, unit, *arguments):
        batch = run_stage(runner, loaded, state, unit, *arguments)
        if unit.stage != "logprob" or unit.step % every or unit.batch:
            return batch
        rows = [row.copy() for row in arrays_of(batch["logprobs"])]
        rows[0][0] = math.nan
        return with_columns(batch, "logprob", loaded.job, {"logprobs": rows})

    return mock.patch.object(Runner, "_run_stage", with_nan)


def _patch_worker(ailments, at_loading, nan_every):
    in_units = [(Runner, "_run_stage"), (HeldOptimiser, "train_step")]
    for owner, name in [(LoadedJob, "__init__")] if at_loading else in_units:
        setattr(owner, name, _ailing(getattr(owner, name), ailments / str(os.getpid())))
    if nan_every:
        nan_logprobs(nan_every).start()


def _ailing(method, file):
    def call(*arguments, **options):
        with contextlib.suppress(FileNotFoundError):
            while (ailment := file.read_text()) == STALLING:
                time.sleep(0.05)
            raise ERRORS[ailment].with_traceback(None)
        return method(*arguments, **options)

    return call
