"""Saves and loads all that the update stage carries from one step to the next."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollq.pipeline.progress import note_progress
from rollq.pipeline.stages.update import VALUE_HEAD, UpdateStage
from rollq.schemas.errors import RollqError

FORMAT = 1
STATE_FILE = "checkpoint.json"
# Small, as a shard is copied to host memory whole.
SHARD_BYTES = 2**28
WEIGHT = "weight"


def save_checkpoint(stage: UpdateStage, folder: Path) -> None:
    """Tensors are named KIND/PARAMETER, where KIND is `weight` or one of AdamW's entries."""
    for number, shard in enumerate(_shards(stage)):
        save_file(shard, folder / f"shard-{number:05}.safetensors")
        note_progress()
    state = {"format": FORMAT, "algorithm": stage.algorithm.state}
    (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")


@torch.no_grad()
def load_checkpoint(stage: UpdateStage, folder: Path) -> None:
    state = json.loads((folder / STATE_FILE).read_bytes())
    if state["format"] > FORMAT:
        raise RollqError(f"a checkpoint has format {state['format']}. Upgrade rollq to read it.")
    parameters, found = stage.parameters(), set()
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, framework="pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                kind, _, name = key.partition("/")
                found.add(name)
                if (parameter := parameters.get(name)) is None:
                    continue
                if kind == WEIGHT:
                    parameter.copy_(tensors.get_tensor(key))
                else:
                    tensor = tensors.get_tensor(key).to(parameter.device, copy=True)
                    stage.optimiser.state_of(parameter)[kind] = tensor
        note_progress()
    # A branch may change to or from PPO, and so gain or lose the value head.
    if odd := sorted(name for name in found ^ set(parameters) if not name.startswith(VALUE_HEAD)):
        raise RollqError(
            f"the checkpoint and the model differ in {odd[0]}. Use the versions of transformers "
            "and peft that wrote it."
        )
    stage.algorithm.state.update(state["algorithm"])


def _shards(stage: UpdateStage) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, parameter in stage.parameters().items():
        if sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        for kind, tensor in {WEIGHT: parameter, **stage.optimiser.state_of(parameter)}.items():
            shard[f"{kind}/{name}"] = tensor.detach().cpu().contiguous()
    yield shard
