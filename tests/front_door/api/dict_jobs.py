"""A tiny job as a dict, and the ways in which tests load, gather and train one."""

from rollq.api.job_source import as_overrides, reading
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.gather import gather_inputs
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.store.store import Store
from tests.drivers import drive
from tests.tiny import PROMPTS

ROWS = [{"prompt": prompt} for prompt in PROMPTS]


def share_of_a(completions, **unused):
    return [completion.count("a") / 8 for completion in completions]


def tiny_job(model, **changes):
    """The job of `write_job`, as a dict."""
    return {
        "model": model,
        "data": {"train": ROWS},
        "rewards": [share_of_a],
        "generate": {"rollouts_per_prompt": 4, "max_new_tokens": 8},
        "train": {"steps": 3, "prompts_per_step": 4, "learning_rate": 1e-2},
    } | changes


def gathered(folder, job, overrides=()):
    with reading(job) as load:
        return Inputs(gather_inputs(load(as_overrides(overrides)), folder), folder)


def loaded(job, overrides=()):
    with reading(job) as load:
        return load(as_overrides(overrides))


def trained(folder, job, expect="succeeded"):
    store, ledger = Store(str(folder / "store")), MemoryLedger()
    with reading(job) as load:
        state = store_job(load([]), store, enqueue=ledger.create)
    return drive(ledger, store, state.id, expect)
