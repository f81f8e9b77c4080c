"""Reads a model's safetensors files a tensor at a time, from a folder or from the hub."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rollq.pipeline.inputs import quantization_of
from rollq.pipeline.models.weights import quantised
from rollq.pipeline.models.weights.four_bit import FourBit, quantise
from rollq.pipeline.models.weights.hub import download_weights, file_names, read_index


class TensorFiles:
    """The tensors in a model's folder, by the names that they have there, all read as plain ones.

    Those named in `in_four_bits` are read as they are after rounding to 4 bits.
    """

    def __init__(self, folder: Path, in_four_bits: Collection[str] = ()) -> None:
        self.folder = folder
        self._in_four_bits = set(in_four_bits)
        self._fp8_block = quantization_of(folder).get("weight_block_size")
        self._open_files: dict[str, Any] = {}
        for file in file_names(folder):
            if (folder / file).exists():
                open_file = safe_open(folder / file, framework="pt")
                self._open_files |= dict.fromkeys(open_file.keys(), open_file)
        self.stored_names = list(self._open_files)
        self._endings = quantised.endings_by_tensor(self.stored_names)
        self.names = list(self._endings)

    def read(self, name: str) -> Tensor:
        """Returns a tensor in host memory, mapped from its file unless it is quantised."""
        if name in self._in_four_bits:
            return self.read_four_bit(name).dequantise(torch.float32)
        return quantised.dequantise(name, self._parts(name), self._fp8_block)

    def read_as(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns a tensor as it is stored, or in `dtype` if it has to be dequantised."""
        is_plain = self._endings[name] == [""] and name not in self._in_four_bits
        return self.read(name) if is_plain else self.read(name).to(dtype)

    def read_four_bit(self, name: str) -> FourBit:
        """Returns a matrix in 4 bits: the checkpoint's own, if it has it so."""
        parts = self._parts(name)
        if quantised.is_four_bit(parts):
            return quantised.as_four_bit(parts)
        return quantise(quantised.dequantise(name, parts, self._fp8_block))

    def _parts(self, name: str) -> quantised.Parts:
        return {
            ending: self._open_files[name + ending].get_tensor(name + ending)
            for ending in self._endings[name]
        }


def fetch(path: str, revision: str | None, only: Collection[str] | None = None) -> Path:
    """Returns a folder with a model's weights, or at least those named, downloaded if need be."""
    if Path(path).is_dir():
        return Path(path)

    def choose(folder: Path) -> list[str]:
        index = read_index(folder)
        if only is None or not index:
            return file_names(folder)
        endings = quantised.endings_by_tensor(index)
        return sorted({index[name + ending] for name in only for ending in endings[name]})

    return download_weights(path, revision, choose)
