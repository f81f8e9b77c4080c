"""Measures the queue itself, with a tiny model: a long run, a long queue, and takeovers."""

import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import typer

from rollq.local.stack import Stack
from rollq.schemas.job import STAGES
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.links import run_link
from rollq.workers.tracking.mlflow_setup import set_environment
from tests.processes.browser import chart_sections, open_page, report_in
from tests.processes.pool import Pool
from tests.processes.services import ROLLQ, fetch, running, wait_until
from tests.tiny import make_model, write_job

QUEUED_JOBS = 1000


class Reading(NamedTuple):
    """What the long run uses at one moment."""

    step: int
    # The memory of Redis, the policy's worker and the reward's worker.
    megabytes: list[float]
    # How many versions are in the store.
    versions: int


def long_run(pool: Pool, job: Path, steps: int) -> None:
    """Trains for many steps, and prints time and memory near the start, middle and end."""
    workers = [psutil.Process(pool.start(s).pid) for s in ("generate,logprob,update", "reward")]
    job_id = pool.client.submit(job, [f"train.steps={steps}", "checkpoint.every=50"])
    versions = pool.folder / "store/jobs" / job_id / "versions"
    readings = []
    while (state := pool.ledger.read(job_id)).is_active:
        sizes = [pool.ledger.info()["used_memory"], *(w.memory_info().rss for w in workers)]
        megabytes = [size / 1e6 for size in sizes]
        readings.append(Reading(state.step, megabytes, len(list(versions.glob("*")))))
        time.sleep(0.5)
    finished = pool.finish(job_id, seconds=1800)
    seconds = finished.metric("step/seconds")
    print("| steps | s a step | Redis MB | policy worker MB | reward worker MB | most versions |")
    print("|---|---|---|---|---|---|")
    for first in (steps // 10, steps // 2 - steps // 20, steps - steps // 10):
        last = first + steps // 10
        window = [reading for reading in readings if first < reading.step <= last]
        memory = zip(*(reading.megabytes for reading in window), strict=True)
        most_versions = max(reading.versions for reading in window)
        figures = " | ".join(f"{statistics.median(column):.1f}" for column in memory)
        mean = statistics.fmean(seconds[first:last])
        print(f"| {first + 1} to {last} | {mean:.3f} | {figures} | {most_versions} |")
    for worker in workers:
        worker.terminate()
        worker.wait()
    look_at_charts(pool, finished.state)


def look_at_charts(pool: Pool, state: JobState) -> None:
    """Times how long MLflow's pages for a finished job take to show in a browser."""
    os.environ["ROLLQ_HOME"] = pool.environment["ROLLQ_HOME"]
    with Stack(Settings.from_environment()) as stack:
        link = run_link(stack.start_ui(), state.tracking.experiment_id, state.tracking.run_id)
        wait_until(lambda: fetch(link))
        with open_page(link) as page:
            marks = [time.perf_counter()]
            chart_sections(page).first.wait_for()
            marks.append(time.perf_counter())
            page.goto(link.replace("model-metrics", "artifacts/report.html"))
            report_in(page).locator("#response_length").wait_for()
            marks.append(time.perf_counter())
            # Within the tab of artifacts, MLflow takes no notice of another address.
            page.get_by_role("tab", name="Overview").click()
            page.goto(link.replace("model-metrics", f"artifacts/samples/step-{state.step:06}.json"))
            page.get_by_role("columnheader", name="response").wait_for()
            marks.append(time.perf_counter())
    charts, report, table = (after - before for before, after in itertools.pairwise(marks))
    print(f"Chromium shows the charts in {charts:.1f} s, the report in {report:.1f} s,")
    print(f"and the last rollouts in {table:.1f} s.")


def long_queue(pool: Pool, job: Path) -> None:
    """Times `rollq jobs` on a long queue.

    The jobs are copies of one job's entry, as submitting each would take most of an hour.
    """
    state = pool.ledger.read(pool.client.submit(job))
    copies = [state.model_copy(update={"id": f"copy-{n}"}) for n in range(QUEUED_JOBS - 1)]
    for copy in copies:
        pool.ledger.create(copy)
        JobStore(Store(pool.environment["ROLLQ_STORE"]), copy.id).write_state(copy)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        with (
            (pool.folder / "jobs.txt").open("w") as out,
            running([*ROLLQ, "jobs"], pool.environment, stdout=out) as command,
        ):
            command.wait()
        times.append(time.perf_counter() - started)
    listed = (pool.folder / "jobs.txt").read_text().count(" queued ")
    print(f"`rollq jobs` lists {listed} queued jobs in {min(times):.2f} to {max(times):.2f} s.")
    for queued in (state, *copies):
        pool.ledger.delete(queued.id)


def takeovers(pool: Pool, job: Path) -> None:
    """Kills a worker of each stage in the middle of a unit, and times the spare's takeover."""
    for _ in range(2):
        for stage in STAGES:
            pool.start(stage)
    wait_until(lambda: len(pool.ledger.live_workers()) == 2 * len(STAGES), 300)
    # Under the fused plan, killing logprob and then update would leave no worker that updates.
    overrides = ["train.steps=100000", "checkpoint.every=10", "train.recompute=separate"]
    job_id = pool.client.submit(job, overrides)
    for stage in STAGES:
        pool.reach(job_id, pool.ledger.read(job_id).step + 5)
        pids = {worker.worker: worker.pid for worker in pool.ledger.live_workers()}
        leases = []
        while not leases:
            state = pool.ledger.read(job_id)
            entries = [entry for unit, entry in state.units.items() if unit.stage == stage]
            leases = [entry.lease for entry in entries if entry.lease]
        pool.processes[pids[leases[0].worker]].kill()
        killed = time.perf_counter()
        pool.reach(job_id, state.step + 2)
        seconds = time.perf_counter() - killed
        print(f"Two more steps are done {seconds:.1f} s after killing {stage}.")


def main(steps: int = 1000) -> None:
    set_environment()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Pool(Path(scratch), with_mlflow_server=False) as pool,
    ):
        sizes = {"rollouts_per_prompt": 8, "max_new_tokens": 32}
        # Nearly no learning, so that the work of a step stays the same.
        job = write_job(
            Path(scratch),
            make_model(Path(scratch, "model")),
            generate=sizes,
            train={"learning_rate": 1e-7},
        )
        long_queue(pool, job)
        long_run(pool, job, steps)
        takeovers(pool, job)


if __name__ == "__main__":
    typer.run(main)
