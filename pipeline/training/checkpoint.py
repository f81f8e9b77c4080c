"""Saves and loads all that the update stage carries from one step to the next.

Tensors are stored whole, so a checkpoint is the same for any number of ranks. They are named
KIND/PARAMETER, where KIND is `weight` or an entry of AdamW's.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollq.pipeline.models.sharding import whole
from rollq.pipeline.stages.update import VALUE_HEAD, UpdateStage
from rollq.pipeline.system.parallel import THREADS, in_parallel
from rollq.pipeline.system.progress import note_progress
from rollq.schemas.errors import RollqError

FORMAT = 1
STATE_FILE = "checkpoint.json"
# Small, as each thread that writes has one in host memory.
SHARD_BYTES = 2**28
WEIGHT = "weight"

Shard = dict[str, Tensor]


class Contents(NamedTuple):
    """All that is in a checkpoint but the values of its tensors."""

    algorithm: dict[str, float]
    # By the key of each tensor.
    files: dict[str, str]
    shapes: dict[str, list[int]]


def save_checkpoint(stage: UpdateStage, folder: Path) -> None:
    """Writes the trained weights, AdamW's state and the algorithm's state to a folder."""
    write_shards(stage, folder)
    write_state(stage.algorithm.state, folder)


def load_checkpoint(stage: UpdateStage, folder: Path) -> None:
    """Puts the checkpoint in a folder into a stage that is not sharded."""
    contents = read_contents(folder)
    restore(stage, contents, lambda key, target: target.copy_(read_tensor(folder, contents, key)))


def write_shards(
    stage: UpdateStage, folder: Path, rank: int = 0, writers: Sequence[int] = (0,)
) -> list[Path]:
    """Writes this rank's share of the files of tensors, and returns the files of all ranks.

    It goes in waves. All ranks gather a few shards for each of the `writers`, which then write
    them at the same time.
    """
    shards = list(in_shards(_tensors_of(stage)))
    files = [shard_file(folder, number) for number in range(len(shards))]
    per_wave = len(writers) * math.ceil(THREADS / len(writers))
    for start in range(0, len(shards), per_wave):
        own: list[tuple[Shard, Path]] = []
        for number in range(start, min(start + per_wave, len(shards))):
            gathered = {key: whole(tensor) for key, tensor in shards[number].items()}
            if writers[number % len(writers)] == rank:
                own.append((gathered, files[number]))
        own = [(_on_host(shard), file) for shard, file in own]
        in_parallel(lambda shard_and_file: save_file(*shard_and_file), own)
    return files


def write_state(algorithm: dict[str, float], folder: Path) -> None:
    state = {"format": FORMAT, "algorithm": algorithm}
    (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")


def read_contents(folder: Path) -> Contents:
    state = json.loads((folder / STATE_FILE).read_bytes())
    if state["format"] > FORMAT:
        raise RollqError(f"a checkpoint has format {state['format']}. Upgrade rollq to read it.")
    contents = Contents(state["algorithm"], files={}, shapes={})
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, framework="pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                contents.files[key] = file.name
                contents.shapes[key] = tensors.get_slice(key).get_shape()
    return contents


def read_tensor(folder: Path, contents: Contents, key: str, rows: slice | None = None) -> Tensor:
    """Reads one of a checkpoint's tensors, or only some of its rows."""
    with safe_open(folder / contents.files[key], framework="pt") as tensors:
        tensor: Tensor = tensors.get_slice(key)[rows] if rows else tensors.get_tensor(key)
    return tensor


@torch.no_grad()
def restore(stage: UpdateStage, contents: Contents, fill: Callable[[str, Tensor], object]) -> None:
    """Puts a checkpoint into the stage. `fill` copies the values under a key into a tensor."""
    _refuse_another_model(stage, contents)
    parameters = stage.parameters()
    for key, shape in contents.shapes.items():
        kind, _, name = key.partition("/")
        parameter = parameters.get(name)
        if parameter is None:
            continue
        if kind == WEIGHT:
            fill(key, parameter)
        else:
            # AdamW's count of steps is a single number.
            entry = (
                torch.empty_like(parameter) if shape else torch.empty((), device=parameter.device)
            )
            stage.optimiser.state_of(parameter)[kind] = entry
            fill(key, entry)
        note_progress()
    stage.algorithm.state.update(contents.algorithm)


def _refuse_another_model(stage: UpdateStage, contents: Contents) -> None:
    found = {
        (key.removeprefix(f"{WEIGHT}/"), tuple(shape))
        for key, shape in contents.shapes.items()
        if key.startswith(f"{WEIGHT}/")
    }
    expected = {(name, tuple(parameter.shape)) for name, parameter in stage.parameters().items()}
    # A branch may have another algorithm, and so gain or lose a critic.
    unmatched = sorted(name for name, _ in found ^ expected if not name.startswith(VALUE_HEAD))
    if unmatched:
        raise RollqError(
            f"the checkpoint and the model differ in {unmatched[0]}. Use the versions of "
            "transformers and peft that wrote it."
        )


def shard_file(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:05}.safetensors"


def in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Shard]:
    """Gathers tensors, by key, into shards that end once they pass SHARD_BYTES."""
    shard: Shard = {}
    size = 0
    for key, tensor in tensors:
        if size > SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[key] = tensor
        size += tensor.numel() * tensor.itemsize
    yield shard


def _tensors_of(stage: UpdateStage) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors to save, by key."""
    for name, parameter in stage.parameters().items():
        by_kind = {WEIGHT: parameter, **stage.optimiser.state_of(parameter)}
        # Sorted, as every rank must go in the same order.
        for kind in sorted(by_kind):
            yield f"{kind}/{name}", by_kind[kind]


def _on_host(shard: Shard) -> Shard:
    return {key: tensor.cpu().contiguous() for key, tensor in shard.items()}
