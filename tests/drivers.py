"""Runs a job's stages, or a whole job, in the test's own process."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from safetensors.torch import load_file

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.gather import gather_inputs
from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.stages.reward import RewardStage
from rollq.pipeline.versions import START
from rollq.schemas.job_file import load_job
from rollq.schemas.report import Report
from rollq.workers.execution.inline import run_inline
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.store.version_store import VersionStore

_UNDISTURBED_RUNS = {}
_UNDISTURBED_STORES = tempfile.TemporaryDirectory(prefix="rollq-undisturbed-")


def gather(job_file, *overrides):
    folder = Path(tempfile.mkdtemp(dir=job_file.parent))
    job = gather_inputs(load_job(job_file, overrides), folder)
    dtype = "float32" if job.model.dtype == "auto" else job.model.dtype
    return Inputs(job.replace(model={"dtype": dtype}), folder)


def sample_batch(job_stages, step, batch, version, report):
    """Samples one batch of a step, and no other beside it."""
    stage = job_stages.sampling()
    stage.begin(step, batch, version, report)
    while (sampled := stage.poll(report)) is None:
        pass
    return sampled


class Stages:
    """The stages of a job at version 0."""

    def __init__(self, job_file, *overrides):
        self.inputs = gather(job_file, *overrides)
        self.job_stages, self.job, self.report = JobStages(self.inputs), self.inputs.job, Report()

    @property
    def models(self):
        return self.job_stages.models

    def generate(self, step=1):
        return sample_batch(self.job_stages, step, 0, START, self.report)

    def reward(self, batch):
        with contextlib.closing(RewardStage(self.inputs)) as stage:
            return stage(batch, self.report)

    def logprob(self, batch):
        return self.job_stages.logprob(batch, START, self.report)


@dataclass
class Finished:
    state: JobState
    job_store: JobStore

    @property
    def records(self):
        steps = range(self.state.first_step + 1, self.state.step + 1)
        return [self.job_store.read_record(self.state, step) for step in steps]

    def metric(self, name):
        return [record.metrics[name] for record in self.records]

    def rollouts(self, step=None):
        records = [record for record in self.records if step in (None, record.step)]
        return pa.concat_tables(map(self.job_store.read_rollouts, records)).to_pylist()

    def weights(self, step=None):
        with (
            tempfile.TemporaryDirectory() as cache,
            VersionStore(self.job_store, Path(cache)) as versions,
            versions.open(self.state, step or self.state.step) as folder,
        ):
            return load_file(next(folder.glob("*.safetensors")))

    @property
    def checksum(self):
        return self.records[-1].version.files


def submit_inline(job_file, *overrides, store_url=None):
    store, ledger = Store(store_url or str(job_file.parent / "store")), MemoryLedger()
    state = store_job(load_job(job_file, overrides), store)
    ledger.create(state)
    return ledger, store, state.id


def train(job_file, *overrides, store_url=None, expect="succeeded"):
    return drive(*submit_inline(job_file, *overrides, store_url=store_url), expect)


def undisturbed(job_file, *overrides):
    """Returns the inline run of a job, to compare another run with. Each job is trained once.

    The job must read only the files that `write_job` wrote, and callers must not change the run.
    """
    folder = job_file.parent
    code = (folder / "rewards.py").read_text().replace(str(folder), "")
    key = (job_file.read_text(), (folder / "train.jsonl").read_text(), code, overrides)
    if key not in _UNDISTURBED_RUNS:
        store = tempfile.mkdtemp(dir=_UNDISTURBED_STORES.name)
        _UNDISTURBED_RUNS[key] = train(job_file, *overrides, store_url=store)
    return _UNDISTURBED_RUNS[key]


def drive(ledger, store, job_id, expect="succeeded"):
    for _ in run_inline(ledger, store, job_id):
        pass
    state = ledger.read(job_id)
    assert state.state == expect, state.error
    return Finished(state, JobStore(store, job_id))
