"""The commands that start things on this machine, or check a job or the set-up."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollq.cli.shared import (
    AsJson,
    Inline,
    NoTrials,
    NoUi,
    Out,
    Overrides,
    Threads,
    finish_run,
    print_json,
    treat_termination_as_interrupt,
)
from rollq.local.console import results, say
from rollq.schemas.errors import InputError, RollqError

if TYPE_CHECKING:
    from rollq.schemas.job import Job
    from rollq.workers.lifecycle.chain import Chain

FEWEST_GPU_GB = 2
MOST_GPU_GB = 2000

JobFile = Annotated[
    str,
    typer.Argument(
        metavar="JOB",
        help="The job file, in YAML or JSON, or example:NAME for a built-in example such as "
        "example:arithmetic.",
    ),
]


def run(
    job: JobFile,
    overrides: Overrides = None,
    out: Out = None,
    inline: Inline = False,
    no_ui: NoUi = False,
    threads: Threads = None,
    no_trials: NoTrials = False,
) -> None:
    """Train one job on this machine, with a private Redis, Celery workers and the MLflow UI."""
    from rollq.local import one_job

    treat_termination_as_interrupt()
    status = one_job.run(
        job,
        overrides or (),
        out=out,
        inline=inline,
        ui=not no_ui,
        threads=threads,
        trials=not no_trials,
    )
    finish_run(status, out)


def evaluate(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="JOB|ID[@STEP]|MODEL",
            help="What to evaluate: the model of a job file, a job's latest step, its step STEP or "
            "`best`, or a model's folder or Hugging Face id. A model needs data.eval and rewards.",
        ),
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
    inline: Inline = False,
    threads: Threads = None,
    no_trials: NoTrials = False,
) -> None:
    """Evaluate a model without training, with confidence intervals: in the queue, or else here."""
    from rollq.api.following.evaluations import evaluation_table
    from rollq.cli.terminal import show_table
    from rollq.local import evaluation

    treat_termination_as_interrupt()
    metrics = evaluation.evaluate(
        subject, overrides or (), inline=inline, threads=threads, trials=not no_trials
    )
    if as_json:
        print_json(metrics)
    else:
        show_table(("metric", "value", "95% interval"), evaluation_table(metrics), "")


def check(
    job: JobFile,
    overrides: Overrides = None,
    no_trials: NoTrials = False,
    responses: Annotated[
        list[str] | None,
        typer.Option(
            "--response",
            metavar="TEXT",
            help="A response of your own to the first prompt, which each reward scores. It may be "
            "given several times.",
        ),
    ] = None,
    as_json: AsJson = False,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=1024,
            help="The number of GPUs to fit the job on, which are taken to have bfloat16 and "
            "vLLM. By default this machine's own GPUs.",
        ),
    ] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(
            metavar="GB",
            help="The memory of each GPU, in GB of 10^9 bytes, so an H100's 80 GiB are 85. By "
            "default that of this machine's GPUs.",
        ),
    ] = None,
) -> None:
    """Dry-run a job: show its prompts, trial scores, fit on GPUs and doubtful settings."""
    from rollq.cli.check import show_survey
    from rollq.examples import job_file
    from rollq.schemas.job_file import load_job, with_its_starts

    if gpu_memory is not None and not FEWEST_GPU_GB <= gpu_memory <= MOST_GPU_GB:
        raise InputError(f"--gpu-memory: give GB, from {FEWEST_GPU_GB} to {MOST_GPU_GB}.")
    first, *later = with_its_starts(load_job(job_file(job), overrides or ()))
    # The result of a start has the tokenizer and the shape of the model that it began with.
    model = first.model.model_dump(include={"path", "revision"})
    loaded = later[-1].replace(model=model) if later else first
    chain = _chain_of(loaded)
    # Imported after the job has loaded, so that a misspelt key does not wait seconds for torch.
    from rollq.pipeline.preflight.dry_run.memory import find_machine
    from rollq.pipeline.preflight.dry_run.survey import survey
    from rollq.workers.store.scratch import scratch_folder

    if gpus is None and gpu_memory is None:
        _refuse_as_run_would(loaded)
    machine = find_machine(gpus, round(gpu_memory * 1e9) if gpu_memory else None)
    with scratch_folder() as scratch:
        found = survey(
            loaded,
            call_rewards=not no_trials,
            responses=responses or (),
            machine=machine,
            scratch=scratch,
            copy_source_files=chain.copy_files if chain else None,
        )
    if as_json:
        print_json(found)
    else:
        show_survey(found)
    for reward in found.rewards:
        if reward.trials and all(trial.error for trial in reward.trials):
            raise InputError(f"reward '{reward.name}' failed on every trial. Fix it first.")
    if found.episode and found.episode.error:
        raise InputError("the environment failed on the first row. Fix it first.")
    if found.fit.fits:
        say("The job can run.", "bold green")
    elif gpus is None and gpu_memory is None:
        # It may be meant for other machines.
        say("The job can run on larger workers. To size them, add --gpus and --gpu-memory.", "bold")
    else:
        raise InputError("the job does not fit there. The warning says what to change.")


def _chain_of(job: "Job") -> "Chain | None":
    """Finds the job that a job starts from. No other check needs the store or the queue."""
    if job.model.source_job is None:
        return None
    from rollq.api.lookup import Lookup
    from rollq.api.parents import find_chain
    from rollq.workers.settings import Settings

    return find_chain(Lookup(Settings.from_environment()), job)


def _refuse_as_run_would(job: "Job") -> None:
    """Refuses a job that needs what neither this machine nor a worker of the queue has."""
    from rollq.api.lookup import Lookup
    from rollq.pipeline.engines.choice import check_vllm
    from rollq.pipeline.preflight.gpu_findings import refuse_unusable_gpus
    from rollq.pipeline.rewards.process import check_keys
    from rollq.pipeline.system.sandbox.availability import SANDBOX, check_sandbox
    from rollq.workers.settings import Settings
    from rollq.workers.tracking.webhook import check_webhook

    lookup = Lookup(Settings.from_environment())
    workers = []
    has_keys = any(getattr(reward, "api_key_env", None) for reward in job.rewards)
    if lookup.settings.redis_url and (
        job.vllm_stages or job.sandbox_stages or job.notify or has_keys
    ):
        with contextlib.suppress(RollqError):
            workers = lookup.ledger.live_workers()
    check_vllm(job, on_a_worker=any("vllm" in worker.offers for worker in workers))
    if not any(SANDBOX in worker.offers for worker in workers):
        check_sandbox(job)
    if not workers:
        check_keys(job)
        check_webhook(job)
    refuse_unusable_gpus()


def up(
    no_ui: NoUi = False,
    threads: Threads = None,
    gpus_per_sampler: Annotated[
        int,
        typer.Option(
            min=1,
            help="GPUs for each worker that samples: the largest generate.tensor_parallel_size "
            "that jobs will have.",
        ),
    ] = 1,
) -> None:
    """Run a queue for `rollq submit` on this machine (Redis, workers, MLflow UI) until Ctrl-C."""
    from rollq.local.up import serve_queue

    treat_termination_as_interrupt()
    serve_queue(ui=not no_ui, threads=threads, gpus_per_sampler=gpus_per_sampler)


def init(
    example: Annotated[
        str,
        typer.Argument(
            metavar="EXAMPLE",
            help="The built-in example to copy: arithmetic, calculator, notebook, sentiment-ppo or "
            "sentiment-dpo.",
        ),
    ],
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="The folder to copy the example into. No file in it is overwritten."
        ),
    ],
) -> None:
    """Copy a built-in example job into a folder, as a starting point for your own."""
    from rollq.examples import copy_example

    copied = copy_example(example, folder)
    if copied.suffix == ".ipynb":
        say(f"Open it in Jupyter: {copied}")
    else:
        say(f"Edit it, then: rollq run {copied}")


def schema() -> None:
    """Print the JSON Schema of a job file, with which an editor completes and checks it."""
    from rollq.schemas.json_schema import job_schema

    print(job_schema(), end="")


def ui(
    job_id: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]",
            help="The id of the job or the sweep whose charts to link to. By default the jobs that "
            "`rollq compare` shows.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            help="The port of the MLflow UI. By default 5000, or a free port if that is taken.",
        ),
    ] = None,
) -> None:
    """Serve the MLflow UI for the jobs of this machine, until Ctrl-C."""
    from rollq.local.ui import serve_ui

    treat_termination_as_interrupt()
    serve_ui(job_id, port)


def doctor() -> None:
    """Test Redis, the store, MLflow, the workers and their GPUs, and say what to change."""
    from rollq.cli.doctor import examine
    from rollq.workers.settings import Settings

    colours = {"ok": "", "warning": "yellow", "problem": "red"}
    levels = set()
    for level, part, text in examine(Settings.from_environment()):
        say(f"{level:<9}{part:<10}{text}", colours[level], results)
        levels.add(level)
    raise typer.Exit(1 if "problem" in levels else 0)


COMMANDS = (run, evaluate, check, up, init, schema, ui, doctor)
