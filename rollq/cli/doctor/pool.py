"""Tests whether the live workers can run jobs together."""

from collections.abc import Iterator, Sequence

from rollq.pipeline.system.packages import package_versions
from rollq.pipeline.system.sandbox.availability import SANDBOX
from rollq.schemas.findings import Finding
from rollq.schemas.job import STAGES
from rollq.workers.plan.adverts import Advert
from rollq.workers.settings import Settings


def examine_workers(
    workers: Sequence[Advert], store_ids: Sequence[str] | None, settings: Settings
) -> Iterator[Finding]:
    """Checks that the workers serve every stage, with this machine's store and package versions.

    `store_ids` is None if this machine cannot read the store.
    """
    yield _examine_stages(workers)
    yield from _examine_sandboxes(workers)
    for worker in workers:
        for stage, cause in worker.sick.items():
            text = f"{worker.worker} stands aside, as it fails in {stage} where others succeed"
            yield Finding("problem", "workers", f"{text}: {cause}")
    hosts = {worker.host for worker in workers}
    if len(hosts) > 1 and not settings.tracking_uri:
        text = "Each machine logs to its own database. Set MLFLOW_TRACKING_URI on all."
        yield Finding("problem", "mlflow", text)
    ours = package_versions()
    versions_agree = True
    for worker in workers:
        if store_ids is not None and worker.store_id not in store_ids:
            text = f"{worker.worker} uses another store. Give it the same ROLLQ_STORE."
            yield Finding("problem", "workers", text)
        for name, version in worker.versions.items():
            if version != ours.get(name):
                versions_agree = False
                text = f"{worker.worker} has {name} {version}, and this machine {ours.get(name)}."
                yield Finding("warning", "versions", f"{text} Install the same on both.")
    if versions_agree:
        listed = ", ".join(f"{name} {version}" for name, version in ours.items())
        yield Finding("ok", "versions", listed)
    yield from _gpu_findings_of(workers)


def _gpu_findings_of(workers: Sequence[Advert]) -> Iterator[Finding]:
    """Yields what the workers found at their start, once for all that found the same."""
    finders: dict[Finding, list[str]] = {}
    for worker in workers:
        for finding in worker.gpu_findings:
            finders.setdefault(finding, []).append(worker.worker)
    for finding, names in finders.items():
        yield finding._replace(text=f"{', '.join(names)}: {finding.text}")


def _examine_stages(workers: Sequence[Advert]) -> Finding:
    served = {stage for worker in workers for stage in worker.stages}
    unserved = [stage for stage in STAGES if stage not in served]
    if not unserved:
        return Finding("ok", "workers", f"Every stage is served, by {len(workers)} in all.")
    command = f"rollq worker start --stages {','.join(unserved)}"
    if unserved == ["logprob"]:
        text = f"No worker serves logprob, so jobs with the separate plan wait. Run `{command}`."
        return Finding("warning", "workers", text)
    text = f"No worker serves {', '.join(unserved)}. Run `{command}`."
    return Finding("problem", "workers", text)


def _examine_sandboxes(workers: Sequence[Advert]) -> Iterator[Finding]:
    """Warns of each stage that may run a model's code, if none of its workers has a sandbox."""
    for stage, use in (("reward", "the `code` reward"), ("generate", "the `python` tool")):
        serving = [worker for worker in workers if stage in worker.stages]
        if serving and not any(SANDBOX in worker.offers for worker in serving):
            text = (
                f"No worker that serves {stage} has a sandbox, so jobs with {use} wait. "
                "`rollq doctor` on a worker's machine says why."
            )
            yield Finding("warning", "sandbox", text)
