"""Measures the host memory that ranks take to start, and how long a checkpoint takes them.

On a CPU a rank's own shard is in host memory too, which on a GPU it is not.
"""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, logging

from ops.benchmark.measure import show
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.training.ranks.group import RankGroup
from rollq.pipeline.training.ranks.launch import listen
from rollq.pipeline.training.ranks.nodes import Nodes
from rollq.pipeline.training.trainer import LocalTrainer, Trainer
from rollq.workers.background import Repeating
from tests.drivers import gather
from tests.tiny import make_model, write_job

NODES = Nodes(ranks=2)
# 126M weights.
SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
READING_SECONDS = 0.02
PROGRAM = "rollq.pipeline.training.ranks"


def main(folder: Path, repeats: int) -> None:
    """Starts the ranks once, and writes and loads a checkpoint for each repeat."""
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(make_model(folder / "large", **SHAPE))
    float32_bytes = 4 * model.num_parameters()
    model.to(torch.bfloat16).save_pretrained(folder / "large")
    del model
    tiny = gather(write_job(folder, make_model(folder / "tiny")))
    large = gather(write_job(folder, folder / "large"))
    with _ranks(tiny) as ranks:
        imports = _peak_while(lambda: _write(ranks, folder / "start"))
    one = LocalTrainer(JobStages(large))
    _write(one, folder / "start")
    with _ranks(large) as ranks:
        # The first call starts them.
        peak = _peak_while(lambda: ranks.load_checkpoint(folder / "start"))
        label = f"peak of one of {NODES.size} ranks at start, in float32 models"
        show(label, [(peak - imports) / float32_bytes])
        for name, trainer in (("one process", one), (f"{NODES.size} ranks", ranks)):
            seconds = [_write(trainer, folder / "saved") for _ in range(repeats)]
            show(f"GB of checkpoint a second, {name}", (float32_bytes / 1e9 / s for s in seconds))


@contextlib.contextmanager
def _ranks(inputs: Inputs) -> Iterator[RankGroup]:
    group = RankGroup(listen(NODES), NODES, "benchmark", inputs)
    try:
        yield group
    finally:
        group.stop()


def _write(trainer: Trainer, folder: Path) -> float:
    """Writes a checkpoint in place of the folder, and returns the seconds that it took."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    started = time.perf_counter()
    trainer.save_checkpoint(folder)
    return time.perf_counter() - started


def _peak_while(work: Callable[[], object]) -> int:
    """Returns the most bytes that any rank has, mapped files aside, during the work."""
    readings = []

    def read() -> None:
        with contextlib.suppress(psutil.Error):
            # By name, as a child that has only just been forked shows this process's memory.
            ranks = [child for child in psutil.Process().children() if PROGRAM in child.cmdline()]
            memories = [rank.memory_info() for rank in ranks]
            readings.extend(memory.rss - memory.shared for memory in memories)

    reader = Repeating(read, READING_SECONDS)
    work()
    reader.stop()
    return max(readings)
