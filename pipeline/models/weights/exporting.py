"""Writes a version with every tensor of the checkpoint that its job started from."""

import shutil
from pathlib import Path

from rollq.pipeline.inputs import MODEL_CONFIG, Inputs
from rollq.pipeline.models.devices import DTYPES
from rollq.pipeline.models.weights.loading import start_files
from rollq.pipeline.models.weights.saving import Weights, write_shards
from rollq.pipeline.models.weights.tensor_files import TensorFiles


def extra_weights(inputs: Inputs) -> Weights:
    """Reads the tensors that transformers does not load, such as a head for several tokens."""
    names = inputs.extra_tensors
    if not names:
        return {}
    files = start_files(inputs, only=names)
    return {name: files.read_as(name, DTYPES[inputs.job.model.dtype]) for name in names}


def save_whole(inputs: Inputs, version: Path, folder: Path) -> None:
    """Writes the version of a job that trains all weights, as plain tensors with the extra ones."""
    files = TensorFiles(version)
    weights = {name: files.read_as(name, DTYPES[inputs.job.model.dtype]) for name in files.names}
    write_shards(weights | extra_weights(inputs), folder)
    shutil.copyfile(version / MODEL_CONFIG, folder / MODEL_CONFIG)
