"""Turns a checkpoint's tensors into a model's by transformers' rules, one tensor at a time."""

import copy
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from rollq.pipeline.models.weights.tensor_files import TensorFiles
from rollq.schemas.errors import RollqError


class _Source(NamedTuple):
    """A tensor of the checkpoint, and the pattern of the converter that takes it, if one does."""

    name: str
    pattern: str | None


class Conversion:
    """Which of a checkpoint's tensors make up each of a model's. It needs only their names."""

    def __init__(self, model: Any, names: Collection[str]) -> None:
        self._model = model
        self._targets: dict[str, Tensor] = model.state_dict(keep_vars=True)
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._sources: dict[str, list[_Source]] = defaultdict(list)
        # The checkpoint's tensors that the model has no place for.
        self.extra: list[str] = []
        # In the order of their numbers, which is the order in which experts are stacked.
        for name in sorted(names, key=dot_natural_key):
            target, pattern = self._target_of(name)
            if target in self._targets:
                self._sources[target].append(_Source(name, pattern))
            else:
                self.extra.append(name)
        # What transformers undoes to give saved tensors the checkpoint's names again.
        self.used_rules = [rule for rule in rules if rule.was_used()]

    @property
    def renamed(self) -> dict[str, str]:
        """Maps each of the model's tensors that is stored unchanged to its name in the files."""
        firsts = {target: sources[0] for target, sources in self._sources.items()}
        return {target: source.name for target, source in firsts.items() if not source.pattern}

    @property
    def missing(self) -> list[str]:
        """The model's tensors that the checkpoint lacks, under each name of a tied one."""
        filled = set(self._sources)
        for target, (source, *_) in self._sources.items():
            if source.pattern:
                # A converter that splits a tensor is filed under its first piece.
                first, *others = self._converter_for(source).target_patterns
                filled.update(target.replace(first, other) for other in others)
        tensors = {self._targets[name] for name in filled if name in self._targets}
        return [name for name, tensor in self._targets.items() if tensor not in tensors]

    def has_own_head(self, files: TensorFiles) -> bool:
        """Returns whether two weights that config.json ties are both in the files, and differ."""
        stored_names = self.renamed
        return any(
            not files.read(stored_names[name]).equal(files.read(stored_names[source]))
            for name, source in self._model.all_tied_weights_keys.items()
            if name in stored_names and source in stored_names
        )

    def read(
        self, files: TensorFiles, without: Collection[str] = ()
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the model's tensors with their names, a tied one once, and checks their shapes."""
        first_names: dict[Tensor, str] = {}
        for target in self._sources:
            if target in without:
                continue
            for name, tensor in self._convert(target, files).items():
                self.check_shape(name, tensor.shape)
                first_name = first_names.setdefault(self._targets[name], name)
                if first_name == name:
                    yield name, tensor
                elif not torch.equal(tensor, self._convert(first_name, files)[first_name]):
                    raise RollqError(
                        f"the checkpoint's {first_name} and {name} differ, but its config.json "
                        "ties them. Set tie_word_embeddings to false there."
                    )

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        expected = self._targets[name].shape
        if shape != expected:
            raise RollqError(
                f"the checkpoint's {name} has the shape {list(shape)}, and the model's "
                f"{list(expected)}. Use a checkpoint that matches its config.json."
            )

    def _target_of(self, name: str) -> tuple[str, str | None]:
        place = (self._model.base_model_prefix, self._targets)
        target, pattern = rename_source_key(name, self._renamings, self._converters, *place)
        if target not in self._targets and name in self._targets:
            return name, None
        return target, pattern

    def _converter_for(self, source: _Source) -> Any:
        return next(rule for rule in self._converters if source.pattern in rule.source_patterns)

    def _convert(self, target: str, files: TensorFiles) -> dict[str, Tensor]:
        sources = self._sources[target]
        if not sources[0].pattern:
            return {target: files.read(sources[0].name)}
        converter = copy.deepcopy(self._converter_for(sources[0]))
        for name, pattern in sources:
            converter.add_tensor(target, name, pattern, functools.partial(files.read, name))
        converted = converter.convert(target, model=self._model, config=self._model.config)
        return {
            name: result[0] if isinstance(result, list) else result
            for name, result in converted.items()
        }
