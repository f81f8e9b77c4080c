"""Saves and loads all that the update stage carries from one step to the next."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollq.pipeline.models.sharding import placed_like, whole
from rollq.pipeline.stages.update import VALUE_HEAD, UpdateStage
from rollq.pipeline.system.progress import note_progress
from rollq.schemas.errors import RollqError

FORMAT = 1
STATE_FILE = "checkpoint.json"
# Small, as a shard is copied to host memory whole.
SHARD_BYTES = 2**28
WEIGHT = "weight"


def save_checkpoint(stage: UpdateStage, folder: Path | None) -> None:
    """Writes the trained weights, AdamW's state and the algorithm's state to a folder.

    Tensors are whole, and named KIND/PARAMETER, where KIND is `weight` or an entry of AdamW's.
    Of several ranks, all but the first take part with no folder.
    """
    for number, shard in enumerate(_shards(stage)):
        tensors = {key: whole(tensor) for key, tensor in shard.items()}
        if folder:
            tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
            save_file(tensors, folder / f"shard-{number:05}.safetensors")
        note_progress()
    if folder:
        state = {"format": FORMAT, "algorithm": stage.algorithm.state}
        (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")


def read_algorithm_state(folder: Path) -> dict[str, float]:
    state = json.loads((folder / STATE_FILE).read_bytes())
    if state["format"] > FORMAT:
        raise RollqError(f"a checkpoint has format {state['format']}. Upgrade rollq to read it.")
    return dict(state["algorithm"])


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields a checkpoint's tensors with their keys, reading one at a time."""
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, framework="pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                yield key, tensors.get_tensor(key)


@torch.no_grad()
def restore(
    stage: UpdateStage, algorithm_state: dict[str, float], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Puts a checkpoint's contents into the stage, and refuses those of another model."""
    parameters = stage.parameters()
    found = set()
    for key, tensor in tensors:
        kind, _, name = key.partition("/")
        found.add(name)
        parameter = parameters.get(name)
        if parameter is None:
            continue
        if kind == WEIGHT:
            parameter.copy_(placed_like(parameter, tensor))
        else:
            stage.optimiser.state_of(parameter)[kind] = placed_like(parameter, tensor)
        note_progress()
    # A branch may change to or from PPO, and so gain or lose the value head.
    unmatched = sorted(name for name in found ^ set(parameters) if not name.startswith(VALUE_HEAD))
    if unmatched:
        raise RollqError(
            f"the checkpoint and the model differ in {unmatched[0]}. Use the versions of "
            "transformers and peft that wrote it."
        )
    stage.algorithm.state.update(algorithm_state)


def _shards(stage: UpdateStage) -> Iterator[dict[str, Tensor]]:
    """Yields the tensors to save, by key, in shards that end once they pass SHARD_BYTES."""
    shard: dict[str, Tensor] = {}
    for name, parameter in stage.parameters().items():
        if sum(tensor.numel() * tensor.itemsize for tensor in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        by_kind = {WEIGHT: parameter, **stage.optimiser.state_of(parameter)}
        # Sorted, as every rank must go in the same order.
        for kind in sorted(by_kind):
            shard[f"{kind}/{name}"] = by_kind[kind]
    yield shard
