"""Places a job's workers on some GPUs, by the memory that each is estimated to need."""

from dataclasses import dataclass, field

from rollq.pipeline.models.footprint.needs import Needs, Update
from rollq.pipeline.preflight.fit.split import Split, split_for_job


@dataclass(frozen=True)
class PlacedWorker:
    """One worker of a placement. The fields are keys of `rollq check --json`."""

    stages: list[str]
    # Counted from 0. Empty on a CPU.
    gpus: list[int]
    # On its fullest GPU, with any reward model that is there too.
    peak_bytes: int
    fits: bool
    # Whether vLLM and its other models take turns on the GPU.
    takes_turns: bool = False


@dataclass(frozen=True)
class Fit:
    """How a job fits on a machine. The fields are keys of `rollq check --json`."""

    fits: bool
    gpus: int
    # Of each GPU, or without any of main memory, and how much of that tensors can count on.
    device_bytes: int
    usable_bytes: int
    engine: str
    ranks: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    workers: list[PlacedWorker]
    # If it does not fit: other settings or GPUs, each of which does.
    changes: list[str] = field(default_factory=list)


def plan(needs: Needs, gpus: int) -> Fit:
    """Gives the update half of the GPUs, or as many more as it needs, and samplers the rest."""
    job = needs.job
    usual = split_for_job(gpus, job)
    if not usual.samplers and usual.ranks > 1:
        update = needs.update(usual.ranks)
        fits = update.peak_bytes <= needs.room
        trainer = PlacedWorker(["update"], list(range(gpus)), round(update.peak_bytes), fits)
        return _fit(needs, gpus, usual.ranks, update, [trainer])
    if not usual.samplers:
        update = needs.update(bytes_beside=needs.scoring_bytes(trains=True))
        # Several GPUs are then one sampler's, and any reward model is on the first.
        worker = _sampler(needs, list(range(gpus)), trains=True, has_reward=True)
        return _fit(needs, gpus, 1, update, [worker])

    most_ranks = gpus - job.generate.tensor_parallel_size
    updates = {ranks: needs.update(ranks) for ranks in range(usual.ranks, most_ranks + 1)}
    fitting = [ranks for ranks, update in updates.items() if update.peak_bytes <= needs.room]
    unhalved = [ranks for ranks in fitting if updates[ranks].tokens == needs.full_update_tokens]
    ranks = min(unhalved or fitting or [most_ranks])
    peak = updates[ranks].peak_bytes
    trainer = PlacedWorker(["update"], list(range(ranks)), round(peak), bool(fitting))
    others = _beside_ranks(needs, gpus, split_for_job(gpus, job, ranks))
    return _fit(needs, gpus, ranks, updates[ranks], [trainer, *others])


def _beside_ranks(needs: Needs, gpus: int, split: Split) -> list[PlacedWorker]:
    """Places the samplers, and any reward model on the last GPU."""
    each = needs.job.generate.tensor_parallel_size
    last = gpus - 1
    workers = []
    for index in range(split.samplers):
        first = split.ranks + index * each
        own_gpus = list(range(first, first + each))
        workers.append(_sampler(needs, own_gpus, trains=False, has_reward=last in own_gpus))
    if needs.reward_bytes and last not in workers[-1].gpus:
        fits = needs.reward_bytes <= needs.room
        workers.append(PlacedWorker(["reward"], [last], round(needs.reward_bytes), fits))
    return workers


def _sampler(needs: Needs, gpus: list[int], *, trains: bool, has_reward: bool) -> PlacedWorker:
    stages = ["generate", "logprob", "update"] if trains else ["generate", "logprob"]
    peak = needs.process_bytes(trains=trains)
    takes_turns = False
    vllm_fits = True
    if needs.job.generate.engine == "vllm" and gpus:
        given = needs.vllm_share() * needs.device_bytes
        vllm_fits = needs.least_vllm_bytes() <= given
        vllm = max(given, needs.least_vllm_bytes())
        takes_turns = not needs.fits_beside_vllm(trains=trains)
        peak = max(peak, vllm) if takes_turns else peak + vllm
    if has_reward and needs.reward_bytes:
        stages.append("reward")
        peak += needs.reward_bytes
    return PlacedWorker(stages, gpus, round(peak), vllm_fits and peak <= needs.room, takes_turns)


def _fit(needs: Needs, gpus: int, ranks: int, update: Update, workers: list[PlacedWorker]) -> Fit:
    return Fit(
        fits=all(worker.fits for worker in workers) and _has_enough_for_a_sampler(needs, gpus),
        gpus=gpus,
        device_bytes=needs.device_bytes,
        usable_bytes=round(needs.room),
        engine=needs.job.generate.engine,
        ranks=ranks,
        micro_batch_tokens=update.tokens,
        activation_checkpointing=update.checkpointing,
        workers=workers,
    )


def _has_enough_for_a_sampler(needs: Needs, gpus: int) -> bool:
    return gpus == 0 or gpus >= needs.job.generate.tensor_parallel_size
