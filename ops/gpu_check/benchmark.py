"""The child that times rollq's update against plain transformers, and compares their numbers."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from ops.gpu_check import workloads
from ops.gpu_check.running import record
from ops.gpu_check.trainers import Plain, Rollq
from ops.gpu_check.workloads import Size, Step, Timing
from rollq.pipeline.models.devices import DTYPES, find_device, gpu_bytes, resolve_dtype
from rollq.pipeline.system.memory import is_out_of_memory, release_memory
from tests.drivers import gather
from tests.tiny import write_job

# By precision: the most by which log-probs may differ on average, as a share of their standard
# deviation, and the norms of gradients, as a share of either. In bfloat16 the log-probs of 28
# layers differ by about 0.03, and unrelated ones by 1.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
# On a card of this size rollq's update must fit at every length.
LARGE_GPU_BYTES = 75 * 10**9


@dataclass
class Outcome:
    """How far one trainer got with one step."""

    logprobs: torch.Tensor | None = None
    timing: Timing | None = None


class Benchmark:
    """Both trainers on a step of each length. What it finds is recorded at once."""

    def __init__(self, size: Size, folder: Path, dtype: str) -> None:
        self._size = size
        self._dtype = dtype
        self._device = find_device()
        self._model = workloads.write_model(size, folder / "model", self._device)
        sections = {"generate": {"rollouts_per_prompt": 2}, "train": {"learning_rate": 0}}
        job = write_job(folder, self._model, **sections)
        self._inputs = gather(job, f"model.dtype={dtype}", "generate.engine=transformers")
        self._peak, source = workloads.peak_flops(self._device, DTYPES[dtype])
        record(
            note=f"An update of {2 * max(size.lengths)} tokens, with all weights of {size.name}, "
            f"in {dtype}.\nThe peak is {self._peak / 1e12:.3g} TFLOP/s, from {source}."
        )

    def run(self, length: int) -> None:
        step = workloads.make_step(self._size, length)
        device = self._device
        ours = self._try(Rollq.name, lambda: Rollq(self._inputs, device, step), step)
        dtype = DTYPES[self._dtype]
        plain = self._try(Plain.name, lambda: Plain(self._model, device, dtype, step), step)
        self._compare(ours, plain, length)

    def _try(self, name: str, make: Callable[[], Rollq | Plain], step: Step) -> Outcome:
        """Runs one trainer, and records its row of the table. A lack of memory is a result."""
        release_memory()
        outcome = Outcome()
        cells = ["-", "-", "-"]
        try:
            trainer = make()
            outcome.logprobs = trainer.logprobs()
            outcome.timing, notes = trainer.measure()
            cells = self._cells(outcome.timing, step)
        except Exception as error:
            # rollq raises an error of its own from that of torch.
            is_too_large = is_out_of_memory(error.__cause__ or error)
            notes = ["OUT OF MEMORY" if is_too_large else "FAILED"]
            must_fit = name == Rollq.name and (gpu_bytes(self._device) or 0) >= LARGE_GPU_BYTES
            if must_fit or not is_too_large:
                record(failure=f"{name} at {step.length} tokens", details=traceback.format_exc())
        record(row=[str(step.length), name, *cells, ", ".join(notes)])
        return outcome

    def _cells(self, timing: Timing, step: Step) -> list[str]:
        share = workloads.flops_of(self._size, step) / timing.seconds / self._peak
        memory = "-" if timing.peak_bytes is None else f"{timing.peak_bytes / 1e9:.1f}"
        return [f"{step.ids.numel() / timing.seconds:.0f}", f"{share:.0%}", memory]

    def _compare(self, ours: Outcome, plain: Outcome, length: int) -> None:
        """Records how far the two trainers' numbers are apart, where both have got so far."""
        gaps = {}
        if ours.logprobs is not None and plain.logprobs is not None:
            mean_gap = (ours.logprobs - plain.logprobs).abs().mean()
            gaps["log-probs"] = float(mean_gap / plain.logprobs.std())
        if ours.timing and plain.timing:
            gaps["gradient norms"] = abs(ours.timing.grad_norm / plain.timing.grad_norm - 1)
        tolerance = TOLERANCES[self._dtype]
        listed = ", ".join(f"{name} {gap:.1e}" for name, gap in gaps.items())
        text = f"At {length} tokens the relative gaps to transformers are: {listed}"
        if not gaps:
            record(note=f"At {length} tokens nothing could be compared.")
        elif all(gap < tolerance for gap in gaps.values()):
            record(note=f"{text}.")
        else:
            record(failure=f"{text}. The most allowed is {tolerance:g}.")


def main(folder: str, device: str) -> None:
    if find_device().type != device:
        sys.exit("torch sees no GPU.")
    size = workloads.QWEN3_1_7B if device == "cuda" else workloads.TINY
    benchmark = Benchmark(size, Path(folder), resolve_dtype("auto"))
    for length in size.lengths:
        benchmark.run(length)


if __name__ == "__main__":
    main(*sys.argv[1:])
