"""Methods that vLLM mixes into each of its workers, and that are called on all by name."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollq.pipeline.models.weights.tensor_files import TensorFiles
from rollq.pipeline.system.vllm_setup import has_vllm


class Rank:
    """An extension of vLLM's worker. Its attributes have a prefix, as they sit among vLLM's."""

    _rollq_temperature: float | None = None
    _rollq_tempered = False

    def load_version(
        self: Any, folder: str, tied: Mapping[str, str], in_four_bits: Collection[str]
    ) -> None:
        """Replaces the model's weights with those in a folder, dequantised."""
        files = TensorFiles(Path(folder), in_four_bits)
        self.reload_weights(weights_iterator=_weights(files, tied, self.model_config.dtype))

    def set_temperature(self: Any, temperature: float) -> None:
        """Has the logits divided by the temperature as they leave the model.

        vLLM gives log-probs from before its own temperature or from after top-k and top-p.
        Ours are from between the two.
        """
        from vllm.lora.layers import LogitsProcessorWithLoRA
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        def temper(module: object, inputs: object, logits: Tensor | None) -> Tensor | None:
            if logits is None or self._rollq_temperature == 1:
                return logits
            self._rollq_tempered = True
            return logits.float().div(self._rollq_temperature)

        if self._rollq_temperature is None:
            for module in self.get_model().modules():
                if isinstance(module, LogitsProcessor | LogitsProcessorWithLoRA):
                    module.register_forward_hook(temper)
        self._rollq_temperature = temperature
        self._rollq_tempered = False

    def has_tempered(self) -> bool:
        """Whether any logits have been divided since the temperature was set."""
        return self._rollq_tempered


def _weights(
    files: TensorFiles, tied: Mapping[str, str], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor in the files, under each of its names.

    vLLM silently keeps the old value of a weight that it is not given.
    """
    # Sorted, as vLLM keeps a layer's tensors aside until it has them all.
    for name in sorted(files.names):
        tensor = files.read_as(name, dtype)
        tied_names = [target for target, source in tied.items() if source == name]
        for alias in (name, *tied_names):
            yield alias, tensor


def _keep_experts_on_cpu_kernels() -> None:
    """Tells vLLM that no adapter is on the experts, which `possible_engine` has made sure of.

    With LoRA on any layer it would run them on Triton's kernels, which a CPU does not have.
    """
    from vllm.model_executor.layers.fused_moe import layer

    make_config = layer.FusedMoEConfig
    layer.FusedMoEConfig = lambda **fields: make_config(**fields | {"is_lora_enabled": False})


# Each of vLLM's workers imports this module just before it builds the model.
if has_vllm() and not torch.cuda.is_available():
    _keep_experts_on_cpu_kernels()
